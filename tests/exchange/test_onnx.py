"""`torch.onnx.export` with its defaults, run in onnxruntime on other input than the example."""

import copy
import random
import sys

import nir
import numpy as np
import onnx
import onnxruntime
import pytest
import snntorch
import torch
from torch import nn
from torch.testing import assert_close

import nir_graphs
import pairwise
import real_peers
import snncore
from compiled_models import slow
from layer_zoo import LAYERS, SIZE, Lambda, network
from snncore.compat.spikingjelly import layer, neuron
from snncore.program.graph import KERNEL_OPS

pytestmark = pytest.mark.usefixtures("quick_kernels")
BUILT_INS = [
    *(snncore.IF, snncore.LIF, snncore.PLIF, snncore.QIF, snncore.EIF, snncore.Izhikevich),
    *(snncore.SynapticLIF, snncore.AdaptiveLIF, snncore.IntegerLIF, snncore.LeakyIntegrator),
]
DYNAMIC = {0: "T", 1: "batch"}


def currents(*shape):
    """On a grid, so that a product's sum is the same in any order."""
    return torch.randint(-64, 192, shape) / 64


def on_a_grid(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((weight * 64).round() / 64)
    return model.eval()


@pytest.fixture
def export(tmp_path):
    """Returns a function that runs the file, which may have only ONNX's own operators."""

    def exported(model, *example, **options):
        if torch.__version__ < "2.9":  # Its default is the older exporter.
            options.setdefault("dynamo", True)
        torch.onnx.export(model.eval(), example, path := tmp_path / "model.onnx", **options)
        onnx.checker.check_model(stored := onnx.load(path), full_check=True)
        assert {each.domain for each in stored.opset_import} == {""}
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(*inputs):
            named = {to.name: x.numpy() for to, x in zip(session.get_inputs(), inputs, strict=True)}
            return [*map(torch.from_numpy, session.run(None, named))]

        run.operators = [node.op_type for node in stored.graph.node]
        return run

    return exported


@slow
def test_each_built_in_with_the_default_settings(export):
    layers = [cls() for cls in BUILT_INS]
    model = Lambda(lambda *given: [layer(given[-1]) for layer in layers], *layers)
    run, x = export(model, currents(12, 3, 50)), 2 * torch.randn(12, 3, 50)
    assert run.operators.count("Scan") == len(BUILT_INS)
    for each, found in zip(layers, run(x), strict=True):
        assert found.std() > 0
        assert torch.equal(found, each(x)), each


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pairwise.marks(n in ("Recurrent", "LIFNode"))) for n in LAYERS],
)
def test_each_kind_of_layer_at_another_length_and_batch(name, export):
    model = on_a_grid(network(name))
    run = export(model, currents(5, 3, SIZE), dynamic_shapes=(DYNAMIC,))
    for x in (currents(40, SIZE, SIZE), currents(1, 1, SIZE)):
        assert torch.equal(run(x)[0], model(x))
    assert run(currents(40, 2, SIZE))[0].std() > 0


def conductance(exc, inh, v, *, decay, surrogate=snncore.surrogate.ATan()):  # noqa: B008
    h = decay * v + exc * (2.0 - v) - inh * (v + 0.5)
    s = surrogate(h - 1)
    return s, h * (1 - s)


def test_two_inputs_with_lengths_feedback_and_a_trace(export):
    plain, fed = (snncore.Neuron(conductance, {"decay": torch.rand(SIZE)}, inputs=2) for _ in "ab")
    recurrent = on_a_grid(snncore.Recurrent(fed, SIZE, into=["exc", "inh"], self_connections=False))

    def both(plain, recurrent, exc, inh, lengths):
        found = recurrent.scan((exc, inh), record=["v"], lengths=lengths)
        return [plain(exc, inh), found.spikes, found.traces["v"], *found.state.values()]

    model = Lambda(both, plain, recurrent)
    example = (currents(5, 3, SIZE), currents(5, 1, SIZE), torch.tensor([5, 1, 3]))
    run = export(model, *example, dynamic_shapes=((DYNAMIC, {0: "T"}, {0: "batch"}),))
    given = (currents(9, 2, SIZE) / 2, currents(9, 1, SIZE) / 8, torch.tensor([4, 9]))
    assert_close(run(*given), model(*given), rtol=0, atol=0)


