"""A layer's repeated call skips the binding, and must still notice every change."""

import copy

import pytest
import torch
from torch import nn

import snncore
from snncore.frontend import binding
from snncore.runtime import dispatch
from snncore.testing.oracle import assert_close, uniform

CHANGES = {
    "number": lambda layer: setattr(layer, "v_threshold", 0.4),
    "structure": lambda layer: layer.params.__setitem__("v_reset", None),
    "surrogate": lambda layer: setattr(layer, "surrogate", snncore.surrogate.Rect()),
    "its number": lambda layer: setattr(layer.surrogate, "alpha", 1.0),
    "tensor in place": lambda layer: layer.tau.data.mul_(0.6),
    "tensor's shape": lambda layer: setattr(layer.tau, "data", layer.tau.data[:1] * 0.6),
    "dtype": lambda layer: layer.half(),
    "frozen": lambda layer: layer.requires_grad_(False),
    "batch_first": lambda layer: setattr(layer, "batch_first", True),
    "stateful": lambda layer: setattr(layer, "stateful", True),
}


def two_steps(layer, x):
    spikes = layer(x) + 2 * layer(x)
    learned = [p for p in layer.parameters() if p.requires_grad]
    return spikes, *torch.autograd.grad(spikes.sum(), [x, *learned])


@pytest.fixture
def warm(kernel_backend, device):
    layer = snncore.LIF(nn.Parameter(torch.full((5,), 2.1)), v_reset=torch.full((5,), 0.1))
    x = uniform(4, 4, 5, device=device)
    layer.to(device)(x)
    return layer, x


def forbid_binding(monkeypatch):
    monkeypatch.delattr(binding, "bind")
    monkeypatch.delattr(dispatch, "bind")


def test_second_call_binds_nothing(warm, monkeypatch):
    layer, x = warm
    expected = layer.scan(x).spikes
    forbid_binding(monkeypatch)
    assert torch.equal(layer(x), expected)


def test_another_surrogate_or_a_new_number_binds_no_kernel_again(warm, monkeypatch):
    layer, x = warm
    expected = layer(x)
    monkeypatch.delattr(dispatch, "bind")
    with monkeypatch.context() as patch:
        patch.delattr(binding, "bind")
        snncore.surrogate.ATan().alpha = 3.0
        assert torch.equal(layer(x), expected)
    layer.v_threshold = 0.4
    assert layer(x).sum() > expected.sum()


def test_a_layer_and_scan_share_one_cache(warm, monkeypatch):
    layer, x = warm
    expected = layer.scan(x).spikes
    monkeypatch.delattr(dispatch, "bind")
    assert torch.equal(
        snncore.scan(layer._step, x, layer.params, {"v": layer.v_reset})[0], expected
    )


class Scaled(snncore.Surrogate):
    def __init__(self, inner):
        self.inner = inner

    def derivative(self, u):
        return 2 * self.inner.derivative(u)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_change_to_a_shared_inner_surrogate(quick_kernels, device, is_compiled):
    def change(x):
        inner.k = 5.0
        return x + 1

    inner, x = snncore.surrogate.LeakyKReLU(), torch.ones(1, 1, device=device, requires_grad=True)
    layers = [snncore.IF(surrogate=Scaled(inner)) for _ in range(2)]
    assert [torch.autograd.grad(layer(x), x)[0].item() for layer in layers] == [2, 2]
    (torch.compile(change, backend="eager") if is_compiled else change)(x)
    assert [torch.autograd.grad(layer(x), x)[0].item() for layer in layers] == [10, 10]


def test_none_comes_back_after_a_functional_call(quick_kernels, device):
    layer, x = snncore.IF(v_reset=None), torch.full((1, 1), 1.5, device=device)
    layer.register_forward_hook(lambda layer, inputs, _: layer.scan(*inputs).state["v"])
    for _ in range(2):
        assert torch.func.functional_call(layer, {"v_reset": -x[0] / 6}, x).item() == -0.25
        assert layer(x).item() == 0.5


