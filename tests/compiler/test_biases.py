"""A bias ahead of BatchNorm leaves its product, and all that a user can see stays as it was."""

from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from compiled_models import (
    CHANNELS,
    Net,
    T,
    assert_equal,
    assert_trains_as_plain,
    conv,
    each,
    images,
    lif,
    logged,
    loss_of,
    norm,
    pair,
    slow,
    step,
)
from snncore import _torch
from snncore.ops.statistics import synchronized_after_bias
from torch_versions import LIFTS_LOOPS

pytestmark = pytest.mark.filterwarnings("ignore:no neuron of this")
LEFT = "biases left to BatchNorm"


def every_product(n, x):
    y = x.flatten(0, 1)
    y = n.bn_up(n.up(y)).tanh()
    y = n.bn_1d(n.conv_1d(y.flatten(2)).view_as(y)).tanh()
    y = n.bn_3d(n.conv_3d(y.unflatten(0, x.shape[:2]).movedim(0, 2))).tanh()
    y = n.linear(y.movedim(1, -1).flatten(1, 3))
    y = n.bn_linear(y.transpose(1, 2)).view_as(x.movedim(0, 2)).movedim(2, 0)
    return n.lif(y)


def products():
    return Net(
        every_product,
        up=nn.ConvTranspose2d(CHANNELS, CHANNELS, 3, padding=1),
        bn_up=norm(affine=False),
        conv_1d=nn.Conv1d(CHANNELS, CHANNELS, 1),
        bn_1d=norm(),
        conv_3d=nn.Conv3d(CHANNELS, CHANNELS, 1),
        bn_3d=norm(nn.BatchNorm3d),
        linear=nn.Linear(CHANNELS, CHANNELS),
        bn_linear=norm(nn.BatchNorm1d),
        lif=lif(),
    )


def test_every_product_in_training_eval_mode_and_inference(device):
    compiled, plain = pair(products(), device)
    x = images().to(device)
    with logged() as log:
        for is_training in (True, True, False):
            assert_equal(step(compiled.train(is_training), x), step(plain.train(is_training), x))
        with torch.inference_mode():
            assert_equal(compiled(x), plain(x))
    assert log.figure(LEFT) == 3 * 4
    assert log.fused == ["bn_linear"] * 3


def net(body):
    layers = {"conv": conv(), "conv2": conv(), "bn": norm(), "bn2": norm(momentum=0.3)}
    return Net(body, **layers, linear=nn.Linear(4, 4), lif=lif())


def shared_norm(n, x):
    x = each(n.bn, each(n.conv, x)).tanh()
    x = each(n.bn, x).tanh()
    return each(n.bn, each(n.conv2, x))


def by_step(n, x):
    vectors = (n.bn.running_mean, n.bn.running_var, n.bn.weight, n.bn.bias)
    return torch.stack([functional.batch_norm(n.conv(y), *vectors, True) for y in x])


def repeated(n, x):
    return n.lif(each(n.bn, each(n.conv, x[0].detach().repeat(3, 1, 1, 1, 1)))) * x


def read_mean(n, x):
    return each(n.bn, each(n.conv, x)) * n.bn.running_mean.clone()


def changed_bias(n, x):
    y = each(n.bn, each(n.conv, x))
    n.conv.bias.data.add_(1)
    return y


CASES = {
    "shared norm": (shared_norm, 2),
    "by step": (by_step, 1 if LIFTS_LOOPS else T),
    "repeated image": (repeated, 1),
    "second reader": (lambda n, x: each(n.bn, y := each(n.conv, x)) * y, 0),
    "returned": (lambda n, x: (each(n.bn, y := each(n.conv, x)), y), 0),
    "other axis": (lambda n, x: each(n.bn, n.linear(x)), 0),
    "mean read": (read_mean, 0),
    "bias changed": (changed_bias, 0),
}


@pytest.mark.usefixtures("channels_last")
@pytest.mark.parametrize("name", CASES)
def test_it_leaves_only_where_nothing_could_tell(name, device):
    body, count = CASES[name]
    assert assert_trains_as_plain(net(body), device).figure(LEFT) == count


@slow
@pytest.mark.parametrize("training", [True, False])
def test_a_norm_for_each_step(training, device):
    def body(n, x):
        return n.lif(torch.stack([n.norms[t](n.conv(x[t])) for t in range(len(x))]))

    model = Net(body, conv=conv(), norms=nn.ModuleList(norm() for _ in range(3)), lif=lif())
    assert assert_trains_as_plain(model.train(training), device).figure(LEFT) > 0


def test_the_zeros_are_each_parameters_own_and_none_stays_none(device):
    def body(n, x):
        return each(n.bn, each(n.conv, x)), each(n.bn2, each(n.conv2, x))

    model, _ = pair(net(body), device)
    first, second = model(images().to(device))
    loss_of(first).backward(retain_graph=True)
    assert model.conv2.bias.grad is None
    model.conv.bias.grad.add_(1)
    loss_of((first, second)).backward()
    assert model.conv.bias.grad.tolist() == [1] * CHANNELS
    assert model.conv2.bias.grad.tolist() == [0] * CHANNELS


def test_a_replay_shifts_the_running_means_and_counts(replays):
    compiled, plain = replays.pair(products())
    for seed in range(4):
        x = images()
        assert_equal(step(compiled, x, seed), step(plain, x, seed))
    assert replays.count


def test_one_process_of_a_group_gets_its_own_share_of_the_gradient(device, monkeypatch):
    """The other process is a stand-in, with fixed statistics and sums."""

    def all_gather(rows, own, group):
        rows[0].copy_(own)
        rows[1].copy_(torch.linspace(1, 9, len(own)))

    monkeypatch.setattr(distributed, "all_gather", all_gather)
    monkeypatch.setattr(distributed, "all_reduce", lambda sums, group: sums.add_(0.3))
    monkeypatch.setattr(_torch, "process_group", lambda name: SimpleNamespace(size=lambda: 2))
    x = images()[0].to(device).requires_grad_()
    bias = torch.randn(CHANNELS).to(x).requires_grad_()
    weight, results = torch.rand_like(bias), []
    for given, shift in ((x + bias[:, None, None], None), (x, bias)):
        running = torch.zeros_like(weight), torch.ones_like(weight)
        y = synchronized_after_bias(given, *running, weight, None, True, 0.1, 1e-5, "", shift)
        results.append((y, running, torch.autograd.grad(loss_of(y), (x, bias))))
    assert results[0][2][1].abs().min() > 1e-4
    assert_equal(*results)


def test_a_checkpoint_around_the_model_stops_before_its_end(device):
    def outer(n, x):
        return checkpoint(n.model, x, use_reentrant=False)

    inner = pair(net(lambda n, x: each(n.bn2, each(n.bn, each(n.conv, x)))), device)
    x = images()
    for models in (inner, [Net(outer, model=model) for model in inner]):
        assert_equal(*(step(model, x) for model in models))
