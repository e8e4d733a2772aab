"""A loop's `t`, which notes how the body uses it.

A step can stand for later ones if it only indexes tensors with `t`, and compares it with numbers.
Any other use makes Dynamo read its value, and the step is then one of a kind.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_int

from snncore._torch import kind_of
from snncore.compiler import findings, frames
from snncore.compiler.loops.capturing import variables
from snncore.compiler.loops.capturing.variables import Deferred, constant, integer_of
from snncore.compiler.loops.record import ROW, Loop

Handler = Callable[[Any, Any], None]  # Takes Dynamo's frame and an instruction.
_COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq},
    **{">": operator.gt, ">=": operator.ge, "!=": operator.ne},
}


@dataclasses.dataclass(eq=False)
class Clock:
    """Where a running loop is, and what its current step has done with its counters."""

    loop: Loop
    on_row: Callable[[], None]  # It is told that a counter has indexed a tensor.
    index: Any = 0  # It is symbolic after a skip to a symbolic T.
    horizon: float = math.inf  # The first step at which a comparison would come out otherwise.
    reader: str | None = None  # What has needed the step's number, and the cure.


@dataclasses.dataclass(eq=False)
class Counter(Deferred):
    clock: Clock
    value: Any
    kind = int

    def make(self) -> Any:
        line = findings.users_place(frames.stack_of(frames.current()))[1]
        self.clock.reader = f"`{line}` needs the step's number. Index a tensor with it"
        return constant(guard_int(self.value))

    def row_of(self, frame: Any, tensor: Any, axis: int) -> Any:
        self.clock.on_row()
        ahead = [slice(None)] * (axis % variables.fake_of(tensor).dim())
        index = (*ahead, guard_int(self.value))
        row = frames.graph_call(frame, operator.getitem, tensor.as_proxy(), index)
        row.as_proxy().node.meta[ROW] = {self.clock.loop: len(ahead)}
        return row

    def compare(self, holds: Callable[[int], bool], bound: int) -> bool:
        """`holds` may change only at `bound` and just after it."""
        now = guard_int(self.value)
        changes = [each for each in (bound, bound + 1) if each > now and holds(each) != holds(now)]
        if changes:
            ahead = guard_int(self.clock.index) + changes[0] - now
            self.clock.horizon = min(self.clock.horizon, ahead)
        return holds(now)


def counter_of(variable: Any) -> Counter | None:
    deferred = variables.deferred_of(variable)
    return deferred if isinstance(deferred, Counter) else None


def _with_integer(pair: list[Any]) -> tuple[Counter, int, bool] | None:
    """The counter and the integer of two operands, and whether the counter is the first."""
    left, right = map(counter_of, pair)
    if (counter := left or right) is None or (left and right):
        return None
    number = integer_of(pair[left is not None])
    return None if number is None else (counter, guard_int(number), left is not None)


def subscript(original: Handler, frame: Any, instruction: Any) -> None:
    """`x[t]` and `x[:, t] = y`, on a tensor."""
    index = frame.stack[-1]
    parts = [*index.items] if kind_of(index) == "Tuple" else [index]
    counters = {at: each for at, part in enumerate(parts) if (each := counter_of(part))}
    if not counters or not variables.is_tensor(frame.stack[-2].realize()):
        return original(frame, instruction)
    for at, counter in counters.items():
        counter.clock.on_row()
        parts[at] = constant(guard_int(counter.value))
    frame.stack[-1] = type(index)(parts) if kind_of(index) == "Tuple" else parts[0]
    last = frames.last_node(frame)
    original(frame, instruction)
    node, rows = frames.last_node(frame), {each.clock.loop: at for at, each in counters.items()}
    is_plain = node is not last and node.target in (operator.getitem, operator.setitem)
    if is_plain and len(rows) == len(counters):
        node.meta[ROW] = rows
    else:
        for counter in counters.values():
            counter.make()
    return None


def from_call(frame: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of `x.select(axis, t)`, or None for any other call."""
    if kwargs or not args or (counter := counter_of(args[-1])) is None:
        return None
    owner, name = frames.callee_of(function)
    given = [*([] if owner is None else [owner]), *args[:-1]]
    if name != "select" or len(given) != 2 or not variables.is_tensor(tensor := given[0].realize()):
        return None
    axis, rank = integer_of(given[1]), variables.fake_of(tensor).dim()
    is_valid = type(axis) is int and -rank <= axis < rank
    return counter.row_of(frame, tensor, axis) if is_valid else None


def arithmetic(original: Handler, frame: Any, instruction: Any) -> None:
    """`t + 1`, `1 + t` and `t - 1`."""
    name = frames.operator_of(instruction)
    if name == "NB_SUBSCR":
        return subscript(original, frame, instruction)
    sign = {"NB_ADD": 1, "NB_SUBTRACT": -1}.get(name.replace("INPLACE_", ""))
    found = _with_integer(frame.stack[-2:]) if sign else None
    if not sign or not found or (sign < 0 and not found[2]):
        return original(frame, instruction)
    counter, number, _ = found
    frame.stack[-2:] = [Counter(counter.clock, counter.value + sign * number).as_variable()]
    return None


def comparison(original: Handler, frame: Any, instruction: Any) -> None:
    holds = _COMPARISONS.get(instruction.argval)
    if not holds or not (found := _with_integer(frame.stack[-2:])):
        return original(frame, instruction)
    counter, number, is_first = found
    outcome = counter.compare(lambda t: holds(t, number) if is_first else holds(number, t), number)
    frame.stack[-2:] = [constant(outcome)]
    return None


def truth(original: Handler, frame: Any, instruction: Any) -> None:
    """`if t` and `not t`."""
    if counter := counter_of(frame.stack[-1]):
        frame.stack[-1] = constant(counter.compare(bool, 0))
    original(frame, instruction)
