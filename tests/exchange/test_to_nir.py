"""Exported graphs give the model's spikes: through a file and back, in a loop, and in snnTorch."""

import copy

import nir
import numpy as np
import pytest
import snntorch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from snntorch.import_nir import import_from_nir
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import real_peers
import snncore
from layer_zoo import Lambda
from nir_graphs import simulate
from snncore.compat.spikingjelly import layer, neuron
from snncore.compat.spikingjelly.functional import multi_step_forward, reset_net, set_step_mode

pytestmark = pytest.mark.usefixtures("quick_kernels")
DT = 1e-4  # snnTorch assumes it.
STRICT = snncore.surrogate.ATan(strict=True)
real = real_peers.fixture("real", real_peers.EVERY_API)


def currents(*shape):
    return 3 * torch.rand(9, 4, *shape) - 0.5


@pytest.fixture
def round_trip(tmp_path):
    def there_and_back(model, x, run=None):
        example = torch.zeros_like(x if run is None else x[0])
        nir.write(path := tmp_path / "model.nir", snncore.to_nir(model, example, dt=DT))
        graph = nir.read(path)  # With nir's own check of the shapes.
        expected = model.eval()(x) if run is None else run(x, model.eval())
        assert expected.std() > 0
        assert_close(snncore.from_nir(path, dt=DT).to(x.device)(x), expected)
        return graph

    return there_and_back


def types(graph):
    return sorted(
        type(n).__name__ for n in graph.nodes.values() if not isinstance(n, nir.Input | nir.Output)
    )


def each(low, high):
    return torch.linspace(low, high, 5)


NEURONS = {
    "IF": lambda **common: snncore.IF(each(1, 3), **common),
    "LIF": lambda **common: snncore.LIF(3.0, **common),
    "LIF-each": lambda **common: snncore.LIF(
        nn.Parameter(each(1, 4)), v_threshold=each(0.5, 1), **common
    ),
    "LIF-undecayed": lambda **common: snncore.LIF(each(1.5, 7), decay_input=False, **common),
    "PLIF": lambda **common: snncore.PLIF(1.7, **common),
    "SynapticLIF": lambda **common: snncore.SynapticLIF(each(0, 0.9), beta=0.7, **common),
    "LeakyIntegrator": lambda **_: snncore.LeakyIntegrator(each(1, 3)),
}


@pytest.mark.parametrize("name", NEURONS)
def test_a_round_trip_keeps_every_bit_of_the_voltage(name, backend, device):
    model, x = NEURONS[name](surrogate=STRICT).to(device), (currents(5) * 4).round().to(device) / 4
    imported = snncore.from_nir(snncore.to_nir(model, x, dt=DT), dt=DT).to(device).neuron
    ours, theirs = model.scan(x, record=["h"]), imported.scan(x, record=["h"])
    assert torch.equal(theirs.spikes, ours.spikes)
    assert torch.equal(theirs.traces["h"], ours.traces["h"])


@pytest.mark.parametrize("name", NEURONS)
def test_the_graph_has_the_neurons_dynamics_by_nirs_equations(name, float64):
    model, x = nn.Sequential(nn.Linear(5, 5), NEURONS[name]()), 2 * currents(5)
    assert_close(simulate(snncore.to_nir(model, x, dt=DT), x, DT), model(x))


@settings(max_examples=15)
@given(st.floats(1, 50), st.floats(0.1, 2), st.booleans(), st.floats(1e-6, 10))
def test_any_constants_and_dt_come_back(tau, threshold, decay_input, dt):
    model = snncore.LIF(tau, v_threshold=threshold, decay_input=decay_input, surrogate=STRICT)
    x = currents(5)
    imported = snncore.from_nir(snncore.to_nir(model, x, dt=dt), dt=dt).neuron
    assert torch.equal(imported.scan(x).state["v"], model.scan(x).state["v"])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["IF", "LIF", "LIF-undecayed", "PLIF"])
def test_a_rest_other_than_zero_needs_no_metadata(name, round_trip, float64):
    model, x = NEURONS[name](v_reset=-each(0.2, 0.9)), currents(5)
    graph = round_trip(model, x)
    graph.nodes["neuron"].metadata.clear()
    assert torch.equal(snncore.from_nir(graph, dt=DT)(x), model(x))


@pytest.mark.parametrize("start", [0.0, 0.7])
@pytest.mark.parametrize("name", ["IF", "LIF", "SynapticLIF"])
def test_a_start_away_from_rest_warns_and_comes_back(name, start, round_trip):
    own = NEURONS[name](v_reset=-0.8)
    starts = {"v": start, "i": 0.5} if name == "SynapticLIF" else {"v": start}
    with pytest.warns(RuntimeWarning, match="does not start at rest"):
        round_trip(snncore.Neuron(own._step, own.params, initial=starts), 2 * currents(5))


