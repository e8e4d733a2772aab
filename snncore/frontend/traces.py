"""Keeps each step's traces for as long as their guards hold."""

import contextlib
import functools
import inspect
import uuid
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from snncore import _torch
from snncore.errors import TraceError
from snncore.frontend.guards.checks import Guards
from snncore.frontend.guards.dependencies import Dependencies
from snncore.frontend.late_reads import LateReads, watch_late_reads
from snncore.frontend.signature import Signature, read_signature
from snncore.frontend.structure import Structure, assemble, fixed_parts, value_names
from snncore.frontend.validation import grad_mode_for, validate_trace
from snncore.program import text, variables
from snncore.program.fields import Results
from snncore.program.graph import StepGraph
from snncore.program.program import Program
from snncore.program.trace import Step, name_of, read_returned, trace
from snncore.runtime.call import PythonStep

# torch.compile guards a function by its code, which closures share, and would run one closure's
# program for another. It does guard attributes that it sees read, so each step gets a unique stamp.
STAMP = "_snncore_stamp"
_MAX_VALIDATED = 64


class StepTrace(NamedTuple):
    program: Program
    guards: Guards
    changes_states: bool
    before_backward: LateReads | None
    rederive: Callable[[], Program | None] | None

    def test_for(self, step: Step, structure: Structure) -> Callable[[], bool] | None:
        """A function that says whether this trace still holds, or None if it always will."""
        guards = self.guards
        if guards.unwatched and not guards.impure:
            return bool
        return functools.partial(guards.hold, _roots(step, structure)) if guards.checks else None

    def guard_compiled_code(self, step: Step, structure: Structure) -> bool:
        _torch.capture_notes().append(self.before_backward)
        find = _weakly(step)
        _, *others = _roots(step, structure)
        return self.guards.guard_compiled_code(lambda: (find(), *others))


def _weakly(step: Step) -> Callable[[], object]:
    """Refers to a step weakly, since compiled code must not keep a model alive through it."""
    if inspect.ismethod(step):
        return weakref.WeakMethod(step)
    # torch.compile passes its own copy of a partial, which nothing else holds.
    is_weak = hasattr(step, "__weakref__") or inspect.isfunction(step)
    return weakref.ref(step) if is_weak and type(step) is not functools.partial else lambda: step


class _KnownStep:
    """What is known about one step. It must not refer to the step, which keys it weakly."""

    def __init__(self, step: Step) -> None:
        self.traces: dict[Hashable, StepTrace] = {}
        self.validated: set[Hashable] = set()  # For a step that is traced at each call.
        self.said: set[str] = set()
        self.literals: tuple[str, ...] = ()  # The parameters whose numbers are part of a trace.
        self.read_signature(step)

    def read_signature(self, step: Step) -> None:
        self.signature = read_signature(step)
        dependencies = Dependencies(step)
        dependencies.watch_signature(step)
        self.signature_guards = dependencies.guards

    def warn_once(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=1)


_known: weakref.WeakKeyDictionary[Step, _KnownStep] = weakref.WeakKeyDictionary()


def _lookup(step: Step) -> _KnownStep:
    try:
        return _known[step]
    except KeyError:
        with contextlib.suppress(AttributeError):
            setattr(step, STAMP, uuid.uuid4().hex)
        return _known.setdefault(step, _KnownStep(step))
    except TypeError:  # The step is unhashable, or cannot be weakly referenced.
        return _KnownStep(step)


def signature_of(step: Step) -> Signature:
    return _lookup(step).signature


@_torch.constant_under_compile
def literals_of(step: Step) -> tuple[str, ...]:
    return _lookup(step).literals


