"""Matrix products that read their operands, and write their results, in any layout."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore.backends import product_launch
from snncore.backends.layout import is_in_memory, memory_order
from snncore.backends.selection import Preference
from snncore.backends.task_launch import task_kernel
from snncore.backends.tasks import MatMul
from snncore.ops import layouts
from snncore.runtime.batched import is_batched


class _Settings(NamedTuple):
    order: tuple[int, ...]  # Of the result's axes in memory.
    is_exact: tuple[bool, bool] | None  # As in `SpikeProduct`. None asks for a `MatMul`.
    preference: Preference


def matmul(a: Tensor, b: Tensor, is_exact: tuple[bool, bool] | None = None) -> Any:
    """`a @ b`, for one dtype and one batch shape. It is laid out as an operand of its shape.

    `is_exact` is for float32, and says of each operand whether bfloat16 holds its values.
    """
    preference = Preference.current()
    if is_exact and not product_launch.pays(a.device, (*a.shape, b.shape[-1]), preference):
        return a @ b
    shape = (*a.shape[:-1], b.shape[-1])
    like = next((operand for operand in (b, a) if operand.shape == shape), None)
    order = range(a.dim()) if like is None else memory_order(like.stride())
    return _MatMul.apply(a, b, None, _Settings(tuple(order), is_exact, preference))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_exact: bool) -> Tensor:
    """torch's `linear` in float32. `is_exact` says whether bfloat16 holds each value of `x`."""
    preference, sizes = Preference.current(), (math.prod(x.shape[:-1]), *weight.shape)
    if not product_launch.pays(x.device, sizes, preference):
        return functional.linear(x, weight, bias)
    rows = layouts.reshape(Tensor.flatten, x, 0, -2)
    product: Tensor = _MatMul.apply(
        rows, weight.T, bias, _Settings((0, 1), (is_exact, False), preference)
    )
    return torch.unflatten(product, 0, x.shape[:-1])


def times_matrix(x: Tensor, matrix: Tensor, is_exact: bool) -> Tensor:
    return linear(x, matrix.T, None, is_exact)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None, is_exact: bool) -> Tensor:
    """A convolution whose kernel has one tap. The result is channels-last."""
    return linear(x.movedim(1, -1), weight.flatten(1), bias, is_exact).movedim(-1, 1)


class _MatMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, settings: _Settings) -> Tensor:
        for_a, for_b, *_ = ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        ctx.orders, ctx.settings = (memory_order(a.stride()), memory_order(b.stride())), settings
        order, is_exact, preference = settings
        if is_exact:
            return product_launch.spike_product(a, b, is_exact, preference, order, bias)
        shape = (*a.shape[:-1], b.shape[-1])
        product = torch.empty_permuted(shape, order, dtype=a.dtype, device=a.device)
        tensors = [each if is_in_memory(each) else each.clone() for each in (a, b)] + [product]
        task = MatMul(a.device, a.dtype, shape, a.shape[-1], *map(product_launch.strided, tensors))
        task_kernel(task, preference)(*tensors)
        return product

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        (a, b), (_, is_exact, preference) = ctx.saved_tensors, ctx.settings

        def times(left: Tensor, right: Tensor, order: Any, exact: Any) -> Any:
            if is_batched([incoming]):  # It has no memory for a kernel to read.
                return left @ right
            return _MatMul.apply(left, right, None, _Settings(order, exact, preference))

        da = db = None
        if b is not None:
            da = times(incoming, b.mT, ctx.orders[0], is_exact and (False, is_exact[1]))
        if a is not None:
            db = times(a.mT, incoming, ctx.orders[1], is_exact and (is_exact[0], False))
        return da, db, incoming.sum(0) if ctx.needs_input_grad[2] else None, None


def split(function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `chunk`, `split` or `unbind`, with a gradient that is laid out as `x`."""
    return _Split.apply(x, lambda whole: function(whole, *args, **kwargs))


class _Split(torch.autograd.Function):
    """torch would join the parts' gradients in a contiguous tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, split: Any) -> Any:
        ctx.split, ctx.shape, ctx.order = split, x.shape, memory_order(x.stride())
        return split(x)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, None]:
        like = incoming[0]
        whole = torch.empty_permuted(ctx.shape, ctx.order, dtype=like.dtype, device=like.device)
        if torch.is_grad_enabled():  # It will be differentiated again.
            parts = ctx.split(whole.requires_grad_())
            return torch.autograd.grad(parts, whole, incoming, create_graph=True)[0], None
        for place, gradient in enumerate(incoming):
            ctx.split(whole)[place].copy_(gradient)
        return whole, None
