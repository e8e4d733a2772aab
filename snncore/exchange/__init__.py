"""Networks to and from NIR, the Neuromorphic Intermediate Representation."""
