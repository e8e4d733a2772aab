"""Where each neuron lies in memory, so that kernels can use tensors as they are."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import torch

from snncore._torch import is_lazy_zero
from snncore.backends.contract import DTYPES, Axis, Broadcast, Series, Spread


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Whether memory holds the tensor's values, unlike for torch's lazy negations and zeros."""
    return not (tensor.is_neg() or is_lazy_zero(tensor))


def geometry(tensor: torch.Tensor | None) -> tuple[Hashable, ...]:
    """All that a launch may assume about a tensor: its layout, `is_aligned` and `is_in_memory`."""
    if tensor is None:
        return (None,)
    is_lazy = tensor.is_neg() or is_lazy_zero(tensor)
    return tensor.shape, tensor.stride(), tensor.dtype, not tensor.data_ptr() % 16, is_lazy


def memory_format(tensor: torch.Tensor) -> torch.memory_format | None:
    """The tensor's memory format, if it is contiguous or channels-last."""
    if tensor.is_contiguous():
        return torch.contiguous_format
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return last if last and tensor.is_contiguous(memory_format=last) else None


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, from the outermost in memory."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


class Layout:
    """The order of a `[T, ...]` input's axes in memory, which every output shares.

    Neurons are numbered in that order. The axes inside the time axis make up a row.
    """

    def __init__(self, x: torch.Tensor) -> None:
        self.shape = tuple(x.shape)
        self.order = _axis_order(self.shape, x.stride())
        self._neuron_axes = [axis for axis in self.order if axis != 0]
        time = self.order.index(0)
        self._outer, self._inner = self.order[:time], self.order[time + 1 :]

    @property
    def neurons(self) -> int:
        return self._size(self._neuron_axes)

    @property
    def row(self) -> int:
        return self._size(self._inner)

    def _size(self, axes: Iterable[int]) -> int:
        return math.prod([self.shape[axis] for axis in axes])

    def series_geometry(self, steps: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of a new tensor with `steps` time steps."""
        return self.geometry_of((steps, *self.shape[1:]))

    def geometry_of(self, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of a new tensor with other sizes, and its axes in this order."""
        return tuple(shape), _dense_strides(shape, self.order)

    def step_geometry(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of a new tensor with one value for each neuron."""
        shape, strides = self.series_geometry(1)
        return shape[1:], strides[1:]

    @property
    def numbering(self) -> tuple[Axis, ...]:
        """Gives each neuron its index in a contiguous step, which no layout changes."""
        strides = _dense_strides(self.shape, range(len(self.shape)))
        sizes = [(self.shape[axis], strides[axis]) for axis in reversed(self._neuron_axes)]
        repeat, length, others = merged_axes(sizes)
        return (*[Axis(repeat, length, 1)] * (length > 1), *others) if others else ()

    def new_series(self, name: str, dtype: torch.dtype, steps: int) -> Series:
        return Series(name, dtype, True, self.row, steps * self.row if self._outer else 0, 1)

    def as_series(self, name: str, tensor: torch.Tensor) -> Series | None:
        """How a kernel can address `tensor`, or None if it needs `copy_series` first."""
        strides = tensor.stride()
        row_stride = self._common_stride(strides, self._outer, default=0)
        neuron_stride = self._common_stride(strides, self._inner, default=1)
        if row_stride is None or neuron_stride not in (0, 1) or not is_in_memory(tensor):
            return None
        step_stride = strides[0] if len(tensor) > 1 else 0
        return Series(
            name, tensor.dtype, is_aligned(tensor), step_stride, row_stride, neuron_stride
        )

    def copy_series(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty_strided(*self.series_geometry(len(tensor))).copy_(tensor)

    def as_spread(self, name: str, tensor: torch.Tensor) -> Spread | None:
        """How a kernel can address `tensor`, or None if it needs `copy_spread` first."""
        strides = (0, *tensor.expand(self.shape[1:]).stride())
        span, repeated = self._span(strides)
        is_readable = tensor.dtype in DTYPES and is_in_memory(tensor)
        if not is_readable or self._common_stride(strides, span, default=1) != 1:
            return None
        length = self._size(span)
        return Spread(name, tensor.dtype, is_aligned(tensor), self._size(repeated), length)

    def as_later_input(self, name: str, tensor: torch.Tensor) -> Series | Broadcast | None:
        """How a kernel can address `tensor`, or None if it needs `copy_broadcast` first."""
        whole = tensor.expand(self.shape)
        if not is_in_memory(tensor):
            return None
        if series := self.as_series(name, whole):
            return series
        span, repeated = self._span(strides := whole.stride())
        if self._common_stride(strides, span, default=1) != 1:
            return None
        sizes = (strides[0] if len(whole) > 1 else 0, self._size(repeated), self._size(span))
        return Broadcast(name, tensor.dtype, is_aligned(tensor), *sizes)

    def as_strided(self, name: str, tensor: torch.Tensor) -> Broadcast | None:
        """How a kernel with `STRIDES` can address `tensor`, or None if a copy is better."""
        strides = tensor.expand(self.shape).stride()
        sizes = [(self.shape[axis], strides[axis]) for axis in reversed(self._neuron_axes)]
        steps = [stride for size, stride in sizes if size > 1]
        # Each thread would read its own sector of a tensor that is too large to stay in the cache.
        if not (self.neurons and steps and is_in_memory(tensor)) or (steps[0] > 1 and all(steps)):
            return None
        step_stride = strides[0] if self.shape[0] > 1 else 0
        return Broadcast(name, tensor.dtype, is_aligned(tensor), step_stride, *merged_axes(sizes))

    def as_strided_spread(self, name: str, tensor: torch.Tensor) -> Spread | None:
        """`as_strided` for a tensor with no time axis."""
        found = self.as_strided(name, tensor) if tensor.dtype in DTYPES else None
        return found and Spread(*found[:3], found.repeat, found.length, found.axes)

    def copy_spread(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.copy_broadcast(tensor.expand(self.shape[1:]).unsqueeze(0), dtype)[0]

    def copy_broadcast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A dense copy over time and the fewest neighbouring axes that hold all its values."""
        whole = tensor.expand(len(tensor), *self.shape[1:])
        kept = [0, *self._span(whole.stride())[0]]
        part = whole[tuple(slice(None if axis in kept else 1) for axis in range(whole.dim()))]
        strides = _dense_strides(part.shape, [0, *self._neuron_axes])
        return part.new_empty_strided(part.shape, strides, dtype=dtype).copy_(part)

    def _span(self, strides: Sequence[int]) -> tuple[list[int], list[int]]:
        """Returns the run of axes along which values differ, and the axes inside that run."""
        axes = self._neuron_axes
        varying = [i for i, axis in enumerate(axes) if strides[axis] and self.shape[axis] > 1]
        if not varying:
            return [], []
        return axes[varying[0] : varying[-1] + 1], axes[varying[-1] + 1 :]

    def _common_stride(
        self, strides: Sequence[int], axes: Sequence[int], default: int
    ) -> int | None:
        """The stride of these axes merged into one, or None if they do not merge."""
        axes = [axis for axis in axes if self.shape[axis] > 1]
        for outer, inner in itertools.pairwise(axes):
            if strides[outer] != strides[inner] * self.shape[inner]:
                return None
        return strides[axes[-1]] if axes else default


def merged_axes(sizes: Iterable[tuple[int, int]]) -> tuple[int, int, tuple[Axis, ...]]:
    """A `Spread`'s last three fields, given each axis's size and stride from the innermost on."""
    axes: list[Axis] = []
    repeat = 1
    for size, stride in sizes:
        last = axes[-1] if axes else Axis(0, 0, 0)
        if (last.repeat * last.length, last.stride * last.length) == (repeat, stride):
            axes[-1] = last._replace(length=last.length * size)
        elif size > 1 and stride:
            axes.append(Axis(repeat, size, stride))
        repeat *= size
    if axes and axes[0].stride == 1:
        return axes[0].repeat, axes[0].length, tuple(axes[1:])
    return 1, 1, tuple(axes)


def _axis_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes in memory, outermost first. Sizes are only compared, so they may be symbolic."""
    axes = range(len(shape))
    if any(strides[axis] == 0 and shape[axis] != 1 for axis in axes[1:]):
        return list(axes)
    order = sorted(axes, key=lambda axis: (-strides[axis], bool(shape[axis] == 1)))
    neurons_outside = any(shape[axis] != 1 for axis in order[: order.index(0)])
    if strides[0] == 0 or shape[0] == 1 or not neurons_outside:
        return [0, *(axis for axis in order if axis != 0)]
    return order


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, size = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = size
        size *= torch.sym_max(shape[axis], 1)
    return tuple(strides)
