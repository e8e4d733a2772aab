"""Loops that break an assumption of lifting, and must still give the plain model's results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compiled_models import assert_equal, pair
from loop_styles import fire
from looping import BATCH, SIZE, STEPS, assert_loops_as_plain, net, outcome, sequence

pytestmark = pytest.mark.filterwarnings("ignore:no neuron of this")
BODIES = []


def corner(body):
    BODIES.append(pytest.param(body, id=body.__name__))
    return body


@corner
def complex_numbers(net, x):
    z, v = 0, 0
    for x_t in x:
        z = (0.9 + 0.1j) * z + net.fc(x_t)
        v = 0.9 * v + z.imag + torch.fft.fft(net.back(x_t)).abs()
    return v


@corner
def operators_on_bits(net, x):
    v, fired = torch.zeros_like(x[0]), torch.zeros_like(x[0], dtype=torch.bool)
    count = torch.zeros_like(x[0], dtype=torch.long)
    for x_t in x:
        v = torch.where((v > 0) & (v < 1) | fired, v, 0.0) + x_t
        fired |= v > 1
        count += (100 * x_t).long()
        count >>= 1
    return v, fired, count


@corner
def change_by_keyword(net, x):
    v = torch.zeros_like(x[0])
    for x_t in x:
        v += x_t.detach()
        torch.clamp_(input=v, max=0.1)
    return v


@corner
def previous_row(net, x):
    v = net.fc(x)
    for t in range(len(x)):
        if t > 0:
            v[t] = v[t] + 0.9 * v[t - 1]
    return v


@corner
def row_written_through_another_view(net, x):
    y, v = net.fc(x), x[0]
    earlier = y[:-1]
    for t in range(len(x)):
        if t > 0:
            y[t] = v = 0.9 * v + earlier[t - 1]
    return y


@corner
def change_through_data(net, x):
    for t in range(len(x)):
        if t == 0:
            threshold, v = torch.ones_like(x[0]), x[0] * 1
        else:
            v = 0.9 * v + x[t] - threshold
            threshold.data.mul_(0.5)
    return v


@corner
def record_without_gradient(net, x):
    v, record = 0, torch.zeros_like(x)
    for t in range(len(x)):
        v = 0.9 * v + net.fc(x[t])
        with torch.no_grad():
            record[t] = net.log[t] = v
    return v + record.sum(0), net.log * 1


@corner
def numpy_number(net, x):
    v, gain = 0, 1.0
    for x_t in x:
        gain = gain * np.exp(-0.1)
        v = 0.9 * v + x_t * gain
    return v


@corner
def attribute_of_a_tensor(net, x):
    v, holder = 0, x * 1
    holder.count = 0
    for x_t in x:
        holder.count += 1
        v = 0.9 * v + x_t * holder.count
    return v


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.2, 0.2)


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / x.abs().max()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean()


@corner
def clipped_gradient(net, x):
    v = 0
    for x_t in x:
        v = 0.9 * v + F.linear(x_t, Clipped.apply(4 * net.fc.weight))
    return v


@corner
def function_that_mixes_neurons(net, x):
    v = 0
    for x_t in x:
        v = 0.9 * v + Centred.apply(F.linear(x_t, Centred.apply(net.fc.weight)))
    return v


@corner
def infinite_slope_in_unused_steps(net, x):
    v, norms, x = 0, [], torch.cat([0 * x[:2], x[2:]])
    for t in range(len(x)):
        v = 0.9 * v + x[t]
        norm = v.pow(2).mean(1).sqrt()
        if t >= 2:
            norms.append(norm)
    return torch.stack(norms)


@corner
def infinite_slope_in_a_dropped_item(net, x):
    v, sizes = 0, []
    for x_t in torch.cat([0 * x[:1], x[1:]]):
        v = 0.9 * v + x_t
        sizes.append((v * v).sqrt())
    return torch.stack(sizes[1:])


@corner
def infinite_slope_after_the_last_step(net, x):
    v = torch.ones_like(x[0])
    for x_t in torch.cat([x[:-1].abs(), 0 * x[-1:] - 99]):
        v = net.back(v.sqrt()).abs() + x_t
    return v


@corner
def last_item_of_a_finished_list(net, x):
    v, kept = 0, []
    for t in range(len(x)):
        v = 0.9 * v + x[t]
        if t < 3:
            kept.append(v)
        else:
            v = v + kept[-1]
    return v


@corner
def last_item_as_the_state(net, x):
    voltages = [torch.zeros_like(x[0])]
    for x_t in x:
        voltages.append(0.5 * voltages[-1] + net.fc(x_t))
    return torch.stack(voltages)


@corner
def comparison_in_float32(net, x):
    v, tenths = 0, (0 * x + 0.1).float()
    for t in range(len(x)):
        v = 0.9 * v + (tenths[t] > 0.1) + x[t]
    return v


@corner
def scalar_compared_in_float32(net, x):
    v, tenths = 0, torch.full_like(x[0], 0.1, dtype=torch.float32)
    for x_t in x:
        v = 0.9 * v + (0 * x_t[0, 0] + 0.1 < tenths) + x_t
    return v


@corner
def product_assigned(net, x):
    v = x[0] * 1
    for x_t in x:
        v @= net.fc.weight
        v = v + x_t
    return v


@corner
def first_step_without_a_division(net, x):
    for t, x_t in enumerate(x.detach().relu()):
        v = x_t if t == 0 else v / x_t + x_t  # noqa: F821
    return v.isnan()


@corner
def large_integers(net, x):
    v = 0
    for x_t in x:
        v = v + torch.full_like(x_t, 2**53 + 1, dtype=torch.long) - 2**53 + (x_t > 0)
    return v


@corner
def branch_on_the_layout(net, x):
    v = x[0] * 1
    for t in range(len(x)):
        if t:
            v = (2 * v if v.is_contiguous() else 0.5 * v).t().contiguous().t()
    return v


@corner
def items_changed_later(net, x):
    v, outputs = 0, []
    for x_t in x:
        v = 0.9 * v + x_t
        outputs.append(2 * v)
    return torch.stack([F.relu(y, inplace=True) for y in outputs])


@corner
def stack_of_channels_last(net, x):
    v, outputs = 0, []
    for x_t in x:
        v = 0.9 * v + x_t.view(1, BATCH, 2, 2).contiguous(memory_format=torch.channels_last)
        outputs.append(v)
    return torch.stack(outputs).permute(0, 1, 3, 4, 2).view(-1, BATCH)


@corner
def attention(net, x):
    v = 0
    for x_t in x:
        v = 0.9 * v + net.attention(x_t, x_t, x_t, need_weights=False)[0]
    return fire(v)


@corner
def sequences_of_two_lengths(net, x):
    v = 0
    for now, later in zip(x, x[1:], strict=False):  # noqa: RUF007
        v = 0.9 * v + net.fc(later - now)
    return v


@pytest.mark.parametrize("body", BODIES)
def test_a_corner(body, device):
    model = net(body, attention=nn.MultiheadAttention(SIZE, 2))
    model.register_buffer("log", torch.zeros(STEPS, BATCH, SIZE))
    assert_loops_as_plain(model, device)


def test_each_step_draws_anew_from_a_constant(device):
    def body(net, x):
        return torch.stack([F.gumbel_softmax(net.fc.bias, 1.0, False) for _ in range(len(x))])

    drawn = pair(net(body), device)[0](sequence(device))
    assert len(drawn.unique(dim=0)) == STEPS


def test_returned_tensors_keep_their_identities(device):
    def body(net, x):
        v, outputs, same = 0, [], []
        for x_t in x:
            v = 0.9 * v + x_t
            outputs.append(2 * v)
            same.append(x)
            detached = v.detach()
        return outputs, outputs[-1], x_t, same, v, detached

    (compiled, plain), x = pair(net(body), device), sequence(device).requires_grad_()
    assert_equal(outcome(compiled, x), outcome(plain, x))
    outputs, last, row, same, v, detached = compiled(x)
    assert all(each is x for each in same)
    assert v.data_ptr() == detached.data_ptr()
    assert outputs[-1] is last
    assert row.data_ptr() == x[-1].data_ptr()
    assert not any(y.detach_().requires_grad for y in outputs)
