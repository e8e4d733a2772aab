"""`Guards`: whether the values that a trace read from outside its step are still the same."""

import numbers
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from snncore import _torch
from snncore.backends.script import Script

ABSENT = object()
Reader = Callable[[Any, Any], Any]
_LOOKUP_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, types.CodeType),
    *(bool, int, float, complex, str, bytes, range, torch.dtype, torch.device),
)


def is_constant(value: object) -> bool:
    """Whether nothing in it can change."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    is_library_number = type(value).__module__ in ("numpy", "fractions", "decimal")
    return (
        type(value) in _CONSTANTS
        or value is ABSENT
        or (is_library_number and isinstance(value, numbers.Number))
    )


def changeable(values: Collection[object]) -> list[object]:
    """Returns the values that are not constant, quickly for a long list of numbers."""
    others = {*map(type, values)}.difference(_CONSTANTS)
    return [value for value in values if not is_constant(value)] if others else []


def inlined(expression: str) -> Callable[[Reader], Reader]:
    """Gives a reader a quicker form: an expression of its value and its key, which may raise."""

    def mark(read: Reader) -> Reader:
        read.inline = expression  # type: ignore[attr-defined]
        return read

    return mark


class Check(NamedTuple):
    """`read(earlier, key)` must give the same value. `earlier` is what an earlier check read."""

    source: int  # 0 for the roots, and else the position of that check, counted from 1.
    read: Reader
    key: Any
    identity: int | None  # The value's `id`, or None if any value will do.
    constant: Any  # The value, if an equal one will do.


class Guards:
    """The checks of one trace. Each starts from a root, such as the step, so no model is held."""

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.grad_mode: bool | None = None  # What it was, if the step asked.
        self.unwatched: str | None = None  # Why the step must be traced again at each call.
        self.impure: str | None = None  # Why it must run as a Python loop.
        self._quick_test: Callable[[Sequence[object]], tuple[bool]] | None = None

    @_torch.never_compiled
    def hold(self, roots: Sequence[object]) -> bool:
        """Whether all that is watched is as it was."""
        if self.grad_mode is not None and self.grad_mode != torch.is_grad_enabled():
            return False
        return self._is_unchanged(roots)

    @_torch.never_compiled
    def _is_unchanged(self, roots: Sequence[object]) -> bool:
        test = self._quick_test = self._quick_test or self._written_out()
        try:
            return test(roots)[0]
        except _LOOKUP_ERRORS:
            return not self.first_change(roots)

    def _written_out(self) -> Callable[[Sequence[object]], tuple[bool]]:
        """Generates the checks of `first_change` as straight-line Python."""
        script, variables = Script(["roots"]), ["roots"]
        for source, read, key, identity, constant in self.checks:
            value, named = variables[source], script.name(key)
            inline = getattr(read, "inline", None)
            value = script.assign(
                inline.format(value, named) if inline else script.call(read, value, named)
            )
            variables.append(value)
            if identity:
                is_equal = script.call(_equals, value, script.name(constant))
                script.add(f"if id({value}) != {identity} and not {is_equal}: return False,")
        return script.returning(["True"])

    def first_change(self, roots: Sequence[object]) -> int:
        """The position of the first check that fails, or 0."""
        values: list[Any] = [roots]
        try:
            for source, read, key, identity, constant in self.checks:
                value = read(values[source], key)
                if id(value) != identity and identity and not _equals(value, constant):
                    return len(values)
                values.append(value)
        except _LOOKUP_ERRORS:
            return len(values)
        return 0

    def watch_only_code(self) -> None:
        """Keeps only the checks on code, for a step that must loop until its code is edited."""
        self._quick_test = None
        self.checks = [
            check if isinstance(check.constant, types.CodeType) else check._replace(identity=None)
            for check in self.checks
        ]

    def guard_compiled_code(self, find_roots: Callable[[], Sequence[object]]) -> bool:
        """Makes torch.compile, which is tracing, compile again after a change. False if it cannot.

        It guards grad mode itself.
        """
        if self.unwatched or not self.checks:
            return not self.unwatched
        return self._guard(lambda: self._is_unchanged(find_roots()))

    def is_left_alone(self) -> bool:
        """Whether all is watched, and the code that torch.compile has traced changes none of it."""
        return not self.unwatched and self._guard(lambda: True)

    def _guard(self, holds: Callable[[], bool]) -> bool:
        names = {check.key for check in self.checks if isinstance(check.key, str)}
        identities = {check.identity for check in self.checks if check.constant is ABSENT}
        return _torch.guard_compiled_code(holds, names, identities)


def _equals(value: object, constant: object) -> bool:
    return constant is not ABSENT and type(value) is type(constant) and value == constant
