import copy
import itertools
import pickle

import pytest
import snntorch
import torch
from snntorch import surrogate, utils
from torch import nn

import snncore
from real_peers import assert_same, currents, is_converted, with_gradients

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
# snnTorch's spikes, and so their gradients, are float32 whatever the input.
TOLERANCE = 1e-5
SIZE = 9


def cell(name, **defaults):
    return lambda **options: getattr(snntorch, name)(**{"beta": 0.8} | defaults | options)


KINDS = {
    "Leaky": (cell("Leaky"), ["mem"]),
    "Synaptic": (cell("Synaptic", alpha=0.4), ["syn", "mem"]),
}
OTHERS = {
    "Lapicque": (cell("Lapicque", threshold=0.3), ["mem"]),
    "Lapicque with R and C": (cell("Lapicque", beta=False, R=5, C=1e-3, time_step=2e-3), ["mem"]),
    "Alpha": (cell("Alpha", alpha=0.9, beta=0.5), ["syn_exc", "syn_inh", "mem"]),
    "RLeaky, one to one": (
        cell("RLeaky", all_to_all=False, V=torch.linspace(-1, 1, SIZE)),
        ["spk", "mem"],
    ),
    "RSynaptic, one to one": (
        cell("RSynaptic", alpha=0.4, all_to_all=False, V=-0.5),
        ["spk", "syn", "mem"],
    ),
    "RLeaky": (cell("RLeaky", linear_features=SIZE), ["spk", "mem"]),
    "RSynaptic": (cell("RSynaptic", alpha=0.4, linear_features=SIZE), ["spk", "syn", "mem"]),
}
ALL = KINDS | OTHERS


def stepped(node, x):
    """The spikes and each state, at every step. A recurrent cell's first state is its spikes."""
    states = node.reset_mem()
    states, history = states if isinstance(states, tuple) else (states,), []
    for current in x:
        outputs = node(current, *states)
        states = outputs[len(outputs) - len(states) :]
        history.append((outputs[0], *states))
    return [torch.stack(series) for series in zip(*history, strict=True)]


def assert_converts(real, x, names, tolerance=TOLERANCE):
    ours = snncore.convert(copy.deepcopy(real))
    assert list(ours.state_dict()) == list(real.state_dict())
    expected = with_gradients(stepped(real, x), [x, *real.parameters()])
    leaves = [x, *ours.parameters()]
    assert_same(with_gradients(stepped(ours, x), leaves), expected, tolerance)
    spikes, finals, traces = ours.scan(x, record=names)
    assert_same(with_gradients([spikes, *traces.values()], leaves), expected, tolerance)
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


def for_cell(kind, device, *shape):
    """snnTorch's Linear takes its spikes, which are float32."""
    return currents(
        *shape, SIZE, device=device, dtype=torch.float32 if kind[0] == "R" else torch.float64
    )


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("mechanism", ["subtract", "zero", "none"])
def test_each_other_cell(kind, mechanism, device):
    (make, names), x = OTHERS[kind], for_cell(kind, device, 6, 2)
    more = {"learn_threshold": True, "learn_beta": kind[0] != "L"}
    more |= {"reset_delay": False} if kind.startswith("RLeaky") else {}
    for options in ({}, more):
        real = make(reset_mechanism=mechanism, **options).to(x)
        assert_converts(real, x, names, 1e-4 if x.dtype == torch.float32 else TOLERANCE)


@pytest.mark.parametrize("kind", ["RLeaky", "RSynaptic"])
def test_all_to_all_runs_on_the_recurrent_kernels(kind, backend, device):
    (make, names), x = OTHERS[kind], for_cell(kind, device, 6, 2)
    real = make().to(device)
    real.graded_spikes_factor = nn.Parameter(torch.linspace(0, 1.5, SIZE, device=device))
    assert_converts(real, x, names, 1e-4)
    ours = snncore.convert(copy.deepcopy(real.eval().requires_grad_(False).apply(forget)))
    choice = snncore.explain(ours, x)
    assert (choice.backend, choice.path == "loop") == (backend, backend == "reference")
    whole, first = ours.scan(x), ours.scan(x[:2])
    torch.testing.assert_close(ours.scan(x[2:], first.state).spikes, whole.spikes[2:])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_16_bit_products_take_graded_spikes(is_compiled, backend, device):
    """All values are short binary fractions, so the spikes are those of float32."""
    real = OTHERS["RLeaky"][0](beta=0.5).to(device)
    real.graded_spikes_factor = nn.Parameter(torch.arange(SIZE, device=device) % 4 / 2)
    for parameter in real.recurrent.parameters():
        parameter.data.mul_(16).round_().div_(16)
    ours = snncore.convert(copy.deepcopy(real))
    x = for_cell("R", device, 6, 2).detach().mul(8).round().div(8).requires_grad_()

    def run(x):
        with torch.autocast(device.type, torch.bfloat16):
            return ours.scan(x.bfloat16()).spikes

    torch.compiler.reset()
    run = torch.compile(run, backend="snncore", fullgraph=True) if is_compiled else run
    spikes, *found = with_gradients([run(x)], [x, *ours.parameters()])
    wanted, *expected = with_gradients(stepped(real, x)[:1], [x, *real.parameters()])
    assert wanted.std() > 0
    assert torch.equal(spikes.float(), wanted)
    assert torch.equal(ours.spk, spikes[-1])
    for got, theirs in zip(found, expected, strict=True):
        assert (got - theirs).norm() < 2**-6 * theirs.norm()


