"""`stateless=True`: each call starts from rest, however it comes, or the model is refused."""

import copy
import inspect
import io

import pytest
import snntorch
import torch
from torch import nn

import real_peers
import snncore
from compiled_models import Net, assert_equal, logged
from snncore.compat.spikingjelly import functional, neuron

LOOP_OUTSIDE = "takes one time step.*stateless=False"
STILL_HELD = "Integrator still holds the v.*reset_net"
LAYERS = {
    "native": lambda: snncore.LIF(stateful=True),
    "node": neuron.MultiStepLIFNode,
    "recurrent": lambda: snncore.Recurrent(snncore.LIF(stateful=True), 6),
}


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS = {
    "forward": lambda model: model.forward,
    "a copy": copy.deepcopy,
    "a copy of a copy": lambda model: copy.deepcopy(copy.deepcopy(model)).forward,
    "a file": saved_and_loaded,
    "an average": torch.optim.swa_utils.AveragedModel,
    "a copy under torch.compile": lambda m: torch.compile(copy.deepcopy(m), backend="eager"),
}


@pytest.fixture
def x(device):
    return 5 * torch.rand(3, 2, 6, device=device)


@pytest.mark.parametrize("layer", LAYERS)
def test_every_way_to_call_it_starts_from_rest(layer, x):
    model = nn.Sequential(nn.Linear(6, 6), LAYERS[layer]()).to(x.device)
    nn.init.eye_(model[0].weight)
    expected = model(x)
    assert not torch.equal(model(x), expected)
    snncore.compile(model, stateless=True)(x)
    for way in WAYS.values():
        run = way(model)
        assert_equal([run(x), run(x)], [expected, expected])


def test_a_copy_stands_alone_and_can_be_made_stateful_again(x):
    model = snncore.compile(nn.Sequential(LAYERS["node"]()), stateless=True)
    first, other = model(x), copy.deepcopy(model)
    assert inspect.signature(other.forward) == inspect.signature(nn.Sequential().forward)
    other.append(nn.Threshold(2, 7))
    assert other(x).eq(7).all()
    assert_equal(model(x), first)
    for undo in (snncore.revert, snncore.compile):
        plain = undo(copy.deepcopy(model))
        assert torch.equal(plain(x), first)
        assert not torch.equal(plain(x), first)


def test_a_forward_that_a_tool_wraps_is_still_compiled(x):
    model = snncore.compile(nn.Sequential(LAYERS["node"]()), stateless=True)
    inner, expected = model.forward, model.forward(x)
    model.forward = lambda x: 2 * inner(x)
    with logged() as log:
        assert_equal([model(x), model(x)], [2 * expected] * 2)
    assert (log.graphs, log.figure("unread final states")) == (1, 1)


SINGLE_STEPS = {
    "a node": lambda: nn.Sequential(neuron.IFNode()),
    "forward_step": lambda: Net(lambda n, x: n.lif.forward_step(x), lif=snncore.IF(stateful=True)),
    "a cell": lambda: nn.Sequential(snntorch.Leaky(1.0, init_hidden=True)),
    "a node used twice": lambda: Net(lambda n, x: n.sn(n.sn(x) + x), sn=neuron.IFNode()),
    "a node in two blocks": lambda: nn.Sequential(*map(nn.Sequential, [neuron.IFNode()] * 2)),
    "a converted cell": lambda: snncore.convert(nn.Sequential(snntorch.Leaky(1.0))),
}


@pytest.mark.parametrize("name", SINGLE_STEPS)
def test_a_time_loop_outside_the_model_is_refused(name):
    model = snncore.compile(SINGLE_STEPS[name](), stateless=True)
    for run in (model, model, model.forward, copy.deepcopy(model)):
        with pytest.raises(snncore.SnnError, match=LOOP_OUTSIDE):
            run(torch.full((1, 1), 0.6))


