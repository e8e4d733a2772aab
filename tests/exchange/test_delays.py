"""Delays of whole steps go to NIR and back with the same timing, and imported ones stream."""

import copy
import io
import pickle

import nir
import numpy as np
import pytest
import snntorch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import snncore
from layer_zoo import Lambda
from nir_graphs import DT, affine, chain, graph, linear, neuron, simulate
from snncore import steps
from snncore.compat.spikingjelly import neuron as spikingjelly
from snncore.errors import NirError
from snncore.exchange import layers
from snncore.exchange.network import OPEN_NAMES

pytestmark = [
    pytest.mark.usefixtures("quick_kernels", "float64", "seeded"),
    pytest.mark.filterwarnings(
        "error::RuntimeWarning", "ignore:the cycle of .* one step at a time"
    ),
]
LAGS = [0, 1, 3, 2]
STRICT = snncore.surrogate.ATan(strict=True)
IF = {"v_threshold": 1.0, "v_reset": 0.0, "surrogate": STRICT, "detach_reset": False}


@pytest.fixture
def seeded():
    torch.manual_seed(0)


def currents(length=14, *shape):
    return 2 * torch.rand(length, 3, *shape or [4]) - 0.3


def with_delays(layer, values=LAGS):
    layer.delay.data[:] = torch.tensor(values)
    return layer


def delay(values=LAGS, **options):
    return with_delays(snncore.Delay(4, 3, **options), values)


def taps(gains=(1.0, 1.0, 1.0, 1.0)):
    return torch.eye(4)[:, LAGS] * torch.tensor(gains)


def synapses(**options):
    return with_delays(snncore.DelayLinear(4, 2, 5, **options), [[0, 2, 2, 9], [5, -1, 2, 0]])


def late(lags):
    return nir.Delay(np.array(lags) * DT)


def kinds(built):
    return sorted(type(node).__name__ for node in built.nodes.values())


def round_trip(model, x, *, batch_first=False):
    """Returns the graph and the imported network, which gives the model's output."""
    built = snncore.to_nir(model, x.transpose(0, int(batch_first)), dt=DT)
    nir.write(file := io.BytesIO(), built)
    network = snncore.from_nir(nir.read(file), dt=DT)  # With nir's own check of the shapes.
    expected = model(x.transpose(0, int(batch_first))).transpose(0, int(batch_first))
    assert expected.std() > 0
    assert_close(network(x), expected)
    return built, network


def refused(layer, message):
    model = nn.Sequential()
    model.add_module("faulty", layer)
    with pytest.raises(NirError, match=rf"'faulty[.\w]*' \(\w+\).*{message}"):
        snncore.to_nir(model, torch.zeros(5, 3, 4), dt=DT)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_delay_outside_its_range_counts_as_the_nearest_end(batch_first, stateful):
    layer = delay([-2.5, 1, torch.inf, 3.5], batch_first=batch_first, stateful=stateful)
    built, _ = round_trip(layer, currents(), batch_first=batch_first)
    assert kinds(built) == ["Delay", "Input", "Output"]
    assert built.nodes["delay"].delay.tolist() == [0, DT, 3 * DT, 3 * DT]


def test_a_filter_with_a_gain_is_a_delay_and_a_scale():
    assert "Scale" not in kinds(round_trip(snncore.Filter(taps()), currents())[0])
    built, _ = round_trip(snncore.Filter(taps([1, -2, 0.5, 0])), currents())
    assert built.nodes["delay"].delay.tolist() == [0, DT, 3 * DT, 0]
    assert built.nodes["scale"].scale.tolist() == [1, -2, 0.5, 0]


def test_delays_broadcast_as_in_the_layer():
    channels = with_delays(snncore.Delay((2, 1), 3), [[1], [3]])
    shared = snncore.Filter(torch.tensor([0.0, 0.0, 2.0]))
    built, _ = round_trip(nn.Sequential(channels, shared), currents(14, 2, 2))
    assert built.nodes["0"].delay.tolist() == [[DT, DT], [3 * DT, 3 * DT]]


