import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import snncore
from snncore.testing.oracle import (
    assert_close,
    assert_matches,
    fatigue,
    fatigue_params,
    loop,
    uniform,
)


def smooth(x, v):
    v = 0.5 * v + x * x * x
    return v, v


def test_gradient_crosses_calls(backend, device):
    def in_two_calls(step, x, params, state, record):
        first = snncore.scan(step, x[:3], params, state)
        second = snncore.scan(step, x[3:], params, first.state)
        return second._replace(spikes=torch.cat([first.spikes, second.spikes]))

    params = fatigue_params(5, device=device)
    assert_matches(fatigue, uniform(8, 5, device=device), params, run=in_two_calls)


def test_follows_grad_mode_and_not_train_mode(backend, device):
    layer, x = snncore.LIF().eval(), uniform(20, 5, device=device)
    assert layer(x).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            inferred = layer.train()(x)
        assert not inferred.requires_grad
        assert torch.equal(inferred, layer(x))


def test_second_derivative_is_right_or_raises(backend, device):
    x = uniform(3, 4, device=device)

    def penalty(run):
        (slope,) = torch.autograd.grad(run(smooth, x, {}).spikes.sum(), x, create_graph=True)
        return slope.square().sum() + x.sum()

    assert_close(penalty(snncore.scan), penalty(loop))
    if backend == "reference":
        assert_close(*(torch.autograd.grad(penalty(run), x)[0] for run in (snncore.scan, loop)))
    else:
        with pytest.raises(snncore.SnnError, match=r"second derivative.*reference"):
            penalty(snncore.scan).backward()


def test_input_changed_before_backward_raises(kernel_backend, device):
    x = uniform(3, 4, device=device) * 1
    spikes = snncore.LIF()(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spikes.sum().backward()


def test_spikes_may_be_changed_in_place(backend, device):
    x = uniform(3, 4, device=device)
    (plain,) = torch.autograd.grad(snncore.LIF()(x).sum(), x)
    (doubled,) = torch.autograd.grad(snncore.LIF()(x).mul_(2).sum(), x)
    assert torch.equal(doubled, 2 * plain)


def test_activation_checkpointing(backend, device):
    layer, x = snncore.LIF(backend=backend), uniform(20, 4, device=device)
    (recomputed,) = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sum(), x)
    assert torch.equal(recomputed, torch.autograd.grad(layer(x).sum(), x)[0])


def test_saved_tensors_may_come_back_in_another_layout(backend, device):
    x = uniform(3, 35, 4, device=device).transpose(0, 1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_matches(fatigue, x, fatigue_params(4, device=device))


@pytest.mark.parametrize("steps", [4, 16, 17, 100])
def test_lif_keeps_its_input_and_little_else(kernel_backend, device, steps):
    x, saved = uniform(steps, 64, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        snncore.LIF()(x)
    assert saved[0].data_ptr() == x.data_ptr()
    assert sum(tensor.nbytes for tensor in saved[1:]) / x.numel() <= 0.25


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(backend, device, dtype):
    linear, layer = torch.nn.Linear(4, 8).to(device), snncore.PLIF().to(device)
    with torch.autocast(device.type, dtype):
        x = 3 * linear(torch.rand(4, 3, 4, device=device))
        result = layer.scan(x, record=["v"])
    result.spikes.float().sum().backward()
    assert result.spikes.dtype == dtype
    assert layer.w.grad.dtype == result.state["v"].dtype == torch.float32
    assert_close(result.traces["v"], loop(layer._step, x, layer.params, record=["v"]).traces["v"])


def test_overflow_reaches_a_gradient_scaler(backend, device):
    x = uniform(4, 8, device=device, dtype=torch.float16)
    layer = snncore.IF(surrogate=snncore.surrogate.LeakyKReLU(100.0, 100.0))
    layer(x).backward(torch.full_like(x, 60000))
    assert not x.grad.isfinite().all()


@settings(max_examples=30)
@given(
    shapes=st.lists(
        st.sampled_from([(), (1,), (1, 1, 1), (5,), (3, 1), (1, 3, 1), (2, 1, 5), (2, 3, 5)]),
        min_size=3,
        max_size=3,
    ),
    step_shape=st.sampled_from([(2, 3, 5), (1, 2, 3, 5)]),
    last=st.booleans(),
)
def test_gradients_that_share_one_sum(device, shapes, step_shape, last):
    torch.manual_seed(0)
    decay, cost, v = (uniform(*shape, high=0.9, device=device) for shape in shapes)
    x = uniform(3, *step_shape, device=device)
    x = x.movedim(-2, -1).contiguous().movedim(-1, -2) if last else x
    with snncore.use_backend("triton"):
        assert_matches(fatigue, x, fatigue_params() | {"decay": decay, "cost": cost}, {"v": v})


@pytest.mark.parametrize("shape", [(), (5,)])
def test_editing_one_gradient_leaves_another_usable(kernel_backend, device, shape):
    decay, cost, weight = (uniform(*shape, high=0.9, device=device) for _ in range(3))
    params = fatigue_params() | {"decay": decay, "cost": cost}
    snncore.scan(fatigue, uniform(4, 3, 5, device=device), params).spikes.sum().backward()
    loss = (weight * decay.grad).sum()
    cost.grad.mul_(2)
    loss.backward()
    assert torch.equal(weight.grad, decay.grad)


def test_parameter_that_no_gradient_reaches(kernel_backend, device):
    def no_slope(x, v, *, threshold):
        s = (v + x >= threshold).to(x)
        return s, (v + x) * (1 - s)

    threshold = uniform(5, device=device)
    x = uniform(20, 3, 5, device=device).detach()
    snncore.scan(no_slope, x, {"threshold": threshold}).spikes.sum().backward()
    assert not threshold.grad.any()
