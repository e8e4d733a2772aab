"""`lengths=`, around the kernels. The conformance suite has each dtype and layout."""

import copy
import io
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import snncore
from snncore.cli.layers import BUILT_INS
from snncore.runtime import lengths as runtime_lengths
from snncore.testing.lengths import assert_matches_each_sample
from snncore.testing.oracle import assert_close, fatigue, fatigue_params, uniform

DOUBLE = torch.float64


def through(layer):
    return lambda step, x, params, state, record, lengths: layer.scan(
        x, state, record, lengths=lengths
    )


@settings(max_examples=20)
@given(
    cls=st.sampled_from(list(BUILT_INS.values())),
    lengths=st.lists(st.integers(0, 34), min_size=1, max_size=4),
    extra=st.integers(1, 3),
)
def test_any_neuron_equals_each_sample_alone(quick_kernels, device, cls, lengths, extra):
    torch.manual_seed(0)
    layer = cls().to(device, DOUBLE)
    x = uniform(max(lengths) + extra, len(lengths), 3, high=1.5, device=device, dtype=DOUBLE)
    state = {name: uniform(3, high=0.1, device=device, dtype=DOUBLE) for name in layer._initial}
    run = through(layer)
    assert_matches_each_sample(
        layer._step, x, dict(layer.params), lengths, state, ["h"], exact=False, run=run
    )


def test_other_lengths_on_a_repeated_batch_first_call(backend, device):
    layer = snncore.Neuron(fatigue, fatigue_params(5, device=device), batch_first=True)

    def run(step, x, params, state, record, lengths):
        result = layer.scan(x.transpose(0, 1), lengths=lengths.int().cpu())
        assert torch.equal(layer(x.transpose(0, 1), lengths=lengths), result.spikes)
        return result._replace(spikes=result.spikes.transpose(0, 1))

    for lengths in ([4, 1, 2], [0, 3, 4]):
        x = uniform(4, 3, 5, device=device)
        assert_matches_each_sample(fatigue, x, dict(layer.params), lengths, run=run)


def test_a_stream_in_uneven_pieces(backend, device):
    layer, x = snncore.AdaptiveLIF(stateful=True), uniform(5, 2, 4, high=30, device=device)
    layer(x[:3], lengths=torch.tensor([3, 1]))
    rest = torch.stack([x[[3, 4, 4, 4], 0], x[1:, 1]], 1)
    layer(rest, lengths=torch.tensor([2, 4]))
    for name, expected in snncore.AdaptiveLIF().scan(x).state.items():
        assert torch.equal(layer.carried_state[name], expected)


def test_a_change_to_lengths_before_backward_does_no_harm(backend, device):
    x, lengths = uniform(4, 2, 3, device=device), torch.tensor([1, 4], device=device)
    output = snncore.LeakyIntegrator()(x, lengths=lengths)
    lengths.fill_(4)
    assert torch.autograd.grad(output.sum(), x)[0][:, 0, 0].tolist() == [0.5, 0, 0, 0]


def test_nan_in_the_paddings_gradient_reaches_nothing(backend, device):
    layer, x = snncore.PLIF().to(device), uniform(4, 2, 3, device=device)
    spikes, incoming = layer(x, lengths=torch.tensor([1, 4])), torch.ones_like(x)
    expected = torch.autograd.grad(spikes, [x, layer.w], incoming, retain_graph=True)
    incoming[1:, 0] = math.nan
    assert all(map(torch.equal, torch.autograd.grad(spikes, [x, layer.w], incoming), expected))


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_a_low_precision_does_not_round_the_count(device, name):
    precision = snncore.Precision(forward=torch.float8_e5m2, backward=torch.float8_e5m2)
    x = torch.ones(20, 2, device=device, requires_grad=True)
    lengths = torch.tensor([11, 19])
    output = snncore.scan(lambda x: x, x, lengths=lengths, precision=precision, backend=name).spikes
    assert (
        output.sum(0).tolist()
        == torch.autograd.grad(output.sum(), x)[0].sum(0).tolist()
        == [11, 19]
    )


def test_packed_spikes_are_zero_in_the_padding(kernel_backend, device):
    linear, x = nn.Linear(8, 1, device=device), torch.full((4, 2, 8), 5.0, device=device)
    with snncore.packed_spikes():
        total = linear(snncore.IF()(x.requires_grad_(), lengths=torch.tensor([1, 2]))).sum()
    assert torch.autograd.grad(total, linear.weight)[0].unique().item() == 3


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.neuron = nn.BatchNorm1d(5), snncore.PLIF(v_threshold=0.3)

    def forward(self, x, lengths):
        result = self.neuron.scan(self.norm(x.flatten(0, 1)).view(x.shape), lengths=lengths)
        return result.spikes + result.state["v"]


def trained(model, x, lengths):
    output = model(x, lengths)
    return [output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])]


def optimized(model, x, lengths):
    rows = snncore.explain(model, x, lengths).rows
    assert [row.is_fast for row in rows if row.kind == "norm"] == [True]
    return snncore.optimize(model, x, lengths)


def exported(model, x, lengths):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x.detach(), lengths)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def compiled(model, x, lengths):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("tool", [optimized, exported, compiled])
def test_under_a_tool(quick_kernels, device, tool):
    plain, x = Padded().to(device, DOUBLE), uniform(20, 3, 5, device=device, dtype=DOUBLE)
    model = tool(copy.deepcopy(plain), x, torch.tensor([1, 1, 1], device=device))
    plain.neuron.backend = "reference"
    for lengths in torch.tensor([[20, 0, 7], [3, 17, 16]], device=device):
        results = (trained(each, x, lengths) for each in (model, plain))
        torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"lengths\[1\] is 21"):
            model(x, torch.tensor([1, 21, 1]))


def test_more_steps_than_a_kernel_can_count_are_refused():
    x = torch.ones(1, 1).expand(runtime_lengths.MAX_STEPS + 1, 1)
    with pytest.raises(ValueError, match="may have 16777216 time steps"):
        snncore.IF()(x, lengths=torch.tensor([1]))


@pytest.mark.gpu
def test_on_a_gpu_nothing_waits(backend, device):
    layer, x = snncore.PLIF().to(device), uniform(20, 4, 8, device=device)
    on_the_cpu = torch.tensor([0, 20, 20, 5])
    on_the_gpu = on_the_cpu.to(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [layer.scan(x, lengths=lengths) for lengths in (on_the_gpu, on_the_cpu)]
        gradients = [torch.autograd.grad(y.spikes.sum(), [x, layer.w]) for y in outputs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(*outputs, rtol=0, atol=0)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_reads_them_again_or_refuses(kernel_backend, device):
    layer, x = snncore.LIF(), uniform(20, 2, 8, device=device).detach()
    lengths, graph = torch.tensor([20, 20], device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        spikes = layer(x, lengths=lengths)
        with pytest.raises(ValueError, match="CUDA graph would never read it again"):
            layer(x, lengths=torch.tensor([1, 2]))
    lengths[0] = 3
    graph.replay()
    assert_close(spikes, layer(x, lengths=lengths))
    assert not spikes[3:, 0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [-1, 5])
def test_a_gpu_asserts_their_range(length):
    """The assertion ends the process's use of the GPU, as an embedding's does."""
    program = "import torch, snncore; x = torch.ones(4, 2, 3).cuda()\n"
    program += f"snncore.IF()(x, lengths=torch.tensor([4, {length}]).cuda()).sum().item()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode
    assert "lengths must be from 0 to T" in done.stdout + done.stderr
