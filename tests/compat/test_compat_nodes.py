"""What our SpikingJelly nodes do beyond the equations: state, memory, tools and errors."""

import contextlib
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch.utils.flop_counter import FlopCounterMode

import snncore
from real_peers import assert_same, currents, with_gradients
from saved_tensors import large, saved_by
from snncore.backends.reference import ReferenceBackend
from snncore.compat.spikingjelly import functional, layer, neuron, surrogate

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.fixture
def jobs(add_backend):
    """Each job that is built, and each that is run."""

    class Recording(ReferenceBackend):
        name, built, run = "recording", [], []

        def build(self, job):
            self.built.append(job)
            kernel = super().build(job)
            return kernel._replace(run=lambda *given: (self.run.append(job), kernel.run(*given)))

    Recording.name += str(id(Recording))  # Programs keep their kernels under the backend's name.
    with snncore.use_backend(add_backend(Recording())):
        yield Recording


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_common_call_under_autocast(backend, device, dtype):
    node = neuron.MultiStepLIFNode(tau=2.0, detach_reset=True, backend="cupy")
    x = currents(5, 4, 16, device=device, dtype=dtype)
    with torch.autocast(device.type, dtype):
        spikes = node(x)
    expected = snncore.LIF(detach_reset=True, backend="reference").scan(x)
    assert (spikes.dtype, node.v.dtype) == (dtype, torch.float32)
    assert torch.equal(node.v, expected.state["v"])
    assert_same(*(with_gradients([s], [x]) for s in (spikes, expected.spikes)), 1e-2)


@pytest.mark.parametrize("steps", [4, 20])
def test_through_the_op_a_node_keeps_its_state_and_no_checkpoint(device, steps):
    x, results = currents(steps, 2, 8, device=device), []
    for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)):
        node = neuron.IzhikevichNode(a=0.2, b=0.1, step_mode="m", store_v_seq=True)
        with mode:
            outputs = [node(x), node(x), node.v_seq, node.v, node.w]
        results.append(with_gradients(outputs, [x]))
    assert_same(*results)


