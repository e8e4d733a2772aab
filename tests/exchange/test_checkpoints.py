"""An imported network's state dict holds all its constants, and older ones still load."""

import nir
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snncore
from nir_graphs import DT, NEURONS, affine, chain, neuron, simulate

pytestmark = pytest.mark.usefixtures("quick_kernels", "float64")


def built(kind, is_shared):
    node = neuron(kind, 4)
    for array in vars(node).values():
        if is_shared and isinstance(array, np.ndarray):
            array[:] = array[0]
    return chain([4], affine(4, 4), node)


def imported(graph):
    return nn.Sequential(snncore.from_nir(graph, dt=DT))


@pytest.mark.parametrize("kind", NEURONS)
@pytest.mark.parametrize("shared", [(True, True), (True, False), (False, True)])
def test_it_loads_into_a_network_with_other_constants(kind, shared):
    saved, loaded, x = built(kind, shared[0]), imported(built(kind, shared[1])), torch.rand(9, 3, 4)
    before = loaded(x)
    loaded.load_state_dict(imported(saved).state_dict())
    assert_close(loaded(x), simulate(saved, x))
    assert not torch.equal(loaded(x), before)


@pytest.mark.parametrize(("saved", "loaded"), [(1.0, 2.0), (2.0, 1.0)])
def test_an_r_of_one_loads_like_any_other(saved, loaded):
    def leaky(r):
        return chain([4], nir.LI(np.full(4, 3 * DT), np.full(4, r), np.zeros(4)))

    network, x = imported(leaky(loaded)), torch.rand(9, 3, 4)
    network.load_state_dict(imported(leaky(saved)).state_dict())
    assert_close(network(x), simulate(leaky(saved), x))
    assert_close(torch.func.functional_call(network, network.state_dict(), x), network(x))


def test_other_neurons_are_refused():
    with pytest.raises(ValueError, match="other neurons"):
        imported(built("I", True)).load_state_dict(imported(built("LI", True)).state_dict())


@pytest.mark.parametrize("start", [None, 0.3])
def test_format_1_had_no_shared_constants_and_started_at_zero_unless_told(start):
    graph, x = built("LI", is_shared=True), torch.rand(9, 3, 4)
    if start:
        graph.nodes["n1"].metadata["snncore_initial_v"] = np.full(4, start)
    network = imported(graph)
    layers = network[0]
    expected = layers.n1.scan(layers.n0(x), {"v": start or 0.0}).spikes
    network.load_state_dict({key: value.detach() for key, value in network.named_parameters()})
    assert torch.equal(network(x), expected)


def test_a_part_of_a_state_dict_leaves_the_rest():
    graph, x = built("LI", is_shared=True), torch.rand(9, 3, 4)
    network = imported(graph)
    network.load_state_dict({"0.n0.bias": network[0].n0.bias}, strict=False)
    assert_close(network(x), simulate(graph, x))
    del (saved := network.state_dict())["0._extra_state"]
    with pytest.raises(RuntimeError, match=r"Missing key.*_extra_state"):
        network.load_state_dict(saved)


def test_a_newer_format_is_refused():
    network = snncore.from_nir(chain([1], nir.Scale(np.ones(1))), dt=DT)
    (saved := network.state_dict())._metadata[""]["version"] = 3
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        network.load_state_dict(saved)
