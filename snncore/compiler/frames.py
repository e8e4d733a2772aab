"""Reads the frames that Dynamo is tracing: their callers, their running loops and their data."""

import dis
import itertools
import re
from collections.abc import Callable, Iterator
from traceback import FrameSummary
from typing import Any

import torch
from torch.fx import Node

from snncore import _torch
from snncore.compiler import findings
from snncore.compiler.findings import LoopPlace

# Dynamo's classes for the lists, deques and dicts whose values a loop can go through.
_MUTABLE = ("ListVariable", "DequeVariable", "DictVariable")
_CALLEES = {
    id(each): each.__name__
    for each in (
        range,
        enumerate,
        zip,
        len,
        sum,
        torch.unbind,
        torch.select,
        torch.stack,
        torch.cat,
    )
} | {id(torch.concat): "cat", id(torch.concatenate): "cat"}
# The instructions of an expression that only gathers and passes on arguments.
_PASSING = re.compile("LOAD_|CALL|PRECALL|KW_NAMES|PUSH_NULL|BINARY_|BUILD_|EXTENDED_ARG")


def current() -> Any:
    """The innermost frame."""
    return _torch.dynamo("symbolic_convert:InstructionTranslator").current_tx().output.current_tx


def graph_call(frame: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Puts a call that gives a tensor into the graph as one node, and returns its variable."""
    proxy = frame.output.create_proxy("call_function", function, args, {})
    return _torch.dynamo("variables.builder:wrap_fx_proxy")(frame, proxy)


def last_node(frame: Any) -> Node:
    node: Node = next(iter(reversed(frame.output.graph.nodes)), None)  # type: ignore[assignment]
    return node


def operator_of(instruction: Any) -> str:
    """For a BINARY_OP, its name in Python's source, such as NB_ADD."""
    return str(vars(dis)["_nb_ops"][instruction.arg][0])


def is_before_a_loop(frame: Any) -> bool:
    """Whether the current instruction is part of the expression that a `for` goes through."""
    names = (each.opname for each in frame.instructions[frame.instruction_pointer :])
    return next(itertools.filterfalse(_PASSING.match, names), None) == "GET_ITER"


def loop_place(frame: Any, instruction: Any) -> LoopPlace:
    """For the instruction that takes a loop's next item."""
    body = frame.instructions[frame.instruction_pointer - 1 : frame.indexof[instruction.target]]
    lines = [each.positions.lineno for each in body if each.positions and each.positions.lineno]
    name, source = findings.users_place(stack_of(frame))
    return LoopPlace(frame.f_code.co_filename, range(min(lines), max(lines) + 1), name, source)


def callee_of(function: Any) -> tuple[Any, str | None]:
    """The tensor whose method it is, if any, and its name if loops have a use for it."""
    fields = vars(function.realize())
    name = fields.get("name") or fields.get("method_name")
    if (
        name in ("unbind", "select")
        and type(owner := fields.get("obj")).__name__ == "TensorVariable"
    ):
        return owner, name
    return None, _CALLEES.get(id(fields.get("fn") or fields.get("value")))


def callers(frame: Any) -> Iterator[Any]:
    """Yields one of Dynamo's frames, and each frame that it is inlined in."""
    while frame is not None:
        yield frame
        frame = frame.parent


def stack_of(frame: Any) -> list[FrameSummary]:
    """The calls that lead to the frame's current line, with the outermost first."""
    return [caller.frame_summary() for caller in callers(frame)][::-1]


def is_iterator(variable: Any) -> bool:
    kind = _torch.dynamo("variables.iter:IteratorVariable")
    return issubclass(type(variable), kind) or is_generator(variable)


def is_generator(variable: Any) -> bool:
    return type(variable).__name__ == "LocalGeneratorObjectVariable"


def is_mutable(variable: Any) -> bool:
    """A list that a loop only appends to is left out, since reading it would unroll that loop."""
    name, items = type(variable).__name__, vars(variable).get("items")
    return name.endswith(_MUTABLE) and (type(items) is list or isinstance(items, dict))


def entries(mutable: Any) -> list[Any]:
    return [*(mutable.items.values() if isinstance(mutable.items, dict) else mutable.items)]


def inside(values: Any) -> list[Any]:
    """Dynamo's variables in `values` at any depth, with those that a generator is working on."""
    found: list[Any] = []
    _torch.dynamo("variables.base:VariableTracker").visit(found.append, values)
    tracers = [vars(each)["inline_tracer"] for each in filter(is_generator, found)]
    held = [[*tracer.stack, *tracer.symbolic_locals.values()] for tracer in tracers if tracer]
    return found + (inside(held) if held else [])


def iterators_in(iterator: Any) -> list[Any]:
    """The iterator, and those that it now takes values from."""
    return [*filter(is_iterator, inside(iterator))]


def loops(frame: Any) -> Iterator[tuple[Any, int]]:
    """Yields the frame of each running loop, and the place of its iterator on that stack."""
    for caller in callers(frame):
        places = enumerate(caller.stack)
        yield from ((caller, at) for at, each in places if is_iterator(each.unwrap()))


def mutables(frame: Any) -> list[Any]:
    """The lists, deques and dicts that the traced code has met."""
    values = [[*caller.symbolic_locals.values()] for caller in callers(frame)]
    changes = frame.output.side_effects
    found = inside([values, changes.id_to_variable, [*changes.store_attr_mutations.values()]])
    return [*filter(is_mutable, found)]
