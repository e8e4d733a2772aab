"""Runs large float32 products on the tensor cores, with no loss of accuracy.

Any float32 is the sum of three bfloat16 numbers. A product takes three products of those where one
operand is spikes, which bfloat16 holds exactly, and else six.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from snncore import _torch
from snncore.backends import product_launch
from snncore.backends.selection import Preference
from snncore.compiler import functions, nodes
from snncore.compiler.effects import Effects
from snncore.compiler.nodes import function_of, value_of
from snncore.compiler.passes import contents
from snncore.compiler.passes.layout import CHANGED, CHANGED_GRADIENT
from snncore.ops import products

_PRODUCTS = functions.named("matmul", "mm")
_CONVOLUTIONS = {functional.conv1d: 3, functional.conv2d: 4}


def rewrite(graph: Graph) -> int:
    layers = [(node, function) for node in graph.nodes if (function := _replacement(node))]
    if not layers:
        return 0
    known, effects = contents.find_counts(graph), Effects(graph)
    layers = [layer for layer in layers if not effects.changes_arguments_of(layer[0])]
    for node, function in layers:
        x, weight, bias = (*node.args, None)[:3]
        biases = [] if function is products.times_matrix else [bias]
        nodes.retarget(node, function, x, weight, *biases, x in known)
        node.meta[CHANGED] = node.meta[CHANGED_GRADIENT] = True
    return len(layers)


def _replacement(node: Node) -> Callable[..., Any] | None:
    """Our function for a layer in float32, if that is faster at the sizes of this capture."""
    function = function_of(node)
    is_layer = function is functional.linear or function in _PRODUCTS or function in _CONVOLUTIONS
    if not is_layer or node.kwargs:
        return None
    x, weight, bias = map(value_of, (*node.args, None)[:3])
    result = value_of(node)
    if any(each is not None and each.dtype != torch.float32 for each in (x, weight, bias, result)):
        return None
    if bias is not None and not nodes.are_all_equal(bias.shape, weight.shape[:1]):
        return None
    replacement: Any
    if function in _CONVOLUTIONS:
        if not _is_pointwise(node) or product_launch.uses_tf32(in_convolutions=True):
            return None
        rows = math.prod((x.shape[0], *x.shape[2:]))
        replacement, sizes = products.pointwise, (rows, *weight.shape[:2])
    elif weight.dim() == 2 and x.dim() >= 2:
        replacement = products.linear if function is functional.linear else products.times_matrix
        sizes = (math.prod(x.shape[:-1]), *weight.shape)
    else:
        return None
    pays = product_launch.pays(x.device, [*map(_torch.size_hint, sizes)], Preference.current())
    return replacement if pays else None


def _is_pointwise(node: Node) -> bool:
    """Expects the arguments as `nn.Conv1d` and `nn.Conv2d` give them."""
    if len(node.args) != 7 or value_of(node).dim() != _CONVOLUTIONS[function_of(node)]:
        return False
    _, weight, _, stride, padding, _, groups = map(value_of, node.args)
    ones = (1,) * (weight.dim() - 2)
    is_plain = stride == ones and padding == (0,) * len(ones) and groups == 1
    return is_plain and nodes.are_all_equal(weight.shape[2:], ones)
