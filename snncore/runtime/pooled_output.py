"""Pools a neuron's spikes inside its autograd node, so that they exist only as bits.

Forward writes the bits, and a task pools those. Where the windows tile the image, backward reads
the pooled gradient in place, so the spikes' gradient is never stored either.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import PACKED, STRIDES, Broadcast
from snncore.backends.devices import allocator
from snncore.backends.layout import Layout, is_aligned, is_in_memory, merged_axes
from snncore.backends.selection import Preference
from snncore.backends.task_launch import addressable, task_kernel
from snncore.backends.tasks import MAX_TAPS, MaxPoolBits, MaxUnpool, PoolBits, PooledAxis, Task
from snncore.runtime.call import SpikePool
from snncore.runtime.launch import Launch
from snncore.runtime.launch_spec import PooledGradient

ABILITIES = frozenset((PACKED, STRIDES))


def pooled_output(
    pool: SpikePool, x: Tensor, dtype: torch.dtype, preference: Preference, trains: bool
) -> "PooledOutput | None":
    """How spikes of that dtype are pooled, for input like `x`. None leaves it to the caller."""
    layout, sizes = Layout(x), [x.shape[axis] for axis in pool.axes]
    strides = layout.series_geometry(len(x))[1]
    inner = [strides[axis] for axis in pool.axes if x.shape[axis] > 1]
    if not (x.numel() and inner) or inner[-1] % 8 or layout.row < inner[0]:
        return None
    lying = [inner[-1] * math.prod(sizes[at + 1 :]) for at, size in enumerate(sizes) if size > 1]
    if pool.window is None:
        axes: Any = [PooledAxis(size, 1, size, size, 0, 1) for size in (1, math.prod(sizes))]
    else:
        axes = pool.window.axes_of([1, *sizes][-2:])
    if inner != lying or axes is None:
        return None
    if math.prod(axis.pooled for axis in axes) == math.prod(sizes):  # The caller could not tell.
        return None
    is_small = pool.window is None or math.prod(pool.window.kernel) <= MAX_TAPS
    if not is_small or (pool.is_average and not all(axis.is_tiled for axis in axes)):
        return None
    return PooledOutput(pool, tuple(axes), inner[-1], x, dtype, preference, trains)


class PooledOutput:
    """Wraps the launches of a neuron whose output lies in memory as `[batch, *axes, channels]`."""

    def __init__(
        self,
        pool: SpikePool,
        axes: tuple[PooledAxis, ...],
        channels: int,
        x: Tensor,
        dtype: torch.dtype,
        preference: Preference,
        trains: bool,
    ) -> None:
        layout, shape = Layout(x), list(x.shape)
        sizes = [axis.pooled for axis in axes] if pool.window else [1] * len(pool.axes)
        shape[pool.axes[0] : pool.axes[-1] + 1] = sizes[-len(pool.axes) :]
        self._pooled, self._whole = map(layout.geometry_of, (shape, x.shape))
        self._dtype, self._device, self._preference = dtype, x.device, preference
        self._count, self._channels, self._axes = x.numel(), channels, axes
        self._batch = x.numel() // (channels * math.prod(axis.size for axis in axes))
        self._fields = (x.device, dtype, self._batch, channels, True, axes, False)
        self.is_binary = not pool.is_average
        self._is_average, self._trains = pool.is_average, trains
        self.gradient = None
        if all(axis.is_tiled for axis in axes):
            share = 1 / math.prod(axis.kernel for axis in axes) if pool.is_average else None
            self.gradient = PooledGradient(self._address(layout), share)

    def _address(self, layout: Layout) -> Broadcast:
        """Where each neuron finds its window in a dense pooled tensor."""
        sizes, stride = [(self._channels, 1)], self._channels
        for axis in reversed(self._axes):
            sizes += [(axis.kernel, 0), (axis.pooled, stride)]
            stride *= axis.pooled
        images = layout.row // (self._count // self._batch)
        sizes += [
            (images, stride),
            (layout.neurons // layout.row, stride * images * layout.shape[0]),
        ]
        return Broadcast("", self._dtype, True, stride * images, *merged_axes(sizes))

    def _as_images(self, tensor: Tensor, *, is_pooled: bool = True) -> Tensor:
        """Its memory in the shape that a task takes."""
        height, width = (axis.pooled if is_pooled else axis.size for axis in self._axes)
        line = width * self._channels
        shape = (self._batch, self._channels, height, width)
        return tensor.as_strided(shape, (height * line, 1, line, self._channels))

    def forward(self, fire: Launch, place: int) -> Launch:
        """Completes a launch that leaves out the output, which then comes first.

        A max-pooling's own bits replace the neuron's, at `place`. What backward needs comes last.
        """
        empty, count = allocator(self._device), math.prod(self._pooled[0])
        needs_taps = self._trains and not self._is_average
        task: Task = MaxPoolBits(*self._fields, needs_taps=needs_taps)
        if self.gradient:
            task = PoolBits(*self._fields, needs_taps=needs_taps, is_average=self._is_average)
        pool = task_kernel(task, self._preference)

        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
            flat = [empty(*self._pooled, self._dtype), *fire(tensors, numbers)]
            pooled, bits = self._as_images(flat[0]), flat[place]
            if not self._is_average:
                flat[place] = empty((count // 8,), (1,), torch.uint8)
            if self.gradient:
                picked = torch.empty_like(bits) if needs_taps else flat[place]
            else:
                picked = torch.empty_like(pooled, dtype=torch.uint8)
            pool(bits, pooled, picked, flat[place])
            return (*flat, picked) if needs_taps else tuple(flat)

        return launch

    def backward(
        self,
        bind: Callable[[Sequence[Tensor], Sequence[Any]], Launch],
        saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None],
    ) -> Launch:
        """`bind` makes the neuron's launch. Its last gradient is the winners' bits, or None."""
        count, has_bits = len(saved), self.gradient and not self._is_average
        # A hook may give the input back in another layout, which would number the neurons anew.
        is_moved = Layout(saved[0]).geometry_of(saved[0].shape) != self._whole

        def rearranged(tensors: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Any]]:
            kept, (dy, *others) = tensors[: count - (not self._is_average)], tensors[count:]
            picked, x = tensors[count - 1], tensors[0]
            if is_moved:
                kept = (x.new_empty_strided(*self._whole).copy_(x), *kept[1:])
            if dy is not None:
                dy = self._dense(dy) if self.gradient else self._unpooled(dy, picked)
            return kept, (dy, *others, addressable(picked.contiguous()) if has_bits else None)

        run = bind(*rearranged((*saved, *incoming)))

        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
            kept, gradients = rearranged(tensors)
            return run((*kept, *gradients), numbers)

        return launch

    def _dense(self, dy: Tensor) -> Tensor:
        shape, strides = self._pooled
        is_laid_out = all(
            n == 1 or a == b for n, a, b in zip(shape, strides, dy.stride(), strict=True)
        )
        if is_laid_out and is_aligned(dy) and is_in_memory(dy):
            return dy
        return dy.new_empty_strided(shape, strides).copy_(dy)

    def _unpooled(self, dy: Tensor, taps: Any) -> Tensor:
        whole = dy.new_empty_strided(*self._whole)
        given = (
            self._as_images(self._dense(dy)),
            addressable(taps.contiguous(memory_format=torch.channels_last)),
        )
        unpool = task_kernel(MaxUnpool(*self._fields), self._preference)
        unpool(*given, self._as_images(whole, is_pooled=False))
        return whole
