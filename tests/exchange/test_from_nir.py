"""Imported graphs equal a forward-Euler loop of NIR's equations."""

import copy
import io
import warnings

import nir
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import snncore
from nir_graphs import DT, NEURONS, affine, chain, graph, linear, neuron, simulate, uniform

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
STEPWISE = "one step at a time"


def currents(*shape):
    return 2 * torch.rand(12, 3, *shape) - 0.3


def check(built, *shape):
    """Also that the graph comes back from an export, and through a file."""
    x, network = currents(*shape), snncore.from_nir(built, dt=DT)
    expected = simulate(built, x)
    assert expected.std() > 0
    assert_close(network(x), expected)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*miscounts")
        assert_close(snncore.from_nir(snncore.to_nir(network, x, dt=DT), dt=DT)(x), expected)
    return network


@pytest.mark.parametrize("kind", NEURONS)
def test_each_neuron_on_each_kernel(kind, kernel_backend, device):
    built, x = chain([2, 5], neuron(kind, 2, 5)), currents(2, 5)
    network = snncore.from_nir(built, dt=DT).to(device)
    assert snncore.explain(network.n0, x.to(device)).backend == kernel_backend
    assert_close(network(x.to(device)).cpu(), simulate(built, x.double()).float())


def conv(cls, size, weight, *settings):
    return cls(size, uniform(-1, 1, *weight), *settings, uniform(0, 1, weight[0]))


def pairs(*values):
    return [np.array(value) for value in values]


NODES = {
    **{kind: ((4,), lambda kind=kind: neuron(kind, 4)) for kind in NEURONS},
    "r=1": ((4,), lambda: nir.LI(uniform(2 * DT, 5 * DT, 4), np.ones(4), uniform(0, 1, 4))),
    "Affine": ((4,), lambda: affine(3, 4)),
    "Linear": ((4,), lambda: linear(3, 4)),
    "stacked": ((2, 4), lambda: nir.Affine(uniform(-1, 1, 2, 3, 4), uniform(0, 1, 2, 3))),
    "Scale": ((2, 4), lambda: nir.Scale(uniform(-1, 1, 2, 4))),
    "Threshold": ((2, 4), lambda: nir.Threshold(uniform(0, 1, 2, 4))),
    "Delay": ((4,), lambda: nir.Delay(np.float32([0, 1, 3, 50]) * np.float32(DT))),
    "Conv1d": ((4, 9), lambda: conv(nir.Conv1d, 9, (6, 2, 3), 2, 1, 2, 2)),
    "Conv2d": ((2, 6, 7), lambda: conv(nir.Conv2d, (6, 7), (3, 2, 3, 2), (2, 1), (1, 0), 1, 1)),
    "same": ((1, 5, 5), lambda: conv(nir.Conv2d, None, (3, 1, 3, 3), 1, "same", 1, 1)),
    "SumPool2d": ((2, 6, 7), lambda: nir.SumPool2d(*pairs((2, 3), (2, 1), (1, 0)))),
    "AvgPool2d": ((2, 6, 7), lambda: nir.AvgPool2d(*pairs((3, 3), (2, 2), (1, 1)))),
    "Flatten": ((2, 3, 4), lambda: nir.Flatten(np.array([2, 3, 4]), 0, -1)),
    "partly": ((2, 3, 4), lambda: nir.Flatten(None, 0, 1)),
}


@pytest.mark.parametrize("name", NODES)
def test_each_node(name, float64):
    shape, make = NODES[name]
    check(chain(shape, make()), *shape)


def test_it_fires_above_the_threshold_and_in_the_step_of_the_input():
    ones = np.ones(1)
    network = snncore.from_nir(chain([1], nir.IF(ones, ones)), dt=1)
    assert network(torch.full((6, 1, 1), 0.5)).flatten().tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("kind", NEURONS[1:])
def test_a_neuron_with_no_input_stays_at_rest(kind):
    node = neuron(kind, 3)
    millivolts = {"v_leak": -65.0, "v_threshold": -50.0, "v_reset": -70.0}
    vars(node).update({name: np.full(3, v) for name, v in millivolts.items() if name in vars(node)})
    result = snncore.from_nir(chain([3], node), dt=DT).n0.scan(torch.zeros(5, 2, 3), record=["h"])
    assert_close(result.traces["h"], torch.full((5, 2, 3), -70.0 if kind == "IF" else -65.0))


