"""Unusual models, for which joined work and regions must still equal the plain model."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import snncore
from compiled_models import Net, assert_equal, conv, each, images, lif, loss_of, norm, pair, step
from snncore.ops import norm_statistics

pytestmark = pytest.mark.usefixtures("regions", "channels_last")


def model(body, **layers):
    usual = {"lif": lif(), "conv": conv(), "bn": norm(), "w": nn.ParameterList([torch.rand(4)])}
    return Net(body, **usual | layers)


def assert_as_plain(net, device, use, dtype=torch.float64):
    """`use(model, x)` returns what a user sees."""
    x = images().to(device, dtype)
    assert_equal(*(use(each, x.clone()) for each in pair(net, device, dtype)))


def gradients(net):
    return [parameter.grad for parameter in net.parameters()]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def statistic_with_no_grad(net, x):
    y = net.lif(x) @ x
    with torch.no_grad():
        largest = y.abs().amax(1, keepdim=True) + 1
    return each(net.conv, y) / largest


def rate_with_no_gradient(net, x):
    spikes = net.lif(x)
    return each(net.conv, spikes), (spikes > 0).double().mean()


def mask_changes_before_the_neuron(net, x):
    mask = x > 0
    y = x.detach().sin() * mask
    mask.logical_not_()
    return net.lif(y), x * 2


def mask_changes_after_the_neuron(net, x):
    mask = x > 0
    spikes = net.lif(x.detach().sin() * mask)
    mask.logical_not_()
    return spikes * net.w[0], x * 2


def running_mean_changes_before_the_neuron(net, x):
    y = x.sin() - net.bn.running_mean
    normalized = each(net.bn, x + 3)
    return net.lif(y), normalized


def cat_that_starts_empty(net, x):
    return torch.cat([x.new_empty(0), net.lif(x)]).sin()


@pytest.mark.parametrize(
    "body",
    [
        statistic_with_no_grad,
        rate_with_no_gradient,
        mask_changes_before_the_neuron,
        mask_changes_after_the_neuron,
        running_mean_changes_before_the_neuron,
        cat_that_starts_empty,
    ],
)
def test_a_step(device, body):
    assert_as_plain(model(body), device, step)


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: net.lif(net.norm(x)),
        lambda net, x: net.lif(each(net.bn, each(net.conv, x))),
    ],
    ids=["LayerNorm", "a bias ahead of a frozen BatchNorm"],
)
def test_first_call_under_a_checkpoint(device, body):
    """The checkpoint's hooks must not see the fakes that the passes compute with."""

    def use(net, x):
        loss_of(checkpoint(net, x, use_reentrant=False)).backward()
        return gradients(net)

    assert_as_plain(model(body, norm=nn.LayerNorm(4)).eval(), device, use)


@pytest.mark.parametrize(
    ("body", "is_tracked"),
    [
        (lambda net, x: net.lif((x * 2).flatten(2)).view(x.shape), False),
        (lambda net, x: each(net.conv, (x + 1).tanh().sin()) + net.lif(x.detach()), True),
        (lambda net, x: each(net.conv, net.lif(x)), True),
    ],
    ids=["a neuron behind a view", "a region", "a neuron"],
)
def test_the_input_may_change_after_forward(device, body, is_tracked):
    def use(net, add):
        x = given.clone().requires_grad_(is_tracked)
        total = x.clone()
        loss_of(add(total, net(total))).backward()
        return x.grad, gradients(net)

    learned, given = snncore.LIF(v_threshold=nn.Parameter(torch.tensor(0.3))), images().to(device)
    compiled, plain = pair(model(body, lif=learned), device)
    assert_equal(use(compiled, torch.Tensor.add_), use(plain, torch.add))


def test_a_scale_after_a_neuron_gives_its_state_no_gradient(device):
    def use(net, x):
        for _ in range(2):
            loss_of(net(x)).backward()
        return gradients(net)

    net = model(lambda net, x: net.lif(x) * net.w[0], lif=lif(stateful=True))
    assert_as_plain(net, device, use)


def test_the_gradient_of_a_returned_sum_in_place(device):
    def body(net, x):
        total = x.sin()
        total += x.cos()
        return total, total.tanh() * x, net.lif(x)

    def use(net, x):
        total, y, _ = net(x.requires_grad_())
        return torch.autograd.grad(loss_of(y), total)

    assert_as_plain(model(body), device, use)


def test_create_graph_reads_no_index_that_backward_has_dropped(device, monkeypatch):
    def body(net, x, index):
        return (x.flatten(0, 1)[index] + net.w[0]) * 2, net.lif(x)

    def use(net, x):
        y, _ = net(x, torch.tensor([2, 0, 1], device=device))
        with monkeypatch.context() as patch:  # New memory may hold anything.
            empty = torch.empty_strided
            patch.setattr(torch, "empty_strided", lambda *a, **k: empty(*a, **k).fill_(99))
            return torch.autograd.grad(loss_of(y), net.w[0], create_graph=True)

    assert_as_plain(model(body), device, use)


def test_upsampling_to_the_same_size_makes_a_copy(device):
    def body(net, x):
        y = net.lif(x).flatten(0, 1).sin()
        return functional.interpolate(y, (4, 4)), functional.interpolate(y, scale_factor=1)

    def use(net, x):
        first, second = net(x)
        first.zero_()
        return second

    assert_as_plain(model(body), device, use)


def test_an_infinite_bias(device):
    """It rules a class out."""
    head = nn.Linear(4, 4)
    head.bias.data[0] = -torch.inf
    net = model(lambda net, x: (net.head(net.lif(x)) + x).softmax(-1), head=head)
    assert_as_plain(net, device, step)


def test_statistics_whose_first_element_is_an_outlier():
    x = torch.randn(2, 4, 128, 128) / 100
    x[..., 0, 0] = 30
    _, invstd = norm_statistics.measure(x, (2, 3), None, 0.0, True)
    exact = x.double().var((2, 3), correction=0, keepdim=True).rsqrt()
    torch.testing.assert_close(invstd, exact.float(), rtol=1e-5, atol=0)


def test_a_cast_with_no_grad(device):
    def body(net, x):
        spikes = net.lif(x)
        with torch.no_grad():
            return spikes.half()

    def use(net, x):
        return net(x.requires_grad_()).requires_grad

    assert_as_plain(model(body), device, use, torch.float32)


def test_casts_around_a_neuron_with_any_batch(device):
    def use(net, x):
        return [net(given.half()) for given in (x, torch.cat([x, x], 1))]

    net = model(lambda net, x: net.lif(x.abs().float()).half().neg())
    assert_as_plain(net, device, use, torch.float32)