def test_v_seq_is_computed_only_when_read(jobs):
    node, x = neuron.MultiStepParametricLIFNode(), currents(6, 40)
    _, saved = saved_by(lambda: node(x))
    assert large(saved, 40) == [("float64", 240)]
    assert [len(job.writes) for job in jobs.run] == [1]
    stored = neuron.ParametricLIFNode(step_mode="m", store_v_seq=True)
    stored(x)
    expected = with_gradients([stored.v_seq], [x, stored.w])
    with torch.no_grad():
        node.w += 1  # As an optimizer would.
        assert node.v_seq is node.v_seq
    torch.testing.assert_close(with_gradients([node.v_seq], [x, node.w]), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_v_seq_after_its_input_has_changed(mode):
    node = neuron.MultiStepLIFNode()
    with mode():
        x = torch.rand(6, 40)
        node(x)
        assert torch.equal(node.v_seq[-1], node.v)
        node(x)
        x *= 2
        with pytest.raises(snncore.SnnError, match=r"changed in place.*store_v_seq = True"):
            _ = node.v_seq
        node.store_v_seq = True
        node(x)
        x *= 2
    assert torch.equal(node.v_seq[-1], node.v)


def test_v_seq_outlives_a_change_to_v():
    node = neuron.MultiStepLIFNode()
    node(torch.rand(6, 40))
    node.v *= 2
    assert torch.equal(2 * node.v_seq[-1], node.v)


def test_an_input_changed_before_backward_names_the_cure():
    x = 2 * currents(4, 8)
    x += neuron.MultiStepLIFNode()(x)
    with pytest.raises(RuntimeError, match=r"(?s)inplace operation.*`x = x \+ y`"):
        x.sum().backward()


def block(node, device="cpu"):
    torch.manual_seed(0)
    layers = layer.SeqToANNContainer(nn.Linear(5, 8), nn.BatchNorm1d(8))
    return nn.Sequential(layers, node, nn.Linear(8, 2)).to(device, torch.float64)


def izhikevich():
    return neuron.IzhikevichNode(v_threshold=0.4, a=0.2, b=0.1, step_mode="m")


def train(net, x, between):
    optimizer, seen = torch.optim.SGD(net.parameters(), 0.1), []
    for chunk in x.split(4):
        optimizer.zero_grad()
        seen += between(net, chunk, optimizer)
    return [*seen, *net.state_dict().values()]


def truncated(net, chunk, optimizer):
    net(chunk).square().sum().backward()
    optimizer.step()
    functional.detach_net(net)
    return [net[1].v, getattr(net[1], "v_seq", net[1].v)]


def two_calls(net, chunk, optimizer):
    (net(chunk[:2]).sum() + net(chunk[2:]).square().sum() + net[1].v.sum()).backward()
    optimizer.step()
    functional.reset_net(net)
    return []


def retained(net, chunk, optimizer):
    net(chunk[:2]).sum().backward(retain_graph=True)
    net(chunk[2:]).square().sum().backward()
    optimizer.step()
    snncore.reset(net)
    return []


@pytest.mark.parametrize("between", [truncated, two_calls, retained])
@pytest.mark.parametrize("make", [izhikevich, neuron.MultiStepParametricLIFNode])
@pytest.mark.thinned
def test_an_optimized_model_carries_the_same_state(make, between, device):
    x = currents(12, 6, 5, device=device).detach()
    fused = snncore.optimize(block(make(), device), x)
    expected = train(block(make(), device), x, between)
    torch.testing.assert_close(train(fused, x, between), expected, rtol=1e-9, atol=1e-9)


def test_an_optimized_model_follows_a_later_choice_of_backend(kernel_backend, device):
    x = currents(4, 6, 5, device=device).detach()
    plain, fused = (block(neuron.IFNode(step_mode="m"), device) for _ in range(2))
    with snncore.use_backend("reference"):
        expected = train(plain, x, truncated)
        with pytest.warns(RuntimeWarning, match="no neuron .* has reached a kernel"):
            snncore.optimize(fused, x)
    torch.testing.assert_close(train(fused, x, truncated), expected, rtol=1e-9, atol=1e-9)


def test_an_optimized_model_keeps_its_state_and_frees_the_input_in_backward(jobs):
    x, inputs = currents(4, 6, 5), []
    net = snncore.optimize(block(izhikevich()), x)
    net[0][0].register_forward_hook(lambda *given: inputs.append(weakref.ref(given[-1])))
    jobs.run.clear()
    loss = net(x).sum()
    assert [len(job.results) for job in jobs.run] == [2]
    loss.backward()
    assert inputs[0]() is None
    assert net[1].v.shape == net[1].w.shape == (6, 8)
    with pytest.raises(RuntimeError, match=r"(?s)a second time.*snncore.reset"):
        net(x).sum().backward()


@pytest.mark.parametrize("make", [izhikevich, neuron.MultiStepParametricLIFNode])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("reach", [torch.Tensor.detach, lambda tensor: tensor.data])
def test_the_state_is_the_one_that_forward_reached(make, backward, reach, device):
    def voltage(net):
        loss = net(x).sum()
        for parameter in (*net[0][1].parameters(), *net[1].parameters()):
            (parameter.data if backward else reach(parameter)).mul_(0.5)
        if backward:
            loss.backward()
        return net[1].v

    x = currents(4, 6, 5, device=device)
    fused = snncore.optimize(block(make(), device), x)
    torch.testing.assert_close(voltage(fused), voltage(block(make(), device)))


@pytest.mark.parametrize("changed", ["input", "state"])
def test_v_ignores_a_later_change_to_the_users_own_tensors(changed, device):
    def voltage(prepare):
        torch.manual_seed(0)
        x, v = currents(4, 6, 5, device=device), currents(6, 5, device=device)
        first = [nn.Identity() if changed == "input" else nn.Tanh()]
        norm = layer.SeqToANNContainer(nn.BatchNorm1d(5))
        net = prepare(nn.Sequential(*first, norm, neuron.MultiStepIFNode(9.0)).to(x), x)
        net[-1].v = 0.0 if changed == "input" else v
        net(x)
        (x if changed == "input" else v).data.mul_(2)
        return net[-1].v

    torch.testing.assert_close(voltage(snncore.optimize), voltage(lambda net, _: net))


def test_v_seq_notices_a_change_through_data(device):
    node, x = neuron.MultiStepLIFNode(), currents(6, 40, device=device)
    node(x)
    x.data.mul_(2)
    with pytest.raises(snncore.SnnError, match="store_v_seq"):
        _ = node.v_seq


def test_the_nodes_of_a_class_share_its_default_surrogate(monkeypatch):
    first, second, x = neuron.LIFNode(), neuron.LIFNode(), currents(30)
    monkeypatch.setattr(first.surrogate_function, "alpha", 2.0)
    own = neuron.LIFNode(surrogate_function=surrogate.Sigmoid(2.0))
    torch.testing.assert_close(*(torch.autograd.grad(node(x).sum(), x) for node in (second, own)))
    assert neuron.IFNode().surrogate_function.alpha == 4


def test_single_steps_fuse_with_batch_norm():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.BatchNorm1d(5), neuron.LIFNode(v_threshold=0.3)).double()

    x = currents(4, 6, 5)
    fused = snncore.optimize(make(), x[0])
    assert [row.is_fast for row in snncore.explain(fused, x[0]).rows if row.kind == "norm"] == [
        True
    ]
    assert_same(*(with_gradients([torch.stack([*map(n, x)])], [x]) for n in (fused, make())))


