"""From a model to a NIR graph."""
