"""A converted module keeps its class, and other libraries' tools give what they gave before."""

import copy
import functools
import gc
import importlib
import pickle
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import snntorch
import torch
from snntorch import utils
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import real_peers
import snncore
from compiled_models import Net, assert_equal, conv, each, images, logged, norm, step
from real_peers import assert_same, currents, import_part, is_converted, with_gradients

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
any_version = real_peers.fixture("sj", real_peers.EVERY_API)
with_step_modes = real_peers.fixture("stepping_sj", real_peers.ACTIVATION_BASED)
newest = real_peers.fixture("new_sj", real_peers.EVERY_API[-1:])


def both(make):
    """Two models with the same weights: a converted one and a plain one."""
    torch.manual_seed(0)
    ours = snncore.convert(make())
    torch.manual_seed(0)
    return ours, make()


def multi_step(sj, name="LIFNode", **options):
    if sj.api == "clock_driven":
        return getattr(sj.neuron, f"MultiStep{name}")(v_threshold=0.3, **options)
    return getattr(sj.neuron, name)(v_threshold=0.3, step_mode="m", **options)


def dense(sj, step_mode="m"):
    nodes = sj.neuron.LIFNode(v_threshold=0.2), sj.neuron.IFNode(v_threshold=0.2)
    model = nn.Sequential(sj.layer.Linear(8, 16), nodes[0], sj.layer.Linear(16, 4), nodes[1])
    sj.functional.set_step_mode(model, step_mode)
    return model


def cells():
    options = {"beta": 0.9, "threshold": 0.3, "init_hidden": True}
    recurrent = snntorch.RLeaky(linear_features=4, **options)
    return nn.Sequential(nn.Linear(8, 6), snntorch.Leaky(**options), nn.Linear(6, 4), recurrent)


def test_the_class_stays_and_other_instances_are_untouched(sj):
    real = multi_step(sj)
    before = [dict(vars(cls)) for cls in type(real).__mro__]
    ours = snncore.convert(copy.deepcopy(real))
    assert (type(ours), repr(ours)) == (type(real), repr(real))
    assert [dict(vars(cls)) for cls in type(real).__mro__] == before
    assert (is_converted(ours), is_converted(real)) == (True, False)
    assert [*ours.modules()] == [ours, ours.surrogate_function]


@pytest.mark.parametrize("step_mode", ["s", "m"])
@pytest.mark.parametrize("has_container", [False, True])
def test_spikingjellys_counters(new_sj, step_mode, has_container):
    counting, x = import_part("op_counter"), torch.rand(5, 3, 8)

    def make():
        model = dense(new_sj, step_mode)
        inner = new_sj.neuron.IFNode(v_threshold=0.2)
        container = new_sj.layer.LinearRecurrentContainer(inner, 4, 4, step_mode=step_mode)
        return model.append(container) if has_container else model

    def counts(model):
        names = ("Flop", "MemoryAccess", "NeuronState", "AC", "MAC", "SynOp")
        counters = [getattr(counting, f"{name}Counter")() for name in names]
        with counting.DispatchCounterMode(counters):
            model(x).sum().backward()
        new_sj.functional.reset_net(model)
        counters.append(by_function := counting.BaseCounter())
        by_function.rules[torch.Tensor.sub] = by_function.rules[torch.Tensor.add] = lambda *_: 1
        with counting.FunctionCounterMode([by_function]):
            model(x)
        return [counter.get_counts() for counter in counters]

    found, expected = map(counts, both(make))
    assert all(expected[:3])
    assert found == expected


@pytest.mark.parametrize("name", ["simple", "lemaire", "neuromc_runtime"])
def test_spikingjellys_energy_estimates(new_sj, name):
    estimate, x = getattr(import_part("op_counter"), f"estimate_{name}_energy"), torch.rand(5, 3, 8)
    found, expected = (estimate(model.eval(), x) for model in both(lambda: dense(new_sj)))
    assert repr(found) == repr(expected)


def test_a_counter_leaves_the_kernel_in_use(new_sj):
    ours, x = snncore.convert(multi_step(new_sj)), currents(3, 4)
    kernel = type(ours(x).grad_fn)
    with import_part("op_counter").DispatchCounterMode([]):
        assert type(ours(x).grad_fn) is not kernel
    assert type(ours(x).grad_fn) is kernel