def test_new_numbers_compile_no_new_kernel(jobs):
    node, x = neuron.LIFNode(surrogate_function=surrogate.Sigmoid(), step_mode="m"), currents(3, 8)
    for step in range(1, 20):
        node.tau, node.v_threshold = 2 + step / 7, 1 + step / 41
        node.surrogate_function.alpha = 4 + step / 9
        node.reset()
        node(x)
    assert len(jobs.built) == 1


def test_its_spikes_are_kept_as_bits():
    net = nn.Sequential(neuron.MultiStepLIFNode(), nn.Linear(64, 1))

    def forward():
        with snncore.packed_spikes():
            return net(currents(4, 8, 64, dtype=torch.float32))

    assert large(saved_by(forward)[1], 256) == [("float32", 2048), ("uint8", 256)]


@pytest.mark.parametrize("shape", [(), (5,), (0, 3)])
def test_any_shape_of_step(shape):
    x = torch.full((3, *shape), 1.5)
    stepped = neuron.LIFNode()
    spikes = neuron.MultiStepLIFNode()(x)
    assert torch.equal(torch.stack([*map(stepped, x)]), spikes)
    assert torch.equal(spikes, snncore.LIF()(x))
    assert stepped.v.shape == shape


def test_whole_numbers_as_input():
    node = neuron.MultiStepIFNode(v_threshold=2)
    assert node(torch.ones(4, 1, dtype=torch.bool)).flatten().tolist() == [0, 1, 0, 1]


def test_copies_and_files_go_on_from_the_running_state():
    node, x = neuron.MultiStepParametricLIFNode(3.0), currents(4, 30)
    node.v_threshold = 0.5
    first, file = node(x), io.BytesIO()
    torch.save(node, file)
    clones = copy.deepcopy(node), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    v_seq, expected = node.v_seq, node(x)
    assert not torch.equal(first, expected)
    for clone in clones:
        assert clone.v.grad_fn is None
        assert torch.equal(clone.v_seq, v_seq)
        assert torch.equal(clone(x), expected)
    assert b"snncore.compat.spikingjelly._" not in pickle.dumps(neuron.BaseNode())
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        node.__setstate__({"_snncore_version": 2})


def test_replicas_and_moves_keep_states_apart():
    node, x = neuron.MultiStepLIFNode(), currents(4, 30)
    node(x)
    replica = node._replicate_for_data_parallel()
    replica.reset()
    assert torch.equal(replica(x), neuron.MultiStepLIFNode()(x))
    assert node.v is not replica.v
    assert replica._trace is node._trace
    assert node.to("meta").v.is_meta
    assert node.v_seq.is_meta
    assert node(x.to("meta")).shape == x.shape


