"""`Recurrent` as a module: its weight, its state, and what it says of bad input."""

import copy
import functools
import io
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

import snncore
from snncore import steps
from snncore.backends import selection
from snncore.cli import layers
from snncore.testing.oracle import assert_close, fatigue, fatigue_params, uniform
from snncore.testing.recurrence import (
    assert_matches_loop,
    conductances,
    loop_with_feedback,
    on_grid,
    scan_with_feedback,
)

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
BUILT_INS = [getattr(snncore, name) for name in layers.BUILT_INS]
SIZE = 12


def make(device, neuron=None, **options):
    layer = snncore.Recurrent(neuron or snncore.AdaptiveLIF(0.5), SIZE, **options)
    with torch.no_grad():
        layer.weight.copy_(on_grid(*layer.weight.shape))
    return layer.to(device)


def currents(device, steps=9, batch=3):
    return uniform(steps, batch, SIZE, high=4, device=device)


def assert_follows_the_loop(layer, x, weight=None, leaves=None):
    """`weight` makes the matrix that the layer should be using."""
    neuron, spikes = layer.neuron, layer(x)
    params = {**neuron.params, "recurrent": weight() if weight else layer.weight}
    expected = loop_with_feedback(neuron._step, x, params, neuron._initial_state()).spikes
    assert_close(spikes, expected)
    assert spikes.any()
    leaves, gradient = [x, *(leaves or layer.parameters())], torch.rand_like(x)
    pairs = (
        torch.autograd.grad(y, leaves, gradient, retain_graph=True) for y in (spikes, expected)
    )
    for got, wanted in zip(*pairs, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("neuron", BUILT_INS)
def test_every_built_in(device, neuron):
    assert_follows_the_loop(make(device, neuron()), currents(device))


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 70)),
    learned=st.sets(st.sampled_from(["x", "recurrent", "decay", "v", "feedback"]), min_size=1),
    through=st.sampled_from([["spikes"], ["state v"], ["state feedback"], ["trace h"], []]),
)
def test_any_shape_and_any_set_of_gradients(device, shape, learned, through):
    torch.manual_seed(0)
    x, size = uniform(*shape, device=device), shape[2]
    params = fatigue_params(size, device=device) | {"recurrent": on_grid(size, size, device)}
    state = {"v": uniform(size, device=device), "feedback": torch.ones_like(x[0])}
    for name, value in {"x": x, **params, **state}.items():
        if torch.is_tensor(value):
            value.requires_grad_(name in learned)
    assert_matches_loop(fatigue, x, params, state, ["h"], through=through)


def test_the_weight_starts_orthogonal():
    neuron = snncore.Neuron(conductances, {"surrogate": snncore.surrogate.ATan()}, inputs=3)
    for into, rows in ((None, 8), ("inh", 8), (["inh", "exc"], 16)):
        weight = snncore.Recurrent(neuron, 8, into=into).weight
        assert weight.shape == (rows, 8)
        torch.testing.assert_close(weight.t() @ weight, torch.eye(8))


def test_without_self_connections(device):
    assert not snncore.Recurrent(snncore.LIF(), 5, self_connections=False).weight.diagonal().any()
    layer, others = make(device, self_connections=False), 1 - torch.eye(SIZE, device=device)
    assert_follows_the_loop(layer, currents(device), lambda: layer.weight * others)


def test_parametrize_gives_dales_law(device):
    signs = torch.tensor([1.0, -1.0], device=device).repeat(SIZE // 2)

    class Dale(nn.Module):
        def forward(self, weight):
            return weight.abs() * signs

    layer = parametrize.register_parametrization(make(device), "weight", Dale())
    for each in (layer, copy.deepcopy(layer)):
        original = each.parametrizations.weight.original
        assert_follows_the_loop(each, currents(device), functools.partial(Dale(), original))


def test_prune(device):
    layer = prune.random_unstructured(make(device), "weight", 0.5)
    for _ in range(2):
        assert_follows_the_loop(
            layer, currents(device), lambda: layer.weight_orig * layer.weight_mask
        )


def test_a_computed_weight_refuses_a_reset():
    for layer in (
        prune.identity(make("cpu"), "weight"),
        parametrize.register_parametrization(make("cpu"), "weight", nn.Tanh()),
    ):
        with pytest.raises(snncore.SnnError, match="a reset would be lost"):
            layer.reset_parameters()


@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_sample_with_no_steps_keeps_its_feedback_in_16_bits(device, backend):
    layer, x = make(device, snncore.LIF(backend=backend)), currents(device).bfloat16()
    result = layer.scan(x, {"feedback": 0.3}, lengths=torch.tensor([9, 0, 4]))
    expected = [result.spikes[8, 0], torch.full((SIZE,), 0.3, device=device), result.spikes[3, 2]]
    assert torch.equal(result.state["feedback"], torch.stack(expected))


def test_batch_first(device):
    layer, x = make(device), currents(device)
    lengths = torch.tensor([9, 2, 5], device=device)
    results = []
    for layer.batch_first in (False, True):
        given = x.transpose(0, 1).contiguous() if layer.batch_first else x
        spikes, state, traces = layer.scan(given, record=["v"], lengths=lengths)
        assert spikes.is_contiguous()
        series = [each.transpose(0, int(layer.batch_first)) for each in (spikes, traces["v"])]
        loss = series[0].cumsum(0).sum() + series[1].square().sum()
        results.append([series, state, torch.autograd.grad(loss, [x, layer.weight])])
    assert layer.neuron.batch_first
    torch.testing.assert_close(*results)


def test_a_stateful_layer_goes_on_where_it_stopped(device):
    layer, x = make(device), currents(device)
    whole = layer(x)
    layer.stateful = True
    parts = torch.cat([layer(x[:4]), layer.forward_step(x[4])[None], layer(x[5:])])
    assert torch.equal(parts, whole)
    assert torch.equal(layer.carried_state["feedback"], whole[-1])
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), layer.weight) for y in (parts, whole))
    )
    layer.detach()
    assert not layer.carried_state["feedback"].requires_grad
    with pytest.raises(ValueError, match="carries a state"):
        layer(x[:, :2])


