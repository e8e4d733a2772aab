"""Layers with delays, and their equations in plain torch."""

import torch
from torch import nn

import snncore
from snncore.testing.delays import filter_by_equation, taps_by_equation

KINDS = ["filter", "delay", "linear"]


def make(kind, max_delay, *, size=5, width=0.0, **options):
    """A layer in float64."""
    if kind == "filter":
        taps = nn.Parameter(torch.randn(max_delay + 1, size) / (max_delay + 1) ** 0.5)
        return snncore.Filter(taps, **options).double()
    if kind == "delay":
        return snncore.Delay(size, max_delay, width=width, **options).double()
    return snncore.DelayLinear(size, 3, max_delay, width=width, **options).double()


def taps_of(layer):
    if isinstance(layer, snncore.Filter):
        return layer.taps
    return taps_by_equation(layer.delay, layer.max_delay, layer.width)


def by_equation(layer, x):
    """For an `x` with time first."""
    if not isinstance(layer, snncore.DelayLinear):
        return filter_by_equation(x, taps_of(layer))
    padded = torch.cat([x.new_zeros(layer.max_delay + 1, *x.shape[1:]), x])
    weights = enumerate(taps_of(layer) * layer.weight)
    total = sum(padded[len(padded) - len(x) - k : len(padded) - k] @ w.T for k, w in weights)
    return total if layer.bias is None else total + layer.bias


def with_gradients(output, x, layer):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    leaves = [x, *layer.parameters()]
    return output, *torch.autograd.grad(output, leaves, weights, True, materialize_grads=True)


def assert_same(found, expected, x, layer):
    sides = (with_gradients(each, x, layer) for each in (found, expected))
    torch.testing.assert_close(*sides, rtol=1e-9, atol=1e-9)
