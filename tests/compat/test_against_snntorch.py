import copy
import itertools
import pickle

import pytest
import snntorch
import torch
from snntorch import surrogate, utils
from torch import nn

import snncore
from real_peers import assert_same, currents, with_gradients

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
# snnTorch's spikes, and so their gradients, are float32 whatever the input.
TOLERANCE = 1e-5
KINDS = {
    "Leaky": (lambda **o: snntorch.Leaky(**{"beta": 0.8} | o), ["mem"]),
    "Synaptic": (lambda **o: snntorch.Synaptic(**{"alpha": 0.4, "beta": 0.8} | o), ["syn", "mem"]),
}


@pytest.fixture(autouse=True)
def _own_instances(monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])


def stepped(node, x):
    """The spikes and each state, at every step."""
    states = node.reset_mem()
    states, history = states if isinstance(states, tuple) else (states,), []
    for current in x:
        spikes, *states = node(current, *states)
        history.append((spikes, *states))
    return [torch.stack(series) for series in zip(*history, strict=True)]


def assert_converts(real, x, names):
    ours = snncore.convert(copy.deepcopy(real))
    assert list(ours.state_dict()) == list(real.state_dict())
    expected = with_gradients(stepped(real, x), [x, *real.parameters()])
    leaves = [x, *ours.parameters()]
    assert_same(with_gradients(stepped(ours, x), leaves), expected, TOLERANCE)
    spikes, finals, traces = ours.scan(x, record=names)
    assert_same(with_gradients([spikes, *traces.values()], leaves), expected, TOLERANCE)
    assert all(torch.equal(finals[name], traces[name][-1]) for name in names)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mechanism", ["subtract", "zero", "none"])
def test_each_option(kind, mechanism, device):
    (make, names), x = KINDS[kind], currents(7, 2, 9, device=device)
    learned = {"beta": torch.linspace(0.2, 1.2, 9), "learn_beta": True, "learn_threshold": True}
    learned |= {"learn_alpha": True} if kind == "Synaptic" else {"graded_spikes_factor": 0.5}
    learned |= {"learn_graded_spikes_factor": True} if kind == "Leaky" else {}
    for reset_delay, options in itertools.product([True, False], [{"threshold": 1}, learned]):
        real = make(reset_mechanism=mechanism, reset_delay=reset_delay, **options)
        assert_converts(real.to(device, torch.float64), x, names)


@pytest.mark.parametrize(
    "options",
    [
        {"spike_grad": spike_grad}
        for spike_grad in (
            *(surrogate.atan(3.0), surrogate.fast_sigmoid(7), surrogate.sigmoid(5)),
            *(surrogate.straight_through_estimator(), surrogate.heaviside()),
            *(surrogate.triangular(0.5), surrogate.spike_rate_escape(2, 3), surrogate.SFS(4, -0.2)),
        )
    ]
    + [{"surrogate_disable": True}],
)
def test_each_surrogate(options, device):
    real = snntorch.Leaky(0.75, **options).to(device)
    assert_converts(real, currents(6, 30, device=device), ["mem"])


def test_it_fires_only_above_the_threshold(backend, device):
    ours = snncore.convert(snntorch.Leaky(0.5)).to(device)
    x = torch.tensor([[1.0, 1.5], [0.5, 1.25], [0.75, 0.75]], device=device)
    assert ours.scan(x).spikes.tolist() == [[0, 1], [0, 0], [1, 1]]


def test_hidden_states_in_a_sequential():
    def run(net, x):
        utils.reset(net)
        return [torch.stack(series) for series in zip(*map(net, x), strict=True)]

    def make():
        torch.manual_seed(0)
        last = snntorch.Synaptic(0.5, 0.8, init_hidden=True, output=True, learn_beta=True)
        first = snntorch.Leaky(0.9, threshold=0.5, init_hidden=True)
        return nn.Sequential(nn.Linear(5, 20), first, nn.Linear(20, 9), last)

    real, ours = make(), snncore.convert(make())
    for batch in (4, 4, 2):
        x = currents(9, batch, 5, dtype=torch.float32)
        results = (with_gradients(run(net, x), list(net.parameters())) for net in (ours, real))
        assert_same(*results, 1e-4)
    with pytest.raises(TypeError, match="init_hidden=True"):
        ours[1](x[0], x[0])
    snncore.reset(ours)
    assert not ours[1].mem.any()


