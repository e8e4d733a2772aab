"""Operations whose derivative is not their value's. They hold under all of torch's transforms."""

from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.formats import round_to


def with_slope(value: Tensor, u: Tensor, slope: Tensor) -> Tensor:
    """`value`, whose derivative by `u` is `slope`."""
    function = _WithSlopeAndTangent if _torch.is_transformed() else _WithSlope
    result: Tensor = function.apply(*torch.broadcast_tensors(value.detach(), u, slope))
    return result


def rounded(value: Tensor, forward: torch.dtype | None, backward: torch.dtype | None) -> Tensor:
    """Rounds the value to `forward` and its gradient to `backward`. None passes either as it is."""
    function = _RoundWithTangent if _torch.is_transformed() else _Round
    result: Tensor = function.apply(value, forward, backward)
    return result


class _WithSlope(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, u: Tensor, slope: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None if gradient is None else gradient * ctx.saved_tensors[0], None


class _Round(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, forward: torch.dtype | None, backward: Any) -> Tensor:
        return (round_to(value, forward) if forward else value).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.format = inputs[2]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None and ctx.format:
            gradient = rounded(gradient, ctx.format, None)
        return gradient, None, None


# These are classes of their own, since torch.compile refuses a Function that has a `jvp`.


class _WithSlopeAndTangent(_WithSlope):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.save_for_forward(inputs[2])

    @staticmethod
    def jvp(ctx: Any, _: Tensor, tangent: Tensor, __: Tensor) -> Tensor:
        with _torch.passing_outer_tangents():
            return tangent * _torch.without_tangent(ctx.saved_tensors[0])


class _RoundWithTangent(_Round):
    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent
