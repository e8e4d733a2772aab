"""Reads the frames that Dynamo is tracing: their callers, their running loops and their data."""

from collections.abc import Iterator
from traceback import FrameSummary
from typing import Any

from snncore import _torch

# Dynamo's classes for the lists, deques and dicts whose values a loop can go through.
_MUTABLE = ("ListVariable", "DequeVariable", "DictVariable")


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
    name = type(variable).__name__
    return name.endswith(_MUTABLE) and isinstance(vars(variable).get("items"), list | dict)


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