@pytest.mark.parametrize("init_hidden", [True, False])
def test_where_a_scan_starts(init_hidden):
    node, x = snncore.convert(snntorch.Leaky(0.9, init_hidden=init_hidden)), currents(8, 20)
    whole = node.scan(x).spikes
    node.reset_mem()
    first = node.scan(x[:3])
    assert torch.equal(node.scan(x[3:]).spikes, whole[3:]) == init_hidden
    assert torch.equal(node.scan(x[3:], first.state).spikes, whole[3:])
    with pytest.raises(ValueError, match=r"names 'v'.*\['mem'\]"):
        node.scan(x, record=["v"])
    with pytest.raises(ValueError, match=r"state 'mem' has the shape \[3\]"):
        node.scan(x, {"mem": torch.zeros(3)})


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_load_both_ways(kind):
    real = KINDS[kind][0](learn_beta=True, beta=0.3, threshold=0.6, surrogate_disable=True)
    ours = snncore.convert(KINDS[kind][0](learn_beta=True, surrogate_disable=True))
    x = currents(5, 20)
    ours.scan(x)
    ours.load_state_dict(real.state_dict(), strict=True)
    assert_same(stepped(ours, x), stepped(real, x), TOLERANCE)
    nn.init.constant_(ours.beta, 0.9)
    real.load_state_dict(ours.state_dict(), strict=True)
    ours.reset_mem()
    restored = pickle.loads(pickle.dumps(ours))
    assert type(restored) is type(ours)
    assert_same(stepped(restored, x), stepped(real, x), TOLERANCE)


class OwnFire(snntorch.Leaky):
    def fire(self, mem):
        return super().fire(mem + 0.1)


@pytest.mark.filterwarnings("ignore:Inhibition")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: snntorch.Leaky(0.9, inhibition=True), "inhibition"),
        (lambda: snntorch.Leaky(0.9, state_quant=torch.round), "state_quant"),
        (lambda: snntorch.Leaky(0.9, spike_grad=surrogate.SSO()), "surrogate is not one of"),
        (lambda: snntorch.Leaky(0.9, spike_grad=surrogate.Heaviside.apply), "autograd.Function"),
        (lambda: OwnFire(0.9), "its own fire"),
        (lambda: snntorch.RLeaky(0.9, linear_features=3), "only Leaky, Synaptic"),
    ],
)
def test_what_it_cannot_reproduce_stays(make, reason):
    net = nn.ModuleDict({"odd": make(), "plain": snntorch.Leaky(0.9)})
    before = type(net["odd"])
    with pytest.warns(RuntimeWarning, match=f"'odd'.*{reason}") as caught:
        snncore.convert(net)
    assert (type(net["odd"]), len(caught)) == (before, 1)
    assert hasattr(net["plain"], "scan")


def test_a_checkpoint_brings_its_reset_mechanism():
    real, x = snntorch.Leaky(0.9, reset_delay=False), currents(6, 20, dtype=torch.float32)
    ours = snncore.convert(copy.deepcopy(real))
    for node in (ours, real):
        node.load_state_dict(snntorch.Leaky(0.9, reset_mechanism="zero").state_dict())
    assert_same(stepped(ours, x), stepped(real, x), TOLERANCE)


def test_a_later_setting_that_cannot_be_fused_is_followed():
    real, x = snntorch.Leaky(0.9), currents(6, 20, dtype=torch.float32)
    ours = snncore.convert(copy.deepcopy(real))
    ours.scan(x)
    ours.state_quant = real.state_quant = torch.round
    with pytest.warns(RuntimeWarning, match="Python loop.*state_quant"):
        assert_same(stepped(ours, x), stepped(real, x))
    assert torch.equal(ours.scan(x, record="mem").traces["mem"], stepped(real, x)[1])