def test_constants_that_suggest_another_dt_come_back(round_trip):
    model = snncore.LIF(nn.Parameter(each(1, 3)))
    model.tau.data[0] = 0.8  # As training may leave it.
    round_trip(model, currents(5))


def trained(norm):
    for tensor in (norm.weight, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    nn.init.uniform_(norm.bias, 0.5, 1)
    nn.init.normal_(norm.running_mean, 0, 0.3)
    return norm


def convolutional():
    return nn.Sequential(
        layer.SeqToANNContainer(nn.Conv2d(2, 4, 3, padding="same", bias=False)),
        snncore.NormNeuron(trained(nn.BatchNorm2d(4)), snncore.LIF()),
        layer.SeqToANNContainer(nn.AvgPool2d(2), nn.Dropout(), nn.Conv2d(4, 3, 1), nn.Flatten()),
        nn.Linear(27, 6),
        snncore.NormNeuron(trained(nn.BatchNorm1d(6)), snncore.PLIF(v_threshold=0.5)),
    )


@pytest.mark.parametrize("speed_up", [None, snncore.optimize, lambda m, _: snncore.compile(m)])
def test_batch_norm_is_folded_and_the_model_stays(speed_up, device):
    model, x = convolutional().to(device), currents(2, 6, 6).to(device)
    plain = copy.deepcopy(model).cpu().eval()
    graph = snncore.to_nir(speed_up(model, x) if speed_up else model, x, dt=DT)
    assert types(graph) == ["Affine", "AvgPool2d", "Conv2d", "Conv2d", "Flatten", "LIF", "LIF"]
    assert torch.equal(snncore.from_nir(graph, dt=DT)(x.cpu()), plain(x.cpu()))
    assert all(module.training for module in model.modules())
    assert_close(model.cpu().state_dict(), plain.state_dict(), rtol=0, atol=0)


def in_place(fc, lif, x):
    y = fc(x)
    y += x
    y.mul_(2)
    return lif(y)


def two_readers(fc, norm, lif, x):
    y = fc(x)
    return lif(y + norm(y.flatten(0, 1)).view_as(y))


def fc():
    return nn.Linear(5, 5)


def norm():
    return trained(nn.BatchNorm1d(5))


MODELS = {
    "residual": lambda: Lambda(
        lambda f, a, b, x: b(f(s := a(x)) + s), fc(), snncore.IF(), snncore.IF()
    ),
    "twice": lambda: Lambda(lambda f, a, x: a(f(a(f(x) + x + x))), fc(), snncore.IF(0.3)),
    "constants": lambda: Lambda(lambda f, x: (1 - f(x - 0.5) / each(1, 2)) - x * 3, fc()),
    "threshold": lambda: Lambda(lambda x: (x > each(0, 1)).to(x) @ torch.eye(5)[:, 1:]),
    "sum": lambda: Lambda(lambda f, g, x: sum([f(x), g(x)]), fc(), fc()),
    "in place": lambda: Lambda(in_place, fc(), snncore.LIF()),
    "two readers": lambda: Lambda(two_readers, fc(), norm(), snncore.LIF()),
    "isinstance": lambda: Lambda(lambda f, x: f(x) if isinstance(x, torch.Tensor) else x, fc()),
    "is_tensor": lambda: Lambda(lambda f, x: f(x) if torch.is_tensor(x) else x, fc()),
    "logged": lambda: Lambda(lambda f, x: setattr(f, "last", x) or f(x), fc()),
    "reset first": lambda: Lambda(lambda a, x: a.reset() or a(x), neuron.IFNode(step_mode="m")),
    "bare norm": lambda: snncore.NormNeuron(norm(), snncore.LIF()),
    "permuted": lambda: Lambda(
        lambda f, n, x: n(f(x).permute(1, 2, 0)).movedim(2, 0), fc(), norm()
    ),
    "batch first": lambda: Lambda(
        lambda a, x: a(x.transpose(0, 1)).transpose(0, 1),
        snncore.Recurrent(snncore.LIF(batch_first=True), 5),
    ),
    "recurrent": lambda: nn.Sequential(
        fc(), snncore.Recurrent(snncore.SynapticLIF(stateful=True), 5, self_connections=False), fc()
    ),
    "pruned": lambda: nn.Sequential(prune.l1_unstructured(fc(), "weight", 0.5), snncore.IF()),
    "parametrized": lambda: nn.Sequential(
        parametrizations.weight_norm(fc()),
        parametrizations.orthogonal(snncore.Recurrent(snncore.IF(), 5)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_as_people_write_them(name, round_trip, float64):
    round_trip(MODELS[name](), currents(5))


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.AdaptiveAvgPool2d((2, 1)), trained(nn.BatchNorm2d(2))],
        lambda: [nn.AvgPool2d(3, 2, 1, divisor_override=2)],
        lambda: [nn.Conv2d(2, 3, 2, padding="same"), Lambda(lambda x: x.mean((2, 3)))],
        lambda: [Lambda(lambda x: x.sum((-2, -1)))],
        lambda: [nn.Flatten(2), nn.Conv1d(2, 3, 3, 2, 1, 2), trained(nn.BatchNorm1d(3))],
        lambda: [Lambda(lambda x: functional.dropout(x.view(len(x), -1, x.size(3)), 0.5, False))],
    ],
)
def test_layers_on_images(layers, round_trip, float64):
    round_trip(layer.SeqToANNContainer(*layers()), currents(2, 6, 6))


def test_a_grouped_convolution_says_how_to_read_it():
    with pytest.warns(RuntimeWarning, match="type_check=False"):
        snncore.to_nir(layer.Conv2d(2, 2, 3, groups=2, step_mode="m"), currents(2, 4, 4), dt=DT)


def test_a_hook_counts(round_trip):
    model = nn.Sequential(fc(), snncore.IF())
    model[1].register_forward_hook(lambda module, args, output: output * 2)
    assert types(round_trip(model, currents(5))) == ["Affine", "IF", "Scale"]


def test_an_example_of_one_step_and_one_sample():
    graph = snncore.to_nir(convolutional(), torch.zeros(1, 1, 2, 6, 6), dt=DT)
    assert graph.input_type["input"].tolist() == [2, 6, 6]
    assert {"0.0", "1.neuron", "3"} <= graph.nodes.keys()


def test_several_inputs_and_outputs():
    model = Lambda(lambda f, a, b: (f(b), a + f(b)), nn.Linear(2, 5))
    inputs = currents(5), currents(2)
    assert_close(
        snncore.from_nir(snncore.to_nir(model, inputs, dt=DT), dt=DT)(*inputs), model(*inputs)
    )


def compatible():
    return nn.Sequential(
        layer.Conv2d(2, 3, 3), trained(layer.BatchNorm2d(3)), neuron.IFNode(), layer.Dropout(),
        layer.Flatten(), layer.Linear(12, 5), neuron.LIFNode(decay_input=False, v_threshold=0.2),
        layer.LinearRecurrentContainer(neuron.ParametricLIFNode(v_threshold=0.1), 5, 5),
    )  # fmt: skip


def test_spikingjellys_layers_in_each_step_mode(round_trip, float64):
    model, x = compatible(), currents(2, 4, 4)
    round_trip(model, x, multi_step_forward)
    reset_net(model)
    round_trip(layer.MultiStepContainer(model), x)
    reset_net(model)
    set_step_mode(model, "m")
    round_trip(model, x)


def test_converted_neurons(real, round_trip):
    if real.api == "clock_driven":
        lif, last = real.neuron.MultiStepLIFNode(), real.neuron.IFNode()
    else:
        lif, last = real.neuron.LIFNode(step_mode="m"), real.neuron.IFNode()
    model = nn.Sequential(
        lif, real.layer.SeqToANNContainer(fc(), norm()), real.layer.MultiStepContainer(last)
    )
    with pytest.raises(ValueError, match=r"'0' .* only once snncore\.convert"):
        snncore.to_nir(model, currents(5), dt=DT)
    assert types(round_trip(snncore.convert(model), currents(5))) == ["Affine", "IF", "LIF"]


@pytest.mark.parametrize("step_mode", ["s", "m"])
def test_a_converted_container(step_mode, round_trip):
    run = (lambda x, m: torch.stack([*map(m, x)])) if step_mode == "s" else None
    with real_peers.spikingjelly(real_peers.NEW, "activation_based") as sj:
        node = sj.neuron.LIFNode(v_threshold=0.2)
        model = snncore.convert(sj.layer.LinearRecurrentContainer(node, 5, 5, step_mode=step_mode))
        assert types(round_trip(model, currents(5), run)) == ["Affine", "NIRGraph"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_a_voltage_of_exactly_the_threshold(strict, round_trip):
    thresholds = torch.tensor([0.0, 0.25, 0.5, 1.0, 3.0])
    x = torch.randint(-1, 4, (9, 4, 5)) / 4
    round_trip(snncore.IF(thresholds, surrogate=snncore.surrogate.ATan(strict=strict)), x)
    round_trip(neuron.IFNode(step_mode="m"), x)


def test_a_model_that_is_written_for_one_length(round_trip):
    round_trip(Lambda(lambda f, x: f(x.flatten(0, 1)).view(9, -1, 5) / 9, fc()), currents(5))


AT_ONCE = {"reset_mechanism": "zero", "reset_delay": False}
CELLS = {
    "Leaky": lambda **more: snntorch.Leaky(each(-0.2, 0.9), each(0.5, 2), **AT_ONCE, **more),
    "delayed": lambda **more: snntorch.Leaky(0.8, reset_mechanism="zero", **more),
    "no leak": lambda **more: snntorch.Leaky(1.0, learn_beta=True, **AT_ONCE, **more),
    "Synaptic": lambda **more: snntorch.Synaptic(0.6, each(0.1, 0.9), **AT_ONCE, **more),
    "RLeaky": lambda **more: snntorch.RLeaky(0.7, linear_features=5, **AT_ONCE, **more),
    "one to one": lambda **more: snntorch.RLeaky(0.7, -0.9, False, **AT_ONCE, **more),
}


@pytest.mark.parametrize("name", CELLS)
def test_snntorchs_cells_give_the_librarys_own_spikes(name):
    plain, x = nn.Sequential(fc(), CELLS[name](init_hidden=True)), 2 * currents(5)
    model = snncore.convert(copy.deepcopy(plain))
    expected = torch.stack([*map(plain, x)])
    assert 0 < expected.mean() < 1

    def scanned(linear, cell, x):
        cell.reset_mem()
        return cell.scan(linear(x)).spikes

    for exported, example in [(model, x[0]), (Lambda(scanned, *model), x)]:
        imported = snncore.from_nir(snncore.to_nir(exported, example, dt=DT), dt=DT)
        assert torch.equal(imported(x), expected)


def test_a_cell_that_returns_its_state(round_trip):
    cell, x = snncore.convert(CELLS["Synaptic"]()), currents(5)
    round_trip(Lambda(lambda c, x: c.scan(c.scan(x).spikes).spikes, cell), x)
    cell.reset_mem()
    round_trip(Lambda(lambda c, x: c(x)[0], cell), x, lambda x, m: torch.stack([*map(m, x)]))


FOR_SNNTORCH = {
    "LIF": (
        lambda: [
            fc(),
            snncore.LIF(3.0, v_threshold=0.3),
            nn.Linear(5, 3, False),
            snncore.PLIF(v_threshold=0.1),
        ],
        [5],
    ),
    "undecayed": (lambda: [fc(), snncore.LIF(each(2, 5), decay_input=False)], [5]),
    "CubaLIF": (
        lambda: [fc(), snncore.NormNeuron(norm(), snncore.SynapticLIF(each(0.2, 0.8)))],
        [5],
    ),
    "Conv2d": (
        lambda: [
            layer.SeqToANNContainer(nn.Conv2d(2, 3, 3), nn.AvgPool2d(2)),
            snncore.LIF(v_threshold=0.2),
        ],
        [2, 6, 6],
    ),
    "recurrent": (
        lambda: [fc(), snncore.Recurrent(snncore.SynapticLIF(), 5), fc(), snncore.SynapticLIF()],
        [5],
    ),
    "recurrent LIF": (lambda: [fc(), snncore.Recurrent(snncore.LIF(v_threshold=0.2), 5)], [5]),
}


def in_snntorch(model, x, folder):
    nir.write(path := folder / "model.nir", snncore.to_nir(model, x, dt=DT))
    theirs, state, spikes = import_from_nir(nir.read(path)), None, []
    for now in x:
        fired, state = theirs(now) if state is None else theirs(now, state)
        spikes.append(fired)
    return torch.stack(spikes).detach()


@pytest.mark.parametrize("name", FOR_SNNTORCH)
def test_snntorch_gives_the_same_spikes(name, tmp_path):
    layers, shape = FOR_SNNTORCH[name]
    model, x = nn.Sequential(*layers()).eval(), currents(*shape)
    assert 0 < model(x).mean() < 1
    assert np.array_equal(in_snntorch(model, x, tmp_path), model(x).detach())


@pytest.mark.parametrize(
    "make",
    [lambda: snncore.LIF(each(2, 5), v_threshold=0.3), lambda: snncore.SynapticLIF(v_reset=-0.5)],
)
@pytest.mark.filterwarnings("ignore:.*does not start at rest")
def test_snntorch_misreads_what_the_manual_says_it_does(make, tmp_path):
    model, x = make(), currents(5)
    assert not np.array_equal(in_snntorch(model, x, tmp_path), model(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (snncore.IF, "r != 1"),
        (snncore.LeakyIntegrator, "Unknown node type"),
        (lambda: snncore.LIF(v_threshold=each(1, 2)), "same for all neurons"),
    ],
)
def test_snntorch_refuses_what_the_manual_says_it_does(make, message, tmp_path):
    with pytest.raises((AssertionError, ValueError), match=message):
        in_snntorch(make(), currents(5), tmp_path)


def test_snntorch_flattens_the_batch_too(tmp_path):
    assert in_snntorch(nn.Flatten(2), currents(2, 3), tmp_path).shape == (9, 24)
