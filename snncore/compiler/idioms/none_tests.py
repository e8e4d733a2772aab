"""Answers `tensor == None`, with which snnTorch's cells ask whether they were given a state."""

from collections.abc import Callable
from typing import Any

from snncore.compiler.idioms import wrapping


def install() -> None:
    wrapping.around_instructions(["COMPARE_OP"], _compare)


def _compare(dynamos: Callable[..., None], frame: Any, instruction: Any) -> None:
    """Before torch 2.13, Dynamo puts it in the graph, and then refuses its result."""
    if instruction.argval in ("==", "!="):
        for none, other in (frame.stack[-2:], frame.stack[:-3:-1]):
            if none.is_realized() and none.is_constant_none() and wrapping.node_of(other):
                frame.popn(2)
                frame.push(wrapping.variable_of(frame, instruction.argval == "!="))
                return
    dynamos(frame, instruction)
