"""The statistics of any norm, and their gradient, in torch operations for Inductor to fuse.

They have the input's axes. Where the channels form groups, each channel has its group's values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype


def measure(
    x: Tensor, axes: Sequence[int], groups: int | None, eps: float, is_centred: bool
) -> tuple[Tensor, ...]:
    """The mean and the inverse standard deviation, with no gradient. RMSNorm has no mean."""
    x = x.detach().to(arithmetic_dtype(x.dtype))
    if not is_centred:
        return ((x.square().mean(tuple(axes), keepdim=True) + eps).rsqrt(),)
    # One pass sums the distances from a typical element, so a large mean cancels no digits.
    # That is the median of three, which one outlier cannot move.
    a, b, c = (_element(x, axes, quarter) for quarter in (1, 2, 3))
    nearby = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
    if groups:
        nearby = nearby[:, :: x.shape[1] // groups].repeat_interleave(x.shape[1] // groups, 1)
    distance = x - nearby
    # Each channel is summed by itself, since a group's few channels make a narrow load.
    shift = _group_mean(distance.mean(tuple(axes), keepdim=True), groups)
    squares = _group_mean(distance.square().mean(tuple(axes), keepdim=True), groups)
    return nearby + shift, ((squares - shift.square()).clamp(min=0) + eps).rsqrt()


def _element(x: Tensor, axes: Sequence[int], quarters: int) -> Tensor:
    """The one that lies so many quarters along each of the axes."""
    for axis in axes:
        x = x.narrow(axis, x.shape[axis] * quarters // 4, 1)
    return x


def _group_mean(values: Tensor, groups: int | None) -> Tensor:
    if not groups:
        return values
    grouped = values.unflatten(1, (groups, -1))
    means: Tensor = grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)
    return means


def as_affine(
    mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None, is_narrow: bool
) -> tuple[Tensor, ...]:
    """The vectors of `(x - centre) * scale + shift`, with `centre` last. It has no gradient.

    Backward then takes two sums over `x`. A 16-bit `x` leaves enough digits to need no centre.
    """
    shape = (-1, *[1] * (mean.dim() - 2))
    scale = invstd if weight is None else invstd * weight.reshape(shape)
    centre = mean.detach()
    shift = (-mean if is_narrow else centre - mean) * scale
    shift = shift if bias is None else shift + bias.reshape(shape)
    return (scale, shift) if is_narrow else (scale, shift, centre)


def tracked(x: Tensor, groups: int | None, *statistics: Tensor) -> Any:
    """What `measure` has returned, which now passes its gradient to `x`."""
    return _Tracked.apply(x, groups, *statistics)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int | None, *given: Tensor) -> Any:
        statistics, ctx.groups = tuple(map(Tensor.detach, given)), groups
        ctx.save_for_backward(x, *statistics)
        return statistics

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        x, *mean, invstd = ctx.saved_tensors
        count = x.numel() // invstd.numel()
        *dmean, dinvstd = (_group_mean(each, ctx.groups) / count for each in incoming)
        slope = -dinvstd * invstd**3
        dx = (x - mean[0]) * slope + dmean[0] if mean else x * slope
        return dx.to(x.dtype), None, *[None] * len(incoming)