def test_checkpointing_repeats_a_counted_call_as_it_ran(new_sj):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    def results(node):
        with Watching():
            spikes = checkpoint(lambda x: node.reset() or node(x), x, use_reentrant=False)
        return with_gradients([spikes], [x])

    x = currents(3, 9)
    assert_same(*map(results, both(lambda: multi_step(new_sj))))


def test_torchs_counter_sees_the_recurrent_products(stepping_sj):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.rand(5, 3, 8)).sum().backward()
        return counter.get_total_flops()

    def container():
        node = stepping_sj.neuron.IFNode()
        return stepping_sj.layer.LinearRecurrentContainer(node, 8, 8, step_mode="m")

    for make in (container, cells):
        found, expected = map(flops, both(make))
        assert found == expected > 0


def test_spikingjellys_monitors(stepping_sj):
    monitor, x = import_part("monitor"), torch.rand(5, 3, 8)
    kind = stepping_sj.neuron.LIFNode

    def records(model):
        model[1].store_v_seq = True
        monitors = [monitor.AttributeMonitor(name, False, model, kind) for name in ("v", "v_seq")]
        monitors += [monitor.OutputMonitor(model, kind), monitor.GradInputMonitor(model, kind)]
        model(x).sum().backward()
        return [each.records for each in monitors]

    found, expected = map(records, both(lambda: dense(stepping_sj)))
    assert all(expected)
    torch.testing.assert_close(found, expected)


def test_spikingjellys_precision_setting_is_followed(new_sj):
    ours, x = snncore.convert(multi_step(new_sj)), currents(3, 4)
    ours(x)
    ours._neuron_precision = (torch.float16, "fp32", "fp32")
    with (
        mock.patch.object(new_sj.functional, "lif_multi_step", return_value=(x, x[0], None)) as own,
        pytest.warns(RuntimeWarning, match="low-precision"),
    ):
        ours(x)
    assert own.call_args.kwargs["neuron_storage"] == torch.float16


def nodes_of(graph):
    return {name: node.to_dict() for name, node in graph.nodes.items()}, sorted(graph.edges)


@pytest.mark.filterwarnings("ignore")
def test_the_libraries_own_nir_exporters(new_sj):
    def leaky():
        cell = snntorch.Leaky(torch.full((6,), 0.9), torch.ones(6), init_hidden=True)
        return nn.Sequential(nn.Linear(8, 6), cell)

    exporters = {
        import_part("nir_exchange").export_to_nir: lambda: dense(new_sj, "s"),
        importlib.import_module("snntorch.export_nir").export_to_nir: leaky,
    }
    for export, make in exporters.items():
        x = torch.rand(8) if make is leaky else torch.rand(1, 8)
        found, expected = (nodes_of(export(model, x)) for model in both(make))
        assert "LIF" in [node["type"] for node in expected[0].values()]
        np.testing.assert_equal(found, expected)


def test_neurobench():
    with mock.patch.dict(sys.modules, {"tonic": mock.MagicMock(), "torchaudio": mock.MagicMock()}):
        models = importlib.import_module("neurobench.models")
        workload = importlib.import_module("neurobench.metrics.workload")
    x = torch.rand(5, 3, 8)

    def metrics(net):
        model = models.SNNTorchModel(net)
        model.register_hooks()
        with torch.no_grad():
            for _ in range(2):
                utils.reset(net)
                [*map(net, x)]
        kinds = (workload.SynapticOperations, workload.ActivationSparsity, workload.MembraneUpdates)
        return [kind()(model, None, [x[0]]) for kind in kinds]

    with pytest.warns(RuntimeWarning, match="a hook on self.recurrent"):
        found, expected = map(metrics, both(cells))
    assert all(expected)
    assert found == expected


def test_v_seq_is_computed_for_whoever_reads_it():
    with real_peers.spikingjelly(real_peers.OLDEST, "clock_driven") as sj:
        (ours, real), x = both(lambda: multi_step(sj)), currents(4, 9)
        assert_same([ours(x), *[*ours.memories()][::3]], [real(x), real.v, real.v_seq])
        ours(changed := x + 0)
        changed += 1
        with pytest.raises(snncore.SnnError, match="store_v_seq"):
            _ = ours.v_seq
        ours.store_v_seq = True
        real(x), real(x), ours(changed := x + 0)
        changed += 1
        torch.testing.assert_close(ours.v_seq, real.v_seq)