def recurrent(feedback=affine, kind="CubaLIF"):
    nodes = {
        "fc": affine(5, 4),
        "back": feedback(5, 5),
        "lif": neuron(kind, 5),
        "out": linear(2, 5),
    }
    return graph([4], "input fc lif out output, lif back lif", **nodes)


@pytest.mark.parametrize("feedback", [affine, linear])
@pytest.mark.parametrize("kind", ["LIF", "CubaLIF", "LI"])
def test_a_cycle_becomes_a_recurrent_layer(feedback, kind, float64):
    assert isinstance(check(recurrent(feedback, kind), 4).lif, snncore.Recurrent)


@pytest.mark.parametrize(
    ("edges", "nodes"),
    [
        ("input a output, a a", lambda: {"a": neuron("LIF", 4)}),
        (
            "input a output, a w a",
            lambda: {"w": nir.Scale(uniform(-1, 1, 4)), "a": neuron("IF", 4)},
        ),
        ("input w a output, a w", lambda: {"w": affine(4, 4), "a": neuron("LIF", 4)}),
        (
            "input a b c output, c w a",
            lambda: {
                "w": affine(4, 3),
                "a": neuron("LIF", 4),
                "b": affine(3, 4),
                "c": neuron("IF", 3),
            },
        ),
        (
            "input a d output, d w a",
            lambda: {"w": affine(4, 4), "a": neuron("IF", 4), "d": nir.Delay(np.arange(4) * DT)},
        ),
    ],
)
def test_other_cycles_run_step_by_step(edges, nodes, float64):
    with pytest.warns(RuntimeWarning, match=STEPWISE):
        network = check(graph([4], edges, **nodes()), 4)
    with network.a.register_forward_hook(print), pytest.raises(snncore.SnnError, match="hooks"):
        network(currents(4))
    whole = network(x := currents(4))
    for layer in network.modules():
        if isinstance(layer, snncore.Neuron):
            layer.stateful = True
    assert torch.equal(torch.cat([network(chunk) for chunk in x.split([1, 4, 7])]), whole)


