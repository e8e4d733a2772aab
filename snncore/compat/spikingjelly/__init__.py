"""The names of SpikingJelly 0.0.0.0.12 and 0.0.0.0.14, on snncore's kernels."""

from snncore.compat.spikingjelly import functional, layer, neuron, surrogate

__all__ = ["functional", "layer", "neuron", "surrogate"]