def test_a_subclass_exports_its_own_taps():
    class Reversed(snncore.Delay):
        taps = property(lambda self: snncore.Delay.taps.fget(self).flip(0))

    built, _ = round_trip(with_delays(Reversed(4, 3)), currents())
    assert built.nodes["delay"].delay.tolist() == [(3 - lag) * DT for lag in LAGS]


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"batch_first": True}])
def test_delayed_synapses_have_a_branch_for_each_delay(options):
    layer = synapses(**options)
    built, _ = round_trip(nn.Sequential(layer), currents(), batch_first=layer.batch_first)
    products = ["Linear" if layer.bias is None else "Affine", "Linear", "Linear"]
    assert kinds(built) == sorted([*["Delay"] * 3, *products, "Input", "Output"])
    for count in (0, 2, 5):
        assert built.nodes[f"0.delay_{count}"].delay.tolist() == [count * DT] * 4
        assert (f"0.delay_{count}", f"0.linear_{count}") in built.edges


def test_delays_around_a_loop():
    def run(before, cell, after, x):
        snncore.reset(cell)
        return after(torch.stack([cell.forward_step(x_t) for x_t in before(x)]))

    round_trip(Lambda(run, delay(), snncore.IF(stateful=True), synapses()), currents())


FEEDBACK = {
    "delay": lambda: snncore.Recurrent(snncore.IF(), 4, delay=delay([-1, 1, 7, 2])),
    "gain": lambda: snncore.Recurrent(snncore.IF(), 4, delay=snncore.Filter(taps([2, -1, 3, 1]))),
    "batch first": lambda: snncore.Recurrent(
        snncore.IF(batch_first=True), 4, self_connections=False, delay=delay()
    ),
}


@pytest.mark.parametrize("name", FEEDBACK)
def test_delayed_feedback_is_a_cycle_with_a_delay_before_the_weight(name):
    layer = FEEDBACK[name]()
    built, network = round_trip(nn.Sequential(layer), currents(), batch_first=layer.batch_first)
    cycle = built.nodes["0"]
    assert {("neuron", "delay"), ("delay", "w_rec"), ("w_rec", "neuron")} < set(cycle.edges)
    assert cycle.nodes["delay"].delay.tolist() == [lag * DT for lag in LAGS]
    assert network.node_0_delay.steps.tolist() == LAGS


def test_a_pruned_delay_is_computed_anew():
    layer = FEEDBACK["delay"]()
    prune.identity(layer.delay, "delay")
    layer.delay.delay_orig.data.fill_(2)
    built, _ = round_trip(nn.Sequential(layer), currents())
    assert built.nodes["0"].nodes["delay"].delay.tolist() == [2 * DT] * 4


def scanning(step=steps.integrate_and_fire, params=IF, **options):
    return Lambda(lambda x: snncore.scan(step, x, params, **options).spikes)


def test_scan_with_taps():
    weight, x = torch.randn(4, 4), currents()
    options = [{}, {"recurrent": weight}, {"recurrent": weight, "taps": taps([1, 2, 1, 1])}]
    plain, fed, delayed = (round_trip(scanning(**each), x)[1](x) for each in options)
    assert not torch.equal(plain, fed)
    assert not torch.equal(fed, delayed)


def stepping(layer):
    return Lambda(lambda layer, x: torch.stack([layer.forward_step(x_t) for x_t in x]), layer)


def in_a_cycle(layer):
    return snncore.Recurrent(snncore.IF(), 4, delay=layer)


