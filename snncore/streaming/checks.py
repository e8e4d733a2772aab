"""Compares a stream's results with those of the model itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.streaming.capturing import Model, owner_of, run_plain
from snncore.streaming.signals import tensors_in


def lengthened(example: Tensor, at_least: int = 0) -> Tensor:
    """More than twice the steps. The new ones are random, since an example may be all zeros."""
    steps = max(2 * len(example) + 1, at_least)
    x = example[torch.arange(steps, device=example.device) % len(example)]
    if x.is_floating_point():
        x[len(example) :].uniform_().mul_(example.nan_to_num(0, 0, 0).abs().max().clamp(min=1))
    return x


def results_if_longer(model: Model, x: Tensor, shorter: Any) -> Any:
    """The model's results, or None if it has a T of its own, and so raises or ignores the rest."""
    try:
        results = run_plain(model, x)
    except Exception:
        return None
    pairs = zip(tensors_in(results), tensors_in(shorter), strict=False)
    return results if any(a.shape != b.shape for a, b in pairs) else None


def error_of(
    stream: Callable[[Tensor], Any], time_axes: Sequence[int], model: Model, x: Tensor, plain: Any
) -> float:
    """How far the stream's results on `x` are from the `plain` ones, or 0 if that is rounding."""

    def errors(results: Sequence[Tensor]) -> list[float]:
        pairs = zip(results, wanted, strict=True)
        return [float((a.double() - b.double()).nan_to_num(0, 0, 0).norm()) for a, b in pairs]

    wanted, steps = tensors_in(plain), [tensors_in(stream(step)) for step in x]
    results = [*map(torch.stack, zip(*steps, strict=True), time_axes)]
    if [(y.shape, y.dtype) for y in results] != [(y.shape, y.dtype) for y in wanted]:
        return torch.inf
    found, rounding = (
        errors(results),
        4 * _coarsest_eps([x, *wanted, *owner_of(model).parameters()]),
    )
    limits = [max(1e-4, rounding) * size for size in errors([*map(torch.zeros_like, wanted)])]
    if any(map(float.__gt__, found, limits)):
        # A sum in another order can flip a spike. A small change shows how far that may spread.
        moved = errors(tensors_in(run_plain(model, _disturbed(x, max(1e-3, rounding)))))
        limits = [a + 2 * b for a, b in zip(limits, moved, strict=True)]
    return max(found) if any(map(float.__gt__, found, limits)) else 0.0


def _coarsest_eps(operands: Sequence[Tensor]) -> float:
    dtypes, kind = {x.dtype for x in operands if x.is_floating_point()}, operands[0].device.type
    dtypes.update([torch.get_autocast_dtype(kind)] * torch.is_autocast_enabled(kind))
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def _disturbed(x: Tensor, level: float) -> Tensor:
    if x.is_floating_point():
        return x * (1 + level * torch.randn_like(x))
    return torch.where(torch.rand(x.shape, device=x.device) < level, x.roll(1), x)
