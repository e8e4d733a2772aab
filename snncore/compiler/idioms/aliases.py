"""Finds the other names that a tensor has in the graph that Dynamo is building."""

from torch import Tensor
from torch.fx import Node

from snncore import _torch
from snncore.compiler import nodes
from snncore.compiler.effects import written_by
from snncore.compiler.nodes import value_of


def aliases_of(node: Node) -> list[Node]:
    """The node, and all others that may share its memory and are linked to it or are inputs."""
    found = [node]
    for each in found:
        inputs = each.graph.find_nodes(op="placeholder") if each.op == "placeholder" else []
        near = (*each.all_input_nodes, *each.users, *inputs)
        found += [other for other in near if other not in found and _shares_memory(other, node)]
    return found


def is_unchanged(node: Node) -> bool:
    """Whether nothing so far may have written to it, also through a view or `.data`."""
    return all(
        (nodes.is_known(user) or user.op == "output") and alias not in written_by(user)
        for alias in aliases_of(node)
        for user in alias.users
    )


def _shares_memory(other: Node, node: Node) -> bool:
    tensors = (each for each in _torch.tree_leaves(value_of(other)) if isinstance(each, Tensor))
    return any(_torch.share_memory(each, value_of(node)) for each in tensors)
