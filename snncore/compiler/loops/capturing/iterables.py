"""Ranges, tensors, and `enumerate` and `zip` of them. No item is made ahead of its step."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from snncore import _torch
from snncore._torch import kind_of
from snncore.compiler import frames
from snncore.compiler.loops.capturing import variables
from snncore.compiler.loops.capturing.counters import Clock, Counter
from snncore.compiler.loops.capturing.variables import Deferred, constant, integer_of, traced_call


@dataclasses.dataclass(eq=False)
class Iterable(Deferred):
    count: Any  # Dynamo's variable for the number of items.
    item: Callable[[Any, Clock], Any]  # Makes the current step's, in the given frame.
    plain: Callable[[], Any]
    source: Any = None  # Where Dynamo has read the end of a range.

    def make(self) -> Any:
        return self.plain()


def iterable_of(frame: Any, variable: Any) -> Iterable | None:
    """Takes what `from_call` has made, a range, a tensor, or the parts of one."""
    if deferred := variables.deferred_of(variable):
        return deferred if isinstance(deferred, Iterable) else None
    variable = variable.realize()
    if variables.is_tensor(variable):
        return _rows(frame, variable, 0, lambda: variable)
    kind = kind_of(variable)
    if kind == "Range" and (found := _range(frame, variable.items, lambda: variable)):
        return found
    items = variable.items if kind == "Tuple" else []
    if len(items) < 3 or not _are_parts(items):
        return None

    def item(_: Any, clock: Clock) -> Any:
        clock.reader = "it goes through a tuple. Loop over a tensor"
        return items[clock.index]

    return Iterable(constant(len(items)), item, lambda: variable)


def _are_parts(items: list[Any]) -> bool:
    """Whether `chunk` or the like has made them. Another tuple may stand for `reversed(a_list)`."""
    found = [item.as_proxy().node for item in items if variables.is_tensor(item)]
    return len(found) == len(items) and all(
        node.target is operator.getitem and node.args == (found[0].args[0], place)
        for place, node in enumerate(found)
    )


def from_call(frame: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The `Iterable` that the call gives, or None if it gives none that we follow."""
    owner, callee = frames.callee_of(function)
    if callee not in ("range", "enumerate", "zip", "unbind"):
        return None
    given = args if owner is None else [owner, *args]

    def plain() -> Any:
        return function.call_function(frames.current(), [each.realize() for each in args], kwargs)

    if not given or not frames.is_before_a_loop(frame):
        return None
    given = [*given, *kwargs.values()]
    if callee == "range" and not kwargs:
        return _range(frame, given, plain)
    if callee == "unbind" and {*kwargs} <= {"dim"} and variables.is_tensor(given[0].realize()):
        axis = integer_of(given[1]) if given[1:] else 0
        return _rows(frame, given[0].realize(), axis, plain) if type(axis) is int else None
    if callee == "enumerate" and {*kwargs} <= {"start"} and len(given) <= 2:
        start, inner = integer_of(given[1]) if given[1:] else 0, iterable_of(frame, given[0])
        if inner and type(start) is int:
            return _zipped([_counting(inner.count, start, plain), inner], plain)
    if callee == "zip" and {*kwargs} <= {"strict"}:
        parts = [part for each in args if (part := iterable_of(frame, each))]
        counts = [integer_of(part.count) for part in parts]
        if len(parts) == len(args) and (not kwargs or all(x == counts[0] for x in counts)):
            shortest = parts[min(range(len(parts)), key=counts.__getitem__)]
            return dataclasses.replace(_zipped(parts, plain), count=shortest.count)
    return None


def _range(frame: Any, bounds: list[Any], plain: Callable[[], Any]) -> Iterable | None:
    numbers = [*map(integer_of, bounds)]
    if any(each is None for each in numbers) or numbers[2:] not in ([], [1]):
        return None
    start, stop = (numbers[0], bounds[1].realize()) if bounds[1:] else (0, bounds[0].realize())
    if type(start) is not int:
        return None
    count = traced_call(frame, operator.sub, stop, start) if start else stop
    return dataclasses.replace(_counting(count, start, plain), source=stop.source)


def _counting(count: Any, start: int, plain: Callable[[], Any]) -> Iterable:
    return Iterable(
        count, lambda _, clock: Counter(clock, start + clock.index).as_variable(), plain
    )


def _rows(frame: Any, tensor: Any, axis: int, plain: Callable[[], Any]) -> Iterable | None:
    rank = variables.fake_of(tensor).dim()
    if not -rank <= axis < rank:
        return None

    def item(frame: Any, clock: Clock) -> Any:
        return Counter(clock, clock.index).row_of(frame, tensor, axis)

    return Iterable(tensor.call_method(frame, "size", [constant(axis)], {}), item, plain)


def _zipped(parts: list[Iterable], plain: Callable[[], Any]) -> Iterable:
    pack = _torch.dynamo("variables.lists:TupleVariable")

    def item(frame: Any, clock: Clock) -> Any:
        return pack([part.item(frame, clock) for part in parts])

    return Iterable(parts[0].count, item, plain)
