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
) -> tuple[Tensor, Tensor]:
    """The mean and the inverse standard deviation, with no gradient. RMSNorm's mean is 0."""
    x = x.detach().to(arithmetic_dtype(x.dtype))
    if not is_centred:
        variance = x.square().mean(tuple(axes), keepdim=True)
        return variance.new_zeros(()), (variance + eps).rsqrt()
    # A channel's sums come first, since a group's few channels are a poor fit for a wide load.
    variance, own_mean = torch.var_mean(x, tuple(axes), correction=0, keepdim=True)
    mean = _group_mean(own_mean, groups)
    if groups:
        variance = _group_mean(variance + (own_mean - mean).square(), groups)
    return mean, (variance + eps).rsqrt()


def _group_mean(values: Tensor, groups: int | None) -> Tensor:
    if not groups:
        return values
    grouped = values.unflatten(1, (groups, -1))
    means: Tensor = grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)
    return means


def tracked(x: Tensor, mean: Tensor, invstd: Tensor, groups: int | None) -> Any:
    """The statistics of `x` again, which now pass their gradient to it."""
    return _Tracked.apply(x, mean, invstd, groups)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, invstd: Tensor, groups: int | None) -> Any:
        statistics, ctx.groups = (mean.detach(), invstd.detach()), groups
        ctx.save_for_backward(x, *statistics)
        if not mean.dim():
            ctx.mark_non_differentiable(statistics[0])
        return statistics

    @staticmethod
    def backward(ctx: Any, dmean: Tensor, dinvstd: Tensor) -> Any:
        x, mean, invstd = ctx.saved_tensors
        count = x.numel() // invstd.numel()
        slope = _group_mean(dinvstd, ctx.groups) * invstd**3 / -count
        dx = (
            (x - mean) * slope + _group_mean(dmean, ctx.groups) / count if mean.dim() else x * slope
        )
        return dx.to(x.dtype), None, None, None