@pytest.mark.parametrize("stateless", [False, True])
@pytest.mark.thinned
def test_compile_fuses_a_node_with_its_norm(sj, stateless, device):
    def make():
        layers = {"conv": conv(), "bn": norm(), "lif": multi_step(sj, "ParametricLIFNode")}
        return Net(lambda n, x: n.lif(each(n.bn, each(n.conv, x))), **layers).to(device).double()

    ours, real = both(make)
    snncore.compile(ours, stateless=stateless)
    with logged() as log:
        for threshold in (0.3, 0.3, 0.3, 0.3, 0.6):
            for node in (ours.lif, real.lif):
                node.v_threshold = threshold
                if "v_threshold" in node._memories:
                    node.set_reset_value("v_threshold", threshold)
            assert_equal(step(ours, x := images()), step(real, x))
    assert (log.graphs, log.fused) == (2, ["bn", "bn"])
    if stateless:
        with pytest.raises(snncore.SnnError, match="stateless=False"):
            _ = ours.lif.v
        sj.functional.reset_net(ours.float())
        assert ours.lif.v == 0
    else:
        assert_equal(ours.lif.v, real.lif.v)


@pytest.mark.parametrize("changes_mode", [False, True])
def test_compiled_code_may_assign_and_read_a_nodes_attributes(stepping_sj, changes_mode):
    def run(node, x):
        node.reset()
        node.v = x[0] / 4
        first = node(x)
        node.v_threshold = 0.7
        if changes_mode:
            node.step_mode = "s"
        return first, node.v_seq, node(x[1] if changes_mode else x), node.v

    torch.compiler.reset()
    (ours, real), x = both(lambda: multi_step(stepping_sj, store_v_seq=True)), currents(4, 9)
    found = torch.compile(run, backend="eager")(ours, x)
    assert_same(with_gradients(found, [x]), with_gradients(run(real, x), [x]))


def test_one_graph_serves_each_instance(stepping_sj):
    def run(model, x):
        # An older torch cannot trace the deepcopy in the library's reset of its container.
        snncore.reset(model if torch.__version__ >= "2.13" else model[0])
        model[0].v = x[0] / 4
        return model(x), model[0].v, model[0].v_seq, model[1].y

    def make():
        inner = stepping_sj.neuron.IFNode(v_threshold=0.2)
        container = stepping_sj.layer.LinearRecurrentContainer(inner, 4, 4, step_mode="m")
        nn.init.uniform_(container.rc.weight, -0.3, 0.4)
        return nn.Sequential(multi_step(stepping_sj, store_v_seq=True), container).double()

    torch.compiler.reset()
    compiled, x = torch.compile(run, backend="snncore", fullgraph=True), currents(3, 5, 4)
    with logged() as log:
        for ours, real in (both(make), both(make)):
            assert_same(compiled(ours, x), run(real, x))
    assert log.graphs == 1


def test_compiled_code_may_assign_and_read_a_cells_state():
    def run(cell, x):
        cell.mem = x[0] / 4
        return torch.stack([cell(x[1]), cell(x[2])]), cell.mem

    torch.compiler.reset()
    (ours, real), x = both(lambda: snntorch.Leaky(0.9, init_hidden=True)), currents(3, 9)
    found = torch.compile(run, backend="snncore", fullgraph=True)(ours, x)
    assert_same(with_gradients(found, [x]), with_gradients(run(real, x), [x]), 1e-5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, "replica", "pickle"])
def test_a_copy_has_a_state_of_its_own(sj, duplicate):
    (ours, real), x = both(lambda: multi_step(sj)), currents(4, 9)
    ours(x), real(x)
    if duplicate == "replica":
        twin = ours._replicate_for_data_parallel()
    else:
        twin = pickle.loads(pickle.dumps(ours)) if duplicate == "pickle" else duplicate(ours)
    assert (type(twin), is_converted(twin)) == (type(real), True)
    assert_same([ours.v], [real.v])
    expected = [real(x), real.v]
    for node in (twin, ours):
        assert_same([node(x), node.v], expected)