def test_a_16_bit_scan_goes_on_with_float32_weights(device):
    ours = snncore.convert(OTHERS["RLeaky"][0]()).to(device)
    ours.recurrent.weight.data.mul_(16).round_().div_(16)
    x = for_cell("R", device, 6, 2).detach().mul(8).round().div(8).bfloat16()
    whole, first = ours.scan(x), ours.scan(x[:2])
    torch.testing.assert_close(ours.scan(x[2:], first.state).spikes, whole.spikes[2:])


def forget(module):
    getattr(module, "reset_mem", lambda: None)()
    vars(module).pop("reset", None)


def test_a_recurrent_cell_keeps_hidden_states_and_compiles(device):
    real = OTHERS["RLeaky"][0](init_hidden=True).to(device)
    ours, x = snncore.convert(copy.deepcopy(real)), for_cell("R", device, 6, 2)
    expected = with_gradients([torch.stack([*map(real, x)])], [x, *real.parameters()])

    def run(x):
        return torch.cat([ours.scan(x[:2]).spikes, ours(x[2])[None], ours.scan(x[3:]).spikes])

    torch.compiler.reset()
    for each in (run, torch.compile(run, backend="snncore", fullgraph=True)):
        utils.reset(nn.Sequential(ours, real)), snncore.reset(ours)
        assert_same(with_gradients([each(x)], [x, *ours.parameters()]), expected, 1e-4)


@pytest.mark.parametrize("reason", ["hook", r"\[T, batch, size\]"])
def test_a_recurrent_cell_loops_where_the_kernels_would_differ(reason):
    real, x = OTHERS["RLeaky"][0](), for_cell("R", "cpu", 6, *[2] * (reason == "hook"))
    ours = snncore.convert(copy.deepcopy(real))
    for node in (ours, real) if reason == "hook" else ():
        node.recurrent.register_forward_hook(lambda module, inputs, output: -3 * output)
    with pytest.warns(RuntimeWarning, match=f"Python loop.*{reason}"):
        assert_same([ours.scan(x).spikes], stepped(real, x)[:1])
    assert snncore.explain(ours, x).backend == "reference"


@pytest.mark.parametrize("kind", ALL)
def test_the_default_sigmoid_is_taken(kind):
    make, _ = ALL[kind]
    ours = snncore.convert(make(spike_grad=surrogate.sigmoid(), learn_threshold=True))
    x = (for_cell("R", "cpu", 6, 2).detach() - 8 * torch.rand(SIZE)).requires_grad_()
    assert torch.autograd.grad(ours.scan(x).spikes.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {"spike_grad": spike_grad}
        for spike_grad in (
            *(surrogate.atan(3.0), surrogate.fast_sigmoid(7), surrogate.sigmoid(5)),
            *(surrogate.straight_through_estimator(), surrogate.heaviside()),
            *(surrogate.triangular(0.5), surrogate.spike_rate_escape(2, 3), surrogate.SFS(4, -0.2)),
            *(surrogate.Heaviside.apply, surrogate.custom_surrogate(lambda u, g, s: g * u * s)),
        )
    ]
    + [{"surrogate_disable": True}],
)
def test_each_surrogate(options, device):
    real = snntorch.Leaky(0.75, **options).to(device)
    assert_converts(real, currents(6, 30, device=device), ["mem"])


def test_a_stochastic_surrogate_draws_in_the_kernel(device):
    real = snntorch.Leaky(0.75, spike_grad=surrogate.SSO(mean=0.3, variance=0.5)).to(device)
    ours, x = snncore.convert(copy.deepcopy(real)), currents(1, 40000, device=device)
    assert snncore.explain(ours, x).backend != "reference"
    spikes = ours.scan(x).spikes[0], real(x[0])[0]
    found, expected = (torch.autograd.grad(each.sum(), x)[0][0] for each in spikes)
    assert torch.equal(*spikes)
    assert torch.equal(found == 1, expected == 1)
    torch.testing.assert_close(found.sort().values, expected.sort().values, atol=0.02, rtol=0)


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


@pytest.mark.parametrize("kind", [k for k in ALL if "R and" not in k])
def test_checkpoints_load_both_ways(kind):
    real = ALL[kind][0](learn_beta=True, beta=0.3, threshold=0.6, surrogate_disable=True)
    ours = snncore.convert(ALL[kind][0](learn_beta=True, surrogate_disable=True))
    x = for_cell(kind, "cpu", 5, 3)
    ours.scan(x)
    ours.load_state_dict(real.state_dict(), strict=True)
    assert_same(stepped(ours, x), stepped(real, x), TOLERANCE)
    nn.init.constant_(ours.beta, 0.7)
    real.load_state_dict(ours.state_dict(), strict=True)
    ours.reset_mem()
    restored = pickle.loads(pickle.dumps(ours))
    assert (type(restored), is_converted(restored)) == (type(real), True)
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
        (lambda: OwnFire(0.9), "its own fire"),
        (lambda: snntorch.RLeaky(0.9, conv2d_channels=2, kernel_size=3), "nor an nn.Linear"),
        (lambda: OTHERS["RSynaptic"][0](reset_delay=False), "does not follow reset_delay"),
        (lambda: snntorch.SLSTM(2, 2), "only Leaky, Lapicque"),
    ],
)
def test_what_it_cannot_reproduce_stays(make, reason):
    net = nn.ModuleDict({"odd": make(), "plain": snntorch.Leaky(0.9)})
    with pytest.warns(RuntimeWarning, match=f"'odd'.*{reason}") as caught:
        snncore.convert(net)
    assert (is_converted(net["odd"]), len(caught)) == (False, 1)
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