def test_a_node_and_its_input_die_with_the_last_reference():
    node, x = neuron.MultiStepLIFNode(), currents(4, 30)
    node(x)
    node.reset()
    gc.disable()
    try:
        node(x)
        references = weakref.ref(node), weakref.ref(x)
        del node, x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_it_compiles_whole_and_follows_assignments(device):
    graphs = []

    def keep(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    x = currents(4, 6, 5, device=device)
    plain, net = (block(neuron.MultiStepParametricLIFNode(), device) for _ in range(2))
    compiled = torch.compile(net, backend=keep, fullgraph=True)
    for v_threshold in (0.5, 0.5, 0.3, 0.2):
        results = []
        for run, model in ((compiled, net), (plain, plain)):
            functional.reset_net(model)
            model[1].v_threshold = v_threshold
            outputs = [torch.cat([run(x), run(x)]), model[1].v, model[1].v_seq]
            results.append(with_gradients(outputs, [x, *model.parameters()]))
        torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    assert all("snncore.scan_forward" in graph for graph in graphs)


@dynamo_config.patch(recompile_limit=32)
def test_compiled_code_that_several_nodes_share_serves_each():
    torch.compiler.reset()
    call, x = torch.compile(lambda node, x: node(x), backend="eager"), currents(4, 30)
    surrogates = (surrogate.Sigmoid(2.0), surrogate.ATan(2.0), snncore.surrogate.Erf(2.0))
    nodes = [neuron.MultiStepLIFNode(surrogate_function=s) for s in surrogates]
    nodes += [neuron.MultiStepLIFNode(surrogate_function=f) for f in (torch.relu, torch.abs)]
    for node in (*nodes, neuron.MultiStepIFNode(), neuron.IFNode(2.0), neuron.IFNode()):
        compiled = with_gradients([call(node, x)], [x])
        node.reset()
        assert_same(compiled, with_gradients([node(x)], [x]))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: neuron.LIFNode(0.5), ValueError, "tau must be at least 1"),
        (lambda: neuron.ParametricLIFNode(1.0), ValueError, "init_tau must be above 1"),
        (lambda: neuron.IFNode(v_threshold="1"), TypeError, "v_threshold must be a number"),
        (lambda: neuron.IFNode(detach_reset=1), TypeError, "True or False"),
        (lambda: neuron.IFNode(1.0, 0.0, surrogate.ATan), TypeError, "an instance"),
        (lambda: neuron.IFNode(step_mode="multi"), ValueError, r"one of \['m', 's'\]"),
        (lambda: neuron.MultiStepIFNode(backend="lava"), ValueError, "backend must be one of"),
        (lambda: neuron.IFNode().register_memory("v", 0), ValueError, "already has 'v'"),
        (lambda: neuron.IFNode()([1.0]), TypeError, "must be a tensor"),
        (lambda: neuron.MultiStepIFNode()([1.0]), TypeError, "must be a tensor"),
        (lambda: neuron.MultiStepIFNode()(torch.ones(0, 3)), ValueError, "one time step"),
        (lambda: surrogate.ATan(-1.0), ValueError, "alpha must be above 0"),
        (lambda: layer.NeuNorm, AttributeError, "from the real SpikingJelly"),
        (lambda: functional.reset_net([]), TypeError, r"nn\.Module"),
        (lambda: functional.set_step_mode(nn.ReLU(), "x"), ValueError, "step_mode"),
        (lambda: layer.SeqToANNContainer()(torch.ones(3)), ValueError, r"\[T, batch"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_stale_state_names_its_cure_and_is_kept():
    node = neuron.MultiStepLIFNode()
    node(torch.ones(2, 4, 3))
    with pytest.raises(ValueError, match=r"\[4, 3\].*\[1, 3\].*reset_net"):
        node(torch.ones(2, 1, 3))
    assert node.v.shape == (4, 3)