@settings(max_examples=15)
@given(st.data())
def test_random_branches_add(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    nodes, edges = {"n0": affine(3, 3)}, ["input n0"]
    for at in range(1, data.draw(st.integers(2, 6))):
        kind = data.draw(st.sampled_from(["Affine", *NEURONS]))
        others = data.draw(st.sets(st.sampled_from(["input", *nodes]), max_size=2))
        edges += [f"{source} n{at}" for source in sorted({*others, f"n{at - 1}"})]
        nodes[f"n{at}"] = affine(3, 3) if kind == "Affine" else neuron(kind, 3)
    built, x = graph([3], ",".join([*edges, f"n{at} output"]), **nodes), currents(3).double()
    network = snncore.from_nir(built, dt=DT).double()
    assert_close(network(x), simulate(built, x), rtol=1e-5, atol=1e-5)  # Constants are float32.


def nested(built, **options):
    """The recurrent layer as a graph of its own, two levels down."""
    size, parts = np.array([5]), {name: built.nodes[name] for name in ("back", "lif")}
    edges = [("i", "lif"), ("lif", "back"), ("back", "lif"), ("lif", "o")]
    inner = nir.NIRGraph({"i": nir.Input(size), **parts, "o": nir.Output(size)}, edges)
    outer = nir.NIRGraph.from_list(nir.Input(size), inner, nir.Output(size))
    return graph([4], fc=built.nodes["fc"], sub=outer, out=built.nodes["out"], **options)


@pytest.mark.parametrize(
    "edges", ["input fc sub out output", "input fc sub.input, sub.output out output"]
)
def test_nested_graphs(edges, float64):
    built, x = recurrent(), currents(4)
    network = snncore.from_nir(nested(built, edges=edges), dt=DT)
    assert isinstance(network.sub_nirgraph_lif, snncore.Recurrent)
    assert_close(network(x), simulate(built, x))


def test_several_inputs_and_outputs_come_in_the_order_of_their_names():
    size = np.array([1])
    nodes = {f"in{at}": nir.Input(size) for at in (10, 2)}
    nodes |= {f"out{at}": nir.Output(size) for at in (10, 2)}
    built = nir.NIRGraph(nodes, [("in2", "out2"), ("in2", "out10"), ("in10", "out10")])
    a, b = currents(1), currents(1)
    assert_close(snncore.from_nir(built, dt=DT)(a, b), (a, a + b))


def test_a_graph_with_no_ends_and_with_a_batch_axis_of_one(float64):
    built, x = chain([4], affine(3, 4), neuron("LIF", 3)), currents(4)
    padded = {
        name: value[None] for name, value in vars(built.nodes["n1"]).items() if name[0] in "trv"
    }
    loose = nir.NIRGraph(
        {"a": built.nodes["n0"], "b": nir.LIF(**padded)}, [("a", "b")], type_check=False
    )
    assert_close(snncore.from_nir(loose, dt=DT)(x), simulate(built, x))


def test_it_leaves_the_graph_and_the_random_numbers_alone():
    built = recurrent()
    weight, state = built.nodes["fc"].weight.copy(), torch.get_rng_state()
    with torch.no_grad():
        snncore.from_nir(built, dt=DT).fc.weight.zero_()
    assert np.array_equal(built.nodes["fc"].weight, weight)
    assert torch.equal(torch.get_rng_state(), state)


def test_it_trains(device):
    network, x = snncore.from_nir(recurrent(), dt=DT).to(device), currents(4).to(device)
    optimizer, losses = torch.optim.Adam(network.parameters(), 0.05), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append((network(x) - 0.3).square().mean())
        losses[-1].backward()
        assert all(weight.grad.any() for weight in network.parameters())
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert len(list(network.parameters())) == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_to_16_bits_keeps_slow_decays(dtype):
    slow = snncore.SynapticLIF(
        beta=torch.tensor([0.9999, 0.999]), surrogate=snncore.surrogate.Sigmoid(strict=True)
    )
    x = torch.full((40, 1, 2), 2.0**-10, dtype=dtype)
    imported = snncore.from_nir(snncore.to_nir(slow, x.float(), dt=DT), dt=DT).to(dtype)
    assert torch.equal(imported.neuron.scan(x).state["v"], slow.scan(x).state["v"])


def test_it_is_a_module_like_any_other():
    network, x = snncore.from_nir(recurrent(), dt=DT), currents(4)
    expected = network(x)
    torch.save(network, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(network), torch.load(file, weights_only=False)):
        assert torch.equal(other(x), expected)
    assert torch.equal(torch.fx.symbolic_trace(torch.nn.Sequential(network))(x), expected)
    with snncore.monitor(network) as monitor:
        network(x)
    assert set(monitor.rates) == {"lif"}
    network.lif.stateful = True
    assert_close(torch.cat([network(chunk) for chunk in x.split(5)]), expected)


NAMES = [
    "x'); import os; os.abort() #",
    'a"\nb',
    "forward",
    "training",
    "class",
    "a.b",
    "a_b",
    "0",
    "神",
]


def test_names_stay_text_and_it_compiles_as_one_graph(tmp_path):
    nodes = [neuron("LIF", 4) if at % 4 == 0 else affine(4, 4) for at in range(len(NAMES))]
    built, x = chain([4], *nodes), currents(4)
    names = dict(zip(built.nodes, ["in put", *NAMES, "__class__"], strict=True))
    edges = [(names[a], names[b]) for a, b in built.edges]
    renamed = nir.NIRGraph({names[name]: node for name, node in built.nodes.items()}, edges)
    nir.write(tmp_path / "names.nir", renamed)
    network, expected = (
        snncore.from_nir(tmp_path / "names.nir", dt=DT),
        snncore.from_nir(built, dt=DT)(x),
    )
    assert len(list(network.children())) == len(NAMES)
    assert torch.equal(network(x), expected)
    assert torch.equal(torch.compile(network, backend="eager", fullgraph=True)(x), expected)
