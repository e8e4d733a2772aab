"""Runs a filter over time in the kernel of the neuron that is just before it, or just after it."""

import dataclasses
from typing import Any, cast

from torch.fx import Graph, Node

from snncore import _torch
from snncore.compiler import findings, nodes
from snncore.compiler.effects import Effects
from snncore.compiler.neuron_calls import is_of_a_delay
from snncore.compiler.nodes import first, is_tracked, value_of
from snncore.compiler.passes import scans
from snncore.ops.block import Block
from snncore.ops.norm_kernel import ROUNDING
from snncore.program import text
from snncore.program.fields import Operands
from snncore.program.filters import chained
from snncore.program.graph import StepGraph
from snncore.program.program import Program
from snncore.runtime.op_call import op_operands

_SHARED = "its filter is part of a neuron's kernel"
_MOST_STATES = 40  # The longest filter's and a neuron's. More would not fit in registers.


def rewrite(graph: Graph) -> int:
    count, effects = 0, Effects(graph)
    for later in [*filter(scans.scan_of, graph.nodes)]:
        path = nodes.views_before(scans.tensors_of(later)[0])
        pair = filter(scans.scan_of, (first(path[0]), later))
        delays = [nodes.layer_of(node) for node in pair if is_of_a_delay(node)]
        if _can_chain(path, later, effects) and _chain(path, later):
            count, effects = count + 1, Effects(graph)
            for layer in delays:
                findings.note(findings.Finding("delay", layer, True, _SHARED))
    return count


def _scan_of(node: Node) -> scans.Scan:
    return cast("scans.Scan", node.target)


def _step_of(node: Node) -> StepGraph:
    return _scan_of(node).block.neuron.step


def _can_chain(path: list[Node], later: Node, effects: Effects) -> bool:
    """`path` leads through views to the first input of `later`."""
    earlier = first(path[0])
    if not scans.scan_of(earlier) or path[0].args[1] != 0 or not _undo_each_other(path[1:]):
        return False
    steps, options = (
        [*map(_step_of, (earlier, later))],
        [_scan_of(n).options for n in (earlier, later)],
    )
    states = sum(len(step.states) for step in steps)
    if not any(step.has_filter for step in steps) or any(any(step.formats) for step in steps):
        return False
    if states > _MOST_STATES:
        return False
    if earlier.args[2] is not later.args[2]:  # The lengths.
        return False
    if options[0].backend and options[1].backend not in (None, options[0].backend):
        return False
    if not all(len(node.users) == 1 and effects.is_private(node) for node in path):
        return False
    others = [result for _, result in scans.results_of(earlier) if result is not path[0]]
    if any(user < later for result in others for user in result.users):
        return False
    # One node gives all its results a gradient, and all its operands one from each result.
    is_learned = any(map(is_tracked, scans.tensors_of(later)[1:]))
    if is_learned and not (
        all(map(is_tracked, others)) and effects.has_gradient_of(later, earlier)
    ):
        return False
    # A call returns all its final states or none, and a filter has one for each tap.
    written = states * any(each.final_state for each in options)
    is_long = written <= len(steps[0].states) + _torch.size_hint(value_of(path[0]).shape[0])
    return is_long and effects.is_quiet(earlier, later)


def _undo_each_other(views: list[Node]) -> bool:
    """As the transposes between two layers with `batch_first` do."""
    if not all(map(nodes.is_permuting, views)):
        return False
    order = [*range(value_of(views[0]).dim())] if views else []
    for view in views:
        order = [order[axis] for axis in nodes.permutation(view)]
    return order == sorted(order)


def _operands(node: Node) -> Any:
    tensors, numbers, lengths = cast("Any", node.args)
    return op_operands(_step_of(node), tensors, _scan_of(node).kinds, numbers, lengths)


def _chain(path: list[Node], later: Node) -> bool:
    """Makes `later` run both steps, if its backend can."""
    earlier, x = first(path[0]), value_of(path[0])
    scan, other = _scan_of(earlier), _scan_of(later)
    head, tail = _step_of(earlier), _step_of(later)
    step = chained(head, tail, None if scan.block.neuron.is_binary else ROUNDING.get(x.dtype))
    final_state = scan.options.final_state or other.options.final_state
    options = scan.options._replace(
        final_state=final_state, backend=scan.options.backend or other.options.backend
    )
    scan = dataclasses.replace(scan, options=options)
    block = Block(Program.load(text.dump(step)), x.dtype)
    if scan.refusal(block, x) or scans.keeps_too_much(step, later):
        return False

    a, b = _operands(earlier), _operands(later)
    both = Operands(
        [*a.inputs, *b.inputs[1:]], None, [*a.states, *b.states], [*a.params, *b.params]
    )
    kinds = "".join("t" if isinstance(x, Node) else "n" for x in (*both.states, *both.params))
    # The results are the output, the traces of both steps, and then the states of both.
    traces, values = len(step.traces), [value_of(later)[0]]
    moves = (
        (earlier, head, 0, traces - len(head.traces)),
        (later, tail, len(head.traces), len(head.traces) + len(head.states)),
    )
    values += [
        value for node, own, *_ in moves for value in value_of(node)[1 : 1 + len(own.traces)]
    ]
    for node, own, *_ in moves if final_state else ():
        unread = [nodes.fake_like(x, x.shape[1:]) for _ in own.states]
        values += value_of(node)[1 + len(own.traces) :] or unread
    results = [(at, user, *move[1:]) for move in moves for at, user in scans.results_of(move[0])]
    for at, user, own, trace_shift, state_shift in (each for each in results if each[0]):
        user.args = (later, at + (trace_shift if at <= len(own.traces) else state_shift))
        later.append(user)

    tensors = [each for each in both.flat() if isinstance(each, Node)]
    numbers = [each for each in both.flat() if not isinstance(each, Node)]
    later.meta[nodes.VALUE] = values
    target = dataclasses.replace(scan, block=block, kinds=kinds)
    nodes.retarget(later, target, tensors, numbers, later.args[2])
    for node in (*reversed(path), earlier):
        later.graph.erase_node(node)
    return True