def test_a_stream_passes_its_state_in_and_out(export):
    def chunk(layer, x, v, i):
        spikes, state, _ = layer.scan(x, {"v": v, "i": i})
        return spikes, state["v"], state["i"]

    layer, x, state = snncore.SynapticLIF(), currents(9, 2, SIZE) / 4, torch.zeros(2, 2, SIZE)
    run, spikes = export(Lambda(chunk, layer), x[:1], *state.clone()), []
    for step in x.split(1):
        fired, *state = run(step, *state)
        spikes.append(fired)
    assert torch.equal(torch.cat(spikes), layer(x))


def every_operation(x, v, *, k):
    u = torch.maximum(x, v).minimum(k + 2)
    smooth = u.tanh() + u.sigmoid() + u.erf() + u.sin() * u.cos() + (-u.abs()).exp()
    roots = (u * u + 1).log() + u.abs().log1p() + u.abs().sqrt() + (u.abs() + 1) ** k / (k + 3)
    is_odd = ((u < 1) & (u != 0.5)) | ~(u <= 2) | (u == v) | (k > 1)
    return torch.where(is_odd, smooth, roots) + u.floor() - u.round(), u.float() * 0.5 - 1


def test_every_operation(export):
    layer, x = snncore.Neuron(every_operation, {"k": 0.7}), currents(6, 3, 40)
    assert snncore.nn.neuron.program_of(layer, torch.float64).operations >= {*KERNEL_OPS}
    assert_close(export(layer, currents(6, 3, 40))(x)[0], layer(x))


def barely_leaky(x, v, *, decay):
    v = 0.999995 * (decay * v) + x + 1e-9
    return v, v


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_exporter_rounds_away_no_constant(dtype, export):
    """Its optimizer takes a scalar close to 1 for 1, and `full` goes through float32."""
    layer = snncore.Neuron(barely_leaky, {"decay": torch.tensor(0.999995, dtype=dtype)})
    x = currents(30, 2, SIZE).to(dtype) * 1e-6
    assert torch.equal(export(layer, torch.zeros_like(x))(x)[0], layer(x))


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float16, None), (torch.float32, snncore.Precision(forward=torch.float16))],
)
def test_narrow_numbers(dtype, precision, export):
    layer = snncore.LeakyIntegrator(2.7, precision=precision, backend="reference")
    x = torch.randn(8, 2, 30).to(dtype)
    assert torch.equal(export(layer, torch.zeros_like(x))(x)[0], layer(x))


def noisy(x, v):
    return (x + v + 1e-3 * random.random() > 0.99).to(x), 0.5 * x


@pytest.mark.filterwarnings("ignore:.*slow Python loop")
def test_a_step_that_loops_says_that_its_length_is_fixed(export):
    layer, x = snncore.Neuron(noisy), currents(3, 2, 20)
    with pytest.warns(RuntimeWarning, match="T is fixed.*Python loop"):
        run = export(layer, torch.zeros_like(x))
    assert torch.equal(run(x)[0], layer(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["own step", "Recurrent"])
def test_the_older_exporter_says_so_too(name, export):
    model, x = on_a_grid(network(name)), currents(4, 3, SIZE)
    with pytest.warns(RuntimeWarning, match="T is fixed.*dynamo=True"):
        run = export(model, torch.zeros_like(x), dynamo=False)
    assert torch.equal(run(x)[0], model(x))


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_stateful_neuron_names_the_way_to_stream(dynamo, export):
    error = torch.onnx.OnnxExporterError if dynamo else snncore.SnnError
    with pytest.raises(error, match=r"state in and out through scan\(\)"):
        export(snncore.LIF(stateful=True), currents(2, 2, 2), dynamo=dynamo)


@pytest.mark.parametrize("speed_up", [snncore.optimize, lambda model, _: snncore.compile(model)])
def test_a_faster_model_exports_as_the_plain_one(speed_up, export):
    x = currents(4, 3, SIZE)
    model = on_a_grid(network("NormNeuron"))
    expected = model(x)
    assert torch.equal(export(speed_up(model, x), torch.zeros_like(x))(x)[0], expected)


@pytest.mark.parametrize("name", ["PLIF", "Recurrent"])
def test_the_older_exporter_takes_a_layer_alone(name, export):
    layer, x = on_a_grid(LAYERS[name]()), currents(4, 3, SIZE)
    with pytest.warns(RuntimeWarning, match="T is fixed"):
        run = export(layer, torch.zeros_like(x), dynamo=False)
    assert torch.equal(run(x)[0], layer(x))


def imported():
    """Every layer that `from_nir` makes, with whole weights, so that no sum rounds."""

    def whole(*shape):
        return torch.randint(-1, 3, shape).double().numpy()

    def pool(cls, *settings):
        return cls(*map(np.array, settings))

    def spiking(*shape):
        return nir.IF(np.ones(shape), 5 + whole(*shape), -np.ones(shape))

    nodes = {
        "conv": nir.Conv2d((6, 7), whole(2, 1, 3, 2), 1, (1, 0), 1, 2, whole(2)),
        "first": spiking(2, 6, 6),
        "sums": pool(nir.SumPool2d, (3, 3), (2, 1), (1, 0)),
        "means": pool(nir.AvgPool2d, (2, 2), (1, 2), (1, 1)),
        "rows": nir.Flatten(None, 1, 2),
        "line": nir.Conv1d(12, whole(2, 2, 3), 3, 1, 1, 1, whole(2)),
        "stacked": nir.Affine(whole(2, 2, 4), whole(2, 2)),
        "flat": nir.Flatten(None, 0, -1),
        "scale": nir.Scale(np.full(4, 0.125)),
        "late": nir.Delay(np.arange(4.0)),
        "last": spiking(4),
        "back": nir.Affine(whole(4, 4), whole(4)),
        "above": nir.Threshold(np.full(4, 0.5)),
    }
    edges = f"input {' '.join([*nodes][:-2])} above output, last back last, scale output"
    return snncore.from_nir(nir_graphs.graph([2, 6, 7], edges, **nodes), dt=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_shapes": ((DYNAMIC,),)},
        {"opset_version": 18 if torch.__version__ < "2.9" else 17},
        {"dynamo": False, "opset_version": 17},
    ],
    ids=["dynamic", "lowest opset", "older exporter"],
)
@pytest.mark.thinned
def test_each_layer_of_an_imported_network(options, export):
    model, x = imported(), currents(6, 3, 2, 6, 7)
    run = export(model, torch.zeros_like(x), **options)
    x = x[:5, :2] if "dynamic_shapes" in options else x
    assert model(x).std() > 0
    assert torch.equal(run(x)[0], model(x))


