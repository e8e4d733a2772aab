"""Each BatchNorm that can fuse does, each other says why not, and all train as they did."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import snncore
from compiled_models import (
    CHANNELS,
    Net,
    assert_equal,
    assert_trains_as_plain,
    conv,
    each,
    images,
    lif,
    logged,
    norm,
    pair,
    step,
)
from snncore.compat.spikingjelly import neuron


def net(body, **others):
    layers = {"conv": conv(), "bn": norm(), "lif": lif(), "conv2": conv(), "bn2": norm()}
    return Net(body, **layers | others)


def first(n, x):
    return each(n.bn, each(n.conv, x))


def second(n, x):
    return each(n.bn2, each(n.conv2, x))


def pooled(n, x):
    return each(lambda y: functional.max_pool2d(y, 3, 2, 1), first(n, x))


def tokens(n, x):
    T, B, C, H, W = x.shape
    return first(n, x).view(T, B, C, H * W).transpose(-1, -2).contiguous()


def shortcut_after(n, x):
    total = each(n.conv2, x) + first(n, x)
    return n.lif(total.flatten(3).transpose(2, 3)).sum(2), total.sin()


def shortcut_before(n, x):
    total = first(n, x) + second(n, x)
    rest = total.cos()
    return n.lif(total.flatten(3)).view_as(x) * rest


def in_place_sum(n, x):
    total = first(n, x)
    total += each(n.conv2, x)
    return n.lif(total)


def two_neurons(n, x):
    y = first(n, x)
    return n.lif(y), n.other(y.flatten(3))


def dropped_out(n, x):
    y = first(n, x)
    return n.lif(y) + functional.dropout(y, 0.5)


FUSED = {
    "views": (lambda n, x: n.lif(first(n, x)), ["bn"]),
    "transposes": (lambda n, x: n.lif(tokens(n, x)), ["bn"]),
    "pool": (lambda n, x: n.lif(pooled(n, x)), ["bn"]),
    "two pools": (lambda n, x: n.lif(each(nn.MaxPool2d(2), pooled(n, x))), ["bn"]),
    "after another": (lambda n, x: n.lif(each(n.bn2, first(n, x))), ["bn2"]),
    "sum": (lambda n, x: n.lif(x.sin() + first(n, x)), ["bn"]),
    "sum in place": (in_place_sum, ["bn"]),
    "sum of two": (lambda n, x: n.lif(first(n, x) + second(n, x)), ["bn", "bn2"]),
    "sum of pools": (
        lambda n, x: n.lif(pooled(n, x) + each(nn.MaxPool2d(2), second(n, x))),
        ["bn", "bn2"],
    ),
    "shortcut read later": (shortcut_after, ["bn"]),
    "shortcut read earlier": (shortcut_before, ["bn", "bn2"]),
    "second neuron": (two_neurons, ["bn"]),
    "second reader that draws": (dropped_out, ["bn"]),
}


@pytest.mark.usefixtures("channels_last")
@pytest.mark.parametrize("name", FUSED)
def test_it_fuses(name, device):
    body, fused = FUSED[name]
    log = assert_trains_as_plain(net(body, other=snncore.PLIF()), device)
    assert log.fused == fused
    assert log.graphs == 1


def changed_later(n, x):
    y = first(n, x)
    y[0] = 1
    return n.lif(y)


def changed_weight(n, x):
    y = first(n, x)
    n.bn.bias.data.mul_(0.5)
    return n.lif(y)


def changed_input(n, x):
    y = each(n.conv, x)
    spikes = n.lif(each(n.bn, y))
    y.data.mul_(2)
    return spikes


def without_grad(n, x):
    y = first(n, x)
    with torch.no_grad():
        spikes = n.lif(y)
    return spikes * y


def state_from_a_reader(n, x):
    y = first(n, x)
    return n.lif.scan(y, {"v": y.mean(0)}).spikes


UNFUSED = {
    "returned": (lambda n, x: (n.lif(y := first(n, x)), y), "kept, hooked, returned"),
    "changed": (changed_later, "changed in place"),
    "weight changed": (changed_weight, "changes between"),
    "input changed": (changed_input, "changed in place later"),
    "learned": (lambda n, x: (n.learned(y := first(n, x)), y.sin()), "a gradient of 0"),
    "mode changed": (without_grad, "changes between"),
    "flattened": (lambda n, x: n.lif(first(n, x).flatten(2)), "channels as one axis"),
    "channels as time": (lambda n, x: n.lif(first(n, x).transpose(0, 2)), "channels as one axis"),
    "no neuron": (lambda n, x: n.lif(first(n, x).tanh()), "no neuron takes"),
    "read before a sum": (lambda n, x: n.lif((y := first(n, x)) + y.sin()), "second reader"),
    "read twice": (lambda n, x: n.pair(y := first(n, x), y), "twice"),
    "read as a view": (
        lambda n, x: n.pair(y := first(n, x), y.transpose(3, 4)),
        "before the neuron can run",
    ),
    "read for a state": (state_from_a_reader, "before the neuron can run"),
}


@pytest.mark.parametrize("name", UNFUSED)
@pytest.mark.thinned
def test_it_says_why_not(name, device):
    body, reason = UNFUSED[name]
    log = assert_trains_as_plain(
        net(body, pair=NEURONS["two inputs"](), learned=snncore.PLIF()), device
    )
    assert not log.fused
    assert [line for line in log.lines if "'bn' is not fused" in line and reason in line]


def two_inputs(x, gain, v, *, surrogate):
    spikes = surrogate(v + x * gain - 0.3)
    return spikes, (v + x) * (1 - spikes)


NEURONS = {
    "learned": lambda: snncore.AdaptiveLIF(v_threshold=nn.Parameter(torch.full((4, 1, 1), 0.2))),
    "batch first": lambda: lif(batch_first=True),
    "stateful": lambda: lif(stateful=True),
    "node": lambda: neuron.MultiStepParametricLIFNode(v_threshold=0.3),
    "two inputs": lambda: snncore.Neuron(
        two_inputs, {"surrogate": snncore.surrogate.ATan()}, inputs=2
    ),
}


@pytest.mark.parametrize("name", NEURONS)
def test_any_neuron_takes_a_sum_and_a_shortcut(name, device):
    def body(n, x):
        total, identity = first(n, x) + second(n, x), x.sin()
        spikes = n.lif(total, x.cos()) if name == "two inputs" else n.lif(total)
        return (identity + spikes) * total

    assert assert_trains_as_plain(net(body, lif=NEURONS[name]()), device).fused == ["bn", "bn2"]


@pytest.mark.parametrize(
    "options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}]
)
def test_the_options_of_batch_norm(options, device):
    assert_trains_as_plain(net(shortcut_before, bn=norm(**options), bn2=norm(**options)), device)


def test_eval_mode_and_a_smaller_batch(device):
    compiled, plain = pair(net(shortcut_after), device)
    with logged() as log:
        for batch, is_training in [(4, True), (4, False), (3, True), (2, True), (5, True)]:
            x = images(batch)
            assert_equal(step(compiled.train(is_training), x), step(plain.train(is_training), x))
    assert log.fused == ["bn"] * 3


def test_sequences_with_lengths(device):
    def body(n, x):
        y = each(lambda y: functional.max_pool1d(n.bn(y), 2), x.flatten(3))
        return n.lif(y, lengths=torch.arange(1, 3, device=x.device))

    assert assert_trains_as_plain(net(body, bn=norm(nn.BatchNorm1d)), device).fused == ["bn"]


def test_a_norm_neuron(device):
    model = nn.Sequential(snncore.NormNeuron(norm(), lif()))
    assert assert_trains_as_plain(model, device).fused == ["0.norm"]


def test_a_backend_that_cannot_fuse_is_followed(device):
    compiled, plain = pair(net(shortcut_before), device)
    x = images()
    with logged() as log:
        assert_equal(step(compiled, x), step(plain, x))
        with snncore.use_backend("reference"):
            assert_equal(step(compiled, x), step(plain, x))
    assert log.fused == ["bn", "bn2"]
    assert log.count("the reference backend has no kernels") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernels_round_as_the_plain_layers(dtype, kernel_backend, device):
    """With statistics that are exact, every value of the forward pass is the same."""

    def body(n, x):
        total = each(n.bn, x.sin()) + each(n.bn2, x.cos())
        return n.lif(total) + x.abs(), total * 2

    layers = {name: nn.BatchNorm2d(CHANNELS, eps=3.0).eval() for name in ("bn", "bn2")}
    compiled, plain = pair(Net(body, lif=lif(), **layers), device, dtype)
    x = images()
    with logged() as log:
        found, expected = step(compiled, x), step(plain, x)
    assert all(map(torch.equal, found[0], expected[0]))
    assert_equal(found[2], expected[2], 8 * torch.finfo(dtype).eps)
    assert len(log.fused) == 2 * (kernel_backend == "triton" or dtype == torch.float32)
