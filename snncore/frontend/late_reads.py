"""Watches what a surrogate's derivative reads, from a forward pass until its backward pass.

torch runs that code during backward, with the values that it finds then. A kernel has those of the
forward pass. If they change, an eager call derives its backward kernel again, and any other raises.
"""

import inspect
import types
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from snncore import _torch
from snncore.errors import SnnError
from snncore.frontend.guards import readers
from snncore.frontend.guards.checks import is_constant
from snncore.frontend.guards.dependencies import Dependencies
from snncore.frontend.guards.libraries import Kind, kind_of
from snncore.frontend.rederiving import attributes_of, mapped, moved_to, with_new_slopes
from snncore.program.graph import Graph, Node, StepGraph
from snncore.program.recorder import Derivative, StepRecorder
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Symbol
from snncore.runtime.spike import Surrogate

_ADVICE = "Pass it as an argument of the Function, or assign it to the Surrogate."
# For each class whose derivative has met a change: the value, and the backward pass that saw it.
_changes: weakref.WeakKeyDictionary[type, tuple[str, object]] = weakref.WeakKeyDictionary()


def _changed_value(cls: type) -> str | None:
    """Names a value of the class's derivative that has changed between the passes, if any.

    Returns None in the backward pass that saw it, since a checkpoint must repeat the same calls.
    """
    if cls not in _changes:
        return None
    label, seen_in = _changes[cls]
    return None if seen_in == _torch.backward_pass() else label


class Watch:
    """Remembers what a derivative reads now. Call it before a backward pass that relies on that."""

    def __init__(self, derivative: Derivative) -> None:
        dependencies = Dependencies()
        dependencies.watch_derivative(derivative)
        self.derivative = derivative
        self.guards, self._roots = dependencies.guards, dependencies.roots
        self.guards.grad_mode = None  # It differs between the passes by design.
        self._labels = dependencies.labels()

    def renewed(self) -> "Watch":
        return self if self.guards.hold(self._roots) else Watch(self.derivative)

    def change(self) -> str | None:
        """Says what has changed, if anything has. Later calls then run the user's own code."""
        if self.guards.hold(self._roots):
            return None
        label = self._labels[self.guards.first_change(self._roots)]
        _changes.setdefault(self.derivative.cls, (label, _torch.backward_pass()))
        _keep_from_dynamo(self.derivative)
        return f"{self.derivative} reads {label}, which has changed since the forward pass"

    def __call__(self) -> None:
        if change := self.change():
            raise _cannot_follow(change, "this call was compiled or transformed with the old value")


def _cannot_follow(change: str, reason: str) -> SnnError:
    return SnnError(
        f"{change}, and {reason.rstrip('.')}. Run the forward pass again: later calls follow such "
        f"a change, but more slowly. {_ADVICE}"
    )


class LateReads:
    """The watches of one trace. Call it before a backward pass that cannot follow a change."""

    def __init__(self, watches: list[Watch], nodes: list[Node], traced: list[Derivative]) -> None:
        self._watches, self._nodes, self._derivatives = watches, nodes, traced

    def __call__(self) -> None:
        for watch in self._watches:
            watch()

    def rederived(self, step: StepGraph) -> StepGraph | None:
        """The trace's step with the derivatives of now, or None if those are still the same."""
        if not (changes := [*filter(None, (watch.change() for watch in self._watches))]):
            return None
        try:
            return with_new_slopes(step, self._nodes, self._derivatives)
        except UntraceableError as error:
            raise _cannot_follow(changes[0], f"it cannot be traced again: {error}") from None