def test_a_later_change_to_single_steps_is_refused(x):
    model = snncore.compile(nn.Sequential(neuron.IFNode(step_mode="m")), stateless=True)
    model(x)
    functional.set_step_mode(model, "s")
    with pytest.raises(snncore.SnnError, match=LOOP_OUTSIDE):
        model(x[0])


def test_a_single_step_with_its_state_passed_in_is_not_refused():
    model = Net(lambda n, x, mem: n.cell(x, mem), cell=snntorch.Leaky(1.0))
    model, mem, spikes = snncore.compile(model, stateless=True), torch.zeros(1), []
    for _ in range(3):
        spike, mem = model(torch.tensor([0.4]), mem)
        spikes.append(spike.item())
    assert spikes == [0, 0, 1]


def test_it_resets_the_layers_of_other_libraries(device):
    def two_steps(n, x):
        return torch.stack([n.cell(n.dropout(x)) for _ in range(2)])

    with real_peers.spikingjelly(real_peers.NEW, "activation_based") as library:
        dropout = library.layer.Dropout(0.5)
        model = Net(two_steps, dropout=dropout, cell=snntorch.Leaky(0.9, init_hidden=True))
        model = snncore.compile(model.to(device), stateless=True)
        masks = []
        for _ in range(3):
            assert not model(torch.full((64,), 0.2, device=device)).any()
            masks.append(dropout.mask)
        assert not torch.equal(*masks[1:])


class Integrator(nn.Module):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.v = 0.0

    def forward(self, x):
        self.v = self.v + x
        return self.v * 1


class SelfResetting(Integrator):
    def __init__(self, clear):
        super().__init__()
        self.clear = clear

    def forward(self, x):
        if torch.is_tensor(self.v):
            self.clear(self)
        return super().forward(x)


def test_a_state_that_only_the_users_reset_clears_never_leaks(x):
    model = snncore.compile(nn.Sequential(Integrator()), stateless=True)
    for _ in range(2):
        functional.reset_net(model)
        assert_equal(model(x), x)
    for run in (model, copy.deepcopy(model), saved_and_loaded(model)):
        with pytest.raises(snncore.SnnError, match=STILL_HELD):
            run(x)
    model[0].v.data.zero_()
    assert_equal(model(x), x)


def test_a_held_state_is_found_beside_a_cleared_one_and_after_a_pause(x):
    def body(n, x):
        return n.aux(n.main(x)) if n.training else n.main(x)

    model = Net(body, main=SelfResetting(Integrator.reset), aux=Integrator())
    assert_equal([snncore.compile(model, stateless=True)(x), model.eval()(x)], [x, x])
    with pytest.raises(snncore.SnnError, match=STILL_HELD):
        model.train()(x)


CLEARING = {
    "reset": Integrator.reset,
    "zeros_like": lambda layer: setattr(layer, "v", torch.zeros_like(layer.v)),
    "in place": lambda layer: layer.v.detach_().zero_(),
    "through data": lambda layer: layer.v.data.fill_(0),
}


@pytest.mark.parametrize("way", CLEARING)
def test_a_model_that_clears_its_own_state_is_compiled(way, x):
    model = snncore.compile(nn.Sequential(SelfResetting(CLEARING[way])), stateless=True)
    assert_equal([model(x), model(x)], [x, x])
    with logged() as log:
        assert_equal(model(x), x)
    assert log.graphs


def test_a_model_that_stops_clearing_its_state_goes_on_as_the_plain_one(x):
    model = snncore.compile(nn.Sequential(SelfResetting(Integrator.reset)), stateless=True)
    assert_equal([model(x), model(x)], [x, x])
    model[0].clear = lambda layer: None
    assert_equal(model(x), 2 * x)


def test_running_statistics_are_no_state(x):
    norm = type("Norm", (nn.BatchNorm1d,), {"reset": nn.BatchNorm1d.reset_parameters})(2)
    model = snncore.compile(nn.Sequential(norm).to(x.device), stateless=True)
    assert_equal(model(x), model(x))
