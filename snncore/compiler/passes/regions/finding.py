"""Gathers the work between products and neurons into regions, which Inductor compiles.

A region is a connected run of nodes that change nothing and draw nothing.
"""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, Node

from snncore.compiler import nodes
from snncore.compiler.effects import Effects, memory_of
from snncore.compiler.nodes import first, unbound, value_of
from snncore.compiler.passes.regions import inductor
from snncore.compiler.passes.regions.members import (
    FAR_SMALLER,
    can_hold,
    is_item,
    is_view,
    pays,
    size_of,
    tensors_of,
)
from snncore.compiler.passes.regions.outlining import outline
from snncore.ops.operands import standing_for


def rewrite(graph: Graph) -> int:
    devices = {x.device for node in graph.nodes for x in tensors_of(node)}
    if not any(map(inductor.is_available, devices)):
        return 0
    effects, members = Effects(graph), set[Node]()
    for node in graph.nodes:
        if _is_member(node, members, effects):
            members.add(node)
    _gather(graph, members, effects)
    _hoist_reductions(graph, members, effects)
    count = 0
    for run in [*_runs(graph, members, effects)]:
        for region in _connected(run):
            count += pays(region) and outline(region, Effects(graph))
    return count


def _is_member(node: Node, members: set[Node], effects: Effects) -> bool:
    if is_item(node):
        return first(node) in members and nodes.is_tensor(node)
    if not can_hold(node) or not inductor.is_available(tensors_of(node)[0].device):
        return False
    # A hook on a view would miss the readers that take it inside a region.
    if is_view(node) and any(map(effects.is_watched, (node, first(node)))):
        return False
    is_whole = nodes.is_tensor(node) or all(
        unbound(each) is operator.getitem for each in node.users
    )
    is_changed = memory_of(node) in effects.written or effects.changes_arguments_of(node)
    return is_whole and not is_changed


def _gather(graph: Graph, members: set[Node], effects: Effects) -> None:
    """Moves each member down to its first reader, if that is one too."""
    for node in reversed([*graph.nodes]):
        if node not in members or is_item(node) or unbound(node) is standing_for:
            continue
        moved = [node, *(() if nodes.is_tensor(node) else sorted(node.users))]
        readers = [user for each in moved for user in each.users if user not in moved]
        if not readers or (reader := min(readers)) not in members:
            continue
        # BatchNorm changes its running statistics, and leaves no sign of that.
        given = [each for each in node.all_input_nodes if memory_of(each) in effects.given]
        if all(value_of(each).requires_grad for each in given) and effects.is_quiet(node, reader):
            for each in moved:
                reader.prepend(each)


def _hoist_reductions(graph: Graph, members: set[Node], effects: Effects) -> None:
    """Moves each reduction that only a layer reads up to its input, to share a pass over that."""
    for node in [*graph.nodes]:
        given = node.all_input_nodes
        if node not in members or is_view(node) or len(given) != 1 or not nodes.is_tensor(node):
            continue
        x = given[0]
        is_reduction = size_of(node) * FAR_SMALLER <= size_of(x) and not _feeds(node, members)
        if is_reduction and x in members and not is_item(x) and effects.is_quiet(x, node):
            x.append(node)


def _feeds(node: Node, members: set[Node]) -> bool:
    """Whether members take it on to a result that is far larger."""
    seen, pending = set[Node](), [node]
    while pending:
        later = members.intersection(pending.pop().users) - seen
        seen |= later
        pending += later
    return any(size_of(each) >= size_of(node) * FAR_SMALLER for each in seen)


def _runs(graph: Graph, members: set[Node], effects: Effects) -> Iterator[list[Node]]:
    run: list[Node] = []
    for node in graph.nodes:
        # Users can ask for a watched tensor's gradient, so all of that must pass through it.
        is_cut = any(each in run and effects.is_watched(each) for each in node.all_input_nodes)
        is_number = not tensors_of(node) and not any(each in run for each in node.all_input_nodes)
        if is_number and run and isinstance(value_of(node), torch.SymInt | torch.Size | int):
            continue  # A size may be computed in the middle.
        if run and (is_cut or node not in members):
            yield run
            run = []
        run += [node] * (node in members)


def _connected(run: Sequence[Node]) -> list[list[Node]]:
    groups: list[list[Node]] = []
    for node in run:
        joined = [group for group in groups if not {*group}.isdisjoint(node.all_input_nodes)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted([node, *(each for group in joined for each in group)]))
    return groups
