"""torch runs a derivative during backward, so a value may change after the kernel has taken it."""

import copy
import os
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import snntorch
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.flop_counter import FlopCounterMode

import snncore
from real_peers import currents
from snncore.compat.spikingjelly import layer as layers
from snncore.compat.spikingjelly import neuron
from snncore.frontend import traces

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def function_of(slope, decorate=lambda backward: backward):
    class Fire(Function):
        @staticmethod
        def forward(ctx, u):
            ctx.save_for_backward(u)
            return (u > 0).to(u)

        @staticmethod
        @decorate
        def backward(ctx, gradient):
            return gradient * slope(ctx.saved_tensors[0])

    return Fire.apply


def through_ctx(config):
    class Fire(Function):
        @staticmethod
        def forward(ctx, u):
            ctx.u, ctx.config = u, config
            return (u > config.threshold).to(u)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (ctx.u.abs() < ctx.config.width)

    return Fire.apply


def surrogate_of(slope):
    class Fire(snncore.Surrogate):
        def derivative(self, u):
            return self.helper(u)

        def helper(self, u):
            return slope(u)

    return Fire()


def window(config):
    return lambda u: (u.abs() < config.width).to(u)


STYLES = {
    "a Function": lambda config: function_of(window(config)),
    "a decorated Function": lambda config: function_of(window(config), once_differentiable),
    "an object on ctx": through_ctx,
    "a Surrogate": lambda config: surrogate_of(window(config)),
}


def lif(x, v, *, fire):
    s = fire(0.5 * v + x - 1)
    return s, (0.5 * v + x) * (1 - s)


def native(fire, **options):
    def step(x, v, *, fire):  # Each step warns only once.
        return lif(x, v, fire=fire)

    return snncore.Neuron(step, {"fire": fire}, **options)


def node(fire):
    return neuron.MultiStepLIFNode(tau=2.0, decay_input=False, surrogate_function=fire)


def after_a_norm(fire):
    norm = layers.SeqToANNContainer(nn.BatchNorm1d(20))
    return nn.Sequential(norm, native(fire)).double()


def node_by_steps(layer, x):
    snncore.reset(layer)
    return torch.stack([*map(layer.single_step_forward, x)])


def on_the_reference(layer, x):
    with snncore.use_backend("reference"):
        return copy.deepcopy(layer)(x)


def called(layer, x):
    snncore.reset(layer)
    return layer(x)


def counted(layer, x):
    with FlopCounterMode(display=False):
        return layer(x)


def node_on_the_reference(layer, x):
    with snncore.use_backend("reference"):
        return called(layer, x)


# How to build a layer, how to run it, and how to run the user's own code in its place.
WAYS = {
    "a layer": (native, called, on_the_reference),
    "batch first": (lambda fire: native(fire, batch_first=True), called, on_the_reference),
    "the op": (native, counted, on_the_reference),
    "recurrent": (lambda f: snncore.Recurrent(native(f), 20).double(), called, on_the_reference),
    "a node": (node, called, node_by_steps),
    "a node on the reference": (node, node_on_the_reference, node_by_steps),
    "compiled": (lambda fire: snncore.compile(after_a_norm(fire)), called, on_the_reference),
}


def gradient(run, layer, x, config, **changes):
    """With the changes made between the passes, and taken back after them."""
    spikes = run(layer, x)
    with mock.patch.dict(vars(config), changes):
        return torch.autograd.grad(spikes.sum(), x)[0]


def settings():
    return SimpleNamespace(width=0.5, threshold=0.0, epoch=0)


