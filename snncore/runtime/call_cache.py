"""Remembers how each kind of call of a program runs.

Checking a call, choosing its backend and writing its launch take far longer than the launch. Their
outcome depends only on what the key holds. The key has two parts: a `CallTemplate` has the first,
and each call works out the second from its tensors. Numbers are in neither, so a new one is free.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled, nn

from snncore._torch import (
    dispatch_mode_count,
    forward_mode_level,
    in_functorch_transform,
    is_tracing,
)
from snncore.backends.layout import geometry
from snncore.backends.selection import ambient_preference
from snncore.memory.origin import scope
from snncore.program.fields import Operands
from snncore.program.program import Program
from snncore.runtime.call import Call, Options, TracedStep, Values

_T = TypeVar("_T")
# Each entry is a few small functions. The compiled code behind it stays with the plan.
_MAX_ENTRIES = 1024
# Fake tensors and other subclasses may have no memory to hand to a kernel.
PLAIN_TYPES = frozenset((Tensor, nn.Parameter))


class CallCache(dict[Hashable, Any]):
    """The entries of one program that share the first part of their key."""

    @staticmethod
    def of(program: Program, first_part: Hashable) -> "CallCache":
        found: CallCache = program.call_cache.setdefault(first_part, CallCache())
        return found

    def add(self, key: Hashable, entry: _T) -> _T:
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self[key] = entry
        return entry


class CallTemplate:
    """A call without its tensors. A layer keeps one, so that its next call need only gather those.

    The tensors go beside it, in the order of `Operands.flat`.
    """

    owner: "weakref.ref[nn.Module] | None" = None  # The layer, for an error in backward to name.

    def __init__(self, step: TracedStep, operands: Values, options: Options) -> None:
        """Of `operands` it keeps only the numbers, and the places of the others."""
        self.step, self.options = step, options
        self._has_lengths, self._state_count = operands.lengths is not None, len(operands.states)
        values = (*operands.states, *operands.params)
        self._values = [value if isinstance(value, float) else None for value in values]
        self.numbers = tuple([value for value in self._values if value is not None])
        self.cache: CallCache | None = None
        if step.program is not None:
            is_tensor = tuple([value is None for value in self._values])
            checks_backward = step.before_backward is not None
            first_part = (options, self._has_lengths, is_tensor, step.loop_reason, checks_backward)
            self.cache = CallCache.of(step.program, first_part)

    def fill(self, tensors: Sequence[Tensor]) -> Call:
        """The whole call. Any tensor too many or too few counts as an input, for the check."""
        count = len(tensors) - self._has_lengths - (len(self._values) - len(self.numbers))
        rest = iter(tensors[count:])
        lengths = next(rest) if self._has_lengths else None
        values: list[Any] = [next(rest) if value is None else value for value in self._values]
        states, params = values[: self._state_count], values[self._state_count :]
        return Call(self.step, Operands(tensors[:count], lengths, states, params), self.options)


def as_template(
    step: TracedStep, operands: Values, options: Options
) -> tuple[CallTemplate, list[Any]]:
    """A call as `run_program` takes it. Its inputs and lengths need not have been checked."""
    inputs, lengths, states, params = operands
    others = [value for value in (*states, *params) if not isinstance(value, float)]
    return CallTemplate(step, operands, options), Operands(inputs, lengths, others, ()).flat()


def call_key(template: CallTemplate, tensors: Sequence[Tensor]) -> Hashable | None:
    """The second part of the key, or None for a call that must not be cached."""
    if (is_tracing() or dispatch_mode_count()) and not template.options.inside_op:
        return None
    key: tuple[Hashable, ...] = (
        ambient_preference(),
        is_grad_enabled(),
        forward_mode_level(),
        in_functorch_transform(),
        scope.kept_as,
    )
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES:
            return None
        try:
            key += (tensor.device, tensor.requires_grad, geometry(tensor))
        except RuntimeError:  # A sparse tensor has no strides, and one under vmap no memory.
            return None
    return key