def test_a_sum_pool_from_a_pickle_of_format_1(export):
    size, x = np.array([3, 3]), currents(2, 2, 1, 6, 6)
    model = snncore.from_nir(nir_graphs.chain([1, 6, 6], nir.SumPool2d(size, size, 0 * size)), dt=1)
    model.n0 = nn.AvgPool2d((3, 3), divisor_override=1)
    expected = model(x)
    model.__setstate__(model.__getstate__() | {"version": 1})
    assert torch.equal(export(model, torch.zeros_like(x))(x)[0], expected)


@pytest.mark.filterwarnings("ignore:.*which is slow")
@slow
def test_a_stepwise_cycle_with_a_delay_runs_at_the_examples_length_alone(export):
    nodes = {"a": nir.IF(np.ones(4), np.ones(4)), "d": nir.Delay(np.arange(4.0))}
    model = snncore.from_nir(nir_graphs.graph([4], "input a output, a d a", **nodes), dt=1)
    x = currents(4, 3, 4) / 2
    with pytest.warns(RuntimeWarning, match="T is fixed.*cycle"):
        run = export(model, torch.zeros_like(x), dynamic_shapes=(({1: "batch"},),))
    assert torch.equal(run(x[:, :2])[0], model(x[:, :2]))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(x[:3])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", [1, 3])
def test_a_file_of_a_fixed_length_refuses_another(steps, export):
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": DYNAMIC}}
    run = export(snncore.LIF(), currents(steps, 2, SIZE), **options)
    with pytest.raises(Exception, match=r"Split|Squeeze"):
        run(currents(5, 2, SIZE))


class OwnForward(neuron.IFNode):
    def forward(self, x):
        self.v = self.v + x
        return self.neuronal_fire()


def beside_ours(other):
    return nn.Sequential(snncore.IF(), other)


@pytest.fixture
def library():
    with real_peers.spikingjelly(real_peers.NEW, "activation_based") as library:
        yield library


def real(part):
    """A module of the real SpikingJelly, for a test that has `library`."""
    return sys.modules[f"spikingjelly.activation_based.{part}"]


