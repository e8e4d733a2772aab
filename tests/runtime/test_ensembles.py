"""Models that `vmap` stacks run on kernels. The oracle is each model alone, as a Python loop."""

import copy

import pytest
import torch
from causal_models import linear, noisy_neuron, recurrent
from torch import func, nn
from torch.testing import assert_close

import pairwise
import snncore
from looping import BATCH, SIZE, sequence
from snncore.runtime.bound_kernel import kernel_calls
from snncore.testing.recurrence import conductances

MEMBERS = 3


class Padded(nn.Sequential):
    def forward(self, x):
        lengths = (x[0, :, 0] > 0) * 2 + 2  # They differ between members.
        return self[1](self[0](x, lengths=lengths), lengths=lengths)


class TwoCurrents(snncore.Recurrent):
    def __init__(self):
        neuron = snncore.Neuron(conductances, {"surrogate": snncore.surrogate.ATan()}, inputs=3)
        super().__init__(neuron, SIZE, into=["inh", "exc"])

    def forward(self, x):
        state = {"feedback": x[0, 0].sigmoid(), "v": 0.2}
        inputs = x.abs(), torch.ones_like(x[:1]), x.flip(-1).abs()[:, :1] / 4
        spikes, final, traces = self.scan(inputs, state, record=["v"])
        return spikes + traces["v"] + final["feedback"]


def learned():
    tau, start = nn.Parameter(torch.full((SIZE,), 2.0)), nn.Parameter(torch.rand(SIZE) / 9)
    return snncore.LIF(tau, v_threshold=0.3, initial={"v": start})


LAYERS = {
    "learned": learned,
    "recurrent": lambda: recurrent(learned(), self_connections=False),
    "batch first": lambda: recurrent(snncore.PLIF(v_threshold=0.2, batch_first=True)),
    "lengths": lambda: Padded(recurrent(), snncore.PLIF(v_threshold=0.1)),
    "delays": lambda: nn.Sequential(
        recurrent(delay=snncore.Delay(SIZE, 2)), snncore.Delay(SIZE, 2)
    ),
    "two currents": TwoCurrents,
}


def ensemble(name, device):
    """The models, their stacked parameters, and the first one as a function of those."""
    models = [
        nn.Sequential(linear(), LAYERS[name]()).to(device, torch.float64) for _ in range(MEMBERS)
    ]
    with torch.no_grad():
        for parameter in nn.ModuleList(models).parameters():
            parameter.add_(0.1 * torch.rand_like(parameter))
    first = copy.deepcopy(models[0])
    return (
        models,
        func.stack_module_state(models)[0],
        lambda p, x: func.functional_call(first, p, x),
    )


def loss_of(y):
    return y.cumsum(0).square().sum()


def one_by_one(models, inputs):
    with snncore.use_backend("reference"):
        outputs = [model(x) for model, x in zip(models, inputs, strict=True)]
        found = [
            torch.autograd.grad(loss_of(y), [*m.parameters()])
            for m, y in zip(models, outputs, strict=True)
        ]
    assert all(y.std() > 0 for y in outputs)
    return torch.stack(outputs), [*map(torch.stack, zip(*found, strict=True))]


@pytest.mark.parametrize("name", LAYERS)
def test_each_member_has_its_own_results_and_gradients(name, device, quick_kernels):
    (models, stacked, run), x = ensemble(name, device), sequence(device, 19)
    outputs, gradients = one_by_one(models, [x] * MEMBERS)
    before, found = kernel_calls.count, func.vmap(run, (0, None))(stacked, x)
    assert 0 < kernel_calls.count - before < 2 * MEMBERS
    assert_close(found, outputs)
    assert_close([*torch.autograd.grad(sum(map(loss_of, found)), [*stacked.values()])], gradients)
    inside = func.vmap(func.grad(lambda p: loss_of(run(p, x))))(stacked)
    outside = func.grad(lambda p: func.vmap(lambda p: loss_of(run(p, x)))(p).sum())(stacked)
    assert_close([[*inside.values()], [*outside.values()]], [gradients] * 2)


@pytest.mark.parametrize("name", ["learned", pytest.param("recurrent", marks=pairwise.marks())])
def test_each_backend_with_an_input_for_each_member(name, kernel_backend, device):
    models, stacked, run = ensemble(name, device)
    inputs = torch.stack([sequence(device, 5, seed) for seed in range(MEMBERS)], 2)
    found = func.vmap(run, (0, 2))(stacked, inputs)
    gradients = torch.autograd.grad(sum(map(loss_of, found)), [*stacked.values()])
    assert_close((found, [*gradients]), one_by_one(models, inputs.unbind(2)))


@pytest.mark.parametrize("name", ["learned", "recurrent"])
def test_nested_maps_and_second_derivatives(name, device, quick_kernels):
    models, stacked, run = ensemble(name, device)
    inputs = torch.stack([sequence(device, 4, seed) for seed in range(2)])

    def results():
        y = func.vmap(func.vmap(run, (0, None)), (None, 0))(stacked, inputs)
        first = torch.autograd.grad(loss_of(y), [*stacked.values()], create_graph=True)
        own = func.vmap(func.grad(lambda p: loss_of(run(p, inputs[0]))))(stacked).values()
        penalty = sum(each.square().sum() for each in (*first, *own))
        return y, first, torch.autograd.grad(penalty, [*stacked.values()])

    found = results()
    assert_close(found[0][1], one_by_one(models, [inputs[1]] * MEMBERS)[0])
    with snncore.use_backend("reference"):
        assert_close(found, results())


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_members_draw_as_vmap_is_told(randomness, device, quick_kernels):
    layer, x = (
        recurrent(noisy_neuron()).to(device),
        torch.full((2, 30, BATCH, SIZE), 0.4).to(device),
    )
    first, second = func.vmap(layer, randomness=randomness)(x)
    assert first.any()
    assert torch.equal(first, second) == (randomness == "same")


def test_a_result_or_a_threshold_may_change_in_place(device, quick_kernels):
    x, thresholds = sequence(device).requires_grad_(), torch.tensor([0.2, 0.4]).to(sequence(device))

    def gradient(threshold, change):
        own = threshold.clone()
        y, pull = func.vjp(lambda x: snncore.LIF(v_threshold=own)(x).mul_(2), x)
        own.add_(change)
        return pull(torch.ones_like(y))[0]

    expected = [
        torch.autograd.grad(2 * snncore.LIF(v_threshold=v)(x).sum(), x)[0] for v in thresholds
    ]
    assert_close(func.vmap(gradient, (0, None))(thresholds, 1.0), torch.stack(expected))


@pytest.mark.parametrize("make", [learned, recurrent])
def test_members_may_lie_on_any_axis_and_in_inference_mode(make, device):
    layer = make().to(device, torch.float64)
    x = torch.stack([sequence(device, 4, seed) for seed in range(MEMBERS)], -1).requires_grad_()

    def loss(own):
        return layer(own).sum()

    alone = torch.stack([layer(own) for own in x.unbind(-1)])
    (expected,) = torch.autograd.grad(alone.sum(), x)
    mapped = func.vmap(lambda own: layer(own).view(-1), -1)(x)
    assert_close(mapped.view(alone.shape), alone)
    assert_close(torch.autograd.grad(mapped.sum(), x)[0], expected)
    with torch.inference_mode(torch.__version__ >= "2.13"):  # Before that, torch gives 0 there.
        assert_close(func.vmap(func.grad(loss), -1, -1)(x.clone()), expected)
