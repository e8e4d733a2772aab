"""Finds out by trial whether a torch function treats each step, or each sample, by itself.

Random operands show any mixing at once, so no list of functions is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.streaming.signals import Time, tensors_in

_Function = Callable[[Sequence[Tensor]], Any]
_TOLERANCE = 0.03  # Of a result's largest value. A 16-bit product rounds by nearly a hundredth.


def _random_like(x: Tensor) -> Tensor:
    """Integers may be indices, so they stay in their range, if that has two values."""
    if x.is_floating_point():
        return torch.randn_like(x)
    if x.dtype == torch.bool:
        return torch.rand_like(x, dtype=torch.float32) < 0.5
    low, high = map(int, x.aminmax()) if x.numel() else (0, 0)
    low = low - 1 if low == high > 0 else low
    return torch.randint_like(x, low, max(high, low + 1) + 1)


def time_of(whole: Tensor, step: Tensor, like: Time) -> Time | None:
    """Where a result has its steps, given its shape for one. `like` is that of an operand."""
    pairs = [*enumerate(zip(whole.shape, step.shape, strict=False))]
    axes = [axis for axis, (full, own) in pairs if full != own]
    if whole.dim() != step.dim() or len(axes) != 1:
        return None
    fits = whole.shape[axes[0]] == step.shape[axes[0]] * like.length
    return like._replace(axis=axes[0]) if fits and step.shape[axes[0]] % like.outer == 0 else None


def acts_on_each_step(
    on_whole: _Function,
    on_step: _Function,
    operands: Sequence[tuple[Tensor, Time]],
    times: Sequence[Time],
) -> bool:
    """Whether `on_step` gives each step of what `on_whole` does. `times` are the results'."""
    wholes, length = [], times[0].length
    for x, time in operands:
        wholes.append(whole := _random_like(x))
        if x.is_floating_point():  # Steps of the same statistics would hide a norm over time.
            split = whole.unflatten(time.axis, (time.outer, length, -1)).movedim(time.axis + 1, -1)
            split.mul_(1 + 2 * torch.rand_like(split.flatten()[:length])).add_(
                torch.randn_like(split.flatten()[:length])
            )
    expected = tensors_in(on_whole(wholes))
    for index in {0, length // 2, length - 1}:
        steps = [time.step_of(x, index) for x, (_, time) in zip(wholes, operands, strict=True)]
        for found, whole, time in zip(tensors_in(on_step(steps)), expected, times, strict=True):
            if not _is_close(found.double(), time.step_of(whole, index).double()):
                return False
    return True


def _is_close(found: Tensor, expected: Tensor) -> bool:
    sizes = expected[expected.isfinite()].abs()
    limit = _TOLERANCE * float(sizes.median() + sizes.mean()) if len(sizes) else 0
    return bool(torch.isclose(found, expected, _TOLERANCE, limit, equal_nan=True).all())


def sample_axes(
    function: _Function, operands: Sequence[tuple[Tensor, int]], batch: int
) -> list[int | None]:
    """For each result, the axis along which only one sample changes if its operands do."""
    before = [_random_like(x) for x, _ in operands]
    results = tensors_in(function(before))
    possible = [{at for at, size in enumerate(y.shape) if size % batch == 0} for y in results]
    for sample in {0, batch // 2, batch - 1}:
        after = [x.clone() for x in before]
        for x, (like, axis) in zip(after, operands, strict=True):
            _part(x, axis, sample, batch).copy_(_part(_random_like(like), axis, sample, batch))
        for axes, old, new in zip(possible, results, tensors_in(function(after)), strict=True):
            changes = (old != new) & ~(old.isnan() & new.isnan())
            axes -= {at for at in axes if _part(changes, at, sample, batch).sum() < changes.sum()}
    usual = [operands[0][1] - operands[0][0].dim() + y.dim() for y in results]  # For a tie.
    pairs = zip(possible, usual, strict=True)
    return [min(axes) if len(axes) == 1 else tie if tie in axes else None for axes, tie in pairs]


def _part(x: Tensor, axis: int, sample: int, batch: int) -> Tensor:
    return torch.unflatten(x, axis, (batch, -1)).select(axis, sample)
