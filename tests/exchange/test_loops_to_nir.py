"""A model that loops over time exports as it is, and its graph gives the plain model's outputs."""

import copy

import nir
import pytest
import snntorch
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import real_peers
import snncore
from layer_zoo import Lambda
from loop_styles import STYLES, Boxcar, FastSigmoid, straight_through
from snncore.compat.spikingjelly import layer, neuron

pytestmark = pytest.mark.usefixtures("quick_kernels")
DT, T = 1e-3, 7
real = real_peers.fixture("real", real_peers.EVERY_API)
fire = Boxcar.apply


def currents(*shape):
    return 4 * torch.rand(T, 3, *shape or [5]) - 0.5


def fc():
    linear = nn.Linear(5, 5)
    nn.init.uniform_(linear.weight, -0.5, 0.8)
    return linear


def each(low, high):
    return torch.linspace(low, high, 5)


def stepping(step, x):
    return torch.stack([step(x_t) for x_t in x])


def state_of(model):
    """Each attribute and tensor of each module."""
    tables = [(vars(m), m._buffers, vars(m).get("_memories", {})) for m in model.modules()]
    identities = [{name: id(value) for name, value in t.items()} for ts in tables for t in ts]
    return identities, [tensor.tolist() for tensor in model.state_dict().values()]


def imported(model, example):
    graph = snncore.to_nir(model, example, dt=DT)
    kinds = sorted(type(node).__name__ for node in graph.nodes.values())
    return snncore.from_nir(graph, dt=DT), [k for k in kinds if k not in ("Input", "Output")]


def round_trip(model, x):
    """Returns the kinds of the graph's nodes."""
    before = state_of(model)
    again, kinds = imported(model, torch.zeros_like(x))
    assert state_of(model) == before
    snncore.reset(model)
    expected = model.eval()(x)
    assert expected.float().std() > 0
    assert_close(again(x), expected.to(x.dtype))
    return kinds


class Tutorial(nn.Module):
    """The same input at each step."""

    def __init__(self, **options):
        super().__init__()
        self.fc1, self.lif1 = fc(), snntorch.Leaky(0.9, **options)
        self.fc2, self.lif2 = fc(), snntorch.Leaky(each(0.5, 0.9), each(0.5, 2), **options)

    def forward(self, x):
        mem1, mem2 = self.lif1.init_leaky(), self.lif2.init_leaky()
        spikes, voltages = [], []
        for _ in range(25):
            spk1, mem1 = self.lif1(self.fc1(x.flatten(1)), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            spikes.append(spk2)
            voltages.append(mem2)
        return torch.stack(spikes, dim=0), torch.stack(voltages, dim=0)


def test_snntorchs_tutorial_after_a_training_step(tmp_path, device):
    x, model = currents()[0].to(device) / 3, Tutorial(reset_mechanism="zero").to(device)
    model(x)[1].sum().backward()
    before = state_of(model)
    graph = snncore.to_nir(Lambda(lambda net, x: net(x)[0], model), x, dt=DT)
    assert state_of(model) == before
    nir.write(path := tmp_path / "model.nir", graph)
    assert nir.read(path).nodes["layers.0.lif2"].v_threshold.tolist() == each(0.5, 2).tolist()
    assert 0 < (expected := model(x)[0]).mean() < 1
    assert torch.equal(snncore.from_nir(path, dt=DT).to(device)(x.expand(25, -1, -1)), expected)
    with pytest.raises(ValueError, match=r"'lif2' \(Leaky\).* voltage.* returns only the spikes"):
        snncore.to_nir(model, x, dt=DT)
    with pytest.raises(ValueError, match=r"\(Leaky\).* by subtraction.*reset_mechanism='zero'"):
        snncore.to_nir(Tutorial().to(device), x, dt=DT)


AT_ONCE = {"reset_mechanism": "zero", "reset_delay": False, "init_hidden": True}
NEVER = {"reset_mechanism": "none", "init_hidden": True, "output": True}
CELLS = {
    "Leaky": (lambda: snntorch.Leaky(each(-0.2, 0.9), each(0.5, 2), **AT_ONCE), "LIF"),
    "no leak": (lambda: snntorch.Leaky(1.0, 2.0, **AT_ONCE), "IF"),
    "Synaptic": (lambda: snntorch.Synaptic(0.6, each(0.1, 0.9), **AT_ONCE), "CubaLIF"),
    "RLeaky": (lambda: snntorch.RLeaky(0.7, linear_features=5, **AT_ONCE), "LIF"),
    "converted": (lambda: snncore.convert(snntorch.Leaky(0.8, **AT_ONCE)), "LIF"),
    "readout": (lambda: Lambda(lambda c, x: c(x)[1], snntorch.Leaky(0.9, **NEVER)), "LI"),
    "slow": (lambda: Lambda(lambda c, x: c(x)[2], snntorch.Synaptic(0.5, 0.9, **NEVER)), "CubaLI"),
    "compatible": (lambda: nn.Sequential(neuron.LIFNode(v_reset=-0.5), layer.Dropout()), "LIF"),
    "container": (lambda: layer.LinearRecurrentContainer(neuron.IFNode(0.3), 5, 5), "IF"),
    "ours": (
        lambda: Lambda(lambda n, x: n.forward_step(x), snncore.SynapticLIF(stateful=True)),
        "CubaLIF",
    ),
}


@pytest.mark.parametrize("name", CELLS)
def test_a_librarys_cell_in_a_loop(name):
    make, kind = CELLS[name]
    kinds = round_trip(Lambda(stepping, nn.Sequential(fc(), make())), currents())
    assert [k for k in kinds if k not in ("Affine", "Linear")] == [kind]


@pytest.mark.thinned
def test_spikingjellys_single_steps(real):
    norm = nn.BatchNorm2d(3)
    norm(torch.randn(4, 3, 2, 2))
    net = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1), norm, real.neuron.IFNode(), nn.AvgPool2d(2), nn.Flatten(),
        nn.Linear(12, 5), real.neuron.LIFNode(v_threshold=0.1),
        fc(), real.neuron.ParametricLIFNode(3.0, v_threshold=0.2),
    )  # fmt: skip
    model, x = Lambda(stepping, net), currents(2, 4, 4)
    kinds = ["Affine", "Affine", "AvgPool2d", "Conv2d", "Flatten", "IF", "LIF", "LIF"]
    assert round_trip(model, x) == kinds
    assert round_trip(snncore.convert(model), x) == kinds


