"""Gathers the causal nodes of a long sequence into groups that can each run as one call."""

import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.compiler import functions, nodes
from snncore.compiler.effects import (
    Effects,
    is_barrier,
    memory_of,
    running_statistics_of,
    written_by,
)
from snncore.compiler.emitter import emitting_before
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import hidden_work
from snncore.compiler.passes.layout import plain_order
from snncore.compiler.passes.regions.members import is_item, is_view, tensors_of
from snncore.compiler.passes.stretches.carriers import carrier_of
from snncore.compiler.passes.stretches.outlining import Group, outline
from snncore.compiler.passes.stretches.time_axes import (
    Axes,
    ends_time,
    find_axes,
    is_series,
    operand_axes,
)

FEWEST_STEPS = 256
_AS_STRIDED = functions.named("as_strided")
# About the states that a layer keeps for each input element, when it does not run in stretches.
_KEPT_BY_A_NEURON, _KEPT_IF_RECURRENT = 0.25, 2


def rewrite(graph: Graph, optimize: Callable[[Graph], object], recompute: bool) -> int:
    """`optimize` runs the later passes on the graph of one stretch."""
    count = 0
    for steps in _long_lengths(graph):
        stop_reading_shapes(graph.nodes, _axes(graph, steps))
        axes = _axes(graph, steps)
        # The last comes first, since it names results of the earlier ones, which get new nodes.
        for group in reversed([*_groups(graph, axes, steps)]):
            if _pays(group, Effects(graph)):
                outline(group, _stretch_length(_torch.size_hint(steps)), optimize, recompute)
                count += 1
    return count


def _stretch_length(steps: int) -> int:
    """About five times the square root, since each stretch also costs its kernels' starts."""
    return math.ceil(steps / round(math.sqrt(steps) / 5))


def _seeds(graph: Graph) -> Iterator[tuple[Node, Any]]:
    """Each layer with a state that trains, and its number of steps."""
    for node in graph.nodes:
        is_training = any(map(nodes.is_tracked, (node, *node.users)))
        if is_training and (carrier := carrier_of(node)):
            x = value_of(carrier.inputs[0])
            if all(map(_torch.is_known_size, x.shape)) and _torch.size_hint(x.numel()):
                yield node, x.shape[0]


def _long_lengths(graph: Graph) -> list[Any]:
    """For a symbolic length, the test makes Dynamo capture long and short sequences apart."""
    found: list[Any] = []
    for _, steps in _seeds(graph):
        if steps >= FEWEST_STEPS and not any(nodes.are_equal(steps, each) for each in found):
            found.append(steps)
    return found


def _axes(graph: Graph, steps: Any) -> Axes:
    effects = Effects(graph)
    leaving = [*map(memory_of, effects.exits)]
    strided = (n for n in graph.nodes if function_of(n) in _AS_STRIDED)
    whole = effects.given.union(map(memory_of, strided))

    def may_join(node: Node) -> bool:
        """The group's results are copies, so no code may be able to tell that from a view."""
        memory = memory_of(node)
        is_aliased = (leaving.count(memory) > 1 or memory in whole) and is_view(node)
        is_changed = memory in effects.written or effects.changes_arguments_of(node)
        is_whole = nodes.is_tensor(node) or all(u.target is operator.getitem for u in node.users)
        return is_whole and not (is_changed or (memory is not None and is_aliased))

    seeds = [node for node, own in _seeds(graph) if nodes.are_equal(own, steps)]
    axes = find_axes(seeds, steps, may_join)
    readers = [user for x in axes for user in x.users if first(user) is x and user not in axes]
    ends = [each for each in readers if ends_time(each, axes[first(each)], steps)]
    return axes | dict.fromkeys(filter(may_join, ends), -1)


def stop_reading_shapes(readers: Iterable[Node], axes: Container[Node]) -> None:
    """Makes the draws, and the tensors that are made like another, independent of the `axes`."""
    for node in [*readers]:
        if node in axes and hidden_work.can_take_a_mask(node):
            hidden_work.multiply_by_mask(node)
        elif function_of(node) in functions.LIKE and isinstance(like := first(node), Node):
            views, x = [like], value_of(like)
            while views[-1] not in axes and is_view(views[-1]):
                views.append(first(views[-1]))
            if views[-1] in axes and like not in (*node.args[1:], *node.kwargs.values()):
                given = (tuple(x.shape), plain_order(like)), {"dtype": x.dtype, "device": x.device}
                with emitting_before(node) as emit:
                    node.update_arg(0, emit.add(torch.empty_permuted, *given, torch.empty_like(x)))
                for view in views[:-1]:
                    if not view.users:
                        node.graph.erase_node(view)


def _groups(graph: Graph, axes: Axes, steps: Any) -> Iterator[Group]:
    """A group ends where a member needs the whole of what an earlier one has computed."""
    exits, group = Effects(graph).exits, Group(steps, {}, {}, [])
    for node in graph.nodes:
        if node in group.axes:
            continue
        is_member = node in axes and not is_item(node)  # An item joins with its call.
        operands = _operands(node, axes, steps) if is_member else {}
        inner = [x for x in node.all_input_nodes if x in group.axes or x in group.later]
        if is_member:
            # Users can ask for an output's gradient, so all of that must pass through it.
            is_cut = any(x in exits or x not in operands for x in inner)
            is_cut |= any(operands.get(x) != group.axes.get(x) for x in inner)
            is_cut |= _device(node) != _device(next(iter(group.axes), node))
        else:
            is_ordered = bool(inner) and functions.may_draw(function_of(node))
            is_cut = is_barrier(node) or bool(written_by(node) or running_statistics_of(node))
            is_cut = is_cut or is_ordered or node.op == "output"
        if is_cut and group.axes:
            yield group
            group, inner = Group(steps, {}, {}, []), []
        if is_member:
            group.axes[node], group.operands[node] = axes[node], operands
            items = () if nodes.is_tensor(node) else node.users
            group.axes.update({item: axes[node] if is_series(item) else -1 for item in items})
        elif inner:
            group.later.append(node)


def _device(node: Node) -> torch.device:
    return tensors_of(node)[0].device


def _operands(node: Node, axes: Axes, steps: Any) -> Axes:
    if axes[node] < 0:
        return {first(node): axes[first(node)]}
    return operand_axes(node, axes[node], steps) or {}


def _pays(group: Group, effects: Effects) -> bool:
    """Whether its inputs, which backward needs whole, are less than what its layers would keep."""
    kept = 0.0
    for carrier in filter(None, map(carrier_of, group.operands)):
        x = value_of(carrier.inputs[0])
        share = _KEPT_IF_RECURRENT if carrier.is_recurrent else _KEPT_BY_A_NEURON
        kept += share * _torch.size_hint(x.numel()) * arithmetic_dtype(x.dtype).itemsize
    inputs = {x for each in group.operands.values() for x in each if x not in group.axes}
    computed = [value_of(x) for x in inputs if effects.is_private(x)]
    stored = [x for x in computed if 0 not in map(_torch.size_hint, x.stride())]
    floats = [x for x in stored if x.is_floating_point()]
    return sum(_torch.size_hint(x.numel()) * x.itemsize for x in floats) < kept
