"""A list that gains one tensor at each step. It holds one item for all steps that were skipped."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from snncore._torch import kind_of
from snncore.compiler import frames, nodes
from snncore.compiler.loops.capturing import variables
from snncore.compiler.loops.capturing.counters import Handler, counter_of
from snncore.compiler.loops.capturing.variables import fake_of, integer_of, traced_call
from snncore.compiler.loops.record import AS_LIST, REPEATS, Step, stacked


class Growing(list[Any]):
    """The items of one of Dynamo's lists, while nothing but `append` has touched them.

    Any other method makes every item, and gives Dynamo's variable a plain list again.
    """

    def __init__(self, owner: Any) -> None:
        self.owner, self.traced, self.is_plain = owner, [*owner.items], False
        self.repeats: dict[int, tuple[Step, Any]] = {}  # By place: the step, and its count.
        self.steady: set[int] = set()  # Those places where each step adds the same tensor.
        self.settled = len(self.traced)  # The items from before the current step.
        self.is_carried = False  # Whether a step has read the last of those.
        self.reads = 0  # How often the whole list was read.

    def append(self, item: Any) -> None:
        (self.traced if variables.is_tensor(item) else self.plain()).append(item.unwrap())

    def extend(self, items: Iterable[Any]) -> None:
        for item in [*items]:
            self.append(item)

    def plain(self) -> list[Any]:
        if not self.is_plain:
            self.is_plain, self.owner.items = True, self.traced
            for place in sorted(self.repeats, reverse=True):
                self.traced[place : place + 1] = self._rows(place)
        return self.traced

    def _rows(self, place: int) -> list[Any]:
        frame, (step, count) = frames.current(), self.repeats[place]
        steps, item = int(integer_of(count)), self.traced[place].as_proxy()
        if place in self.steady:
            return [self.traced[place - 1]] * steps
        series = frames.graph_call(frame, stacked, [item], 0, steps)
        rows = series.call_method(frame, "unbind", [], {}).items[:-1]
        copies = [row.call_method(frame, "clone", [], {}) for row in rows]  # Each may be changed.
        listed = [each.as_proxy().node for each in copies]
        series.as_proxy().node.meta |= {REPEATS: [step], AS_LIST: listed}
        return [*copies, self.traced[place]]

    def length(self, frame: Any) -> Any:
        total = variables.constant(len(self.traced) - len(self.repeats))
        for _, count in self.repeats.values():
            total = traced_call(frame, operator.add, total, count)
        return total

    def stack(self, frame: Any, dim: int) -> Any:
        items = [item.as_proxy() for item in self.traced]
        series = frames.graph_call(frame, stacked, items, dim, self.length(frame).as_proxy())
        steps = [self.repeats[at][0] if at in self.repeats else None for at in range(len(items))]
        series.as_proxy().node.meta[REPEATS] = steps
        return series


def _on_plain_list(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.plain(), name)(*args, **kwargs)


for _name in {*vars(list)} - {*vars(Growing)} - {"__new__", "__getattribute__", "__hash__"}:
    if not _name.startswith("__class"):
        setattr(Growing, _name, _on_plain_list(_name))
Growing.__radd__ = lambda self, other: other + self.plain()  # type: ignore[attr-defined]


def growing_of(variable: Any) -> Growing | None:
    items = vars(variable.unwrap()).get("items")
    return items if type(items) is Growing else None


def as_constant(original: Any, variable: Any) -> Any:
    """Dynamo often asks whether a list is a constant. One of tensors never is."""
    if (growing := growing_of(variable)) is not None:
        return growing.traced[0].as_python_constant()
    return original(variable)


def truth(original: Handler, frame: Any, instruction: Any) -> None:
    """`if outputs`, which stays true."""
    if growing_of(frame.stack[-1]) is not None:
        frame.stack[-1] = variables.constant(True)
    original(frame, instruction)


def last_item(original: Handler, frame: Any, instruction: Any) -> None:
    """`outputs[-1]`."""
    growing, index = growing_of(frame.stack[-2]), frame.stack[-1]
    if growing is None or counter_of(index) or type(at := integer_of(index)) is not int or at != -1:
        return original(frame, instruction)
    growing.is_carried |= len(growing.traced) == growing.settled
    frame.stack[-2:] = [growing.traced[-1]]
    return None


def extended(original: Handler, frame: Any, instruction: Any) -> None:
    """`outputs += [y]`, for which Dynamo would read the list."""
    growing, is_sum = (
        growing_of(frame.stack[-2]),
        frames.operator_of(instruction) == "NB_INPLACE_ADD",
    )
    if growing is None or not is_sum or kind_of(frame.stack[-1]) not in ("List", "Tuple"):
        return original(frame, instruction)
    for item in [*frame.stack.pop().items]:
        growing.owner.call_method(frame, "append", [item], {})
    return None


def from_call(frame: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of `stack`, `cat`, `sum` or `len` on a list with skipped steps, or None."""
    growing = growing_of(args[0]) if args else None
    if growing is None or not growing.repeats:
        return None
    (owner, name), others = frames.callee_of(function), [*args[1:], *kwargs.values()]
    if owner is not None or len(others) > 1 or not {*kwargs} <= {"dim", "axis"}:
        return None
    growing.reads += name in ("len", "stack", "cat", "sum")
    if name == "len" and not others:
        return growing.length(frame)
    first, *rest = map(fake_of, growing.traced)
    dim = integer_of(others[0]) if others else 0
    if type(dim) is not int or not all(nodes.are_all_equal(first.shape, x.shape) for x in rest):
        return None
    stack = functools.partial(growing.stack, frame)
    if name == "stack":
        return stack(dim)
    if name == "cat" and -first.dim() <= dim < first.dim():
        axis = dim % first.dim()
        return traced_call(frame, torch.flatten, stack(axis), axis, axis + 1)
    if name == "sum" and not others and first.is_floating_point():
        series = stack(0)
        dtype = {"dtype": variables.constant(fake_of(series).dtype)}  # Autocast would widen it.
        return series.call_method(frame, "sum", [variables.constant(0)], dtype)
    return None
