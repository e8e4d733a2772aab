"""Other libraries' neurons and names, on snncore's kernels."""
