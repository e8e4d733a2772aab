"""Gives a gradient its tensor's own layout, wherever the user's code could see it.

Channels-last would otherwise reach hooks, an autograd.Function, and `torch.autograd.grad`.
"""

import operator

from torch import Tensor
from torch.fx import Graph, Node

from snncore.compiler import nodes
from snncore.compiler.effects import MEMORY, memory_of, written_by
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes.layout import CHANGED_GRADIENT, plain_order
from snncore.ops.layouts import hooked_view, with_gradient_in_order


def rewrite(graph: Graph) -> int:
    if not any(node.meta.get(CHANGED_GRADIENT) for node in graph.nodes):
        return 0
    returned, size = graph.output_node().all_input_nodes, len(graph.nodes)
    for node in list(graph.nodes):
        value = value_of(node)
        if not (isinstance(value, Tensor) and value.requires_grad and value.dim() > 2):
            continue
        source = first(node) if function_of(node) is operator.getitem else node
        if node.op == "placeholder":
            # A hook would stay on the caller's tensor, so each reader gets a view.
            for user in nodes.readers(node):
                if user.op != "output" and not written_by(user):
                    _put_before(user, node)
        elif node in returned or not all(map(nodes.is_known, (source, *node.users))):
            with graph.inserting_after(node):
                nodes.add(graph, with_gradient_in_order, node, plain_order(node), value=value)
    return len(graph.nodes) - size


def _put_before(user: Node, given: Node) -> None:
    with user.graph.inserting_before(user):
        view = nodes.add(user.graph, hooked_view, given, plain_order(given), value=value_of(given))
    view.meta[MEMORY] = memory_of(given)
    user.replace_input_with(given, view)
