"""torch.func and forward mode. The oracle is plain autograd, one sample or one output at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func, nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import snncore
from layer_zoo import LAYERS, SIZE, Lambda, network
from snncore import surrogate
from snncore.compat.spikingjelly import surrogate as theirs
from snncore.testing.oracle import fatigue, loop

pytestmark = pytest.mark.usefixtures("quick_kernels")
SURROGATES = [getattr(surrogate, name)() for name in surrogate.__all__] + [theirs.ATan()]


def draw(*shape, device="cpu"):
    return (2 * torch.rand(*shape, dtype=torch.float64) - 0.5).to(device)


def tangent_of(function, x, direction):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


def assert_transforms(function, x, oracle=None):
    expected = jacobian(oracle or function, x)
    assert expected.any()
    assert_close(func.jacrev(function)(x), expected)
    assert_close(func.jacfwd(function)(x), expected)
    direction = draw(*x.shape).to(x)
    assert_close(tangent_of(function, x, direction), torch.tensordot(expected, direction, x.dim()))
    both = torch.stack([x, direction])
    assert_close(func.vmap(function)(both), torch.stack([*map(oracle or function, both)]))


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(name, device):
    model = network(name).to(device, torch.float64)
    assert_transforms(model, draw(4, 2, SIZE, device=device))


@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_of_each_sample(name, device):
    model, x = network(name).to(device, torch.float64), draw(5, 3, SIZE, device=device)
    params = dict(model.named_parameters())

    def loss(params, sample):
        return func.functional_call(model, params, sample[:, None]).cumsum(0).square().sum()

    each = [torch.autograd.grad(loss(params, s), [*params.values()]) for s in x.unbind(1)]
    found = func.vmap(func.grad(loss), (None, 1))(params, x)
    assert_close([*found.values()], [*map(torch.stack, zip(*each, strict=True))])


@pytest.mark.parametrize("spike", SURROGATES, ids=lambda spike: type(spike).__name__)
def test_a_bare_surrogate(spike):
    assert_transforms(spike, draw(7))


@settings(max_examples=8)
@given(st.integers(1, 5), st.booleans(), st.integers(0, 99))
def test_parameters_states_and_traces_follow_the_step_itself(steps, is_per_neuron, seed):
    torch.manual_seed(seed)
    x = draw(steps, 2, 3)

    def through(scan):
        def results(values):
            decay = values[0] if is_per_neuron else values[0, 0]
            params = {"decay": decay, "cost": values[1], "surrogate": surrogate.ATan()}
            spikes, state, traces = scan(fatigue, x, params, {"v": values[2]}, record=["h"])
            return torch.cat([spikes, state["f"][None], traces["h"]])

        return results

    assert_transforms(through(snncore.scan), draw(3, 3), through(loop))


@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_second_derivatives(inner, outer):
    """torch itself gives 0 for jacfwd of jacfwd through an autograd.Function."""
    params, x = {"decay": 0.8, "cost": 0.2, "surrogate": surrogate.ATan()}, draw(3, 2)
    expected = hessian(lambda x: loop(fatigue, x, params).spikes.sum(), x)
    found = outer(inner(lambda x: snncore.scan(fatigue, x, params).spikes.sum()))(x)
    assert expected.any()
    assert_close(found, expected)


def test_padding_reaches_no_derivative_and_lengths_may_be_mapped():
    layer, lengths, x = snncore.PLIF().double(), torch.tensor([2, 4]), draw(4, 2, 3)
    x[2:, 0] = torch.nan

    def by_leak(w):
        return func.functional_call(layer, {"w": w}, x, {"lengths": lengths})

    assert_transforms(by_leak, draw(1))
    both = torch.stack([lengths, lengths - 1])
    found = func.vmap(lambda lengths: layer(x, lengths=lengths))(both)
    assert_close(found, torch.stack([layer(x, lengths=each) for each in both]))
    mapped = func.grad(lambda x: func.vmap(lambda x: layer(x, lengths=lengths))(x).sum())(x[None])
    assert_close(mapped[0], jacobian(lambda x: layer(x, lengths=lengths).sum(), x))


def test_a_sweep_over_a_constant_and_a_surrogate():
    x, values = draw(6, 2, 3), 1.5 + draw(4).abs()

    def slope(value):
        layer = snncore.LIF(value, surrogate=surrogate.ATan(value))
        return func.grad(lambda x: layer(x).sum())(x)

    def plain(value):
        layer = snncore.LIF(value, surrogate=surrogate.ATan(value))
        return jacobian(lambda x: layer(x).sum(), x)

    assert_close(func.vmap(slope)(values), torch.stack([*map(plain, values)]))


def test_a_precision_rounds_as_it_does_without_a_transform():
    formats = snncore.Precision(torch.bfloat16, torch.float16, torch.bfloat16)
    layer, x = snncore.LIF(precision=formats, backend="reference"), draw(4, 2, 3).float()
    assert torch.equal(func.jacrev(layer)(x), jacobian(layer, x))
    assert_close(func.jacfwd(layer)(x), jacobian(layer, x), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("speed_up", ["optimize", "compile", "torch.compile"])
@pytest.mark.thinned
def test_a_faster_model_gives_the_plain_derivatives(speed_up):
    plain = nn.Sequential(nn.Linear(SIZE, SIZE), snncore.PLIF(), LAYERS["Recurrent"]()).double()
    x = draw(3, 2, SIZE)
    expected = jacobian(plain, x)
    if speed_up == "torch.compile":
        torch.compiler.reset()
        compiled = torch.compile(func.jacrev(plain), backend="aot_eager")
        if torch.__version__ >= "2.13":
            assert_close(compiled(x), expected)
        else:  # There, any graph break makes the Jacobian zero.
            with pytest.raises(RuntimeError, match=r"Leave torch\.compile out"):
                compiled(x)
        return
    model = snncore.optimize(plain, x) if speed_up == "optimize" else snncore.compile(plain)
    assert_close([func.jacrev(model)(x), func.jacfwd(model)(x)], [expected] * 2)


@pytest.mark.parametrize("name", ["PLIF", "Recurrent"])
def test_an_exported_program_refuses_a_tangent_that_torch_would_drop(name):
    x = draw(3, 2, SIZE).float()
    program = torch.export.export(LAYERS[name](), (x,)).module()
    with pytest.raises(snncore.SnnError, match="Differentiate the model itself"):
        tangent_of(program, x, x)


def with_a_pool():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.MaxPool1d(2), snncore.PLIF(v_threshold=0.3))
    return snncore.compile(Lambda(lambda m, x: m[2](m[1](m[0](x))[None]), model))


BATCHED = LAYERS | {
    "NormNeuron": lambda: snncore.NormNeuron(nn.BatchNorm1d(SIZE), snncore.PLIF(v_threshold=0.3)),
    "a compiled pool": with_a_pool,
    "a compiled recurrent layer": lambda: snncore.compile(snncore.Recurrent(snncore.PLIF(), SIZE)),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_of_gradients(name, device):
    layer, x = BATCHED[name]().to(device, torch.float64), 2 * draw(2, 3, SIZE, device=device)
    y, leaves = layer(x.requires_grad_()), [x, *layer.parameters()]
    incoming = draw(3, *y.shape, device=device)

    def pull(gradient, **options):
        return torch.autograd.grad(y, leaves, gradient, retain_graph=True, **options)

    expected = [*map(torch.stack, zip(*map(pull, incoming), strict=True))]
    assert_close(pull(incoming, is_grads_batched=True), expected)
    assert_close(func.vmap(pull)(incoming), expected)


def test_a_vectorized_jacobian_has_no_second_derivative(device):
    layer, x = snncore.IF(), draw(3, 1, 2, device=device)
    assert_close(jacobian(layer, x, vectorize=True), jacobian(layer, x))
    with pytest.raises(snncore.SnnError, match="no second derivative"):
        jacobian(layer, x.requires_grad_(), vectorize=True, create_graph=True)