@pytest.mark.parametrize("reset", [snncore.reset, snncore.Recurrent.reset, "of the neuron"])
def test_every_reset_reaches_the_feedback(device, reset):
    reset = reset if callable(reset) else lambda layer, *mask: layer.neuron.reset(*mask)
    layer, x = make(device, snncore.AdaptiveLIF(0.5, stateful=True)), currents(device)
    first, second = layer(x), layer(x)
    reset(layer)
    assert torch.equal(layer(x), first)
    reset(layer, torch.tensor([True, False, True]))
    mixed = layer(x)
    assert torch.equal(mixed[:, ::2], first[:, ::2])
    assert torch.equal(mixed[:, 1], second[:, 1])
    assert not torch.equal(first, second)


def test_a_number_as_the_feedback_and_an_empty_batch(device):
    layer, x = make(device), currents(device)
    results = [layer.scan(x, {"feedback": s}, ["v"]) for s in (2, torch.full_like(x[0], 2), 0)]
    torch.testing.assert_close(*results[:2])
    assert not torch.equal(results[0].traces["v"], results[2].traces["v"])
    assert not torch.autograd.grad(layer(x[:, :0]).sum(), layer.weight)[0].any()


def test_a_pickle_has_the_layer_and_its_running_state(device):
    layer, x = make(device, snncore.PLIF(stateful=True), self_connections=False), currents(device)
    layer(x)
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert repr(loaded) == repr(layer)
    assert list(loaded.state_dict()) == ["weight", "neuron.w"]
    assert torch.equal(loaded.carried_state["feedback"], layer.carried_state["feedback"])
    assert torch.equal(loaded(x), layer(x))


def test_the_same_run_gives_the_same_bits(device):
    layer, x = snncore.Recurrent(snncore.LIF(), 300).to(device), uniform(6, 20, 300, device=device)
    runs = [[y := layer(3 * x), *torch.autograd.grad(y, [x, layer.weight], x)] for _ in range(2)]
    assert all(map(torch.equal, *runs))


def test_a_random_step_runs_as_a_loop(device):
    def noisy(x, v):
        return x + v * random.random(), x

    x, params = currents(device) / 8, {"recurrent": on_grid(SIZE, SIZE, device)}
    results = []
    with pytest.warns(RuntimeWarning, match="random"):
        scan_with_feedback(noisy, x, params)
    for run in (scan_with_feedback, loop_with_feedback):
        random.seed(1)
        results.append(run(noisy, x, params).spikes)
    assert torch.equal(*results)


