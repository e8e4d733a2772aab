"""Multiplies the heads of attention where they lie in memory.

`torch.matmul` first copies each operand, since its heads and its samples do not merge into one
axis. The results and the gradients take their operands' layout, so later layers copy nothing.
Where q, k and v are parts of one tensor, their gradients are written as parts of one too.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from snncore import _torch
from snncore.backends import product_launch
from snncore.backends.selection import Preference
from snncore.compiler import functions, nodes
from snncore.compiler.effects import Effects
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import contents, scans
from snncore.compiler.passes.layout import CHANGED, CHANGED_GRADIENT
from snncore.ops import layouts
from snncore.ops.products import matmul, split

_PRODUCTS = functions.named("matmul", "bmm")
_SPLITTING = functions.named("chunk", "split", "unbind")


def rewrite(graph: Graph) -> int:
    products = [node for node in graph.nodes if _is_product_of_heads(node)]
    if not products:
        return 0
    effects, known = Effects(graph), contents.find_counts(graph)
    # torch would keep a copy of an operand, which the model is then free to change.
    products = [node for node in products if not effects.changes_arguments_of(node)]
    steps = {step for node in products for given in node.all_input_nodes for step in _source(given)}
    for step in steps:
        # Autograd forbids a write to a part that comes from our node.
        if function_of(step) in _SPLITTING and effects.is_private(first(step)):
            nodes.retarget(step, nodes.bound(split, function_of(step)), *step.args, **step.kwargs)
    for node in products:
        is_exact = tuple(each in known for each in node.args) if _pays_in_float32(node) else None
        nodes.retarget(node, matmul, *node.args, is_exact, tuple(map(_part_of, node.args)))
        node.meta[CHANGED] = node.meta[CHANGED_GRADIENT] = True
    return len(products)


def _is_product_of_heads(node: Node) -> bool:
    if function_of(node) not in _PRODUCTS or node.kwargs or not nodes.is_tensor(node):
        return False
    a, b, result = map(value_of, (*node.args, node))
    if a.dim() < 3 or not nodes.are_all_equal(a.shape[:-2], b.shape[:-2]):
        return False
    if not a.dtype == b.dtype == result.dtype:
        return False
    is_wide = result.is_cuda and result.dtype == torch.float32  # Channels-last pays for TF32 too.
    is_narrow = a.dim() >= 4 and not is_wide and layouts.channels_last_pays(result)
    return _pays_in_float32(node) or (is_narrow and any(map(_holds_spikes, node.all_input_nodes)))


def _pays_in_float32(product: Node) -> bool:
    a, b = map(value_of, product.args)
    sizes = [*map(_torch.size_hint, (*a.shape, b.shape[-1]))]
    return a.dtype == torch.float32 and product_launch.pays(a.device, sizes, Preference.current())


def _part_of(operand: Any) -> Node | None:
    """The result of our `split` that the operand rearranges."""
    start = nodes.views_before(operand)[0]
    is_part = function_of(start) is operator.getitem and nodes.unbound(first(start)) is split
    return start if is_part else None


def _holds_spikes(node: Node) -> bool:
    source = _source(node)[0]
    return function_of(source) is operator.getitem and scans.scan_of(first(source)) is not None


def _source(node: Node) -> list[Node]:
    """The views and splits that lead to the node, from the tensor that it is part of."""
    start, *_ = path = nodes.views_before(node)
    whole = first(start) if function_of(start) is operator.getitem else None
    if whole is None or first(whole) is None or scans.scan_of(whole):
        return path
    if function_of(whole) in _SPLITTING:
        return [*_source(first(whole)), whole, *path]
    return [*_source(whole), *path] if nodes.is_tensor(whole) else path
