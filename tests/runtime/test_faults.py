"""Faults that users of such libraries have met, where no other file's subject covers them."""

import gc
import weakref

import pytest
import torch
from torch import nn

import snncore
from snncore import _torch, registry
from snncore.backends import discovery
from snncore.compat.spikingjelly import neuron
from snncore.program import program
from snncore.testing.oracle import assert_close, assert_matches, loop, uniform

# Triton's interpreter needs half a minute for these, so there they are among the long tests.
_OTHERS = (
    ["cupy", "triton"]
    if torch.cuda.is_available()
    else [pytest.param("triton", marks=pytest.mark.long)]
)
on_each_backend_at_scale = pytest.mark.parametrize(
    "backend", ["reference", "numba", *_OTHERS], indirect=True
)


@on_each_backend_at_scale
def test_a_gradient_is_summed_over_every_block(backend, device):
    layer, x = snncore.PLIF().to(device), uniform(4, 100_003, device=device)
    layer(x).sum().backward()
    w = layer.w.detach().double().requires_grad_()
    loop(layer._step, x.double(), {**layer.params, "w": w}).spikes.sum().backward()
    assert_close(layer.w.grad, w.grad.float())


def test_a_parameter_for_each_neuron_takes_effect_or_is_refused(backend, device):
    x = torch.ones(6, 2, 3, device=device)
    layer = snncore.IF(torch.tensor([1.0, 2.0, 3.0], device=device))
    assert layer(x).sum(0).tolist() == [[6, 3, 2]] * 2
    layer.v_threshold = torch.ones(4, device=device)
    with pytest.raises(ValueError, match=r"\[4\].*\[2, 3\]"):
        layer(x)


@pytest.mark.parametrize("changed", ["input", "parameter", "state"])
def test_a_change_before_backward_raises_or_does_no_harm(backend, device, changed):
    def gradient(is_changed):
        torch.manual_seed(0)
        leaves = [uniform(*shape, device=device) for shape in ((3, 4), (4,), (4,))]
        given = dict(zip(("input", "parameter", "state"), (1 + t for t in leaves), strict=True))
        x, tau, v = given.values()
        spikes = snncore.LIF(tau).scan(x, {"v": v}).spikes
        given[changed] += is_changed
        return torch.autograd.grad(spikes.sum(), leaves)

    try:
        after_a_change = gradient(True)
    except RuntimeError as error:
        after_a_change = str(error)
    if isinstance(after_a_change, str):
        assert "modified by an inplace operation" in after_a_change
    else:
        torch.testing.assert_close(after_a_change, gradient(False), rtol=0, atol=0)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("make", [snncore.LIF, neuron.MultiStepLIFNode])
def test_the_named_backend_is_the_one_that_runs(
    kernel_backend, device, add_backend, make, is_training
):
    real, ran = discovery.installed()[kernel_backend].backend, []

    class Watched(type(real)):
        name = f"watched{id(ran)}"

        def build(self, job):
            kernel = real.build(job)
            return kernel._replace(
                run=lambda *given: (ran.append(job.plan.backward), kernel.run(*given))
            )

    layer = make().train(is_training)
    with snncore.use_backend(add_backend(Watched())):
        layer(uniform(4, 8, device=device)).sum().backward()
        snncore.reset(layer)
        with torch.no_grad():
            layer(uniform(4, 8, device=device))
    assert ran == [False, True, False]
    with snncore.use_backend(kernel_backend), pytest.raises(snncore.BackendError, match="on meta"):
        make().train(is_training)(torch.empty(4, 8, device="meta"))


@on_each_backend_at_scale
def test_a_thousand_layers_leave_nothing(backend, device):
    x = uniform(2, 4, device=device)

    def churn(count):
        for index in range(count):
            layer = snncore.Neuron(lambda x, v, *, k: (x + v, k * v), {"k": nn.Parameter(x[0])})
            spikes = layer(x)
            if index % 2:
                spikes.sum().backward()
        return weakref.ref(layer)

    def holdings():
        program._recent.clear()
        gc.collect()
        on_the_gpu = torch.cuda.memory_allocated() if x.is_cuda else 0
        registry._forget_dead()
        return {*registry._by_name}, on_the_gpu, len(gc.get_objects())

    churn(2)
    programs, on_the_gpu, objects = holdings()
    last = churn(1000)
    later_programs, later_on_the_gpu, more_objects = holdings()
    # A bounded cache may drop an earlier test's program meanwhile.
    assert (last(), later_programs - programs, later_on_the_gpu) == (None, set(), on_the_gpu)
    assert more_objects - objects < 100


@pytest.mark.long
def test_offsets_past_32_bits_on_a_cpu():
    x = torch.rand(1 << 16, dtype=torch.float16).mul_(2).repeat(9, 1 << 12)
    x[-1, -4096:] += 0.5
    layer = snncore.LIF(backend="numba")
    spikes = layer(x.requires_grad_())
    (gradient,) = torch.autograd.grad(spikes, x, x.detach())
    tail = x[:, -4096:].detach().requires_grad_()
    expected = loop(layer._step, tail, layer.params).spikes
    assert torch.equal(spikes[:, -4096:], expected)
    assert_close(gradient[:, -4096:], torch.autograd.grad(expected, tail, tail.detach())[0])


@pytest.mark.gpu
def test_each_launch_makes_its_device_current_and_then_leaves_it(
    kernel_backend, device, monkeypatch
):
    """One GPU must do, so torch is made to report that another is current."""
    current, entered = [0], []

    class Switch(torch.cuda.device):
        def __enter__(self):
            current.append(self.idx)
            entered.append(self.idx)

        def __exit__(self, *error):
            current.pop()

    torch.manual_seed(0)
    layer = snncore.NormNeuron(nn.BatchNorm1d(13), snncore.LIF()).to(device)
    x = uniform(5, 11, 13, device=device)

    def work():
        results = []
        for stage in (
            lambda: layer(x),
            lambda: torch.autograd.grad(results[0].sum(), x)[0],
            lambda: snncore.unpack(snncore.pack(results[0].detach())),
        ):
            entered.clear()
            results.append(stage())
            yield results[-1], set(entered)

    # A launch keeps the two functions that it was built with, so these shapes are this test's own.
    monkeypatch.setattr(_torch, "current_cuda_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", Switch)
    expected = [result for result, _ in work()]
    current[0] = 1
    try:
        results, switches = zip(*work(), strict=True)
        assert (switches, current) == (({0}, {0}, {0}), [1])
    finally:
        current[0] = 0
    torch.testing.assert_close(list(results), expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_call_after_running_out_of_memory_works(kernel_backend, device):
    layer, small = snncore.PLIF(stateful=True).to(device), uniform(4, 64, device=device)
    vast = torch.ones(1, 64, device=device).expand(1 << 30, 64)
    layer(small)
    carried = layer._carried["v"]
    with pytest.raises(torch.OutOfMemoryError):
        layer(vast)
    assert layer._carried["v"] is carried
    assert_matches(layer._step, small, dict(layer.params), exact=False)
    layer(small).sum().backward()
    assert layer.w.grad.isfinite().all()