@pytest.mark.parametrize("stateless", [False, True])
def test_a_compiled_model(stateless):
    plain, x = Lambda(stepping, nn.Sequential(fc(), CELLS["Leaky"][0]())), currents()
    model = snncore.compile(copy.deepcopy(plain), stateless=stateless)
    assert torch.equal(imported(model, x)[0](x), plain(x))


def writing(first, back, x):
    """Feedback, a mask, changes in place and an output that is made beforehand."""
    v, spikes, trains = torch.zeros_like(x[0]), torch.zeros_like(x[0]), torch.zeros_like(x)
    for t in range(len(x)):
        v *= 0.8
        v += first(x[t]) + back(spikes)
        trains[t] = spikes = FastSigmoid.apply(v / 0.7 - 1)
        v[spikes > 0] = -0.2
    return trains


def selecting(first, last, x):
    """Layers on whole sequences around the loop, a state of None, and `>=`."""
    v, trains = None, []
    for current in first(x).unbind():
        v = current if v is None else torch.addcmul(current, v, each(0.5, 0.9))
        v = torch.where(fired := v >= 1, 0.0, v)
        trains.append(fired.to(x))
    return last(torch.stack(trains))


def two_layers(first, second, x):
    """The second layer feeds the first, which starts away from 0."""
    v1, v2, top, outputs = 0.5, 0, x.new_zeros(x.shape[1:]), []
    for x_t in x:
        v1 = 0.9 * v1 + first(x_t) - 0.5 * top
        v1 = v1 * (1 - (bottom := straight_through(v1 - 1)))
        v2 = 0.5 * v2 + second(bottom)
        v2 = v2 * (1 - (top := snncore.surrogate.ATan()(v2 - 1)))
        outputs.append(top)
    return torch.stack(outputs)


@pytest.mark.filterwarnings("ignore:the cycle of")
@pytest.mark.parametrize("loop", [writing, selecting, two_layers])
def test_a_loop_with_no_library(loop, float64):
    assert "LIF" in round_trip(Lambda(loop, fc(), fc()), currents())


