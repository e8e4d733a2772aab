"""What a scan takes and what it gives, field by field.

The same two tuples hold variable names, graph nodes or tensors, from the trace to the kernel and
back. Autograd and torch's ops need flat lists: `flat` makes one, and `refill` undoes that.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

_T = TypeVar("_T")
_V = TypeVar("_V")


class Operands(NamedTuple, Generic[_T, _V]):
    """What a scan takes. Inputs and lengths are tensors; states and parameters may be numbers."""

    inputs: Sequence[_T]  # Each `[T, ...]`. The later ones broadcast to the first.
    lengths: _T | None  # The number of steps that each sample has before its padding.
    states: Sequence[_V]  # Before the first step.
    params: Sequence[_V]

    def flat(self) -> list[_T | _V]:
        return [*self.inputs, *_listed(self.lengths), *self.states, *self.params]

    def refill(self, values: Iterable[Any]) -> "Operands[Any, Any]":
        """A copy with the same structure, filled from `values` in the order of `flat`."""
        rest = iter(values)
        return Operands(
            [next(rest) for _ in self.inputs],
            None if self.lengths is None else next(rest),
            [next(rest) for _ in self.states],
            [next(rest) for _ in self.params],
        )


class Results(NamedTuple, Generic[_T]):
    """What a scan returns. The last three fields are for the runtime only, and usually empty."""

    output: _T
    traces: Sequence[_T] = ()
    states: Sequence[_T] = ()  # After the last step, if they were asked for.
    input_copy: _T | None = None  # A narrower copy of the first input, for backward.
    bits: _T | None = None  # The output, at one bit each.
    checkpoints: Sequence[_T] = ()  # Each state, every CHUNK steps.

    def flat(self) -> list[_T]:
        extras = (*_listed(self.input_copy), *_listed(self.bits), *self.checkpoints)
        return [self.output, *self.traces, *self.states, *extras]

    def refill(self, values: Iterable[_V]) -> "Results[_V]":
        """A copy with the same structure, filled from `values` in the order of `flat`."""
        rest = iter(values)
        return Results(
            next(rest),
            [next(rest) for _ in self.traces],
            [next(rest) for _ in self.states],
            None if self.input_copy is None else next(rest),
            None if self.bits is None else next(rest),
            [next(rest) for _ in self.checkpoints],
        )


def _listed(value: _T | None) -> list[_T]:
    return [] if value is None else [value]
