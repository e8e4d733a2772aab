"""Writes `v[mask] = v[mask] - 1` and `v[mask] *= 2` with `torch.where`, whose shape is fixed.

`x[mask]` becomes a tensor of x's whole shape. Until that is stored under an equal mask, each
instruction of the statement is watched. Any use but arithmetic starts the capture again, with
Dynamo's break at `x[mask]`.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from snncore.compiler import functions, nodes
from snncore.compiler.effects import written_by
from snncore.compiler.idioms import wrapping
from snncore.compiler.nodes import function_of, value_of

_KEY = "snncore_selection"  # In a node's meta.
_FINITE = functions.named("add", "sub", "mul", "neg", "iadd", "isub", "imul")
_ARITHMETIC = _FINITE | {operator.truediv, operator.itruediv, operator.pow, operator.ipow}
_REPEATABLE = _ARITHMETIC | functions.COMPARING | functions.named("invert", "and_", "or_", "bool")
_OPERANDS = {"BINARY_OP": 2, "UNARY_NEGATIVE": 1}
_Handler = Callable[[Any, Any], None]


class _Selection(NamedTuple):
    mask: Node
    start: Node  # The first `x[mask]` that it comes from.
    places: frozenset[Hashable]  # Of all those.
    is_finite: bool = True  # Where the mask is false.
    is_learned: bool = False  # Whether a 0-d operand gets a gradient from every element.


def install() -> None:
    wrapping.around_instructions(["BINARY_SUBSCR"], _select)


def _select(dynamos: _Handler, frame: Any, instruction: Any) -> None:
    tensor, mask = frame.stack[-2:]
    if not _is_masked(tensor, mask) or wrapping.is_declined(frame):
        return dynamos(frame, instruction)
    whole = wrapping.emit(frame, torch.where, mask, tensor, wrapping.variable_of(frame, 0.0))
    places = frozenset([wrapping.place_of(frame)])
    node = whole.as_proxy().node
    node.meta[_KEY] = _Selection(mask.as_proxy().node, node, places)
    frame.stack[-2:] = [whole]
    frame.dispatch_table = [functools.partial(_watch, each) for each in type(frame).dispatch_table]
    return None


def _is_masked(tensor: Any, mask: Any) -> bool:
    """Whether the mask picks single elements from a tensor of real numbers."""
    if (picks := wrapping.node_of(mask)) is None or value_of(picks).dtype != torch.bool:
        return False
    if (node := wrapping.node_of(tensor)) is None or not value_of(node).is_floating_point():
        return False
    given, chosen = value_of(node), value_of(picks)
    is_alike = given.device == chosen.device and nodes.are_all_equal(given.shape, chosen.shape)
    return is_alike and given.dim() > 0


def _selection(variable: Any) -> _Selection | None:
    node = wrapping.node_of(variable) if variable.is_realized() else None
    return node.meta.get(_KEY) if node else None


def _watch(handler: _Handler, frame: Any, instruction: Any) -> None:
    held = [*filter(_selection, frame.stack)]
    places = [place for each in held for place in each.as_proxy().node.meta[_KEY].places]
    try:
        is_sound = _run(handler, frame, instruction, held) and not frame.output.should_exit
    except Exception:  # It may come from the whole shape. If not, the next attempt meets it too.
        is_sound = False
    if not is_sound:
        wrapping.decline(places)
    if not any(map(_selection, frame.stack)):
        del frame.dispatch_table


def _run(handler: _Handler, frame: Any, instruction: Any, held: list[Any]) -> bool:
    """Runs one instruction. Returns false if the result could differ from the plain one."""
    if instruction.opname == "STORE_SUBSCR" and _selection(frame.stack[-3]):
        return _store(frame, *frame.popn(3))
    operands = frame.stack[len(frame.stack) - _OPERANDS.get(instruction.opname, 0) :]
    handler(frame, instruction)
    if any(map(_selection, operands)):
        return _combine(frame.stack[-1].as_proxy().node, operands)
    now = [id(each) for each in frame.stack]
    return all(now.count(id(each)) == 1 for each in held)


def _combine(result: Node, operands: list[Any]) -> bool:
    first, *others = selections = [*filter(None, map(_selection, operands))]
    scalars = [value_of(each) for each in result.all_input_nodes if _KEY not in each.meta]
    tensors = [each for each in scalars if isinstance(each, torch.Tensor)]
    is_learned = any(each.requires_grad for each in tensors)
    result.meta[_KEY] = combined = _Selection(
        first.mask,
        min(each.start for each in selections),
        first.places.union(*(each.places for each in others)),
        function_of(result) in _FINITE and all(each.is_finite for each in selections),
        is_learned or any(each.is_learned for each in selections),
    )
    return (
        function_of(result) in _ARITHMETIC
        and not any(each.dim() for each in tensors)
        and all(_are_equal(first.mask, each.mask) for each in others)
        and (combined.is_finite or not combined.is_learned)  # 0 times infinity would reach it.
    )


def _store(frame: Any, value: Any, tensor: Any, mask: Any) -> bool:
    if not _is_masked(tensor, mask) or value.dtype != tensor.dtype:
        return False
    selection = value.as_proxy().node.meta[_KEY]
    if _selection(tensor) or not _are_equal(selection.mask, mask.as_proxy().node):
        return False
    is_sound = _is_quiet_after(selection.start)
    tensor.call_method(frame, "copy_", [wrapping.emit(frame, torch.where, mask, value, tensor)], {})
    return is_sound


def _are_equal(a: Any, b: Any) -> bool:
    """Whether two masks, or two of their operands, are the same or are computed alike."""
    if a is b or not (isinstance(a, Node) and isinstance(b, Node)):
        return type(a) is type(b) and a == b
    is_repeat = function_of(a) is function_of(b) and function_of(a) in _REPEATABLE
    if not is_repeat or a.kwargs or b.kwargs or a.graph is not b.graph:
        return False
    return _is_quiet_after(min(a, b)) and all(map(_are_equal, a.args, b.args))


def _is_quiet_after(node: Node) -> bool:
    """Whether no later node has changed a tensor, selections aside."""
    while (node := node.next).op != "root":
        if not nodes.is_known(node) or any(_KEY not in each.meta for each in written_by(node)):
            return False
    return True
