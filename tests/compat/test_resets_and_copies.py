"""`snncore.reset` and copies reach the state of every layer that has one."""

import copy
import pickle

import pytest
import snntorch
import torch
from torch import nn

import real_peers
import snncore
from snncore.compat.spikingjelly import layer, neuron

pytestmark = pytest.mark.usefixtures("quick_kernels")
sj = real_peers.fixture("sj", real_peers.ACTIVATION_BASED)


def container(layer, neuron):
    found = layer.LinearRecurrentContainer(neuron.IFNode(), 4, 4, step_mode="m")
    nn.init.constant_(found.rc.weight, 0.25)
    return found


STATEFUL = {
    "a container": lambda sj: container(layer, neuron),
    "a converted container": lambda sj: snncore.convert(container(sj.layer, sj.neuron)),
    "a converted cell": lambda sj: snncore.convert(snntorch.Synaptic(0.9, 0.9, init_hidden=True)),
}
UNCONVERTED = {
    "a node": lambda sj: sj.neuron.IFNode(step_mode="m"),
    "a filter": lambda sj: sj.layer.SynapseFilter(tau=3.0),
    "a cell": lambda sj: snntorch.Synaptic(0.9, 0.9, init_hidden=True),
}


def currents():
    return (0.7 * torch.rand(3, 3, 4)).requires_grad_()


@pytest.mark.parametrize("name", STATEFUL | UNCONVERTED)
def test_a_reset_returns_to_rest(name, sj):
    model, x = (STATEFUL | UNCONVERTED)[name](sj), currents()
    first = model(x)
    assert not torch.equal(model(x), first)
    snncore.reset(nn.Sequential(model))
    assert torch.equal(model(x), first)


def test_a_reset_draws_a_new_dropout_mask(sj):
    dropout, x = sj.layer.Dropout(0.5), torch.ones(4, 100)
    first = dropout(x)
    snncore.reset(dropout)
    assert not torch.equal(dropout(x), first)


@pytest.mark.parametrize("name", ["a container", "a converted container"])
def test_a_mask_resets_a_containers_feedback(name, sj):
    model, x, mask = STATEFUL[name](sj), currents(), torch.tensor([True, False, True])
    first = model(x)
    second = copy.deepcopy(model)(x)
    snncore.reset(model, mask)
    assert torch.equal(model(x), torch.where(mask[:, None], first, second))


@pytest.mark.parametrize("name", UNCONVERTED)
def test_a_mask_that_cannot_be_honoured_is_refused_and_resets_nothing(name, sj):
    model = nn.Sequential(snncore.LIF(stateful=True), UNCONVERTED[name](sj))
    snncore.reset(model, mask := torch.ones(3, dtype=torch.bool))
    model(currents())
    with pytest.raises(snncore.SnnError, match=r"only some samples.*neither a converted"):
        snncore.reset(model, mask)
    assert model[0].carried_state["v"].any()


def test_a_mask_is_refused_for_an_unconverted_state_with_no_axes(sj):
    node = sj.neuron.IFNode()
    node(torch.tensor(0.5))
    with pytest.raises(snncore.SnnError, match="only some samples"):
        snncore.reset(node, torch.ones(1, dtype=torch.bool))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("name", STATEFUL)
def test_a_copy_goes_on_detached(name, duplicate, sj):
    model, x = STATEFUL[name](sj), currents()
    if name == "a converted cell" and duplicate is not copy.deepcopy:
        model.spike_grad = snncore.surrogate.ATan(strict=True)  # snnTorch's is a local function.
    first = model(x)
    found = duplicate(model)(later := x.detach().requires_grad_())
    assert torch.equal(found, model(x))
    assert not torch.equal(found, first)
    assert torch.autograd.grad(found.sum(), [x, later], allow_unused=True)[0] is None


def test_a_copy_keeps_a_reset_of_some_samples():
    stream, x = snncore.LIF(stateful=True), currents()
    stream(x)
    stream.reset(torch.tensor([True, False, False]))
    assert torch.equal(copy.deepcopy(stream).scan(x).state["v"], stream.scan(x).state["v"])


@pytest.mark.parametrize("is_moved_first", [False, True])
def test_a_checkpoints_tensors_load_into_numbers(is_moved_first, device):
    saved = snncore.LIF(nn.Parameter(torch.tensor(3.0)), initial={"v": torch.full((4,), 0.2)})
    saved.v_threshold = torch.linspace(0.1, 0.4, 4)
    loaded, x = snncore.LIF(), currents().to(device)
    loaded(x)
    if is_moved_first:
        loaded.to(device).load_state_dict(saved.state_dict())
    else:
        loaded.load_state_dict(saved.state_dict())
        loaded.to(device)
    assert torch.equal(loaded(x), saved.to(device)(x))
    assert loaded.state_dict().keys() == saved.state_dict().keys()
    saved.v_threshold += 1
    assert loaded.v_threshold.max() < 1
