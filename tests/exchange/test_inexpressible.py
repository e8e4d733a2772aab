"""What NIR cannot express raises, with the layer's name and the nearest alternative."""

import re

import pytest
import snntorch
import torch
from torch import nn
from torch.nn import functional

import snncore
from layer_zoo import Lambda
from snncore.compat.spikingjelly import layer, neuron, surrogate

pytestmark = pytest.mark.usefixtures("quick_kernels")


def like_if(x, v):
    s = snncore.surrogate.ATan()(v + x - 1)
    return s, (v + x) * (1 - s)


class OwnCharge(neuron.LIFNode):
    def neuronal_charge(self, x):
        self.v = self.v + 2 * x


def with_own_fire():
    node = neuron.IFNode(step_mode="m")
    node.neuronal_fire = lambda: node.surrogate_function(node.v - 2)
    return node


def through_a_view(x):
    y = x * 2
    y.flatten(0, 1).add_(x.flatten(0, 1))
    return y


class Remembers(nn.Module):
    earlier = 0

    def forward(self, x):
        total, self.earlier = x + self.earlier, x
        return total


def starts_elsewhere(node, x):
    node.v = 0.5
    return node(x)


def images(*layers):
    return layer.SeqToANNContainer(*layers)


def multi_step(cls, **options):
    return cls(step_mode="m", **options)


def scanned(cell, *arguments):
    return Lambda(lambda cell, x: cell.scan(x, *arguments).spikes, snncore.convert(cell))