GAIN = 1.5


def reads_a_global(x, v, w):
    return v + GAIN * x, 0.5 * w + x, 0.25 * v - x


def stepped(layer, x):
    layer.reset()
    return torch.cat([layer(current) for current in x.split(1)])


def passing_state(layer, x):
    first = layer.scan(x[:2], {"w": x[0]}, record="v")
    second = layer.scan(x[2:], dict(reversed(first.state.items())), record=["w", "v"])
    return first.traces["v"] + second.spikes * second.traces["w"] + second.state["v"]


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, snncore.Neuron.__call__),
        ({"batch_first": True}, snncore.Neuron.__call__),
        ({"stateful": True}, stepped),
        ({}, passing_state),
        ({"batch_first": True}, lambda layer, x: layer.scan(x, record=["w"]).traces["w"]),
    ],
)
def test_each_kind_of_call_is_bound_once(kernel_backend, device, monkeypatch, options, call):
    start = nn.Parameter(torch.rand(5, device=device))
    layer = snncore.Neuron(reads_a_global, initial={"w": start}, **options)

    def results():
        output = call(layer, x)
        return output, *torch.autograd.grad(output.sum(), [x, start], materialize_grads=True)

    x = uniform(4, 4, 5, device=device)
    with snncore.use_backend("reference"):
        expected = results()
    results()
    forbid_binding(monkeypatch)
    for got, wanted in zip(results(), expected, strict=True):
        assert_close(got, wanted)


def test_change_to_a_global_or_a_start_or_the_precision(device, monkeypatch):
    layer = snncore.Neuron(reads_a_global, initial={"v": torch.zeros(1)}).to(device)
    x = torch.full((1, 3), 1.01, device=device)
    layer(x)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert torch.equal(layer(x), 2 * x)
    layer.initial_v = torch.ones(3, device=device)
    assert torch.equal(layer(x), 2 * x + 1)
    layer.precision = snncore.Precision(torch.float8_e5m2)
    assert layer(x).unique().item() == 3


def test_stale_state_is_still_explained(kernel_backend, device):
    layer, x = snncore.LIF(stateful=True), uniform(3, 4, 5, device=device)
    stepped(layer, x[:, :1])
    stepped(layer, x)
    with pytest.raises(ValueError, match=r"snncore\.reset"):
        layer(x[:1, :1])


@pytest.mark.parametrize("change", CHANGES)
def test_change_to_the_layer(warm, change):
    layer, x = warm
    CHANGES[change](layer)
    fresh = copy.deepcopy(layer)
    fresh.backend = "reference"
    for got, wanted in zip(two_steps(layer, x), two_steps(fresh, x), strict=True):
        assert_close(got, wanted)


def test_change_around_the_layer(warm, monkeypatch):
    layer, x = warm
    with torch.no_grad():
        assert not layer(x).requires_grad
    swapped = torch.func.functional_call(layer, {"tau": torch.full_like(layer.tau, 1e9)}, x)
    assert not swapped.any()
    with snncore.use_backend("reference"):
        assert "Stack" in layer(x).grad_fn.name()
    for bad, error in [(x.long(), TypeError), (x.to_sparse(), TypeError), (x[..., :2], ValueError)]:
        with pytest.raises(error, match="must"):
            layer(bad)


def test_change_to_the_environment(monkeypatch):
    layer, x = snncore.LIF(), uniform(4, 5)
    assert "Scan" in layer(x).grad_fn.name()
    monkeypatch.setenv("SNN_BACKEND", "reference")
    assert "Stack" in layer(x).grad_fn.name()


def test_entry_of_a_broadcast_state_does_not_serve_a_stale_one(kernel_backend, device):
    layer, x = snncore.LIF(stateful=True), uniform(4, 3, 5, device=device).detach()
    layer.scan(x, {"v": torch.zeros(1, 5, device=device)})
    layer.reset()
    layer(x[:, :1].contiguous())
    with pytest.raises(ValueError, match=r"snncore\.reset"):
        layer(x)
