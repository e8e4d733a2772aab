"""Elementwise work joins a neuron, norms fuse with it, and Inductor compiles the rest."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from compiled_models import (
    CHANNELS,
    Net,
    T,
    assert_trains_as_plain,
    conv,
    each,
    lif,
    norm,
)

pytestmark = pytest.mark.usefixtures("regions", "channels_last")


def affine(layer):
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -1, 2)
    return layer


def block(body, **layers):
    """`body` lies between two convolutions."""

    def forward(net, x):
        return each(net.last, body(net, each(net.first, x)))

    return Net(forward, first=conv(), last=conv(), lif=lif(), other=lif(), **layers)


def weights(*shape):
    return nn.ParameterList([torch.rand(shape) + 0.5])


def by_hand(net, x):
    mean, variance = x.mean((2, 3, 4), keepdim=True), x.var((2, 3, 4), keepdim=True)
    return net.lif((x - mean) / (variance + 1e-5).sqrt() * net.w[0])


def gated(net, x):
    gate = net.gate(x.mean((3, 4))).sigmoid()
    return net.lif(x * gate[..., None, None])


def tokens(net, x):
    y = x.flatten(3).mT
    y = y + net.down(net.drop(net.other(net.inner(net.up(net.lif(net.outer(y)))))))
    return y.mT.reshape(x.shape)


def skip(net, x):
    spikes = net.lif(x)
    small = net.other(each(net.conv, each(nn.AvgPool2d(3, 2, 1), spikes)))
    return each(net.join, torch.cat([each(nn.Upsample(scale_factor=2), small), spikes], 2))


def pooled(net, x):
    y = each(nn.AvgPool2d((2, 1)), each(net.bn, x))
    y = torch.cat([y, each(nn.AvgPool2d(2), x).repeat(1, 1, 1, 1, 2)], dim=-2)
    return net.lif(each(nn.Upsample(size=(8, 4)), y) + each(nn.Upsample(scale_factor=(2, 1)), x))


MODELS = {
    "pools and upsampling": lambda: block(pooled, bn=norm()),
    "a bias": lambda: block(lambda net, x: net.lif(x)),
    "numbers": lambda: block(lambda net, x: 0.5 - net.lif(2 * x / 1.5 - 0.1) * 3),
    "a scale after BatchNorm": lambda: block(
        lambda net, x: net.lif(each(net.bn, x) * net.w[0]) / net.w[0],
        bn=norm(),
        w=weights(CHANNELS, 1, 1),
    ),
    "a scale for each step": lambda: block(
        lambda net, x: net.lif(each(net.bn, x) * net.w[0]), bn=norm(), w=weights(T, 1, 1, 1, 1)
    ),
    "a gate": lambda: block(gated, gate=nn.Linear(CHANNELS, CHANNELS)),
    "spikes times spikes": lambda: block(lambda net, x: net.lif(x) * net.other(x.sin())),
    "GroupNorm": lambda: block(
        lambda net, x: net.lif(each(net.norm, x)), norm=affine(nn.GroupNorm(2, CHANNELS))
    ),
    "InstanceNorm": lambda: block(
        lambda net, x: net.lif(each(net.norm, x)), norm=nn.InstanceNorm2d(CHANNELS)
    ),
    "RMSNorm": lambda: block(
        lambda net, x: net.lif(net.norm(x.movedim(2, -1)).movedim(-1, 2)),
        norm=affine(nn.RMSNorm(CHANNELS)),
    ),
    "a norm by hand": lambda: block(by_hand, w=weights(CHANNELS, 1, 1)),
    "LayerNorm and dropout": lambda: block(
        tokens,
        outer=affine(nn.LayerNorm(CHANNELS)),
        inner=affine(nn.LayerNorm(8)),
        up=nn.Linear(CHANNELS, 8),
        down=nn.Linear(8, CHANNELS),
        drop=nn.Dropout(0.25),
    ),
    "BatchNorm ahead of a convolution": lambda: block(
        lambda net, x: functional.gelu(each(net.bn, net.lif(x))), bn=norm()
    ),
    "a skip": lambda: block(skip, conv=conv(), join=conv(2 * CHANNELS)),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_equals_the_plain_model(device, name):
    torch.manual_seed(0)
    log = assert_trains_as_plain(MODELS[name](), device)
    print([line for line in log.lines if "keeps" in line])
