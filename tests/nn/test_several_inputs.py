"""Several inputs, around the kernels. The conformance suite has each broadcast and dtype."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import snncore
from snncore.backends.layout import Layout
from snncore.backends.reference import ReferenceBackend
from snncore.plugin import OPERATIONS
from snncore.testing.inputs import gated, gated_inputs, gated_params
from snncore.testing.oracle import assert_close, assert_matches, loop, uniform

FLOAT = torch.float32


def make(device, *shape, dtype=FLOAT, **options):
    params = gated_params(*shape, device=device, dtype=dtype)
    return snncore.Neuron(gated, params, inputs=3, **options)


def trained(function, inputs, *leaves):
    output = function(*inputs)
    floats = [x for x in inputs if x.requires_grad]
    return [output, *torch.autograd.grad(output.square().sum(), [*floats, *leaves])]


def assert_all_close(got, wanted):
    for pair in zip(got, wanted, strict=True):
        assert_close(*pair)


def oracle_of(layer):
    return lambda *inputs: loop(gated, inputs, layer.params).spikes


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_layer_on_its_first_and_later_calls(backend, device, batch_first):
    layer = make(device, 5, batch_first=batch_first)

    def run(*inputs):
        if batch_first:
            return layer(*(x.transpose(0, 1).contiguous() for x in inputs)).transpose(0, 1)
        return layer(*inputs)

    for _ in range(2):
        inputs = gated_inputs(4, 3, 5, device=device, dtype=FLOAT)
        assert_all_close(
            trained(run, inputs, layer.gain), trained(oracle_of(layer), inputs, layer.gain)
        )


def test_scan_and_a_lone_neuron(backend, device):
    layer, inputs = make(device, 1), gated_inputs(4, 1, 1, device=device, dtype=FLOAT)
    expected = loop(gated, inputs, layer.params, record=["v"])
    result = layer.scan(tuple(x[:, 0, 0] for x in inputs), record=["v"])
    assert torch.equal(result.traces["v"], expected.traces["v"][:, 0, 0])
    assert torch.equal(result.state["v"], expected.state["v"][0, 0])


@settings(max_examples=25)
@given(
    orders=st.tuples(*[st.permutations(range(4))] * 2),
    shape=st.lists(st.integers(1, 3), min_size=4, max_size=4),
    varies=st.lists(st.booleans(), min_size=4, max_size=4),
    is_expanded=st.booleans(),
)
def test_any_broadcast_in_any_layout(quick_kernels, device, orders, shape, varies, is_expanded):
    def laid_out(order, *sizes):
        x = uniform(*sizes, high=1.5, device=device, dtype=torch.float64)
        return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

    torch.manual_seed(0)
    x = laid_out(orders[0], *shape)
    leak = laid_out(orders[1], *(n if vary else 1 for n, vary in zip(shape, varies, strict=True)))
    leak = leak.expand(shape) if is_expanded else leak
    assert_matches(gated, (x, leak, leak > 0.3), gated_params(device=device, dtype=x.dtype))


@pytest.mark.parametrize("shape", [(4, 1, 5), (4, 3, 1), (1, 3, 5), (1, 1, 1)], ids=str)
def test_a_broadcast_input_is_read_where_it_lies(kernel_backend, device, monkeypatch, shape):
    monkeypatch.setattr(Layout, "copy_broadcast", lambda *_, **__: pytest.fail("it is copied"))
    inputs = (uniform(4, 3, 5, device=device), uniform(*shape, high=1, device=device))
    assert_matches(gated, (*inputs, inputs[1] > 0.2), gated_params(device=device, dtype=FLOAT))


def test_an_empty_batch(backend, device):
    inputs = gated_inputs(3, 0, 5, device=device, dtype=FLOAT)
    assert_matches(gated, inputs, gated_params(5, device=device, dtype=FLOAT))


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_storage_rounds_every_input(device, name):
    layer = make(device, backend=name, precision=snncore.Precision(storage=torch.bfloat16))
    inputs = gated_inputs(18, 3, 5, device=device, dtype=FLOAT)

    def on_rounded(*inputs):
        return oracle_of(layer)(*(x + (x.bfloat16() - x).detach() for x in inputs[:2]), inputs[2])

    assert_all_close(trained(layer, inputs, layer.gain), trained(on_rounded, inputs, layer.gain))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(backend, device, dynamic):
    torch.compiler.reset()
    layer = make(device, 5)
    fast = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for steps in (4, 20) if dynamic else (4,):
        inputs = gated_inputs(steps, 3, 5, device=device, dtype=FLOAT)
        assert_all_close(
            trained(fast, inputs, layer.gain), trained(oracle_of(layer), inputs, layer.gain)
        )


def test_the_op_describes_its_gradients_rightly(quick_kernels, device):
    x, leak, gate = gated_inputs(20, 3, 5, device=device, dtype=FLOAT)
    x = x.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    text = snncore.nn.neuron.program_of(make(device), FLOAT).text
    tensors, lengths = [x, leak, gate.half().requires_grad_()], torch.tensor([20, 0, 7]).to(device)
    settings = ("nnn", [0.0, 0.9, 2.0], None)
    forward = (text, tensors, *settings, True, True, lengths)
    outcomes = torch.library.opcheck(torch.ops.snncore.scan_forward, forward)
    with torch.no_grad():
        spikes, _, checkpoint = torch.ops.snncore.scan_forward(*forward)
    saved = [*(tensor.detach() for tensor in tensors), checkpoint]
    backward = (text, saved, *settings, [spikes, None], [True] * 3, None, lengths)
    outcomes |= torch.library.opcheck(torch.ops.snncore.scan_backward, backward)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_exported_saved_and_trained_at_another_length(quick_kernels, device):
    layer, time = make(device, 5), {0: torch.export.Dim("T", max=1000)}
    example = tuple(x.detach() for x in gated_inputs(6, 3, 5, device=device, dtype=FLOAT))
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(layer, example, dynamic_shapes=(time, (time, time))), file
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    inputs = gated_inputs(35, 3, 5, device=device, dtype=FLOAT)
    assert_all_close(
        trained(loaded, inputs, loaded.gain), trained(oracle_of(layer), inputs, layer.gain)
    )


def test_under_a_dispatch_mode(quick_kernels, device):
    layer, inputs = make(device, 5), gated_inputs(20, 3, 5, device=device, dtype=FLOAT)
    with FlopCounterMode(display=False):
        got = trained(layer.forward, inputs, layer.gain)
    assert_all_close(got, trained(oracle_of(layer), inputs, layer.gain))


class TwoBranches(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(5) for _ in range(2))
        self.neuron = make(device, 5)

    def forward(self, x, gate):
        x, leak = (norm(x.flatten(0, 1)).view(x.shape) for norm in self.norms)
        return self.neuron(x, leak, gate)


def test_batch_norm_before_two_of_the_inputs(quick_kernels, device):
    plain = TwoBranches(device).to(device, torch.float64)
    x, _, gate = gated_inputs(4, 3, 5, device=device, dtype=torch.float64)
    fused = snncore.optimize(copy.deepcopy(plain), x, gate)
    rows = snncore.explain(fused, x, gate).rows
    assert [row.name for row in rows if row.kind == "norm" and row.is_fast] == ["norms.0"]
    results = (trained(model, (x, gate), *model.parameters()) for model in (fused, plain))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def test_norm_neuron_normalises_the_first_alone(backend, device):
    neuron, norm = make(device, 5, dtype=torch.float64), nn.BatchNorm1d(5).to(device, torch.float64)

    def plain(x, *later):
        return oracle_of(neuron)(norm(x.flatten(0, 1)).view(x.shape), *later)

    layer = snncore.NormNeuron(norm, neuron)
    inputs = gated_inputs(4, 3, 5, device=device, dtype=torch.float64)
    with pytest.raises(TypeError, match="takes 3 input"):
        layer(inputs[0])
    assert norm.num_batches_tracked == 0
    results = (trained(function, inputs, *layer.parameters()) for function in (layer, plain))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def test_a_pickle_keeps_the_count_in_a_format_of_its_own():
    layer, inputs = (
        make("cpu", backend="reference"),
        gated_inputs(4, 3, 5, device="cpu", dtype=FLOAT),
    )
    loaded = pickle.loads(pickle.dumps(layer))
    assert torch.equal(loaded(*inputs), layer(*inputs))
    assert repr(loaded).endswith("inputs=3)")
    assert [each.__getstate__()["version"] for each in (layer, snncore.LIF())] == [3, 1]


def test_a_backend_without_the_capability_is_passed_over_or_named(add_backend):
    class Older(ReferenceBackend):
        name, operations = "older", OPERATIONS

        def refusals(self, request):
            return []

    inputs = gated_inputs(4, 3, 5, device="cpu", dtype=FLOAT)
    layer = make("cpu", backend=f"{add_backend(Older())},reference")
    assert snncore.explain(layer, inputs).backend == "reference"
    layer.backend = "older"
    with pytest.raises(snncore.BackendError, match="older: it lacks the capability 'inputs'"):
        layer(*inputs)


def test_one_step_function_with_two_counts_of_inputs(quick_kernels, device):
    def step(a, b):
        return (a + b,) if calls_with_two else (a + b, b + 1)

    x, calls_with_two = torch.ones(2, 1, device=device), False
    assert snncore.scan(step, x).spikes.flatten().tolist() == [1, 2]
    calls_with_two = True
    assert snncore.scan(step, (x, 5 * x)).spikes.flatten().tolist() == [6, 6]
