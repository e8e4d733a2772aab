"""Models that are causal in time, wholly or in part."""

import torch
from torch import nn
from torch.nn import functional

import snncore
from compiled_models import Net, each, lif, norm
from looping import BATCH, SIZE
from snncore.testing.noise import noisy


def recurrent(neuron=None, **options):
    return snncore.Recurrent(neuron or lif(), SIZE, **options)


def noisy_neuron():
    return snncore.Neuron(noisy, {"sigma": 0.3, "surrogate": snncore.surrogate.ATan()})


def linear():
    return nn.Linear(SIZE, SIZE)


def in_turn(body, *layers, **others):
    return Net(body, layers=nn.Sequential(*layers), **others)


def stack(*layers):
    return in_turn(lambda net, x: net.layers(x), *layers)


def images(net, x):
    y = each(net.convs, net.first(x).view(*x.shape[:2], 1, 2, 2))
    gate, value = net.second(y).flatten(2).chunk(2, -1)
    mixed = torch.cat([gate * value, value[..., None, :2].squeeze(2).softmax(-1)], 2)
    return net.third(net.norm(mixed)).sum((0, 2), keepdim=True), y.mean((3, 4))[-1]


def images_net():
    convs = nn.Sequential(nn.Conv2d(1, 8, 2, padding=1), norm(channels=8).eval(), nn.MaxPool2d(2))
    neurons = {"first": lif(), "second": snncore.PLIF(v_threshold=0.2), "third": lif()}
    return Net(images, convs=convs, norm=nn.LayerNorm(6), **neurons)


def with_lengths(net, x):
    lengths = (x[0, :, 0] > 0) * 3 + torch.arange(BATCH, device=x.device) * 2
    for layer in net.layers:
        x = layer(x, lengths=lengths)
    return x


def across_time(net, x):
    """The second layer needs the whole of the first one's output."""
    spikes = net.layers[0](x)
    return net.layers[1](x - spikes.mean(0)) + net.layers[2](x.flip(0))


def halves(net, x):
    first, second = torch.cat([x, x.flip(0)]).transpose(0, 1).chunk(2, axis=1)
    return net.layers(first) + second


def biased(net, x):
    return functional.linear(net.layers[0](x), net.layers[1].weight, x)


def strided(net, x):
    return net.layers(x)[:, 1:].as_strided((2, 3), (SIZE, 1)) * 2


def hidden_spikes(net, x):
    spikes = net.layers[0](x)
    return net.layers[1](spikes), spikes


# Each model, and the number of its causal groups of layers.
MODELS = {
    "recurrent": (lambda: stack(linear(), recurrent(), linear(), recurrent(snncore.PLIF())), 1),
    "stateful": (lambda: stack(recurrent(lif(stateful=True)), lif(stateful=True)), 1),
    "mean": (lambda: in_turn(lambda net, x: net.layers(x).mean(0), linear(), recurrent()), 1),
    "batch first": (
        lambda: in_turn(
            lambda net, x: net.layers(x.transpose(0, 1)),
            *(linear(), recurrent(lif(batch_first=True)), linear(), lif(batch_first=True)),
        ),
        1,
    ),
    "delays": (
        lambda: stack(
            snncore.DelayLinear(SIZE, SIZE, 3),
            recurrent(delay=snncore.Delay(SIZE, 3)),
            *(snncore.Delay(SIZE, 2), linear(), snncore.LeakyIntegrator()),
        ),
        1,
    ),
    "noise": (
        lambda: stack(
            *(linear(), nn.Dropout(0.25), noisy_neuron(), nn.Dropout(0.5)),
            recurrent(noisy_neuron(), delay=snncore.Filter(torch.ones(2))),
        ),
        1,
    ),
    "images": (images_net, 1),
    "lengths": (
        lambda: in_turn(
            with_lengths,
            recurrent(),
            snncore.PLIF(v_threshold=0.2),
            recurrent(delay=snncore.Delay(SIZE, 2)),
        ),
        1,
    ),
    "across time": (lambda: in_turn(across_time, recurrent(), recurrent(), recurrent()), 2),
    "BatchNorm": (
        lambda: in_turn(
            lambda net, x: net.layers[1](each(net.norm, net.layers[0](x))),
            *(recurrent(), recurrent()),
            norm=norm(nn.BatchNorm1d),
        ),
        2,
    ),
    "halves of time": (
        lambda: in_turn(halves, *(recurrent(lif(batch_first=True)) for _ in range(2))),
        1,
    ),
    "a bias for each step": (lambda: in_turn(biased, recurrent(), linear()), 1),
    "strides": (lambda: in_turn(strided, recurrent()), 1),
    "hidden spikes": (lambda: in_turn(hidden_spikes, recurrent(), recurrent()), 2),
}
