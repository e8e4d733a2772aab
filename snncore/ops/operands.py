"""Prepares the tensors of elementwise work that a neuron's kernel does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def spread(operand: Tensor, sizes: Sequence[int], axes: Sequence[int], rank: int) -> Tensor:
    """Reshapes it to broadcast against a neuron's input, along whose `axes` it has those sizes.

    If time is not among those axes, the result has no axis for it.
    """
    shaped = operand.reshape(*sizes, *[1] * (rank - len(axes)))
    placed = shaped.movedim([*range(len(axes))], [*axes])
    return placed if 0 in axes else placed.squeeze(0)


def standing_for(source: Tensor, value: Tensor) -> Any:
    """`source`, with its gradient sent to `value`, which a kernel computes from it on the fly."""
    return _StandIn.apply(source.detach(), value)


def zeros_for(bias: Tensor) -> Any:
    """Zeros, whose gradient goes to `bias`."""
    return standing_for(torch.zeros_like(bias), bias)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return source.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None, gradient


def dropout_mask(
    shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: torch.device, p: float
) -> Tensor:
    """What dropout keeps of such a tensor. torch's draws depend on its dtype and its layout."""
    like = torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)
    return torch.native_dropout(like, p, True)[1]
