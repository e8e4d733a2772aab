"""The step compiler: from a step function to the plans that backends turn into kernels."""