def learn_literals(
    step: Step, error: TraceError, structure: Structure, numbers: Collection[str]
) -> bool:
    """Whether the trace may succeed with more of those numbers as they are, and not as symbols.

    An autograd.Function often needs a Python number, as for `torch.tensor([width])`.
    """
    names = value_names(structure)
    named = dict(zip(variables.param_names(len(names)), names, strict=True))
    arguments = [{*map(named.get, each)} for each in getattr(error.__cause__, "arguments", ())]
    found = [name for each in arguments if each <= {*numbers} for name in each if name]
    _lookup(step).literals += tuple(found)
    # An unhashable step keeps no literals, so tracing it again would never end.
    return bool(found and literals_of(step))


@_torch.never_compiled
def forget_if_edited(step: Step) -> None:
    """Reads the signature again if the step's code or its defaults may have changed."""
    known = _lookup(step)
    if known.signature_guards.checks and not known.signature_guards.hold((step,)):
        known.read_signature(step)


def _roots(step: Step, structure: Structure) -> tuple[object, ...]:
    return step, *[part for _, part, _ in fixed_parts(structure)]


@_torch.never_compiled
def current(
    step: Step, input_count: int, structure: Structure, record: tuple[str, ...]
) -> StepTrace:
    """The trace for the values that the step would read now."""
    known, key = _lookup(step), (input_count, structure, record)
    earlier = known.traces.get(key)
    is_repeated = False
    if earlier is not None:
        guards = earlier.guards
        is_repeated = bool(guards.unwatched and not guards.impure)
        if not is_repeated and (not guards.checks or guards.hold(_roots(step, structure))):
            return earlier
    if known.literals and len(known.traces) >= _MAX_VALIDATED:  # A number may be on a schedule.
        known.traces.clear()
    found = known.traces[key] = _trace(known, step, *key)
    if reason := found.guards.impure:
        known.warn_once(f"{name_of(step)} runs as a slow Python loop: {reason}")
    elif is_repeated and found.guards.unwatched:
        known.warn_once(
            f"{name_of(step)} is traced again at each call, which is slow, since it reads "
            f"{found.guards.unwatched}. Pass what it needs of that as a keyword-only parameter."
        )
    return found


def _trace(
    known: _KnownStep, step: Step, input_count: int, structure: Structure, record: tuple[str, ...]
) -> StepTrace:
    dependencies = Dependencies(*_roots(step, structure))
    dependencies.watch_step(step)
    for name, part, is_class in fixed_parts(structure):
        if is_class:
            dependencies.watch_instances(part)
        else:
            dependencies.watch(part, name)
    states, count = known.signature.positional[input_count:], len(value_names(structure))
    keywords = functools.partial(assemble, structure)
    with dependencies.observing():
        traced = trace(step, input_count, states, count, keywords, record)
    dependencies.watch_passes(traced.graph.functions)
    before_backward = watch_late_reads(traced.graph, dependencies)
    guards = dependencies.guards
    key = (traced.program.text, structure, grad_mode_for(guards))
    if not guards.impure and not (guards.unwatched and key in known.validated):
        on_tensors = in_python(step, states, structure, record, traced.changes_states)
        validate_trace(step, on_tensors, traced, guards)
        if len(known.validated) >= _MAX_VALIDATED:
            known.validated.clear()
        known.validated |= set() if guards.impure else {key}
    rederive = before_backward and functools.partial(_rederived, before_backward, traced.step)
    return StepTrace(traced.program, guards, traced.changes_states, before_backward, rederive)


def _rederived(reads: LateReads, step: StepGraph) -> Program | None:
    found = reads.rederived(step)
    return None if found is None else Program.load(text.dump(found))


def in_python(
    step: Step,
    state_names: Sequence[str],
    structure: Structure,
    record: Sequence[str],
    changes_states: bool,
) -> PythonStep:
    return functools.partial(_advance, step, state_names, structure, record, changes_states)


def _advance(
    step: Step,
    state_names: Sequence[str],
    structure: Structure,
    record: Sequence[str],
    changes_states: bool,
    *operands: Sequence[Tensor],
) -> Results[Tensor]:
    inputs, states, params = operands
    states = [state.clone() for state in states] if changes_states else states
    returned = step(*inputs, *states, **assemble(structure, params))
    return read_returned(returned, state_names, record)[0]
