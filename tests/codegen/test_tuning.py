"""What tuning may not change: the results, and how many kernels a sweep compiles."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import snncore
from compiled_models import Net, each
from snn_cupy.writer import CudaWriter
from snn_triton import writer as triton_writer
from snn_triton.writer import TritonWriter
from snncore import _torch
from snncore.codegen import divisors, gpu_writer, tiling
from snncore.compat.methods.graphs import lift_literals
from snncore.frontend import binding
from snncore.program.lower import Target, lower
from snncore.testing import formats, training_jobs
from snncore.testing.oracle import assert_matches, fatigue, fatigue_params, uniform

GPU = torch.device("cuda", 0)


def jobs(layer, *shape, dtype=torch.float32):
    return training_jobs(layer, torch.empty(shape, dtype=dtype, device="meta"), GPU)


def test_division_by_a_parameter_is_exact(kernel_backend, device):
    count = 1 << 22 if device.type == "cuda" else 512
    special = torch.tensor([0.0, -0.0, 3, 6, torch.inf, -torch.inf, torch.nan, 3e38, 2e-38])
    x = torch.randint(-(2**31), 2**31, (4, count), dtype=torch.int32).view(torch.float32)
    by = torch.rand(count) * 10 ** torch.empty(count).uniform_(-9, 9)
    x[0, :81], by[:81] = torch.cartesian_prod(special, special).T
    x, by = x.to(device), by.to(device)
    got, wanted = snncore.scan(lambda x, *, by: x / by, x, {"by": by}).spikes, x / by
    same = (got.view(torch.int32) == wanted.view(torch.int32)) | got.isnan() & wanted.isnan()
    is_subnormal = (wanted.abs() < torch.finfo().tiny) & (x != 0) & by.isfinite()
    assert (same | is_subnormal).all()


@pytest.mark.parametrize(
    ("name", "inverted"),
    [
        ("H100 80GB HBM3", True),
        ("A100-SXM4-40GB", True),
        ("H800", False),
        ("H20", False),
        ("RTX A3000", False),
    ],
)
def test_only_a_gpu_that_is_fast_in_float64_inverts(monkeypatch, name, inverted):
    job, _ = jobs(snncore.Izhikevich(), 4, 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"NVIDIA {name}")
    ops = {line.op for line in divisors.with_inverted_divisors(job).plan.step}
    assert ("times_inverse" in ops, "div" in ops) == (inverted, not inverted)


@settings(max_examples=12)
@given(
    steps=st.sampled_from([17, 32, 49, 64]),
    prefetches=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    neurons=st.sampled_from([5, 128]),
)
def test_prefetching_or_not(kernel_backend, device, monkeypatch, steps, prefetches, dtype, neurons):
    monkeypatch.setattr(gpu_writer, "should_prefetch", lambda job, tiling: prefetches)
    params = fatigue_params(neurons, device=device)
    forget_calls(fatigue, params)
    assert_matches(fatigue, uniform(steps, neurons, device=device, dtype=dtype), params)


@pytest.mark.gpu
@pytest.mark.parametrize("neurons", [1 << 21, (1 << 21) + 2, (1 << 21) + 1])
@pytest.mark.parametrize("steps", [5, 17, 25, 35])
def test_large_layers_at_any_length(kernel_backend, device, steps, neurons):
    for dtype in (torch.bfloat16, *[torch.float32] * (steps > 20)):
        x = uniform(steps, neurons, device=device, dtype=dtype)
        assert_matches(fatigue, x, fatigue_params(1, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(19, 32, 32, 24, 24), (27, 31, 21, 23, 23), (9, 63, 33, 23, 23)])
def test_large_fused_blocks_at_any_length(device, shape):
    """The oracle is the same model in float32, whose kernels are not fitted to T."""

    def body(net, x):
        spikes = net.lif(each(net.norm, x))
        return each(net.pool, spikes), net.last(x + spikes)

    def outcome(dtype):
        tau = nn.Parameter(torch.full((shape[2], 1, 1), 2.0))
        layers = {"lif": snncore.LIF(tau), "last": snncore.PLIF(), "pool": nn.MaxPool2d(2)}
        model = Net(body, norm=nn.BatchNorm2d(shape[2]), **layers).to(device)
        given = x.to(dtype).requires_grad_()
        outputs = snncore.compile(model)(given)
        loss = sum(y.float().square().mean() for y in outputs) * 1e4
        return [*outputs, *torch.autograd.grad(loss, [given, *model.parameters()])]

    x = 2 * torch.randn(shape, device=device, dtype=torch.half)
    for found, expected in zip(outcome(torch.half), outcome(torch.float32), strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("steps", "neurons"), [(5, 515), (18, 130)])
def test_a_tail_of_its_own_and_turned_stores(device, monkeypatch, steps, neurons):
    monkeypatch.setattr(tiling, "_WORTH_FITTING", 1)
    monkeypatch.setattr(triton_writer, "_LARGE", 1)
    params, x = (
        fatigue_params(1, device=device),
        uniform(steps, neurons, device=device, dtype=torch.half),
    )
    forget_calls(fatigue, params)
    assert "tl.gather" in TritonWriter(jobs(snncore.LIF(), *x.shape, dtype=x.dtype)[0]).write().text
    with snncore.use_backend("triton"):
        assert_matches(fatigue, x, params)
    forget_calls(fatigue, params)


def test_only_large_halves_get_a_kernel_for_each_length():
    def kernels(neurons, dtype):
        sweep = (jobs(snncore.LIF(), steps, neurons, dtype=dtype)[0] for steps in range(9, 13))
        return len({CudaWriter(job).write().text for job in sweep})

    assert kernels(1 << 20, torch.half) == 4
    assert kernels(1 << 20, torch.float32) == kernels(1 << 12, torch.half) == 1


@pytest.mark.parametrize("is_new", [False, True])
def test_a_literal_divisor_is_inverted_as_this_torch_does(monkeypatch, is_new):
    monkeypatch.setattr(_torch, "is_at_least", lambda version: is_new)
    divisor = 1.7  # The two ways differ in the last bit.
    old, new = 1 / torch.tensor(divisor), torch.tensor(1 / divisor)
    assert old != new
    step = binding.bind(lambda x: x / 1.7, 1, {}, ()).step.program.step
    for form in (step, lift_literals(step, "cuda")[0]):
        for target, wanted in ((False, (new if is_new else old).item()), (True, 1 / divisor)):
            graph, _ = lower(form.graph, Target("cuda", target))
            found = [*map(graph.constant_value, range(len(graph.nodes)))]
            assert wanted in found or (is_new and form is not step)
    assert lift_literals(step, "cuda")[1] == (1 / divisor,) * is_new


def forget_calls(step, params):
    binding.bind(step, 1, params, ())[0].program.call_cache.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", formats.NARROW, ids=str)
@pytest.mark.parametrize("role", ["storage", "forward", "backward", "spikes"])
@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_each_format_at_each_vector_width(device, role, dtype, lanes):
    """Each width packs the bytes with other instructions."""
    bits = torch.randint(-(2**31), 2**31, (2, lanes * tiling._ENOUGH_THREADS), dtype=torch.int32)
    values = torch.stack([bits[0].view(torch.float32), 300 * torch.randn(bits.shape[1])]).to(device)
    x, results = values.clone().requires_grad_(), []
    for backend in ("triton", "reference"):
        precision = snncore.Precision(**{role: dtype})
        y = snncore.scan(absolute, x, backend=backend, precision=precision)[0]
        gradient = torch.autograd.grad(y, x, values.to(y.dtype)) if y.requires_grad else ()
        results.append([y.float(), *gradient])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def absolute(x):
    return torch.where(x < 0, -x, x)


def test_a_sweep_over_shapes_compiles_few_kernels():
    layer = snncore.LIF(nn.Parameter(torch.full((1,), 2.0)))
    by_steps = {TritonWriter(jobs(layer, t, 1024)[1]).write().text for t in range(1, 201)}
    by_size = {TritonWriter(jobs(layer, 20, 1 << n)[1]).write().text for n in range(1, 26)}
    assert len(by_steps) <= 10
    assert len(by_size) <= 3


def test_rules_follow_the_shape_and_the_program():
    def chosen(layer, *shape, dtype=torch.float32):
        writer = TritonWriter(jobs(layer, *shape, dtype=dtype)[1])
        return writer.tiling.lanes, writer.prefetches

    assert chosen(snncore.LIF(), 4, 1 << 20) == (4, False)
    assert chosen(snncore.LIF(), 128, 1 << 20) == (2, False)
    assert chosen(snncore.LIF(), 128, 1 << 20, dtype=torch.bfloat16) == (2, True)
    assert chosen(snncore.LIF(), 1000, 1 << 15) == (1, True)
    assert chosen(snncore.Izhikevich(), 128, 1 << 20) == (1, False)
    assert chosen(snncore.Neuron(lambda x: x.sin()), 16, 1 << 20) == (1, False)
