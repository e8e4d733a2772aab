"""Keeps spikes small between the forward and the backward pass."""
