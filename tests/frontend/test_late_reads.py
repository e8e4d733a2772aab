"""torch runs a derivative during backward, so a value may change after the kernel has taken it."""

import contextlib
import copy
import functools
import gc
import itertools
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import snntorch
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import snncore
from compiled_models import slow
from real_peers import currents
from snncore.compat.spikingjelly import layer as layers
from snncore.compat.spikingjelly import neuron
from snncore.frontend import traces

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:no neuron of this Bare")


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
    "NormNeuron": (
        lambda fire: snncore.NormNeuron(nn.BatchNorm1d(20), native(fire)).double(),
        called,
        on_the_reference,
    ),
    "lengths": (
        native,
        lambda layer, x: layer(x, lengths=torch.tensor([6, 2, 0])),
        lambda layer, x: (
            on_the_reference(layer, x)
            * (torch.arange(6)[:, None] < torch.tensor([6, 2, 0])).to(x)[..., None]
        ),
    ),
    "recurrent": (lambda f: snncore.Recurrent(native(f), 20).double(), called, on_the_reference),
    "a node": (node, called, node_by_steps),
    "a node on the reference": (node, node_on_the_reference, node_by_steps),
    "checkpointed": (native, functools.partial(checkpoint, use_reentrant=False), on_the_reference),
    "a compiled node": (lambda fire: snncore.compile(node(fire)), called, node_by_steps),
    "compiled": (lambda fire: snncore.compile(after_a_norm(fire)), called, on_the_reference),
}


REFUSING = ("a node on the reference", "a compiled node", "compiled")
CHANGED = r"Fire\.\w+ reads (ctx.)?config.width, which has changed.*forward pass again"


def gradient(run, layer, x, config, **changes):
    """With the changes made between the passes, and taken back after them."""
    spikes = run(layer, x)
    with mock.patch.dict(vars(config), changes):
        return torch.autograd.grad(spikes.sum(), x)[0]


def settings():
    return SimpleNamespace(width=0.5, threshold=0.0, epoch=0)


@pytest.mark.parametrize(
    ("style", "way"),
    [
        *itertools.product(STYLES, ["a layer"]),
        *itertools.product(["a Function"], [*WAYS][1:]),
        *itertools.product(["an object on ctx", "a Surrogate"], ["a node", "a compiled node"]),
    ],
)
@pytest.mark.thinned
def test_a_change_between_the_passes_is_followed_or_refused_once(style, way, quick_kernels, device):
    config, (build, run, plain), x = settings(), WAYS[way], currents(6, 3, 20, device=device)
    layer = build(STYLES[style](config)).to(device)
    for _ in range(4):  # On a GPU, a compiled model then replays.
        before = gradient(run, layer, x, config, threshold=9.0, epoch=1)
    torch.testing.assert_close(before, gradient(plain, layer, x, config))
    expected = gradient(plain, layer, x, config, width=0.1)
    assert not torch.allclose(before, expected)
    if way in REFUSING:
        with pytest.raises(snncore.SnnError, match=CHANGED):
            gradient(run, layer, x, config, width=0.1)
    else:  # What forward has read stays as it was then.
        found = gradient(run, layer, x, config, width=0.1, threshold=9.0 * (way != "checkpointed"))
        torch.testing.assert_close(found, expected)
    with pytest.warns(RuntimeWarning, match="Python loop.*config.width, which changes between"):
        found = gradient(run, layer, x, config, width=0.1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradient(run, layer, x, config, width=0.1), expected)


class Bare(nn.Module):
    def __init__(self, fire):
        super().__init__()
        self.fire = fire

    def forward(self, x):
        return self.fire(x - 1)


@pytest.mark.parametrize("style", ["a Function", "a Surrogate", "an object on ctx"])
def test_outside_a_neuron_of_a_compiled_model(style, device):
    config, x = settings(), currents(3, 20, device=device)
    model = snncore.compile(Bare(STYLES[style](config)))
    for config.width in (0.5, 0.6, 0.7, 0.8):
        runs = (called, Bare.forward)
        torch.testing.assert_close(*(gradient(run, model, x, config, epoch=1) for run in runs))
    expected = gradient(Bare.forward, model, x, config, width=0.1)
    with contextlib.suppress(snncore.SnnError):  # It is right if Dynamo has left the derivative.
        torch.testing.assert_close(gradient(called, model, x, config, width=0.1), expected)
    torch.testing.assert_close(gradient(called, model, x, config, width=0.1), expected)


WITH_NUMBERS_ON_CTX = """
import torch, snncore

class Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u, width):
        ctx.u, ctx.width, ctx.shape = u, width, u.shape
        return (u > 0).to(u)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.u.abs() < ctx.width), None

atan, x = snncore.surrogate.ATan(), torch.randn(9, requires_grad=True)
run = lambda x: Fire.apply(x, 0.5) + atan(x)
compiled = torch.compile(run, backend="snncore", fullgraph=True)
assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, run)))
"""


@slow
def test_numbers_on_ctx_stay_in_the_first_graph_of_a_process():
    subprocess.run([sys.executable, "-c", WITH_NUMBERS_ON_CTX], check=True)


def test_a_backward_that_has_spent_its_saved_tensor_refuses_a_change(quick_kernels):
    config, x = settings(), currents(1, 20)
    layer = native(function_of(lambda u: u.abs_() < config.width))
    with pytest.raises(snncore.SnnError, match=r"config.width.*changes in place what it has saved"):
        gradient(called, layer, x, config, width=0.1)


def test_a_change_between_training_steps_keeps_the_kernels(quick_kernels):
    config, x = settings(), currents(6, 3, 20)
    layer = native(STYLES["a Function"](config))
    for config.width in (0.5, 0.3, 0.5):
        runs = (called, on_the_reference)
        torch.testing.assert_close(*(gradient(run, layer, x, config) for run in runs))
    assert snncore.explain(layer, x).backend != "reference"


class KeepsItsOwner(Function):
    @staticmethod
    def forward(ctx, u, owner):
        ctx.u, ctx.owner = u, owner
        return (u > 0).to(u)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.u.abs() < ctx.owner.width), None


class OwningNode(neuron.MultiStepIFNode):
    width = 0.5

    def neuronal_fire(self):
        return KeepsItsOwner.apply(self.v - 1, self)


class OwningModel(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.width = 0.5
        self.append(snncore.Neuron(self.step))

    def step(self, x):
        return KeepsItsOwner.apply(x - 1, self)


@pytest.mark.parametrize("build", [OwningNode, OwningModel])
def test_a_module_on_ctx_is_followed_and_then_freed(build, quick_kernels):
    x = currents(1, 200)
    with pytest.warns(RuntimeWarning, match=f"Python loop.*reads from a {build.__name__}"):
        found = gradient(called, layer := build(), x, layer, width=0.1)
    assert torch.equal(found, ((x - 1).abs() < 0.1).to(x))
    snncore.reset(layer)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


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
