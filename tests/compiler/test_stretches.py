"""Long sequences under `recompute=True`, which run a stretch of time at a time."""

import copy

import pytest
import snntorch
import torch
from causal_models import MODELS, linear, recurrent, stack
from torch import nn
from torch.nn import functional

import pairwise
import snncore
from compiled_models import assert_equal, lif, logged
from loop_styles import FIXED_STEPS, STYLES
from looping import SIZE, outcome, sequence
from saved_tensors import saved_bytes
from torch_versions import LIFTS_LOOPS

GROUPS = "in stretches"


QUICK = {"mean", "delays", "noise", "images", "lengths", "hidden spikes", "halves of time"}


def seeded_outcome(model, x, **options):
    torch.manual_seed(1)
    return outcome(model, x, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pairwise.marks(x in QUICK)) for x in MODELS]
)
@pytest.mark.thinned
def test_it_equals_the_plain_model(name, replays, short_stretches, regions):
    make, groups = MODELS[name]
    compiled, plain = replays.pair(make(), recompute=True)
    with logged() as log:
        for seed in range(3):
            x = sequence(replays.device, 7, seed)
            expected = seeded_outcome(plain, x)
            assert expected["gradients"][0].std() > 0
            assert_equal(seeded_outcome(compiled, x), expected)
    assert log.figure(GROUPS) == groups * log.graphs


def test_any_length_takes_three_captures(device, short_stretches):
    plain = MODELS["mean"][0]().to(device, torch.float64)
    compiled = snncore.compile(copy.deepcopy(plain), recompute=True)
    with logged() as log:
        for steps in (6, 9, 8, 2, 13, 3):
            x = sequence(device, steps)
            assert_equal(outcome(compiled, x), outcome(plain, x))
    assert (log.graphs, log.figure(GROUPS)) == (3, 2)


@pytest.mark.filterwarnings("ignore:no neuron of this WhileLoop")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pairwise.marks(x == "snntorch_recurrent")) for x in STYLES]
)
def test_a_lifted_loop_equals_the_plain_model(name, device, short_stretches, monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])
    compiled, plain = (STYLES[name]().to(device, torch.float64) for _ in range(2))
    snncore.compile(compiled, recompute=True)
    with logged() as log:
        found = outcome(compiled, *compiled.example(FIXED_STEPS))
    assert_equal(found, outcome(plain, *plain.example(FIXED_STEPS)))
    assert log.figure(GROUPS) or name != "snntorch_recurrent" or not LIFTS_LOOPS


@pytest.mark.parametrize("name", ["recurrent", pytest.param("delays", marks=pairwise.marks())])
def test_it_changes_no_bit_in_deterministic_mode(name, device, deterministic):
    plain, x, results = MODELS[name][0]().to(device), sequence(device, 259).float(), []
    for recompute in (True, False):
        model = snncore.compile(copy.deepcopy(plain), recompute=recompute)
        results.append(outcome(model, x, call=torch.autocast(device.type, torch.bfloat16)(model)))
    assert_equal(*results, 0)


def test_sixteen_bits_give_the_plain_gradients(device):
    """Each gradient is a sum over 18 stretches. Integrators have no spikes that could flip."""
    layers = [linear(), snncore.LeakyIntegrator(), linear(), snncore.LeakyIntegrator()]
    plain, x = stack(*layers).to(device), torch.rand(8192, 2, SIZE, device=device)
    results = []
    for model in (snncore.compile(copy.deepcopy(plain), recompute=True), plain):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(x).float().square().mean()
        results.append(torch.autograd.grad(loss, [*model.parameters()]))
    torch.testing.assert_close(*results, rtol=2**-6, atol=1e-4)


def test_what_is_kept_grows_as_the_square_root(device):
    def kept(steps, recompute):
        model = snncore.compile(copy.deepcopy(plain), recompute=recompute)
        x = torch.randn(steps, 8, 2, device=device)
        return saved_bytes(lambda: model(x)) - x.nbytes

    layers = [nn.Linear(2, 16), snncore.Recurrent(lif(), 16), nn.Linear(16, 16), lif()]
    plain = nn.Sequential(*layers).to(device)
    assert kept(4096, True) < 2.5 * kept(1024, True) < kept(1024, False) / 2


def test_changes_before_backward(device, short_stretches):
    threshold = nn.Parameter(torch.full((SIZE,), 0.3))
    plain = stack(snncore.LIF(v_threshold=threshold), linear(), recurrent()).to(device).double()
    compiled, x = snncore.compile(copy.deepcopy(plain), recompute=True), sequence(device)

    def gradients(model, change):
        loss = model(given := x.clone()).square().sum()
        with torch.no_grad():
            change(model.layers, given)
        return torch.autograd.grad(loss, [*model.parameters()])

    def allowed(layers, given):
        for tensor in (layers[0].v_threshold, layers[1].bias, given):
            tensor.add_(0.1)
        layers[1].weight.data.mul_(2)

    expected = gradients(plain, lambda *_: None)
    assert_equal(gradients(compiled, allowed), expected)
    for place in (1, 2):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(compiled, lambda layers, _, place=place: layers[place].weight.mul_(2))


@pytest.mark.parametrize("is_narrow", [False, True])
def test_the_input_may_change_where_the_plain_model_does_not_keep_it(
    is_narrow, device, short_stretches
):
    def gradients(change):
        with torch.autocast(device.type, torch.bfloat16, is_narrow):
            loss = model(x := sequence(device).float()).square().sum()
        change(x)
        return torch.autograd.grad(loss, [*model.parameters()])

    model = snncore.compile(stack(*[linear()] * is_narrow, recurrent()).to(device), recompute=True)
    expected = gradients(lambda x: None)
    assert_equal(gradients(lambda x: x.data.zero_()), expected, 0)
    assert_equal(gradients(lambda x: x.zero_()), expected, 0)


def test_a_returned_tensor_has_its_whole_gradient(device, short_stretches):
    def gradient(model):
        output, spikes = model(x)
        return torch.autograd.grad(functional.softplus(output).sum(), spikes)

    plain, x = MODELS["hidden spikes"][0]().to(device).double(), sequence(device)
    assert_equal(gradient(snncore.compile(copy.deepcopy(plain), recompute=True)), gradient(plain))


def test_with_a_monitor(device, short_stretches):
    def results(model):
        with snncore.monitor(model) as monitor:
            loss = model(x).mean() + sum(monitor.rates.values())
        return dict(monitor.rates), torch.autograd.grad(loss, [*model.parameters()])

    plain, x = MODELS["recurrent"][0]().to(device).double(), sequence(device)
    assert_equal(results(snncore.compile(copy.deepcopy(plain), recompute=True)), results(plain))
