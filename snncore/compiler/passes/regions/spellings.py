"""Other ways to write some of torch's functions, for which Inductor's kernels are far faster.

Each works on its input's axes in the order of their memory, and so keeps that layout. Left alone,
Inductor gathers pixels one by one, and may then run along the wrong axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snncore.backends.layout import memory_order
from snncore.compiler import functions


def _in_memory_order(x: Tensor) -> tuple[tuple[int, ...], list[int]]:
    """The order of its axes, and the permutation that undoes that."""
    order = tuple(range(x.dim())) if 0 in x.stride() else memory_order(x.stride())
    return order, [*map(order.index, range(x.dim()))]


def _cat(tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None) -> Tensor:
    if len({x.dim() for x in tensors}) > 1:  # torch skips an empty vector.
        return torch.cat([*tensors], dim if axis is None else axis)
    order, back = _in_memory_order(max(tensors, key=Tensor.numel))
    parts = [x.permute(order) for x in tensors]
    return torch.cat(parts, back[dim if axis is None else axis]).permute(back)


def _split_shape(x: Tensor, order: Sequence[int], sizes: Sequence[tuple[int, int]]) -> list[int]:
    """The shape of `x.permute(order)`, with a pair of `sizes` for each axis of space."""
    return [n for axis in order for n in (sizes[axis - 2] if axis > 1 else [x.shape[axis]])]


def _interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def read(
        size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **__: Any
    ) -> Any:
        return scale_factor, mode

    plain: Tensor = functional.interpolate(input, *args, **kwargs)  # A trace drops it if unused.
    (scale, mode), pairs = (
        read(*args, **kwargs),
        [*zip(plain.shape[2:], input.shape[2:], strict=True)],
    )
    scales = scale if isinstance(scale, tuple | list) else [scale or 1]
    # With other factors, torch's rounding may pick a neighbouring pixel.
    is_repeating = all(new in (old, 2 * old, 4 * old, 8 * old) for new, old in pairs)
    if mode not in ("nearest", "nearest-exact") or not is_repeating or any(n % 1 for n in scales):
        return plain
    if plain.shape == input.shape:  # The reshapes would make no copy.
        return plain
    order, back = _in_memory_order(input)
    x = input.to(plain.dtype).permute(order)
    x = x.reshape(_split_shape(input, order, [(old, 1) for _, old in pairs]))
    x = x.expand(_split_shape(input, order, [(old, new // old) for new, old in pairs]))
    return x.reshape([plain.shape[axis] for axis in order]).permute(back)


def _avg_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    plain = functional.avg_pool2d(input, *args, **kwargs)
    window = functions.read_average(2, *args, **kwargs)
    if input.dim() != 4 or window is None or window.kernel != window.stride:
        return plain
    sizes = [*zip(plain.shape[2:], window.kernel, strict=True)]
    if [n * k for n, k in sizes] != [*input.shape[2:]]:
        return plain
    order, back = _in_memory_order(input)
    windows = [back[axis] + 1 + (back[5 - axis] < back[axis]) for axis in (2, 3)]
    tiles = input.permute(order).reshape(_split_shape(input, order, sizes))
    return tiles.mean(windows, dtype=plain.dtype).permute(back)


SPELLINGS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    functional.interpolate: _interpolate,
    functional.avg_pool2d: _avg_pool2d,
}