@pytest.mark.parametrize(
    ("style", "way"),
    [*((style, "a layer") for style in STYLES), *(("a Function", way) for way in [*WAYS][1:])]
    + [(style, "a node") for style in ("an object on ctx", "a Surrogate")],
)
def test_a_change_between_the_passes_is_said_and_then_followed(style, way, quick_kernels, device):
    config, (build, run, plain), x = settings(), WAYS[way], currents(6, 3, 20, device=device)
    layer = build(STYLES[style](config)).to(device)
    for _ in range(4):  # On a GPU, a compiled model then replays.
        before = gradient(run, layer, x, config, threshold=9.0, epoch=1)
    torch.testing.assert_close(before, gradient(plain, layer, x, config))
    expected = gradient(plain, layer, x, config, width=0.1)
    assert not torch.allclose(before, expected)
    with pytest.warns(RuntimeWarning, match=r"Fire\.\w+ reads (ctx.)?config.width, which has"):
        gradient(run, layer, x, config, width=0.1)
    with pytest.warns(RuntimeWarning, match="Python loop.*config.width, which changes between"):
        found = gradient(run, layer, x, config, width=0.1)
    torch.testing.assert_close(found, expected)


class Bare(nn.Module):
    def __init__(self, fire):
        super().__init__()
        self.fire = fire

    def forward(self, x):
        return self.fire(x - 1)


@pytest.mark.parametrize("style", ["a Function", "a Surrogate"])
@pytest.mark.parametrize("build", [node, Bare])
def test_where_dynamo_follows_the_code_each_change_is_said(build, style, quick_kernels, device):
    """Or followed, if Dynamo gives up on the derivative."""
    warnings.filterwarnings("ignore", ".*Python loop")
    config, x = settings(), currents(3, 20, device=device)
    model = snncore.compile(build(STYLES[style](config)))
    run = node_by_steps if build is node else Bare.forward
    expected = gradient(run, model, x, config, width=0.1)
    for _ in range(4):
        gradient(called, model, x, config, epoch=1)
        with warnings.catch_warnings(record=True, action="always") as said:
            found = gradient(called, model, x, config, width=0.1)
        is_said = any("config.width, which has changed" in str(each.message) for each in said)
        assert is_said != torch.allclose(found, expected)


def test_a_change_between_training_steps_keeps_the_kernels(quick_kernels):
    config, x = settings(), currents(6, 3, 20)
    layer = native(STYLES["a Function"](config))
    for config.width in (0.5, 0.3, 0.5):
        runs = (called, on_the_reference)
        torch.testing.assert_close(*(gradient(run, layer, x, config) for run in runs))
    assert snncore.explain(layer, x).backend != "reference"


def test_a_node_that_its_function_keeps(quick_kernels):
    class Fire(Function):
        @staticmethod
        def forward(ctx, u, owner):
            ctx.u, ctx.owner = u, owner
            return (u > 0).to(u)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (ctx.u.abs() < ctx.owner.width), None

    class Node(neuron.MultiStepIFNode):
        width = 0.5

        def neuronal_fire(self):
            return Fire.apply(self.v - 1, self)

    layer, x = Node(), currents(6, 20)
    runs = (called, node_by_steps)
    torch.testing.assert_close(*(gradient(run, layer, x, layer, unread=1) for run in runs))
    with pytest.warns(RuntimeWarning, match="ctx.owner.width, which has changed"):
        gradient(called, layer, x, layer, width=0.1)


@pytest.mark.parametrize("wrap", [function_of, surrogate_of])
def test_what_cannot_be_checked_runs_as_a_loop(wrap, quick_kernels, monkeypatch):
    monkeypatch.setenv("SLOPE", "1")
    x = currents(1, 20)
    with pytest.warns(RuntimeWarning, match="Python loop.*may change between the passes"):
        spikes = native(wrap(lambda u: 0 * u + float(os.environ["SLOPE"])))(x)
    monkeypatch.setenv("SLOPE", "3")
    assert torch.autograd.grad(spikes.sum(), x)[0].eq(3).all()


@pytest.mark.parametrize("fire", [snntorch.surrogate.atan(), snncore.surrogate.ATan()])
def test_a_library_s_own_is_traced_once_and_needs_no_check(fire, quick_kernels):
    def step(x, v):
        return lif(x, v, fire=fire)

    first, second = (traces.current(step, 1, (), ()) for _ in range(2))
    assert first is second
    assert first.before_backward is None