def watch_late_reads(
    graph: StepRecorder, step: Dependencies, unwrap: Callable[[Any], Any] = lambda value: value
) -> LateReads | None:
    """What to check before each backward pass, if anything. It may tell `step` that it must loop.

    `unwrap` gives the object that a stand-in is for.
    """
    # If the step reads nothing unwatched, then every tensor was made by the trace itself.
    own = (Symbol,) if step.guards.unwatched else (Symbol, Tensor)
    watches: list[Watch] = []
    modules: list[nn.Module] = []

    def strip(value: Any) -> Any:
        """Drops the trace's own values, which would keep the trace alive."""
        modules.extend(_modules_in(value := unwrap(value)))
        return None if isinstance(value, own) else value

    def keep(value: Any) -> Any:
        """Moves a symbol to a graph of its own, or it would keep the whole trace alive."""
        return moved_to(apart, unwrap(value))

    traced, apart = graph.derivatives[:], Graph(graph.nodes)
    graph.derivatives.clear()
    for cls, name, owner, *_ in reversed(traced):
        derivative = Derivative(cls, name, owner := mapped(owner, strip))
        if kind_of(cls) is Kind.PURE and is_constant(tuple(attributes_of(owner).values())):
            continue
        watches.append(watch := Watch(derivative))
        if label := step.watch_result(_changed_value, cls):
            reason = f"{label}, which changes between the passes"
        elif modules:  # A watch would keep the model alive.
            reason = f"from a {type(modules[0]).__name__}, which may change between the passes"
        elif label := watch.guards.unwatched:
            reason = f"{label}, which may change between the passes"
        else:
            continue
        _keep_from_dynamo(derivative)
        step.guards.impure = step.guards.impure or f"{derivative} reads {reason}. {_ADVICE}"
        return None
    if not watches:
        return None
    kept = [
        d._replace(owner=mapped(d.owner, keep), operands=mapped(d.operands, keep)) for d in traced
    ]
    return LateReads(watches, apart.nodes, kept)


def watch_captured(codes: Container[types.CodeType]) -> list[Watch]:
    """Watches the derivatives that Dynamo traces itself. `codes` has all the code that it met."""
    bases = ((Function, "backward"), (Surrogate, "derivative"))
    known = (Derivative(cls, name, None) for base, name in bases for cls in _subclasses(base))
    found = [each for each in known if getattr(_function(each), "__code__", None) in codes]
    found = [each for each in found if kind_of(each.cls) is Kind.USER]
    watches = _watch_contexts() if found else []
    if watches is None:
        for each in (each for each in found if each.cls in _torch.functions_with_objects()):
            _keep_from_dynamo(each)
        _torch.skip_frame(
            "a gradient hook or an object on a Function's ctx may change before backward. Move "
            "the hook out of forward, and keep only tensors and numbers on ctx"
        )
    watches += map(Watch, found)
    if unchanged := {each.derivative.cls for each in watches}.difference(_changes):
        _torch.guard_compiled_code(lambda: not any(map(_changed_value, unchanged)))
    return watches


def _watch_contexts() -> list[Watch] | None:
    """Watches each backward that gets objects on `ctx`. None if a change could go unseen."""
    if (contexts := _torch.objects_on_contexts()) is None:
        return None
    if any(_modules_in(value) for _, kept in contexts for value in kept.values()):
        return None  # A watch would keep the model alive.
    distinct = {(cls, *kept, *map(id, kept.values())): (cls, kept) for cls, kept in contexts}
    watches = [
        Watch(Derivative(cls, "backward", types.SimpleNamespace(**kept)))
        for cls, kept in distinct.values()
    ]
    return watches if all(each.guards.is_left_alone() for each in watches) else None


def _function(derivative: Derivative) -> Any:
    return inspect.unwrap(getattr(derivative.cls, derivative.name))


def _keep_from_dynamo(derivative: Derivative) -> None:
    """Stops Dynamo from tracing a derivative, which would fix the values of the forward pass."""
    if isinstance(function := _function(derivative), types.FunctionType):
        _torch.never_traced(function)


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, type.__subclasses__(cls)))


def _modules_in(value: Any) -> Iterable[nn.Module]:
    """The value itself, a method's owner, or what a function closes over."""
    held = [value]
    if isinstance(value, types.MethodType):
        held = [value.__self__]
    elif isinstance(value, types.FunctionType):
        held = [readers.cell_contents(cell, "") for cell in value.__closure__ or ()]
    return [
        each for each in held if isinstance(each, nn.Module) and not isinstance(each, Surrogate)
    ]