ZERO = {"reset_mechanism": "zero"}
LAYERS = {
    "soft reset": (lambda: snncore.LIF(v_reset=None), "soft reset. Use a hard one"),
    "their soft reset": (lambda: multi_step(neuron.IFNode, v_reset=None), "soft reset"),
    "adaptive": (snncore.AdaptiveLIF, "adapts. Use snncore.SynapticLIF"),
    "quadratic": (lambda: multi_step(neuron.QIFNode), "quadratic term. Use snncore.LIF"),
    "integer": (snncore.IntegerLIF, "emits counts"),
    "custom": (lambda: snncore.Neuron(like_if), "custom neuron. NIR has IF, LIF"),
    "subclass": (lambda: multi_step(OwnCharge), "custom neuron"),
    "patched": (with_own_fire, "custom neuron"),
    "no decay": (lambda: snncore.SynapticLIF(beta=1.0), "does not decay"),
    "precision": (lambda: snncore.IF(precision=snncore.Precision(storage=torch.half)), "formats"),
    "smooth": (
        lambda: multi_step(neuron.IFNode, surrogate_function=surrogate.ATan(spiking=False)),
        "built-in surrogate that spikes",
    ),
    "shifted": (
        lambda: multi_step(neuron.IFNode, surrogate_function=lambda u: (u > 0.5).to(u)),
        "emit 1 above its threshold",
    ),
    "per sample": (lambda: snncore.IF(torch.ones(3, 2, 4, 4)), "same for every sample"),
    "snnTorch": (lambda: snntorch.Leaky(0.5), "once snncore.convert"),
    "subtracting": (lambda: scanned(snntorch.Leaky(0.5)), "does not reset to zero.*'zero'"),
    "late": (lambda: scanned(snntorch.Synaptic(0.5, 0.5, **ZERO)), "later.*reset_delay=False"),
    "Lapicque": (lambda: scanned(snntorch.Lapicque(0.5, **ZERO)), "drops that step's input"),
    "graded": (lambda: scanned(snntorch.Leaky(0.5, graded_spikes_factor=2.0, **ZERO)), "graded"),
    "below 0": (lambda: scanned(snntorch.Leaky(0.5, -1.0, **ZERO)), "threshold below 0"),
    "given state": (lambda: scanned(snntorch.Leaky(0.5, **ZERO), {"mem": 0.5}), "input alone"),
    "membrane": (
        lambda: Lambda(
            lambda c, x: c.scan(x).spikes + c.mem, snncore.convert(snntorch.Leaky(0.5, **ZERO))
        ),
        "'s state",
    ),
    "max-pool": (lambda: images(nn.MaxPool2d(2)), "Use AvgPool2d"),
    "their max-pool": (lambda: layer.MaxPool2d(2, step_mode="m"), "Use AvgPool2d"),
    "its function": (
        lambda: images(Lambda(lambda x: functional.max_pool2d(x, 2))),
        "Use AvgPool2d",
    ),
    "border": (lambda: images(nn.AvgPool2d(3, ceil_mode=True)), "ceil_mode=False"),
    "uneven": (lambda: images(nn.AdaptiveAvgPool2d(3)), r"divides \[4, 4\]"),
    "reflection": (lambda: images(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")), "zeros"),
    "LayerNorm": (lambda: nn.LayerNorm(4), "Use a BatchNorm"),
    "no statistics": (
        lambda: images(nn.BatchNorm2d(2, track_running_stats=False)),
        "own statistics",
    ),
    "dropout": (lambda: Lambda(functional.dropout), "training=self.training"),
    "tokens": (lambda: nn.Linear(4, 4), r"gets \[2, 4, 4\] .* takes \[features\]"),
    "mean": (lambda: Lambda(lambda x: x.mean(0)), "whole sequences"),
    "last": (lambda: Lambda(lambda x: x[-1]), "whole sequences"),
    "mixing": (lambda: Lambda(lambda x: x.reshape(3, 5, -1)), "mixes time steps"),
    "unflatten": (lambda: nn.Unflatten(4, (2, 2)), "can only flatten"),
    "gate": (lambda: Lambda(lambda x: x * x), "can only add"),
    "or": (lambda: Lambda(lambda x: (x > 0) + (x > 1)), "logical or"),
    "in time": (lambda: Lambda(lambda x: x * torch.rand(5, 1, 1, 1, 1)), "every time step"),
    "cast": (lambda: Lambda(lambda x: x.half()), "rounds"),
    "view": (lambda: Lambda(lambda x: through_a_view(x) + x), "through a view"),
    "branch": (lambda: Lambda(lambda x: x if x > 0 else -x), "cannot follow"),
    "scan": (lambda: Lambda(lambda a, x: a.scan(x).spikes, snncore.IF()), "Call the layer itself"),
    "lengths": (lambda: Lambda(lambda a, x: a(x, lengths=torch.ones(3)), snncore.IF()), "lengths"),
    "shared state": (lambda: Lambda(lambda a, x: a(a(x)), snncore.IF(stateful=True)), "twice"),
    "own state": (Remembers, "from call to call. Use snncore.LeakyIntegrator"),
    "voltage": (lambda: Lambda(lambda a, x: a(x) + a.v, multi_step(neuron.IFNode)), "'s state"),
    "last voltage": (
        lambda: Lambda(lambda a, x: a(x + a.v), multi_step(neuron.IFNode)),
        "'s state",
    ),
    "carried": (
        lambda: Lambda(lambda a, x: a(x + a.carried_state.get("v", 0)), snncore.IF(stateful=True)),
        "'s state",
    ),
    "assigned": (lambda: Lambda(starts_elsewhere, multi_step(neuron.IFNode)), "v assigned"),
    "features": (lambda: Lambda(lambda x: x[:, :, :1]), "Linear with fixed weights"),
    "two times": (lambda: nn.Sequential(snncore.IF(), snncore.IF(batch_first=True)), "batch_first"),
    "merged": (lambda: images(snncore.IF()), "other axes first"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_names_the_layer_and_a_way_out(name):
    make, message = LAYERS[name]
    model = nn.Sequential()
    model.add_module("faulty", make().train())
    with pytest.raises(snncore.SnnError, match=message) as caught:
        snncore.to_nir(model, torch.zeros(5, 3, 2, 4, 4), dt=1e-3)
    assert isinstance(caught.value, ValueError)
    assert re.search(r"'faulty[.\w]*' \(\w+\)", str(caught.value))
    assert all(module.training for module in model.modules())


VARYING = {
    "random": lambda x: x + torch.randn(4),
    "T": lambda x: x / len(x),
    "batch": lambda x: x * x.size(1),
    "both": lambda x: x * (x.shape[0] / x.shape[1]),
    "long": lambda x: x * 2 if len(x) > 100 else x,
    "short": lambda x: x / min(len(x), 3),
    "batch of a fixed T": lambda x: x.view(6, -1, 4) / x.shape[1],
}


@pytest.mark.parametrize(("name", "steps"), [("T", 1), *((name, 6) for name in VARYING)])
def test_a_constant_that_is_none(name, steps):
    with pytest.raises(ValueError, match="changes from call to call, or with T or the batch"):
        snncore.to_nir(Lambda(VARYING[name]), torch.zeros(steps, 6, 4), dt=1)


@pytest.mark.parametrize(
    "make", [neuron.IFNode, lambda: snncore.convert(snntorch.Leaky(0.5, init_hidden=True, **ZERO))]
)
def test_a_reset_at_each_step(make):
    model = Lambda(lambda node, x: snncore.reset(node) or node(x), make())
    with pytest.raises(ValueError, match="reset at each step"):
        snncore.to_nir(model, torch.zeros(2, 4), dt=1)


def test_a_sequence_for_a_model_that_takes_one_step():
    with pytest.raises(ValueError, match=r"step_mode='s', so the example is \[batch"):
        snncore.to_nir(nn.Sequential(nn.Linear(4, 4), neuron.IFNode()), torch.zeros(3, 2, 4), dt=1)


def test_bad_examples():
    model = nn.Sequential(nn.Linear(4, 4), snncore.LIF())
    with pytest.raises(
        ValueError, match=r"must be \[T, batch, features, ...\], but got \[\[2, 4\]\]"
    ):
        snncore.to_nir(model, torch.zeros(2, 4), dt=1)
    with pytest.raises(ValueError, match=r"cannot follow '0' \(Linear\) on this example"):
        snncore.to_nir(model, torch.zeros(2, 2, 3), dt=1)
    with pytest.raises(TypeError, match="example must be an input"):
        snncore.to_nir(model, (2, 2, 4), dt=1)