HIDDEN = {
    "compatible": neuron.IFNode,
    "own forward": OwnForward,
    "converted": lambda: snncore.convert(snntorch.Leaky(1.0, init_hidden=True)),
    "multi-step": neuron.MultiStepIFNode,
    "their multi-step": lambda: snncore.convert(real("neuron").LIFNode(step_mode="m")),
    "state left out": lambda: Lambda(
        lambda cell, x: cell(x, mem=x)[0], snncore.convert(snntorch.Synaptic(0.5, 0.5))
    ),
    "container": lambda: layer.ElementWiseRecurrentContainer(snncore.IF(), torch.add),
    "feedback": LAYERS["container"],
    "unconverted": lambda: beside_ours(snntorch.Leaky(1.0, init_hidden=True)),
    "their filter": lambda: beside_ours(real("layer").SynapseFilter(tau=2.0)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_state_is_refused(name, dynamo, export, library):
    error = torch.onnx.OnnxExporterError if dynamo else snncore.SnnError
    with pytest.raises(error, match=r"from call to call.*snncore\.reset\(self\)"):
        export(HIDDEN[name](), currents(2, 2, SIZE), dynamo=dynamo)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_reset_counts_for_its_own_export_alone(dynamo, export):
    node, x = neuron.MultiStepIFNode(), currents(3, 2, SIZE) / 2
    model = Lambda(lambda node, x: node.reset() or node(x), node)
    assert torch.equal(export(model, torch.zeros_like(x), dynamo=dynamo)(x)[0], model(x))
    model.function = lambda node, x: node(x)
    with pytest.raises(Exception, match="from call to call"):
        export(model, x, dynamo=dynamo)


def test_a_stateless_model_needs_no_reset(export):
    x, model = currents(3, 2, SIZE), nn.Sequential(LAYERS["container"](), layer.Dropout())
    expected = on_a_grid(model)(x)
    run = export(snncore.compile(model, stateless=True), torch.zeros_like(x))
    assert torch.equal(run(x)[0], expected)


def test_each_converted_node_may_get_its_state_just_before_its_call(export, library):
    def step(first, second, x, v):
        first.v = v
        x = first(x) + x
        second.v = v
        return second(x), second.v

    plain = Lambda(step, library.neuron.IFNode(), library.neuron.IFNode())
    x, v = currents(2, 2, SIZE) / 4
    run = export(snncore.convert(copy.deepcopy(plain)), x.clone(), v.clone())
    assert_close(run(x, v), [*plain(x, v)])


def test_other_libraries_neurons_stream_with_states_from_the_inputs(export, library):
    def step(node, cell, x, v, mem):
        node.v = v
        spikes, mem = cell(node(x) + x, mem)
        return spikes, node.v, mem

    plain = Lambda(step, library.neuron.IFNode(), snntorch.Leaky(0.5))
    ours = theirs = torch.zeros(2, 2, SIZE)
    run = export(snncore.convert(copy.deepcopy(plain)), torch.zeros(2, SIZE), *ours.clone())
    for x in currents(6, 2, SIZE) / 4:
        found, *ours = run(x, *ours)
        expected, *theirs = plain(x, *theirs)
        assert_close([found, *ours], [expected, *theirs])


@slow
def test_filters_and_delays_at_any_length(export):
    recurrent = snncore.Recurrent(snncore.LIF(v_threshold=0.5), 6, delay=snncore.Delay(6, 3))
    model = on_a_grid(
        nn.Sequential(
            snncore.Filter(torch.tensor([0.5])),
            snncore.DelayLinear(4, 6, 2),
            snncore.Filter(torch.randint(4, (34, 6)) / 16),
            recurrent,
            snncore.Delay(6, 2, width=1.5),
        )
    )
    run = export(model, currents(12, 3, 4), dynamic_shapes=(DYNAMIC,))
    for x in (currents(40, 5, 4), currents(2, 9, 4)):
        assert_close(run(x)[0], model(x))
    assert model(currents(40, 5, 4)).std() > 0


def test_delays_with_lengths(export):
    layers = snncore.DelayLinear(4, 6, 2), snncore.Delay(6, 3)
    model = Lambda(lambda a, b, x, n: b(a(x, lengths=n), lengths=n), *layers)
    run = export(model, currents(7, 3, 4), torch.tensor([7, 7, 7]))
    given = currents(7, 3, 4), torch.tensor([3, 0, 7])
    assert_close(run(*given)[0], model(*given))


def test_noise_keeps_its_distribution(export):
    layer = snncore.Neuron(lambda x, v: (v + x + 2 * torch.randn_like(v), torch.bernoulli(x)))
    run = export(nn.Sequential(layer), torch.zeros(3, 20000))
    (first,), (second,) = (run(torch.full((3, 20000), 0.5)) for _ in range(2))
    assert_close(first.mean(1), torch.tensor([0.5, 1, 1]), atol=0.08, rtol=0)
    assert_close(first.var(1), torch.tensor([4, 4.25, 4.25]), atol=0.25, rtol=0)
    assert (torch.cat([first, second]).corrcoef() - torch.eye(6)).abs().max() < 0.04
