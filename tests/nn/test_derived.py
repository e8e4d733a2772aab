"""`scan` sees the present value of a tensor that torch computes in a hook."""

import copy

import pytest
import snntorch
import torch
from torch import nn
from torch.nn.utils import prune, spectral_norm, weight_norm

import snncore
from snncore.testing.oracle import uniform

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*weight_norm:FutureWarning"),
]
SIZE = 8


def lif():
    return snncore.LIF(v_threshold=nn.Parameter(torch.linspace(0.5, 1.5, SIZE)))


def pruned(module, name):
    return prune.l1_unstructured(module, name, 2)


LAYERS = {
    "a pruned constant": lambda: pruned(lif(), "v_threshold"),
    "a pruned weight": lambda: pruned(snncore.Recurrent(lif(), SIZE), "weight"),
    "a weight norm": lambda: weight_norm(snncore.Recurrent(lif(), SIZE)),
    "a spectral norm": lambda: spectral_norm(snncore.Recurrent(lif(), SIZE)).eval(),
}


def move(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(0.6).add_(0.1)


def trained(spikes, layer):
    return spikes, torch.autograd.grad(spikes.sum(), list(layer.parameters()))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_scan_follows_training_as_a_call_does(device, name, compiled):
    layer, x = LAYERS[name]().to(device), uniform(9, 3, SIZE, high=3, device=device)
    scan = torch.compile(layer.scan, backend="aot_eager") if compiled else layer.scan
    for _ in range(2):
        move(layer)
        torch.testing.assert_close(trained(scan(x).spikes, layer), trained(layer(x), layer))


def test_the_neuron_of_a_recurrent_layer_may_be_pruned(device):
    layer, x = snncore.Recurrent(lif(), SIZE).to(device), uniform(9, 3, SIZE, high=3, device=device)
    plain = copy.deepcopy(layer)
    mask = pruned(layer.neuron, "v_threshold").v_threshold_mask
    move(layer)
    move(plain)
    plain.neuron.v_threshold.detach().mul_(mask)
    assert torch.equal(layer(x), plain(x))


def test_a_converted_neuron(device):
    leaky = snntorch.Leaky(0.9, torch.linspace(0.5, 1.5, SIZE), learn_threshold=True).to(device)
    layer, x = pruned(snncore.convert(leaky), "threshold"), uniform(1, 3, SIZE, device=device)
    move(layer)
    assert torch.equal(layer.scan(x).spikes[0], layer(x[0], torch.zeros_like(x[0]))[0])
