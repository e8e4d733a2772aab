"""Writes `x += y` as `x = x + y` where nothing else sees `x`, so that later passes can fuse it."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.compiler import nodes
from snncore.compiler.effects import MEMORY, is_barrier, memory_of, written_by
from snncore.compiler.nodes import first, function_of, value_of

_OUT_OF_PLACE = {
    **dict.fromkeys((operator.iadd, Tensor.add_), operator.add),
    **dict.fromkeys((operator.isub, Tensor.sub_), operator.sub),
    **dict.fromkeys((operator.imul, Tensor.mul_), operator.mul),
}


def rewrite(graph: Graph) -> int:
    count = 0
    for node in graph.nodes:
        if function_of(node) in _OUT_OF_PLACE and _is_plain(node) and _is_unseen(node):
            target, old, new = first(node), memory_of(node), object()
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)
            for later in graph.nodes:
                if later >= node and memory_of(later) is old:
                    later.meta[MEMORY] = new
            nodes.retarget(node, _OUT_OF_PLACE[function_of(node)], *node.args)
            node.meta[nodes.VALUE] = nodes.another(value_of(node))  # Not its argument's.
            count += 1
    return count


def _is_plain(node: Node) -> bool:
    """Whether the new tensor would have the old one's dtype and layout."""
    if node.kwargs or len(node.args) != 2 or not nodes.is_tensor(first(node)):
        return False
    target, other = map(value_of, node.args)
    if not isinstance(other, Tensor):
        return bool(target.is_floating_point())
    is_same_layout = nodes.are_alike(target, other) and nodes.are_all_equal(
        target.stride(), other.stride()
    )
    return (
        target.is_floating_point()
        and torch.result_type(target, other) == target.dtype
        and (is_same_layout or target.is_contiguous())
    )


def _is_unseen(node: Node) -> bool:
    """Whether the target is made here, and has only views that are not read again."""
    target, memory = first(node), memory_of(node)
    earlier = [other for other in node.graph.nodes if other < node]
    made, *views = (other for other in earlier if memory_of(other) is memory)
    return (
        made.op in ("call_function", "call_method")
        and all(map(nodes.is_rearranging, views))
        and all(
            user <= node
            for alias in (made, *views)
            for user in nodes.readers(alias)
            if alias is not target
        )
        and not any(
            is_barrier(other) and not written_by(other) for other in earlier if other > made
        )
    )
