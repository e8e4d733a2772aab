"""What Dynamo has seen of each loop, and the nodes that stand for the steps that it skipped."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from snncore import _torch
from snncore.backends.layout import memory_order
from snncore.compiler.findings import LoopPlace

# Keys of a node's meta.
ROW = "snncore_row"  # On a subscript: for each loop, the place of its counter in the index.
REPEATS = "snncore_repeats"  # On `stacked`: for each item, the step that repeats it, or None.
AS_LIST = "snncore_as_list"  # On `stacked`: the copies of its rows that a list holds.

Site = tuple[CodeType, int]  # A loop's function, and the offset of its instruction.


class Unliftable(Exception):
    """The reason and the cure."""


@dataclasses.dataclass(eq=False)
class Step:
    """One traced pass through a loop's body.

    If it has a `marker`, it stands for several steps, and its nodes hold the last one's values.
    """

    nodes: list[Node]
    marker: Node | None = None


@dataclasses.dataclass(eq=False)
class Loop:
    site: Site
    place: LoopPlace
    fake_mode: Any  # That of its fakes. Dynamo has another by the time that it calls a backend.
    grad_mode: bool
    autocast: dict[str, torch.dtype]  # For each type of device where it is on.
    steps: list[Step] = dataclasses.field(default_factory=list)
    length: int = 0  # The number of steps in this call, once some have been skipped.
    difference: str | None = None  # Why the last step was not skipped from, with the cure.
    horizon: float = math.inf  # The first step at which a comparison of the last one would change.
    drift: str | None = None  # What Python would do otherwise in a further step, with the cure.

    @property
    def has_skipped(self) -> bool:
        return any(step.marker for step in self.steps)


def repeat(count: int, before: list[Tensor], after: list[Tensor], appended: list[Tensor]) -> None:
    """Marks a step that runs `count` times. The next one reads `after` where it read `before`."""


def stacked(items: Sequence[Tensor], dim: int, count: int) -> Tensor:
    """Stands for `torch.stack` of a list with `count` items, of which these are the traced ones."""
    traced = torch.stack([*items], dim)
    sizes = [count if axis == dim % traced.dim() else -1 for axis in range(traced.dim())]
    order = memory_order([*map(_torch.size_hint, traced.stride())])
    return dense_copy(traced.narrow(dim, 0, 1).expand(sizes), order)


def dense_copy(fake: Tensor, order: tuple[int, ...]) -> Tensor:
    """A copy with its axes in that order in memory."""
    back = [order.index(axis) for axis in range(fake.dim())]
    return fake.permute(order).clone(memory_format=torch.contiguous_format).permute(back)


def captured_loops() -> list[Loop]:
    """Those of the graph that Dynamo is building, in the order of their starts."""
    loops: list[Loop] = _torch.capture_attribute("snncore_loops", list)
    return loops


class Treatment(enum.Enum):
    UNROLLED = enum.auto()  # Each step is traced. The loop may still be lifted.
    IGNORED = enum.auto()  # Dynamo treats it as it would for any other backend.


class Refusal(NamedTuple):
    treatment: Treatment
    reason: str


@dataclasses.dataclass
class Lessons:
    """What earlier attempts to capture a function have shown."""

    refusals: dict[Site, Refusal] = dataclasses.field(default_factory=dict)
    lengths: set[str] = dataclasses.field(default_factory=set)  # The sources that hold a T.
    sequences: set[str] = dataclasses.field(default_factory=set)  # Those with T as a size.


def lessons() -> Lessons:
    found: Lessons = _torch.kept_between_attempts("snncore_lessons", Lessons)
    return found


def refuse(loops: Sequence[Loop], treatment: Treatment, reason: Any) -> NoReturn:
    """Starts the capture again, with less ambition for those loops. Nothing has run yet."""
    lessons().refusals |= {loop.site: Refusal(treatment, str(reason)) for loop in loops}
    _torch.restart_capture()
