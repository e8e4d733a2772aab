"""A batched matrix product that reads its operands, and writes its result, in any layout."""

from typing import Any

import torch
from torch import Tensor

from snncore.backends.layout import is_aligned, is_in_memory, memory_order
from snncore.backends.selection import Preference
from snncore.backends.task_launch import task_kernel
from snncore.backends.tasks import MatMul, Strided


def matmul(a: Tensor, b: Tensor) -> Any:
    """`a @ b`, for one dtype and one batch shape. It is laid out as an operand of its shape."""
    shape = (*a.shape[:-1], b.shape[-1])
    like = next((operand for operand in (b, a) if operand.shape == shape), None)
    order = range(a.dim()) if like is None else memory_order(like.stride())
    return _MatMul.apply(a, b, tuple(order), Preference.current())


class _MatMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, order: Any, preference: Preference) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.orders = memory_order(a.stride()), memory_order(b.stride())
        ctx.preference = preference
        shape = (*a.shape[:-1], b.shape[-1])
        product = torch.empty_permuted(shape, order, dtype=a.dtype, device=a.device)
        tensors = [each if is_in_memory(each) else each.clone() for each in (a, b)] + [product]
        task = MatMul(a.device, a.dtype, shape, a.shape[-1], *map(_strided, tensors))
        task_kernel(task, preference)(*tensors)
        return product

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        a, b = ctx.saved_tensors
        factors = ((incoming, b.mT), (a.mT, incoming))
        gradients = (
            _MatMul.apply(*pair, order, ctx.preference) if is_wanted else None
            for pair, order, is_wanted in zip(
                factors, ctx.orders, ctx.needs_input_grad, strict=False
            )
        )
        return *gradients, None, None


def _strided(tensor: Tensor) -> Strided:
    return Strided(tensor.stride(), is_aligned(tensor))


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