@pytest.mark.parametrize("duplicate", [copy.copy, lambda cell: cell._replicate_for_data_parallel()])
def test_a_shallow_copy_of_a_cell_has_a_state_of_its_own(duplicate):
    (ours, real), x = both(lambda: snntorch.Leaky(0.9, init_hidden=True)), currents(2, 9)
    ours(x[0]), real(x[0])
    twin, expected = duplicate(ours), [real(x[1]), real.mem]
    for cell in (twin, ours):
        assert_same([cell(x[1]), cell.mem], expected, 1e-6)


@pytest.mark.parametrize(
    "duplicate",
    [lambda node: node, copy.deepcopy, lambda node: node._replicate_for_data_parallel()],
)
def test_a_node_and_its_state_die_with_the_last_reference(sj, duplicate):
    node = duplicate(snncore.convert(multi_step(sj)))
    node(currents(4, 9))
    gc.disable()
    try:
        node(currents(4, 9))
        references = weakref.ref(node), weakref.ref(node.v)
        del node
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_method_outlives_its_node(sj):
    ours, real = (node.forward for node in both(lambda: multi_step(sj)))
    x = currents(4, 9)
    for _ in range(2):
        assert_same([spikes := ours(x)], [expected := real(x)])
        assert type(spikes.grad_fn) is not type(expected.grad_fn)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_wrapped_forward_runs_the_copy(new_sj, duplicate):
    (ours, real), x = both(lambda: multi_step(new_sj)), currents(4, 9)
    ours.forward = functools.partial(ours.forward)
    twin = duplicate(ours)
    assert_same([twin(x), twin.v], [real(x), real.v])
    assert ours.v == 0


def test_a_call_goes_through_a_wrapped_multi_step_forward(stepping_sj):
    models, x = both(lambda: multi_step(stepping_sj)), currents(4, 9)
    for node in models:
        node.multi_step_forward = lambda x, inner=node.multi_step_forward: 3 * inner(x)
    assert_same(*([node(x)] for node in models))


def test_compiled_calls_carry_the_state(sj):
    torch.compiler.reset()
    (ours, real), x = both(lambda: multi_step(sj, "ParametricLIFNode").double()), currents(4, 3, 9)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    found = with_gradients([compiled(x), compiled(x), ours.v], [x, ours.w])
    assert_same(found, with_gradients([real(x), real(x), real.v], [x, real.w]))


def test_a_later_parametrization_is_followed(new_sj):
    x = currents(4, 9)
    for make, name in (
        (lambda: multi_step(new_sj, "ParametricLIFNode", init_tau=1.5), "w"),
        (lambda: snntorch.Leaky(0.9, init_hidden=True), "threshold"),
    ):
        models = both(make)
        for model in models:
            model(x)
            parametrize.register_parametrization(model, name, nn.Tanh())
        with pytest.raises(RuntimeError, match="Serialization of parametrized"):
            pickle.dumps(models[0])
        twin, expected = copy.deepcopy(models[0]), models[1](x)
        with pytest.warns(RuntimeWarning, match=f"self.{name} has a parametrization"):
            assert_same([models[0](x), twin(x)], [expected, expected])


def test_a_class_that_is_swapped_later_is_followed(new_sj):
    class Silent(new_sj.neuron.LIFNode):
        def multi_step_forward(self, x):
            return 0 * x

    ours = snncore.convert(multi_step(new_sj))
    ours.__class__ = Silent
    with pytest.warns(RuntimeWarning, match="replaced after"):
        assert not ours(currents(4, 9)).any()


def test_a_subclass_s_own_reset_gets_the_module(new_sj):
    seen = []

    class Counting(new_sj.neuron.IFNode):
        def reset(self):
            seen.append(self)
            super().reset()

    ours, x = snncore.convert(Counting(step_mode="m")), currents(4, 9)
    model = snncore.compile(nn.Sequential(ours), stateless=True)
    with FlopCounterMode(display=False):  # This saves the time to compile.
        assert torch.equal(model(x), model(x))
    assert {*seen} == {ours}
