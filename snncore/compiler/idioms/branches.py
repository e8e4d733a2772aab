"""Decides at capture a branch on a 0-d integer input, such as a buffer that selects a mode.

A guard reads that input at each call, and checks that the branch would go the same way.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from snncore import _torch
from snncore.compiler import functions, nodes
from snncore.compiler.idioms import wrapping
from snncore.compiler.idioms.aliases import is_unchanged

_JUMPS = [
    name.format(truth)
    for name in (
        *("POP_JUMP_IF_{}", "POP_JUMP_FORWARD_IF_{}", "POP_JUMP_BACKWARD_IF_{}"),
        "JUMP_IF_{}_OR_POP",
    )
    for truth in ("TRUE", "FALSE")
]


class _Test(NamedTuple):
    """A comparison of one input with a number. None stands for the input among the operands."""

    compare: Callable[..., Any]
    operands: tuple[float | None, ...]

    def outcome(self, given: Any) -> bool:
        return bool(self.compare(*(given if each is None else each for each in self.operands)))


def install() -> None:
    wrapping.around_instructions(_JUMPS, _jump)


def _jump(dynamos: Callable[..., None], frame: Any, instruction: Any) -> None:
    condition, depth = frame.stack[-1], len(frame.stack)
    node = wrapping.node_of(condition)
    outcome = _decide(node) if node and wrapping.is_outermost(frame) else None
    if wrapping.is_a(condition, wrapping.FUNCTION):  # Dynamo knows that from torch 2.13 on.
        outcome = True
    if outcome is None:
        return dynamos(frame, instruction)
    frame.stack[-1] = wrapping.variable_of(frame, outcome)
    dynamos(frame, instruction)
    if instruction.opname.endswith("OR_POP") and len(frame.stack) == depth:
        frame.stack[-1] = condition  # It is the value of an `and` or an `or`.
    return None


def _decide(condition: Node) -> bool | None:
    """Which way the branch goes, or None if no guard can see that."""
    given, test = condition, _Test(operator.ne, (None, 0))
    if nodes.function_of(condition) in functions.COMPARING and not condition.kwargs:
        given, *others = condition.all_input_nodes
        operands: Any = tuple(None if each is given else each for each in condition.args)
        test = _Test(nodes.function_of(condition), operands)
        if others:
            return None
    argument = given.meta.get("grapharg")
    if argument is None or not (nodes.is_tensor(given) and _is_integer(argument.example)):
        return None
    if not (is_unchanged(given) and is_unchanged(condition)):
        return None
    outcome = test.outcome(argument.example)
    if _torch.is_new_in_capture((given, test)):
        _torch.guard_input(argument.source, lambda now: test.outcome(now) == outcome)
    return outcome


def _is_integer(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.dim() or not _torch.has_values(value):
        return False
    return not (value.is_floating_point() or value.is_complex())
