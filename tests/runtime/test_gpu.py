"""What only a real GPU shows: vector loads, 64-bit offsets, streams, graphs and memory."""

import gc

import pytest
import torch

import snncore
from snncore.testing.oracle import (
    DTYPES,
    assert_close,
    assert_matches,
    fatigue,
    fatigue_params,
    loop,
    uniform,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(4, 1024, 1024), (19, 512, 1024), (7, 1001, 1023)], ids=str)
def test_wide_layers(kernel_backend, device, shape, dtype):
    real = torch.promote_types(dtype, torch.float32)
    params = fatigue_params(shape[-1], device=device, dtype=real)
    assert_matches(fatigue, uniform(*shape, device=device, dtype=dtype), params, record=["v"])


@pytest.mark.parametrize("layout", ["odd offset", "batch outermost", "odd step stride"])
def test_wide_layer_in_an_awkward_place(kernel_backend, device, layout):
    memory = uniform(5 << 20, device=device)
    strides = {"odd offset": (1 << 20, 1024, 1), "batch outermost": (1024, 4096, 1)}
    strides = strides.get(layout, ((1 << 20) + 1, 1024, 1))
    x = memory.as_strided((4, 1024, 1024), strides, int(layout == "odd offset"))
    assert_matches(fatigue, x, fatigue_params(1024, 1, device=device))


@pytest.mark.parametrize("make", [snncore.LIF, snncore.QIF, snncore.AdaptiveLIF])
def test_no_spike_in_twenty_million_differs(kernel_backend, device, make):
    layer, x = make(), 3 * torch.rand(20, 1 << 20, device=device)
    layer.params["alpha" if make is snncore.AdaptiveLIF else "tau"] *= 0.7
    fused, reference = (
        snncore.scan(layer._step, x, layer.params, backend=name)
        for name in (kernel_backend, "reference")
    )
    assert fused.spikes.any()
    assert torch.equal(fused.spikes, reference.spikes)
    assert torch.equal(fused.state["v"], reference.state["v"])


def test_offsets_past_32_bits(kernel_backend, device):
    x = torch.rand(9, 1 << 28, device=device, dtype=torch.float16).mul_(2).requires_grad_()
    layer = snncore.LIF()
    spikes = layer(x)
    (gradient,) = torch.autograd.grad(spikes, x, x.detach())
    tail = x[:, -4096:].detach().requires_grad_()
    expected = loop(layer._step, tail, layer.params).spikes
    assert torch.equal(spikes[:, -4096:], expected)
    assert_close(gradient[:, -4096:], torch.autograd.grad(expected, tail, tail.detach())[0])
    del x, spikes, gradient, tail
    torch.cuda.empty_cache()


def training_step(layer, x):
    spikes = layer(x)
    return spikes.detach(), *torch.autograd.grad(spikes.sum(), [x, *layer.parameters()])


def test_no_call_waits_for_the_gpu(backend, device):
    layer, x = snncore.PLIF().to(device), uniform(20, 64, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        spikes, *_ = training_step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert spikes.any()


def test_side_stream_and_graph_replay(kernel_backend, device):
    layer, x = snncore.PLIF().to(device), uniform(20, 4096, device=device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        training_step(layer, x)
    with torch.cuda.graph(graph, stream=stream):
        replayed = training_step(layer, x)
    x.detach().uniform_(0, 3)
    graph.replay()
    for got, wanted in zip(replayed, training_step(layer, x), strict=True):
        assert torch.equal(got, wanted)


def test_memory_returns(kernel_backend, device):
    x = uniform(20, 4096, device=device)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(100):
        snncore.PLIF().to(device)(x)
    assert torch.cuda.memory_allocated() == before
