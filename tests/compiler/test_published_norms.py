"""BatchNorm over time and batch (tdBN) fuses with its neuron, however a model writes it."""

import pytest
import torch
from torch import nn

import snncore
from compiled_models import CHANNELS, Net, T, assert_trains_as_plain, conv, each, lif, norm
from snncore.compat.spikingjelly import layer

SURROGATE = snncore.surrogate.ATan()


def by_hand(x, axis):
    v, spikes = 0, []
    for t in range(x.shape[axis]):
        v = 0.5 * v + (x[:, t, ...] if axis == 1 else x[..., t])
        spikes.append(SURROGATE(v - 0.3))
        v = (1 - spikes[-1]) * v
    return torch.stack(spikes, axis)


def in_3d(n, x):
    y = each(n.conv, x).transpose(0, 1).contiguous().transpose(1, 2).contiguous()
    return n.bn(y).contiguous().transpose(1, 2).transpose(0, 1).contiguous()


def permuted(n, x):
    return n.lif(n.bn(each(n.conv, x).permute(1, 2, 0, 3, 4)).permute(2, 0, 1, 3, 4))


def batch_first(n, x):
    """As in TET."""
    x = x.transpose(0, 1)
    for module in (n.conv, n.bn):
        y = module(x.flatten(0, 1).contiguous())
        x = y.view([*x.shape[:2], *y.shape[1:]])
    return by_hand(x, 1)


def time_last(n, x):
    return by_hand(n.bn(n.conv(x.movedim(0, -1))), -1)


def in_time(kind=nn.BatchNorm3d, **others):
    return lambda: {"bn": norm(kind), **{name: make() for name, make in others.items()}}


STYLES = {
    "SpikingJelly": (
        lambda n, x: n.lif(n.bn(each(n.conv, x))),
        lambda: {"bn": layer.ThresholdDependentBatchNorm2d(1.0, 0.3, CHANNELS)},
    ),
    "permuted": (permuted, in_time()),
    "copied": (lambda n, x: n.lif(in_3d(n, x)), in_time()),
    "batch first": (batch_first, in_time(nn.BatchNorm2d)),
    "time last": (time_last, in_time(conv=lambda: nn.Conv3d(CHANNELS, CHANNELS, (1, 1, 1)))),
}


@pytest.mark.parametrize("name", STYLES)
def test_it_fuses_and_takes_the_bias(name, device):
    body, layers = STYLES[name]
    log = assert_trains_as_plain(Net(body, **{"conv": conv(), "lif": lif()} | layers()), device)
    assert log.fused == ["bn"], log.lines
    assert log.figure("biases left to BatchNorm") == 1


@pytest.mark.usefixtures("regions")
def test_a_learned_scale_for_each_step(device):
    """That is TEBN."""
    scale = nn.ParameterList([torch.rand(T, 1, 1, 1, 1) + 0.5])
    layers = {"conv": conv(), "bn": norm(nn.BatchNorm3d), "lif": lif(), "scale": scale}
    model = Net(lambda n, x: n.lif(in_3d(n, x) * n.scale[0]), **layers)
    log = assert_trains_as_plain(model, device)
    assert (log.figure("biases left to BatchNorm"), log.figure("operations joined")) == (1, 4)


def test_ahead_of_a_recurrent_layer(device):
    def body(n, x):
        return n.layer(n.bn(n.linear(x).permute(1, 2, 0)).permute(2, 0, 1))

    layers = {"linear": nn.Linear(5, 8), "bn": norm(nn.BatchNorm1d, 8)}
    model = Net(body, layer=snncore.Recurrent(lif(), 8), **layers)
    log = assert_trains_as_plain(model, device, torch.randn(T, 2, 5))
    assert log.figure("biases left to BatchNorm") == 1
    assert log.count("not fused: a recurrent kernel") == 1