PLACES = {"alone": lambda layer: layer, "in a cycle": in_a_cycle}
BETWEEN_STEPS = {
    "fraction": (lambda: delay([0, 1, 1.25, 2]), r"1\.25 steps.*round its delays"),
    "nearly": (lambda: delay([0, 1, 2.0000001, 2]), r"2\.0000001 steps"),
    "width": (lambda: delay(width=0.5), r"width of 0\.5.*width to 0"),
    "nan": (lambda: delay([0, torch.nan, 1, 2]), "delay of nan"),
    "filter": (lambda: snncore.Filter(torch.tensor([0.75, 0.25])), r"\[0.75, 0.25\].*one tap"),
    "nan tap": (lambda: snncore.Filter(torch.tensor([0, torch.nan])), "tap of nan"),
    "samples": (lambda: snncore.Filter(torch.eye(3)[..., None]), "same for every sample"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", BETWEEN_STEPS)
def test_what_is_no_whole_delay_raises(name, place):
    make, message = BETWEEN_STEPS[name]
    refused(PLACES[place](make()), message)


OTHERS = {
    "synapse": (lambda: with_delays(synapses(), 1.5), r"1\.5 steps"),
    "wide synapse": (lambda: synapses(width=2), "width of 2"),
    "scan": (lambda: scanning(recurrent=torch.eye(4), taps=torch.ones(2)), "mix several"),
    "no weight": (lambda: scanning(taps=taps()), "no weight"),
    "history": (lambda: scanning(recurrent=torch.eye(4), state={"feedback": 1.0}), "feedback"),
    "scan's lengths": (lambda: scanning(lengths=torch.ones(3).long()), "lengths"),
    "scan's state": (
        lambda: Lambda(lambda x: snncore.scan(steps.integrate_and_fire, x, IF).state["v"] + x),
        "'s state",
    ),
    "lengths": (lambda: Lambda(lambda a, x: a(x, lengths=torch.ones(3)), delay()), "lengths"),
    "twice": (lambda: Lambda(lambda a, x: a(a(x)), delay(stateful=True)), "twice"),
    "carried": (
        lambda: Lambda(lambda a, x: a(x + a.carried_state.get("history", 0)), delay(stateful=True)),
        "'s state",
    ),
    "two times": (lambda: nn.Sequential(snncore.IF(), delay(batch_first=True)), "batch_first"),
    "step as time": (
        lambda: Lambda(lambda a, x: torch.stack([a(x_t) for x_t in x]), delay()),
        "outside the loop",
    ),
    "step": (lambda: stepping(delay(stateful=True)), "outside the loop"),
    "filter's step": (lambda: stepping(snncore.Filter(taps(), stateful=True)), "outside the loop"),
    "synapses' step": (lambda: stepping(synapses(stateful=True)), "outside the loop"),
    "cycle's step": (
        lambda: stepping(snncore.Recurrent(snncore.IF(stateful=True), 4, delay=delay())),
        "outside the loop",
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_uses_raise(name):
    refused(OTHERS[name][0](), OTHERS[name][1])


def test_a_hook_on_a_recurrent_layers_neuron_raises():
    layer = in_a_cycle(delay())
    layer.neuron.register_forward_hook(lambda module, inputs, spikes: 1 - spikes)
    refused(layer, "hook on its neuron")


def noisy(x, v):
    h = v + x + 1e-9 * torch.randn_like(v)
    return STRICT(h - 1), h * (1 - STRICT(h - 1))


class NoisySpike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        return (u + 1e-40 * torch.rand_like(u) > 0).to(u.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad


class NoisyNode(spikingjelly.IFNode):
    def neuronal_charge(self, x):
        self.v = self.v + x + torch.randn_like(x)


def looping(step):
    return Lambda(lambda step, x: torch.stack([step(x_t) for x_t in x]), step)


NOISY = {
    "neuron": lambda: snncore.Neuron(noisy),
    "surrogate": lambda: snncore.IF(surrogate=NoisySpike.apply),
    "recurrent": lambda: snncore.Recurrent(snncore.Neuron(noisy), 4, delay=delay()),
    "scan": lambda: scanning(noisy, {}),
    "forward_step": lambda: stepping(snncore.Neuron(noisy, stateful=True)),
    "input": lambda: Lambda(lambda x: x + torch.randn_like(x)),
    "own loop": lambda: looping(Lambda(lambda x: torch.bernoulli(x.sigmoid()))),
    "SpikingJelly": lambda: NoisyNode(step_mode="m"),
    "SpikingJelly's loop": lambda: looping(NoisyNode()),
    "snnTorch": lambda: Lambda(
        lambda cell, x: cell.scan(x).spikes,
        snncore.convert(snntorch.Leaky(0.5, spike_grad=NoisySpike.apply, reset_mechanism="zero")),
    ),
}


@pytest.mark.parametrize("name", NOISY)
def test_noise_raises(name):
    refused(NOISY[name](), "draws random numbers")


def forward_graph(lags=LAGS):
    return chain([4], late(lags), affine(4, 4), neuron("LIF", 4), late([2]), neuron("LI", 4))


def cycle_graph(lags=LAGS, feedback=affine, shape=(4,)):
    nodes = {"w": feedback(4, 4), "a": neuron("LIF", *shape), "d": late(lags)}
    return graph(shape, "input a output, a d w a", **nodes)


def two_cycles():
    """The second has no neuron, and the first has two delayed edges."""
    nodes = {"w": affine(4, 4), "a": neuron("LIF", 4), "b": neuron("CubaLIF", 4)}
    nodes |= {"leak": nir.Scale(np.full(4, 0.5)), "d": late(LAGS)}
    return graph([4], "input a b leak d output, b w a, a a, d leak", **nodes)


def streaming(network, is_on=True):
    for layer in network.modules():
        if isinstance(layer, snncore.Neuron):
            layer.stateful = is_on
    return network


def in_chunks(network, x, sizes=(1, 2, 6, 1, 4)):
    return torch.cat([network(chunk) for chunk in x.split(sizes)])


GRAPHS = pytest.mark.parametrize("make", [forward_graph, cycle_graph, two_cycles])


@GRAPHS
def test_delays_stream_for_as_long_as_the_neurons_do(make):
    built, x = make(), currents()
    network = snncore.from_nir(built, dt=DT)
    whole = network(x)
    assert whole.std() > 0
    assert_close(whole, simulate(built, x))
    assert torch.equal(in_chunks(streaming(network), x), whole)
    assert_close(snncore.from_nir(snncore.to_nir(network, x, dt=DT), dt=DT)(x), whole)
    assert not torch.equal(network(x), whole)
    snncore.reset(network)
    assert torch.equal(network(x), whole)
    assert torch.equal(streaming(network, False)(x), whole)


@GRAPHS
def test_a_mask_resets_only_its_samples_and_a_copy_goes_on(make):
    built, x = make(), currents()
    network = streaming(snncore.from_nir(built, dt=DT))
    network(x[:7])
    snncore.reset(network, torch.tensor([False, True, False]))
    expected = simulate(built, x)[7:]
    expected[:, 1] = simulate(built, x[7:])[:, 1]
    for each in (copy.deepcopy(network), pickle.loads(pickle.dumps(network)), network):
        assert_close(each(x[7:]), expected)


@GRAPHS
def test_gradients_cross_chunks_until_detach(make):
    network, x = snncore.from_nir(make(), dt=DT), currents().requires_grad_()
    whole = network(x)
    (expected,) = torch.autograd.grad(whole[7:].sum(), x)
    assert expected[:7].any()
    streaming(network)(x[:7])
    assert_close(torch.autograd.grad(network(x[7:]).sum(), x)[0], expected)
    snncore.reset(network)
    network(x[:7])
    network.detach()
    rest = network(x[7:])
    assert torch.equal(rest, whole[7:])
    expected[:7] = 0
    assert_close(torch.autograd.grad(rest.sum(), x)[0], expected)


@GRAPHS
def test_chunks_give_the_gradients_of_the_whole_sequence(make):
    network, x = snncore.from_nir(make(), dt=DT), currents().requires_grad_()
    sources = [x, *network.parameters()]
    expected = torch.autograd.grad(network(x).square().sum(), sources)
    chunks = in_chunks(streaming(network), x)
    assert_close(torch.autograd.grad(chunks.square().sum(), sources), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_long_delays_stream_with_no_neuron(dtype):
    network = snncore.from_nir(chain([4], late([0, 256, 300, 1e15])), dt=DT)
    x = torch.randint(1, 99, (420, 2, 4)).to(dtype)
    expected = torch.zeros_like(x)
    for at, lag in enumerate([0, 256, 300]):
        expected[lag:, :, at] = x[: len(x) - lag, :, at]
    assert_close(network(x), expected, rtol=0, atol=0)
    network.n0.stateful = True
    assert torch.equal(in_chunks(network, x, (1, 9, 280, 3, 127)), expected)


def test_a_delay_carries_only_what_it_needs():
    network = streaming(snncore.from_nir(forward_graph(), dt=DT))
    network(x := currents())
    assert torch.equal(network.n0.carried_state["history"], x[-3:].movedim(0, -1))


def test_a_stream_compiles_as_one_graph():
    nodes = {"early": late([1]), "w": affine(4, 4), "a": neuron("LIF", 4), "d": late(LAGS)}
    built, x = graph([4], "input early a output, a d w a", **nodes), currents(8)
    network = streaming(snncore.from_nir(built, dt=DT))
    with torch.no_grad():
        compiled = torch.compile(network, backend="eager", fullgraph=True)
        assert_close(in_chunks(compiled, x, 4), simulate(built, x))


@pytest.mark.parametrize("feedback", [affine, linear])
@pytest.mark.parametrize("lags", [LAGS, [0], [2], [255], [1, 256, 0, 2]])
def test_a_cycle_with_a_delay_runs_step_by_step(lags, feedback):
    built, x, state = cycle_graph(lags, feedback), currents(), torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="one step at a time"):
        network = snncore.from_nir(built, dt=DT)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(list(network.parameters())) == 1 + (feedback is affine)
    assert_close(whole := network(x), simulate(built, x))
    assert torch.equal(in_chunks(streaming(network), x), whole)


def test_a_cycle_with_no_neuron_streams_through_a_long_delay():
    built = graph([4], "input d output, d d", d=late([0, 3, 256, 270]))
    network, x = snncore.from_nir(built, dt=DT), currents(290)
    assert_close(whole := network(x), simulate(built, x))
    network.d.stateful = True
    assert torch.equal(in_chunks(network, x, 100), whole)


def test_each_node_of_a_cycle_can_be_changed_or_replaced():
    built, x = cycle_graph(), currents()
    network = copy.deepcopy(snncore.from_nir(built, dt=DT))
    network.w.weight = nn.Parameter(2 * network.w.weight)
    network.a.v_threshold = nn.Parameter(network.a.v_threshold / 2)
    built.nodes["w"].weight *= 2
    built.nodes["a"].v_threshold /= 2
    assert_close(output := network(x), simulate(built, x))
    output.sum().backward()
    assert network.a.params["v_threshold"].grad.any()
    with network.w.register_forward_hook(lambda module, inputs, y: 0 * y):
        assert torch.equal(network(x), network.a(x))
    other = snncore.from_nir(built := cycle_graph([2]), dt=DT)
    network.w, network.a, network.d = other.w, other.a, other.d
    assert_close(network(x), simulate(built, x))


def test_a_stream_takes_single_steps_and_keeps_its_batch():
    network, x = snncore.from_nir(two_cycles(), dt=DT), currents()
    whole = network(x)
    streaming(network)(x)
    assert network.carried_state.keys() == {"a", "b", "d"}
    with pytest.raises(ValueError, match=r"batch of 3.*one of 1.*reset"):
        network(x[:, :1])
    network.reset()
    assert torch.equal(torch.stack([network.forward_step(x_t) for x_t in x]), whole)
    with pytest.raises(snncore.SnnError, match="neurons stateful"):
        streaming(network, False).forward_step(x[0])


@pytest.mark.parametrize("name", sorted(OPEN_NAMES))
def test_a_node_named_like_a_member_keeps_its_name(name):
    nodes = {name: affine(4, 4), "a": neuron("LIF", 4), "d": late(LAGS)}
    built, x = graph([4], f"input a output, a d {name} a", **nodes), currents()
    network = streaming(snncore.from_nir(built, dt=DT))
    assert getattr(network, name).weight is dict(network.named_parameters())[f"{name}.weight"]
    for mask in (None, torch.ones(3, dtype=torch.bool)):
        network(x)
        snncore.reset(network, mask)
        assert_close(in_chunks(network, x), simulate(built, x))


def test_a_stateless_model_may_hold_a_cycle():
    built, x = cycle_graph(), currents(4)
    model = snncore.compile(nn.Sequential(snncore.from_nir(built, dt=DT)), stateless=True)
    with torch.compiler.set_stance("force_eager"):
        assert_close(model(x), simulate(built, x))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("lags", "shape"), [(LAGS, (4,)), ([5], (1, 4))])
def test_the_state_dict_of_a_stepwise_cycle_loads(lags, shape, version):
    old = nn.Sequential(snncore.from_nir(cycle_graph(lags, shape=shape), dt=DT))
    saved, x = old.state_dict(), currents(14, *shape)
    assert {"0.d.steps", "0.w.weight", "0.w.bias", "0.a.rate"} < saved.keys()
    if version == 1:
        saved._metadata["0"]["version"] = 1
        del saved["0._extra_state"]
    new = nn.Sequential(snncore.from_nir(cycle_graph([1], shape=shape), dt=DT))
    new.load_state_dict(saved)
    assert old(x).std() > 0
    assert torch.equal(new(x), old(x))


@pytest.mark.parametrize("lags", [[0, 6, 1, 2], [5]])
def test_a_state_dict_brings_its_own_delays(lags):
    built, x = cycle_graph(lags), currents()
    network = snncore.from_nir(cycle_graph(), dt=DT)
    network.load_state_dict(snncore.from_nir(built, dt=DT).state_dict())
    assert_close(network(x), simulate(built, x))


def test_a_delay_that_was_pickled_as_a_plain_module_streams():
    (plain := nn.Module()).register_buffer("steps", torch.tensor(LAGS))
    built, x = forward_graph(), currents()
    network = snncore.from_nir(built, dt=DT)
    network.n0 = layers.Delay.__new__(layers.Delay)
    network.n0.__setstate__(plain.__getstate__())
    assert_close(in_chunks(streaming(network), x), simulate(built, x))
