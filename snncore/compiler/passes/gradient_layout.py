"""Gives a gradient its tensor's own layout, wherever the user's code could see it.

Channels-last would otherwise reach hooks, an autograd.Function, and `torch.autograd.grad`.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.compiler import nodes
from snncore.compiler.effects import written_by
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes.layout import plain_order, with_gradient_in_order


def rewrite(graph: Graph) -> None:
    returned = graph.output_node().all_input_nodes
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
                graph.call_function(with_gradient_in_order, (node, plain_order(node)))


def _put_before(user: Node, given: Node) -> None:
    with user.graph.inserting_before(user):
        view = user.graph.call_function(_hooked_view, (given, plain_order(given)))
    user.replace_input_with(given, view)


def _hooked_view(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return with_gradient_in_order(x.view_as(x), order) if torch.is_grad_enabled() else x
