"""Puts our code ahead of Dynamo's while it traces for our backend."""

import dis
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch.fx import Node

from snncore import _torch
from snncore.compiler import frames, nodes
from snncore.compiler.frames import graph_call

FUNCTION = "variables.misc:AutogradFunctionVariable"
TENSOR = "variables.tensor:TensorVariable"
GET_ATTRIBUTE = "tp_getattro_impl" if _torch.is_at_least("2.14") else "var_getattr"


def around_instructions(names: Iterable[str], ours: Callable[..., Any]) -> None:
    """Runs `ours(dynamos, frame, instruction)` for each of them that this Python has."""
    kinds = [_torch.dynamo("symbolic_convert:InstructionTranslatorBase")]
    for kind in kinds:
        kinds += kind.__subclasses__()
        table = kind.dispatch_table
        for code in (dis.opmap[name] for name in names if name in dis.opmap):
            table[code] = _for_us(ours, table[code])


def around_method(path: str, name: str, ours: Callable[..., Any]) -> None:
    """Runs `ours(dynamos, self, ...)` for that method of one of Dynamo's classes."""
    kind = _torch.dynamo(path)
    setattr(kind, name, _for_us(ours, getattr(kind, name)))


def _for_us(ours: Callable[..., Any], dynamos: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(dynamos)  # Dynamo reads the signature of some.
    def choose(*args: Any, **kwargs: Any) -> Any:
        if _torch.compiles_for_us():
            return ours(dynamos, *args, **kwargs)
        return dynamos(*args, **kwargs)

    return choose


def variable_of(frame: Any, value: Any, source: Any = None) -> Any:
    return _torch.dynamo("variables.base:VariableTracker").build(frame, value, source)


def is_a(variable: Any, path: str) -> bool:
    """Whether it is of exactly that class of Dynamo's."""
    return type(variable.realize()).__name__ == path.partition(":")[2]


def node_of(variable: Any) -> Node | None:
    """The node of Dynamo's variable, if that is a plain tensor."""
    if not is_a(variable, TENSOR):
        return None
    node: Node = variable.as_proxy().node
    return node if _torch.is_plain_fake(nodes.value_of(node)) else None


def is_outermost(frame: Any) -> bool:
    """Whether Dynamo is outside each autograd.Function, checkpoint and the like."""
    return bool(frame.output.is_root_tracer())


def emit(frame: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Adds a call on those variables to the graph, and returns the variable for its result."""
    return graph_call(frame, function, *(each.as_proxy() for each in args))


def break_graph(reason: str) -> None:
    _torch.dynamo("exc:unimplemented")(gb_type=reason, context="", explanation=reason, hints=[])


def place_of(frame: Any) -> Hashable:
    """Names the frame's current instruction and the calls that lead to it."""
    return tuple((each.f_code, each.instruction_pointer) for each in frames.callers(frame))


def is_declined(frame: Any) -> bool:
    return place_of(frame) in _declined()


def decline(places: Iterable[Hashable]) -> None:
    """If there are any, Dynamo traces its function again, and `is_declined` is then true there."""
    if new := {*places} - _declined():
        _declined().update(new)
        _torch.restart_capture()


def _declined() -> set[Hashable]:
    places: set[Hashable] = _torch.kept_between_attempts("snncore_declined", set)
    return places
