"""Multiplies the heads of attention where they lie in memory.

`torch.matmul` first copies each operand, since its heads and its samples do not merge into one
axis. The results and the gradients take their operands' layout, so later layers copy nothing.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.backends.layout import memory_order
from snncore.compiler import calls, nodes
from snncore.compiler.effects import Effects
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import scans
from snncore.compiler.passes.layout import CHANGED
from snncore.ops import layouts
from snncore.ops.products import matmul

_PRODUCTS = calls.spellings("matmul")
_SPLITTING = calls.spellings("chunk", "split", "unbind")


def rewrite(graph: Graph, effects: Effects) -> int:
    products = [node for node in graph.nodes if _is_product_of_heads(node)]
    steps = {step for node in products for given in node.all_input_nodes for step in _source(given)}
    for step in steps:
        # Autograd forbids a write to a part that comes from our node.
        if function_of(step) in _SPLITTING and effects.is_private(first(step)):
            nodes.retarget(step, nodes.bound(_split, function_of(step)), *step.args, **step.kwargs)
    for node in products:
        nodes.retarget(node, matmul, *node.args)
        node.meta[CHANGED] = True
    return len(products)


def _is_product_of_heads(node: Node) -> bool:
    if function_of(node) not in _PRODUCTS or node.kwargs or not nodes.is_tensor(node):
        return False
    a, b, result = map(value_of, (*node.args, node))
    is_batched = a.dim() >= 4 and nodes.are_all_equal(a.shape[:-2], b.shape[:-2])
    is_narrow = a.dtype == b.dtype == result.dtype and layouts.channels_last_pays(result)
    return is_batched and is_narrow and any(map(_holds_spikes, node.all_input_nodes))


def _holds_spikes(node: Node) -> bool:
    source = _source(node)[0]
    return function_of(source) is operator.getitem and scans.scan_of(first(source)) is not None


def _source(node: Node) -> list[Node]:
    """The way to it, through views and splits, from the tensor that it is part of."""
    start, *_ = path = nodes.views_before(node)
    whole = first(start) if function_of(start) is operator.getitem else None
    if whole is None or first(whole) is None or scans.scan_of(whole):
        return path
    if function_of(whole) in _SPLITTING:
        return [*_source(first(whole)), whole, *path]
    return [*_source(whole), *path] if nodes.is_tensor(whole) else path


def _split(function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return _Split.apply(x, lambda whole: function(whole, *args, **kwargs))


class _Split(torch.autograd.Function):
    """Its gradient is laid out as its input. torch would join the parts' in a contiguous one."""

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
