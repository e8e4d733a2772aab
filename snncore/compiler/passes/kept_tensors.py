"""Gives a neuron its own copy of what it keeps for backward, where that may change in place.

A plain loop keeps neither its input nor its output, so `x += block(lif(x))` must work. Code outside
the graph may change what the graph is given or returns.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from snncore.compiler import nodes
from snncore.compiler.effects import Effects
from snncore.compiler.nodes import value_of
from snncore.compiler.passes import scans
from snncore.program.program import Program
from snncore.runtime.copies import can_change

_OPS = torch.ops.snncore


def rewrite(graph: Graph) -> int:
    """Returns the number of copies."""
    count, effects = 0, Effects(graph)
    for node in list(graph.nodes):
        if scan := scans.scan_of(node):
            count += _copy_inputs(node, 0, scan.block.neuron, effects)
        elif node.target is _OPS.scan_forward.default:
            count += _copy_inputs(node, 1, Program.load(nodes.first(node)), effects)
        elif node.target is _OPS.recurrent_forward.default:
            count += _copy_output(node, effects)
    return count


def _copy_inputs(node: Node, place: int, program: Program, effects: Effects) -> int:
    """`place` says which of its arguments is the list of tensors."""
    given: Any = node.args[place]
    tensors, count = list(given), 0
    if not any(nodes.is_tracked(user) for user in node.users):
        return 0
    for index, series in enumerate(tensors[: program.step.input_count]):
        if effects.may_change(series, after=node) and can_change(value_of(series)):
            with node.graph.inserting_before(node):
                tensors[index], count = _add_copy(series), count + 1
    node.update_arg(place, tensors)
    return count


def _copy_output(node: Node, effects: Effects) -> int:
    outputs = [user for place, user in scans.results_of(node) if place == 0]
    changing = [each for each in outputs if effects.may_change(each, after=node)]
    changing = [each for each in changing if value_of(each).requires_grad]
    for output in changing:
        with node.graph.inserting_after(output):
            copy = _add_copy(output)
        output.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
    return len(changing)


def _add_copy(tensor: Node) -> Node:
    return nodes.add(tensor.graph, torch.clone, tensor, value=value_of(tensor))
