"""Fusion and packing at sizes that fill a GPU, with its streams, graphs and 64-bit offsets."""

import copy
import gc

import models
import pytest
import torch
from torch import nn

import snncore
from snncore.testing.networks import laid_out
from snncore.testing.oracle import assert_close, loop
from snncore.tools import measuring

pytestmark = pytest.mark.gpu
NETWORKS = {
    "SEW": lambda: models.sew_resnet18(10),
    "Spikformer": lambda: models.Spikformer(64, 2, 2, 10),
}


@pytest.mark.parametrize("layout", ["channels first", "channels last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(4, 33, 48, 28, 28), (3, 129, 37, 13, 11)], ids=str)
def test_wide_norm_neuron(device, shape, dtype, layout):
    """The neuron never fires, so no last bit can flip a spike and hide an error."""
    x = laid_out(torch.randn(shape, device=device).to(dtype) * 2 + 3, layout, 2)
    layer = snncore.NormNeuron(nn.BatchNorm2d(shape[2]), snncore.LeakyIntegrator()).to(device)
    norm, incoming = copy.deepcopy(layer.norm).double(), torch.rand_like(x)
    normalized = norm(x.double().flatten(0, 1)).view(shape)
    expected = loop(layer.neuron._step, normalized, layer.neuron.params).spikes
    found = layer(x)
    assert_close(found, expected.to(dtype))
    got = torch.autograd.grad(found, (x, layer.norm.bias), incoming)
    wanted = torch.autograd.grad(expected, (x, norm.bias), incoming.double())
    for a, b in zip((*got, layer.norm.running_var), (*wanted, norm.running_var), strict=True):
        assert_close(a, b.to(a.dtype))


@pytest.mark.parametrize("layout", ["channels first", "channels last"])
def test_variance_far_from_zero(device, layout):
    x = laid_out(torch.randn(4, 64, 32, 56, 56, device=device) + 1000, layout, 2)
    layer = snncore.NormNeuron(nn.BatchNorm2d(32, momentum=1.0), snncore.LIF()).to(device)
    layer(x)
    assert_close(layer.norm.running_var, x.detach().double().var((0, 1, 3, 4)).float())


def test_packing_past_32_bits(kernel_backend, device):
    spikes = torch.zeros((1 << 32) + 13, dtype=torch.bool, device=device)
    spikes[-4099:] = torch.rand(4099, device=device) < 0.5
    packed = snncore.pack(spikes)
    assert torch.equal(packed.bits[-1024:], snncore.pack(spikes[-8189:]).bits)
    assert torch.equal(snncore.unpack(packed)[-8189:], spikes[-8189:])
    del spikes, packed
    torch.cuda.empty_cache()


def test_fusion_past_32_bits(device):
    """Its batch repeats one sample, which alone gives the same statistics."""
    layers = models.EachStep(nn.BatchNorm2d(64), nn.MaxPool2d(2, 1))
    model = nn.Sequential(layers, snncore.LIF()).to(device)
    one = laid_out(torch.randn(2, 1, 64, 64, 64, device=device).bfloat16() * 2, "channels last", 2)
    many = laid_out(one.expand(-1, 4300, -1, -1, -1), "channels last", 2)
    snncore.optimize(model, one)
    results = []
    for x in (one, many):
        spikes = model(x)
        (gradient,) = torch.autograd.grad(spikes, x, spikes.detach())
        results.append((spikes[:, -1].clone(), gradient[:, -1].clone()))
        del spikes, gradient
    assert measuring.flipped_share(results[1][0], results[0][0]) < 1e-4
    assert_close(results[1][1], results[0][1])
    del many, x
    torch.cuda.empty_cache()


def training_step(model, x):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        logits = model(x)
    return logits.detach(), *torch.autograd.grad(logits.square().mean(), [*model.parameters()])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_never_waits_and_replays_from_a_graph(device, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    x = torch.randn(4, 4, 3, 64, 64, device=device)
    model = snncore.optimize(NETWORKS[name]().to(device), x)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            training_step(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        replayed = training_step(model, x)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, training_step(model, x)))


def test_channels_last_under_autocast_gives_the_plain_gradients(device):
    """Its neurons never fire, as above."""
    plain = NETWORKS["Spikformer"]().to(device)
    for path, module in list(plain.named_modules()):
        if isinstance(module, snncore.Neuron):
            plain.set_submodule(path, snncore.LeakyIntegrator())
    x = torch.randn(4, 8, 3, 64, 64, device=device)
    optimized = snncore.optimize(copy.deepcopy(plain), x)
    exact = copy.deepcopy(plain).double()
    truth = training_step(exact, x.double())

    def error(model):
        pairs = zip(training_step(model, x), truth, strict=True)
        return sum(float((a - b).norm() / b.norm().clamp(min=1e-3)) for a, b in pairs)

    assert error(optimized) < 1.5 * error(plain)


@pytest.mark.parametrize("name", NETWORKS)
def test_memory_falls_and_returns(device, name):
    x, plain = torch.randn(4, 16, 3, 128, 128, device=device), NETWORKS[name]().to(device)
    # A replay would allocate nothing, and so hide its memory from this count.
    optimized = snncore.compile(copy.deepcopy(plain), cuda_graphs=False)
    works = [lambda model=model: training_step(model, x) for model in (optimized, plain)] * 2
    # Autograd's own thread would let go of the last gradients at some later time.
    with torch.autograd.set_multithreading_enabled(False):
        *_, small, full = (measuring.peak_bytes(work, device) for work in works)
    assert small < 0.7 * full
    optimized(x)  # This captures it without autocast, and makes cuBLAS's workspaces for that.
    gc.collect()
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    optimized(x)
    assert torch.cuda.memory_allocated() == before
