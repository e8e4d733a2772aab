"""Watches what a surrogate's derivative reads, from a forward pass until its backward pass.

torch runs that code during backward, with the values that it finds then. A kernel has those of the
forward pass, so it is right only if they stay.
"""

import copy
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from snncore.frontend.dependencies import Dependencies
from snncore.frontend.guards import is_constant
from snncore.frontend.libraries import Kind, kind_of
from snncore.program.recorder import Derivative, StepRecorder
from snncore.program.symbol import Symbol
from snncore.runtime.spike import Surrogate

_Map = Callable[[Any], Any]
# Each class whose derivative has met a change between the passes, and the value that changed.
_changing: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_ADVICE = "Pass it as an argument of the Function, or assign it to the Surrogate."


def watch_late_reads(
    graph: StepRecorder, step: Dependencies, unwrap: _Map = lambda value: value
) -> Callable[[], None] | None:
    """What to call before each backward pass, if anything. It may tell `step` that it must loop.

    `unwrap` gives the object that a stand-in is for.
    """
    # With nothing unwatched, each tensor is one that the trace itself has made.
    own = (Symbol,) if step.guards.unwatched else (Symbol, Tensor)

    def strip(value: Any) -> Any:
        return None if isinstance(value := unwrap(value), own) else value

    watches = []
    while graph.derivatives:
        cls, name, owner = graph.derivatives.pop()
        owner = _bare_copy(owner, strip)
        if kind_of(cls) is not Kind.PURE or not is_constant(tuple(_attributes(owner).values())):
            watches.append(watch := _Watch(Derivative(cls, name, owner)))
            changed = step.watch_result(_changing.get, cls)
            step.guards.impure = step.guards.impure or watch.loop_reason(changed)
    return _checking(watches)


def watch_captured(codes: Container[types.CodeType]) -> Callable[[], None] | None:
    """The same for the derivatives that Dynamo has traced itself, among these functions' code."""
    return _checking(
        [
            _Watch(Derivative(cls, name, None))
            for base, name in ((Function, "backward"), (Surrogate, "derivative"))
            for cls in _subclasses(base)
            if kind_of(cls) is Kind.USER
            and getattr(inspect.unwrap(getattr(cls, name)), "__code__", None) in codes
        ]
    )


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, type.__subclasses__(cls)))


def _checking(watches: Sequence["_Watch"]) -> Callable[[], None] | None:
    def check() -> None:
        for watch in watches:
            watch.check()

    return check if watches else None


class _Watch:
    def __init__(self, derivative: Derivative) -> None:
        dependencies = Dependencies()
        dependencies.watch_derivative(derivative)
        self._guards, self._roots = dependencies.guards, dependencies.roots
        self._guards.grad_mode = None  # It differs between the passes by design.
        self._labels, self._class = dependencies.labels(), derivative.cls
        self._name = f"{derivative.cls.__name__}.{derivative.name}"

    def loop_reason(self, changed: str | None) -> str | None:
        if changed:
            return f"{self._name} reads {changed}, which changes between the passes. {_ADVICE}"
        if unwatched := self._guards.unwatched:
            return f"{self._name} reads {unwatched}, which may change between the passes. {_ADVICE}"
        return None

    def check(self) -> None:
        if self._guards.hold(self._roots):
            return
        label = _changing[self._class] = self._labels[self._guards.first_change(self._roots)]
        warnings.warn(
            f"{self._name} reads {label}, which has changed since the forward pass. This gradient "
            f"is that of the old value, where torch's would be that of the new one. {_ADVICE}",
            RuntimeWarning,
            stacklevel=1,
        )


def _attributes(owner: Any) -> dict[str, Any]:
    return owner._attributes() if isinstance(owner, Surrogate) else vars(owner)


def _bare_copy(owner: Any, strip: _Map) -> Any:
    """Of a `ctx` or a surrogate, with no symbols, which would keep their trace alive."""
    bare = {name: _bare(value, strip) for name, value in _attributes(owner).items()}
    if isinstance(owner, Surrogate):
        return owner._from_attributes(bare)
    vars(owner := copy.copy(owner)).update(bare)
    return owner


def _bare(value: Any, strip: _Map) -> Any:
    if isinstance(value := strip(value), Surrogate):
        return _bare_copy(value, strip)
    if type(value) not in (tuple, list, dict):
        return value
    items = [*value.values()] if type(value) is dict else [*value]
    bare = [_bare(item, strip) for item in items]
    if all(new is old for new, old in zip(bare, items, strict=True)):
        return value  # It may be the user's own, and change later.
    return dict(zip(value, bare, strict=True)) if type(value) is dict else type(value)(bare)
