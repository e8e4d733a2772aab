"""One layer of each kind, on `[T, batch, SIZE]`, for tests of tools that must take them all."""

import snntorch
import torch
from torch import nn

import snncore
from snncore.compat.spikingjelly import layer, neuron
from snncore.testing.oracle import fatigue, fatigue_params

SIZE = 4


class Window(torch.autograd.Function):
    """In the old style, which torch.func refuses."""

    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return (u > 0).to(u)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0] ** 2)


class Scanned(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell.scan(x).spikes


class Swapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.transpose(0, 1)).transpose(0, 1)


def container():
    return layer.LinearRecurrentContainer(neuron.IFNode(0.3), SIZE, SIZE, step_mode="m")


LAYERS = {
    "PLIF": lambda: snncore.PLIF(v_threshold=0.5),
    "own step": lambda: snncore.Neuron(fatigue, fatigue_params(SIZE)),
    "own Function": lambda: snncore.LIF(v_threshold=0.5, surrogate=Window.apply),
    "batch first": lambda: Swapped(snncore.SynapticLIF(batch_first=True)),
    "scan": lambda: Scanned(snncore.AdaptiveLIF(v_threshold=0.1)),
    "Recurrent": lambda: snncore.Recurrent(snncore.LIF(v_threshold=0.5), SIZE),
    "NormNeuron": lambda: snncore.NormNeuron(nn.BatchNorm1d(SIZE).eval(), snncore.IF()),
    "LIFNode": lambda: neuron.LIFNode(v_threshold=0.5, step_mode="m"),
    "MultiStepIFNode": neuron.MultiStepIFNode,
    "container": container,
    "Leaky": lambda: Scanned(snncore.convert(snntorch.Leaky(0.9))),
    "RLeaky": lambda: Scanned(snncore.convert(snntorch.RLeaky(0.9, linear_features=SIZE))),
}


class FromRest(nn.Sequential):
    def forward(self, x):
        snncore.reset(self)
        return super().forward(x)


def network(name):
    first = nn.Linear(SIZE, SIZE)
    nn.init.constant_(first.bias, 0.7)
    return FromRest(first, LAYERS[name]())


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)
