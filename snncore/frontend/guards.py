"""`Guards`: whether the values that a trace read from outside its step are still the same."""

import numbers
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from snncore import _torch

ABSENT = object()
Reader = Callable[[Any, Any], Any]
_CONSTANTS = (
    *(
        type(None),
        type(...),
        type(NotImplemented),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        types.CodeType,
    ),
    *(torch.dtype, torch.device),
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


class Check(NamedTuple):
    """`read(earlier, key)` must give the same value. `earlier` is what an earlier check read."""

    source: int  # 0 for the roots, and else the position of that check, counted from 1.
    read: Reader
    key: Any
    identity: int | None  # The value's `id`, or None if any value will do.
    constant: Any  # The value, if an equal one will do.


class Guards:
    """Each check starts from a root, such as the step. So guards keep no model alive."""

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.grad_mode: bool | None = None  # What it was, if the step asked.
        self.unwatched: str | None = None  # Why the step must be traced again at each call.
        self.impure: str | None = None  # Why it must run as a Python loop.

    @_torch.never_compiled
    def hold(self, roots: Sequence[object]) -> bool:
        """Whether all that is watched is as it was."""
        return self.grad_mode in (None, torch.is_grad_enabled()) and not self.first_change(roots)

    def first_change(self, roots: Sequence[object]) -> int:
        """The position of the first check that fails, or 0."""
        values: list[Any] = [roots]
        try:
            for source, read, key, identity, constant in self.checks:
                value = read(values[source], key)
                if id(value) != identity and identity and not _equals(value, constant):
                    return len(values)
                values.append(value)
        except (AttributeError, LookupError, TypeError, ValueError):
            return len(values)
        return 0

    def watch_only_code(self) -> None:
        """For a step that changes what it reads. Only an edit can make it traceable."""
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
        names = {check.key for check in self.checks if isinstance(check.key, str)}
        identities = {check.identity for check in self.checks if check.constant is ABSENT}
        return _torch.guard_compiled_code(
            lambda: not self.first_change(find_roots()), names, identities
        )


def _equals(value: object, constant: object) -> bool:
    return constant is not ABSENT and type(value) is type(constant) and value == constant