def test_a_second_derivative_is_right_or_refused(device):
    layer, x = make(device), currents(device)
    (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(snncore.SnnError, match="no second derivative"):
        gradient.sum().backward()
    layer.backend = "reference"
    torch.autograd.grad(layer(x).sum(), x, create_graph=True)[0].sum().backward()
    assert layer.weight.grad.any()


def test_a_forward_that_would_be_skipped_is_refused(device):
    class Scaled(snncore.LIF):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(TypeError, match="forward of its own"):
        make(device, Scaled())


@pytest.fixture
def stepwise():
    selection.warn_once.cache_clear()
    return pytest.warns(RuntimeWarning, match="one step at a time.*put the hook on the Recurrent")


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_hooks_on_the_neuron_see_each_step(batch_first, is_compiled, device, stepwise):
    def hooked():
        neuron = snncore.PLIF(stateful=True, batch_first=batch_first).to(device)
        neuron.register_forward_pre_hook(lambda _, inputs: 1.5 * inputs[0])
        neuron.register_forward_hook(lambda _, inputs, spikes: spikes * keep)
        return neuron

    layer, neuron, x = make(device, hooked()), hooked(), currents(device)
    keep = torch.arange(layer.size, device=device) % 3 > 0
    spikes = [torch.zeros_like(x[0])]
    for current in x:
        spikes.append(neuron.forward_step(current + spikes[-1] @ layer.weight.T))
    expected, axis = torch.stack(spikes[1:]), int(batch_first)
    model = snncore.compile(nn.Sequential(layer)) if is_compiled else layer
    with stepwise:
        found = torch.cat([model(part.transpose(0, axis)) for part in x.split(3)], axis)
    assert torch.equal(found.transpose(0, axis), expected)
    assert expected.std() > 0
    torch.testing.assert_close(
        torch.autograd.grad(found.sum(), [x, layer.weight, layer.neuron.w]),
        torch.autograd.grad(expected.sum(), [x, layer.weight, neuron.w]),
    )
    assert snncore.explain(layer, x.transpose(0, axis)).path == "loop"


def test_a_hook_that_only_watches_changes_no_result(device, stepwise):
    layer, x, seen = make(device, snncore.PLIF()), currents(device), []
    lengths = torch.arange(x.shape[1]) % (len(x) + 1)
    padded = torch.where(
        torch.arange(len(x)).view(-1, 1, 1).to(x) < lengths[:, None].to(x), x, torch.nan
    )

    def results():
        spikes, state, traces = layer.scan(padded, record=["h"], lengths=lengths)
        loss = spikes.sum() + state["v"].sum() + traces["h"].sum()
        return (
            spikes,
            state,
            traces,
            torch.autograd.grad(loss, [x, *layer.parameters()], retain_graph=True),
        )

    expected = results()
    layer.neuron.register_forward_hook(lambda module, *_: seen.append(module))
    with stepwise:
        torch.testing.assert_close(results(), expected)
    assert seen == [layer.neuron] * len(x)


def scan(x=(4, 2, 3), weight=(3, 3), **options):
    weight = torch.zeros(weight) if isinstance(weight, tuple) else weight
    return snncore.scan(
        steps.integer, torch.zeros(x), {"decay": 1, "levels": 1}, recurrent=weight, **options
    )


LIF, NARROW = snncore.LIF(), snncore.Precision(storage=torch.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scan(weight=(3, 4)), r"shape \[3, 4\], but must have \[3, 3\].*\[4, 2, 3\]"),
        (lambda: scan(weight=(3,)), r"shape \[3\], but must have \[3, 3\]"),
        (lambda: scan(weight=torch.zeros(3, 3, device="meta")), r"\[3, 3\] is on meta.*\.to\("),
        (lambda: scan(weight=nn.Linear(3, 3)), "pass its weight"),
        (lambda: scan(weight=torch.zeros(3, 3).long()), "tensor of floats"),
        (lambda: scan(x=(4, 3)), r"\[4, 3\].*\[3, 3\].*unsqueeze"),
        (lambda: scan(into="v"), r"into names 'v', but the step's inputs are \['x'\]"),
        (lambda: scan(into=["x", "x"]), "each once"),
        (lambda: scan(into=0), "input's name"),
        (lambda: scan(weight=None, into="x"), "Pass recurrent="),
        (lambda: scan(weight=None, state={"feedback": 0}), "state names 'feedback'"),
        (lambda: scan(state={"feedback": torch.zeros(5)}), r"'feedback' has the shape \[5\]"),
        (lambda: scan(precision=NARROW), r"storage=float16.*\[4, 2, 3\].*\[3, 3\].*autocast"),
        (lambda: snncore.Recurrent(LIF, 3)(torch.zeros(4, 2, 5)), r"\[4, 2, 5\].*Linear\(5, 3\)"),
        (lambda: snncore.Recurrent(LIF, 3).forward_step(torch.zeros(3)), r"\[3\].*\[batch, 3\]"),
        (lambda: snncore.Recurrent(LIF, 3)([1.0]), "must be a tensor"),
        (lambda: snncore.Recurrent(LIF, 3, into="y"), "into names 'y'"),
        (lambda: snncore.Recurrent(LIF, 3, into=0), "input's name"),
        (lambda: snncore.Recurrent(LIF, 0), "at least 1"),
        (lambda: snncore.Recurrent(LIF, 3.0), "number of neurons"),
        (lambda: snncore.Recurrent(snncore.LIF, 3), r"such as snncore.LIF\(\)"),
        (lambda: snncore.Recurrent(snncore.Neuron(lambda x, feedback: (x, x)), 3), "Rename"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
