"""Runs the work between products, which no kernel of ours does, on Inductor's kernels."""