@pytest.mark.parametrize("name", ["script_helper", "norse_cells"])
def test_public_styles(name, float64):
    model = STYLES[name]().double()
    assert len(round_trip(model, *model.example(T))) == 3 + (name == "norse_cells")


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_voltage_of_exactly_the_threshold(is_strict):
    def loop(x):
        v, trains = 0, []
        for x_t in x:
            v = v + x_t
            trains.append((v > 0.75 if is_strict else v >= 0.75).float())
            v = v * (1 - trains[-1])
        return torch.stack(trains)

    assert round_trip(Lambda(loop), torch.randint(-1, 4, (T, 8, 5)) / 4) == ["IF"]


def cell(x, v):
    v = 0.75 * (0 if v is None else v) + x
    return (spikes := fire(v - 1)), v * (1 - spikes)


@pytest.mark.parametrize("batch_first", [False, True])
def test_over_time(batch_first):
    net, x = nn.Sequential(fc(), CELLS["Leaky"][0]()), currents()
    example, before = x.transpose(0, int(batch_first)), state_of(net)
    steps = (net, net.forward, lambda x_t: net(x_t))
    found = [imported(snncore.over_time(s, batch_first=batch_first), example)[0] for s in steps]
    assert state_of(net) == before
    assert_close([again(x) for again in found], [stepping(net, x)] * 3)

    again, _ = imported(snncore.over_time(cell, batch_first=batch_first), (example, None))
    assert torch.equal(again(x), looping(lambda x, v, t: cell(x, v))(x))


def test_a_model_that_calls_over_time():
    run = snncore.over_time(cell)
    assert round_trip(Lambda(lambda f, x: run(f(x), None)[0], fc()), currents()) == [
        "Affine",
        "LIF",
    ]


def looping(step):
    def loop(x):
        state, outputs = 0, []
        for t, x_t in enumerate(x):
            output, state = step(x_t, state, t)
            outputs.append(output)
        return torch.stack(outputs)

    return loop


def adapting(x, state, t):
    v, fatigue = state or (0, 0)
    spikes = fire((v := 0.8 * v + x) - 1 - fatigue)
    return spikes, (v * (1 - spikes), 0.9 * fatigue + 0.2 * spikes)


def ramp(x):
    return looping(lambda x, v, t: cell(x, v))(x)


NO_NODE = "none of NIR's nodes has"
FAULTS = {
    "soft": (looping(lambda x, v, t: ((s := fire(v + x - 1)), v + x - s)), "by subtraction"),
    "adapting": (looping(adapting), NO_NODE),
    "slightly quadratic": (looping(lambda x, v, t: cell(x + 1e-6 * v * v, v)), NO_NODE),
    "the last step": (looping(lambda x, v, t: cell(x * (1 + (t == 6)), v)), NO_NODE),
    "the first step": (looping(lambda x, v, t: cell(x * (1 + (t == 0)), v)), NO_NODE),
    "a floor": (looping(lambda x, v, t: cell(x.clamp(min=-1e6), v)), "calls clamp"),
    "a gate": (looping(lambda x, v, t: cell(x * x.sigmoid(), v)), NO_NODE),
    "noise": (looping(lambda x, v, t: cell(x + torch.rand(x.shape), v)), "no random numbers"),
    "max-pool": (looping(lambda x, v, t: cell(functional.max_pool1d(x, 1), v)), "AvgPool2d"),
    "reversed": (lambda x: torch.stack([*x][::-1]), NO_NODE),
    "shorter": (lambda x: torch.stack([*x][1:]), "one result of each step"),
    "rate": (lambda x: sum(ramp(x)) / len(x), "sum over time"),
    "T": (lambda x: ramp(x / len(x)), "with T or the batch"),
    "chance": (lambda x: ramp(x * torch.rand(5)), "from call to call"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_nir_cannot_express_raises(name):
    loop, message = FAULTS[name]
    model = nn.Sequential()
    model.add_module("faulty", Lambda(loop))
    with pytest.raises(snncore.SnnError, match=message) as caught:
        snncore.to_nir(model, currents(), dt=DT)
    assert "'faulty" in str(caught.value)
    assert all(module.training for module in model.modules())
