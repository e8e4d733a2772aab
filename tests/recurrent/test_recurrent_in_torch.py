"""A recurrent layer under torch's tools, and under ours."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pairwise
import snncore
from saved_tensors import large, saved_by
from snncore.testing.oracle import fatigue, fatigue_params, uniform
from snncore.testing.recurrence import assert_matches_loop, on_grid, scan_with_feedback

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
SIZE = 16


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Network(nn.Module):
    def __init__(self, **options):
        super().__init__()
        alpha, b = (nn.Parameter(torch.full((SIZE,), 0.5)) for _ in range(2))
        neuron = snncore.AdaptiveLIF(alpha, b=b, **options)
        self.norm = nn.BatchNorm1d(SIZE, track_running_stats=False)
        self.layer = snncore.Recurrent(neuron, SIZE, self_connections=False)
        self.layer.weight = nn.Parameter(on_grid(SIZE, SIZE))
        self.head = nn.Linear(SIZE, 2)
        nn.init.constant_(self.norm.bias, 2)

    def forward(self, x, lengths=None):
        return self.head(self.layer(self.norm(x.flatten(0, 1)).view(x.shape), lengths=lengths))


def results(model, x, *others, run=None):
    output = (model if run is None else run)(x, *others)
    return [output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])]


def assert_same(actual, expected, tolerance=1e-4):
    assert all(each.any() for each in expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_compiled_scan(device):
    x = uniform(5, 3, SIZE, device=device)
    params = fatigue_params(SIZE, device=device) | {"recurrent": on_grid(SIZE, SIZE, device)}
    state = {"f": uniform(SIZE, device=device), "feedback": torch.ones_like(x[0]).requires_grad_()}
    run = torch.compile(scan_with_feedback, fullgraph=True, backend="aot_eager")
    assert_matches_loop(fatigue, x, params, state, ["h"], run=run)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pairwise.marks())]
)
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "stateful": True}], ids=str)
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_compiled_model_with_changing_sizes(device, compiler, options):
    plain = Network(**options).to(device)
    model = copy.deepcopy(plain)
    run = torch.compile(model, fullgraph=True, backend=compiler)
    for steps in (4, 7, 5):
        shape = (3, steps) if options else (steps, 3)
        given = uniform(*shape, SIZE, device=device), torch.tensor([4, 1, 3], device=device)
        assert_same(results(model, *given, run=run), results(plain, *given))
        model.layer.detach()
        plain.layer.detach()


def test_an_exported_model_is_stored_and_trained_at_any_length(device):
    model, x = Network().to(device), uniform(5, 3, SIZE, device=device)
    steps = {"x": {0: torch.export.Dim("T", min=2)}}
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=steps), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    longer = uniform(8, 3, SIZE, device=device)
    gradients = []
    for each in (loaded, model):
        each(longer).square().sum().backward()
        gradients.append({name: value.grad for name, value in each.named_parameters()})
    torch.testing.assert_close(*gradients)


def test_the_op_checks_what_a_loaded_program_gives_it():
    text = snncore.nn.neuron.program_of(snncore.Neuron(lambda x: x.tanh()), torch.float32).text
    x, op = torch.zeros(2, 3, 4), torch.ops.snncore.recurrent_forward.default
    for size, kinds, into in ((5, "n", [0]), (4, "n", [1]), (4, "n", []), (4, "nn", [0])):
        with pytest.raises(ValueError, match=r"must have \[4, 4\]|does not fit"):
            op([x], torch.zeros(size, size), None, text, kinds, [0], into, None, *[False] * 3)
    given = ([x.requires_grad_()], torch.ones(4, 4), None, text, "n", [0], [0], None, *[True] * 3)
    torch.library.opcheck(op, given)


def under_a_flop_counter(model):
    def run(x):
        with FlopCounterMode(display=False):
            return model(x)

    return run


def packed(model):
    def run(x):
        with snncore.packed_spikes():
            return model(x)

    return run


@pytest.mark.parametrize(
    "wrap",
    [
        under_a_flop_counter,
        packed,
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
        lambda model: snncore.optimize(model, torch.rand(4, 2, SIZE).to(model.head.weight)),
    ],
    ids=["dispatch mode", "packed", "checkpoint", "optimize"],
)
def test_other_ways_to_run(device, wrap):
    model, x = Network().to(device), uniform(6, 3, SIZE, device=device)
    expected = results(model, x)
    assert_same(results(model, x, run=wrap(model)), expected)


def test_autocast_narrows_the_product_and_not_the_state(device):
    layer, x = snncore.Recurrent(snncore.LIF(), SIZE).to(device), uniform(5, 3, SIZE, device=device)
    x = (2 * x).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        mixed = layer.scan(x, record=["v"])
    assert mixed.traces["v"].dtype == torch.float32
    assert torch.autograd.grad(mixed.spikes.sum(), layer.weight)[0].dtype == torch.float32
    assert not torch.equal(mixed.traces["v"], layer.scan(x, record=["v"]).traces["v"])
    torch.testing.assert_close(mixed, layer.bfloat16().scan(x, record=["v"]), rtol=0, atol=0)


def test_backward_keeps_the_summed_input_the_states_and_the_spikes_as_bits(device):
    layer, x = (
        snncore.Recurrent(snncore.LIF(), SIZE).to(device),
        uniform(64, 40, SIZE, device=device),
    )
    count = x.numel()
    assert large(saved_by(lambda: layer(x))[1], count // 8) == [("float32", count)] * 3
    kept = large(saved_by(lambda: packed(layer)(x))[1], count // 8)
    assert kept == [*[("float32", count)] * 2, ("uint8", count // 8)]


def test_there_is_one_autograd_node(device):
    layer, x = snncore.Recurrent(snncore.LIF(), SIZE).to(device), uniform(5, 3, SIZE, device=device)
    spikes = layer(x)
    nodes = [node for node, _ in spikes.grad_fn.next_functions if node]
    assert [node.variable.shape for node in nodes] == [x.shape, layer.weight.shape]
    assert type(spikes.grad_fn) is type(layer.neuron(x).grad_fn)
