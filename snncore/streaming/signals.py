"""What a tensor of the whole sequence is to a stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from snncore import _torch


class Refusal(Exception):
    """Why a tensor has no value at each step. It is raised only if an output needs that tensor."""


class Time(NamedTuple):
    """Where a tensor has its steps: on an axis that splits into `[outer, length, the rest]`."""

    axis: int
    length: int
    outer: int = 1

    def step_of(self, whole: Tensor, index: int) -> Tensor:
        """That step, on an axis that is `length` times shorter."""
        split: Tensor = whole.unflatten(self.axis, (self.outer, self.length, -1))
        return split.select(self.axis + 1, index).flatten(self.axis, self.axis + 1)

    def is_bare(self, whole: Tensor) -> bool:
        return whole.shape[self.axis] == self.length

    def is_constant(self, whole: Tensor) -> bool:
        split = whole.unflatten(self.axis, (self.outer, self.length, -1))
        first = split.narrow(self.axis + 1, 0, 1)
        return bool(((split == first) | (split.isnan() & first.isnan())).all())


class Signal(NamedTuple):
    """A tensor that depends on the input.

    With a `time`, the step's `node` has entry `t - start` of the `whole` at the time `t`. Entries
    before the time 0 are constants. With none, the node has all of it at the time `start` only.
    """

    node: Node
    whole: Tensor  # For the example.
    time: Time | None
    start: int
    samples: int | None  # The node's axis that has the samples outermost, if they stay apart.

    def example(self) -> Tensor:
        """A tensor like the node's."""
        return self.whole if self.time is None else self.time.step_of(self.whole, -1)


def is_series(value: Any) -> bool:
    return isinstance(value, Signal) and value.time is not None


def tensors_in(results: Any) -> list[Tensor]:
    """The tensors in a function's results, whatever containers those have."""
    return [each for each in _torch.tree_leaves(results) if isinstance(each, Tensor)]


def leaves(value: Any, kind: Any) -> list[Any]:
    """All of that kind in some arguments. Unlike `tree_leaves`, it looks inside no `Signal`."""
    if isinstance(value, kind):
        return [value]
    items = [*value.values()] if isinstance(value, dict) else value
    is_nested = isinstance(items, list | tuple) and not isinstance(value, Signal)
    return [leaf for item in items for leaf in leaves(item, kind)] if is_nested else []


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to each tensor and `Signal` in some arguments."""
    if isinstance(value, Signal | Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [mapped(function, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value
