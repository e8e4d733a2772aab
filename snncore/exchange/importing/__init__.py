"""From a NIR graph to a `Network`."""
