"""Each task with torch's operations: what it means, and the fallback for a missing kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.tasks import MaxPool, MaxUnpool, Moments, Pack, Pooling, Task, Unpack
from snncore.program.normalized import normalize, through_statistics


def torch_kernel(task: Task) -> Callable[..., object]:
    return functools.partial(_KERNELS[type(task)], task)


def to_bits(flags: Tensor) -> Tensor:
    """Packs the last axis of a bool tensor."""
    padded = torch.nn.functional.pad(flags.to(torch.uint8), (0, -flags.shape[-1] % 8))
    shifted: Tensor = padded.unflatten(-1, (-1, 8)) << _places(flags.device)
    return shifted.sum(-1, dtype=torch.uint8)


def along(axis: int, x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """Each vector, shaped to broadcast along that axis of `x`."""
    return [vector.view(-1, *[1] * (x.dim() - axis - 1)) for vector in vectors]


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _places(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)


def _pack(task: Pack, words: Tensor, bits: Tensor, invalid: Tensor) -> None:
    fired = (words & task.magnitude) != 0
    bits.copy_(to_bits(fired))
    if task.checked:
        invalid.copy_((fired & (words != task.one)).any())


def _unpack(task: Unpack, bits: Tensor, words: Tensor) -> None:
    flags = (bits[:, None] >> _places(task.device)).bitwise_and_(1)
    words.copy_(flags.view(-1)[: task.count]).mul_(task.one)


def _moments(task: Moments, x: Tensor, mean: Tensor, invstd: Tensor, *rest: Any) -> None:
    running_mean, running_var, eps, momentum = rest
    mean.copy_(x.mean(other_axes(x), dtype=mean.dtype))
    variance = (x - along(1, x, mean)[0]).square_().mean(other_axes(x))
    torch.rsqrt(variance + eps, out=invstd)
    if task.running:
        count = task.outer * task.inner
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            # torch's own update leaves the version alone, and an earlier call may have saved it.
            running.data.copy_((1 - momentum) * running.to(new.dtype) + momentum * new)


def _window(task: Pooling) -> list[list[int]]:
    """The kernel, stride, padding and dilation, as torch takes them."""
    return [list(values) for values in zip(*task.axes, strict=True)][2:]


def _has_partial_windows(task: Pooling) -> bool:
    return any(
        (pooled - 1) * stride + (kernel - 1) * dilation >= size + 2 * padding
        for size, pooled, kernel, stride, padding, dilation in task.axes
    )


def _window_starts(task: Pooling) -> list[Tensor]:
    ranges = [
        torch.arange(axis.pooled, device=task.device) * axis.stride - axis.padding
        for axis in task.axes
    ]
    return list(torch.meshgrid(ranges, indexing="ij"))


def _regroup(index: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """A row-major index, as one for each axis."""
    return [index // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]


def _max_pool(task: MaxPool, x: Tensor, pooled: Tensor, taps: Tensor, *norm: Tensor) -> None:
    compared = normalize(x, *along(1, x, *norm)).to(x.dtype) if task.normalized else x
    pool = getattr(torch.ops.aten, f"max_pool{len(task.axes)}d_with_indices")
    largest, indices = pool(compared, *_window(task), _has_partial_windows(task))
    if task.normalized:
        largest = x.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
    pooled.copy_(largest)
    tap: Any = 0
    places = _regroup(indices, x.shape[2:])
    for axis, start, place in zip(task.axes, _window_starts(task), places, strict=True):
        tap = tap * axis.kernel + (place - start).clamp_(min=0) // axis.dilation
    taps.copy_(tap)


def route_gradient(task: Pooling, dpooled: Tensor, taps: Tensor, like: Tensor) -> Tensor:
    """The gradient of a plain max-pooling. It can be differentiated again."""
    indices: Any = 0
    steps = _regroup(taps.long(), [axis.kernel for axis in task.axes])
    for axis, start, step in zip(task.axes, _window_starts(task), steps, strict=True):
        indices = indices * axis.size + (start + step * axis.dilation).clamp_(0, axis.size - 1)
    unpool = getattr(torch.ops.aten, f"max_pool{len(task.axes)}d_with_indices_backward")
    dx: Tensor = unpool(dpooled, like, *_window(task), _has_partial_windows(task), indices)
    return dx


def _max_unpool(task: MaxUnpool, dpooled: Tensor, taps: Tensor, dx: Tensor, *norm: Any) -> None:
    gradient = route_gradient(task, dpooled, taps, dx)
    if task.normalized:
        x, *vectors, share = norm
        gradient = gradient + through_statistics(x, *[*along(1, x, *vectors), share])
    dx.copy_(gradient)


_KERNELS: dict[type[Task], Callable[..., None]] = {
    Pack: _pack,
    Unpack: _unpack,
    Moments: _moments,
    MaxPool: _max_pool,
    MaxUnpool: _max_unpool,
}
