"""What `snncore bench` and the project's benchmarks measure."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from snncore.tools.timing import time_ms

Layer = Callable[..., Tensor]
Work = Callable[[], Sequence[Tensor]]
# Far larger than the last cache, which would flatter a copy.
_COPIED_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}


def draw(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """An input uniform on [0, 2), and a dense gradient for the spikes."""
    generator = torch.Generator(device).manual_seed(0)
    x = torch.empty(tuple(shape), dtype=dtype, device=device).uniform_(0, 2, generator=generator)
    return x.requires_grad_(), torch.empty_like(x).normal_(generator=generator)


def draw_like(x: Tensor, count: int) -> list[Tensor]:
    """Further inputs like the one that `draw` gives."""
    generator = torch.Generator(x.device).manual_seed(1)
    return [
        torch.empty_like(x).uniform_(0, 2, generator=generator).requires_grad_()
        for _ in range(count)
    ]


def work(layer: Layer, x: Tensor, gradient: Tensor | None, *later: Tensor) -> Work:
    """A training step, or inference if there is no gradient.

    It returns the spikes, and then any gradients: those of `x`, of the `later` inputs, and of the
    layer's parameters.
    """
    parameters = layer.parameters() if isinstance(layer, nn.Module) else ()
    leaves = [x, *(tensor for tensor in (*later, *parameters) if tensor.requires_grad)]

    def train() -> Sequence[Tensor]:
        spikes = layer(x, *later)
        return spikes, *torch.autograd.grad(spikes, leaves, gradient, allow_unused=True)

    def infer() -> Sequence[Tensor]:
        with torch.no_grad():
            return [layer(x, *later)]

    return infer if gradient is None else train


def floor_bytes(x: Tensor, *, is_training: bool, inputs: int = 1) -> int:
    """Forward reads each input and writes the output. Backward reads each input and a gradient,
    and writes a gradient for each. With one input, that is what a ReLU moves."""
    return (3 * inputs + 2 if is_training else inputs + 1) * x.nbytes


def copy_bytes_per_ms(device: torch.device) -> float:
    """The bytes that a large copy reads and writes."""
    size = _COPIED_BYTES.get(device.type, _COPIED_BYTES["cpu"])
    if device.type == "cuda":
        size = min(size, torch.cuda.mem_get_info(device)[0] // 4)
    source = torch.empty(size // 4, dtype=torch.float32, device=device).uniform_()
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_ms(lambda: target.copy_(source), device)


def replay_ms(work: Callable[[], object], device: torch.device) -> float:
    """The same work from a CUDA graph, which leaves the host's time out."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return time_ms(graph.replay, device)


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """The most that it holds at once, its results included. Only a GPU reports that."""
    if device.type != "cuda":
        return None
    gc.collect()  # Or what the collector frees meanwhile would hide as much.
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def flipped_share(spikes: Tensor, expected: Tensor) -> float:
    return int((spikes.float() != expected.float()).count_nonzero()) / spikes.numel()
