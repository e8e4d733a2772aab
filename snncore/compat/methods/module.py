"""`TracedModule`: keeps a module's trace up to date, and warns when it cannot be traced."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Set
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from snncore._torch import (
    capture_notes,
    compiles_for_us,
    constant_under_compile,
    is_plain_forward,
    is_tracing,
    never_compiled,
)
from snncore.backends.selection import Choice, Preference
from snncore.compat.methods import tracing, validation
from snncore.compat.methods.assumptions import is_plain, lookup
from snncore.compat.methods.lazy_state import LazyState
from snncore.compat.methods.recomputation import Regions, current_region
from snncore.compat.methods.trace import Trace
from snncore.errors import TraceError
from snncore.frontend.guards.checks import ABSENT, Guards
from snncore.frontend.guards.dependencies import Dependencies
from snncore.frontend.validation import grad_mode_for, run_isolated
from snncore.nn.layer import SpikingLayer, cannot_mask, check_mask, explain_loop, reset_samples
from snncore.program.program import Program
from snncore.program.trace import explain_failure
from snncore.runtime.onnx import note_states
from snncore.runtime.values import is_number

# For each class, the traces that have passed validation. A new number alone needs no new one.
_validated: weakref.WeakKeyDictionary[type, set[Hashable]] = weakref.WeakKeyDictionary()
_MAX_KNOWN = 1024
# The attributes that copies and `revert` leave out.
CACHES = ("_trace", "_regions", "_has_warned", "_has_hinted", "_keeps_a_copy")
ONLY_FLOATS = frozenset((float,))


def may_export() -> bool:
    """A quick test that spares each read and write of a state the checks for ONNX."""
    return is_compiling() or is_tracing()


def _is_absent(value: object) -> bool:
    """Whether it is `ABSENT`. torch 2.11 cannot trace `is` between that and a tensor."""
    return type(value) is object


def _kind(start: object) -> object:
    if isinstance(start, (Tensor, LazyState)):
        return Tensor
    return start if is_plain(start) else type(start)


def _assign(module: nn.Module, states: Mapping[str, Tensor]) -> None:
    for name, state in states.items():
        setattr(module, name, state)


class TracedModule(SpikingLayer):
    batch_first = False
    _usual_states: ClassVar[tuple[str, ...]]
    # The states that are read through `LazyState.read`, and so may be left for later.
    _memories: dict[str, Any] = {}  # noqa: RUF012 - Nothing is ever added to this one.
    _trace: Trace | None = None
    _regions: Regions | None = None
    _has_warned = _has_hinted = False

    def _step(self, x: Any) -> Any:
        """Takes one time step, on a stand-in for `self` and on symbols."""
        raise NotImplementedError

    def _step_on_tensors(self, x: Tensor) -> Any:
        """Takes one time step on real tensors. The trace of `_step` must match it."""
        return self._step(x)

    @staticmethod
    def _substitute(cls: type) -> Callable[..., Any] | None:
        """See `stand_in.Substitute`."""
        return None

    def _start(self, name: str, x: Tensor) -> Any:
        """The value of the state `name` before the sequence `x`."""
        return None if _is_absent(start := self._lookup(name)) else start

    def _lookup(self, path: str) -> Any:
        """Returns the attribute at a dotted path, or `ABSENT`."""
        # Dynamo shows what the traced code has assigned on a module, but not on its companion.
        # It would also guard a missing name at great cost, and most private ones are only ours.
        owner = self._owner
        is_asked = is_dynamo_compiling() and (path[0] != "_" or path in owner.__dict__)
        found = lookup(owner, path) if is_asked else ABSENT
        return lookup(self, path) if _is_absent(found) else found

    def _set_attribute(self, name: str, value: Any) -> None:
        nn.Module.__setattr__(self._owner if is_dynamo_compiling() else self, name, value)

    def _check_states(self, states: tuple[str, ...]) -> None:
        """Called after tracing, with the attributes that the step assigns. It may refuse them."""

    def _rest_states(self) -> Mapping[str, Any]:
        """What a full reset gives each state that it changes."""
        raise NotImplementedError

    def _prepare_masked_reset(self, mask: Tensor) -> Callable[[], None]:
        states = {}
        for name, rest in self._rest_states().items():
            # A state that has never run is a number, or in snnTorch an empty tensor.
            if isinstance(state := getattr(self, name), Tensor) and state.numel():
                check_mask(mask, state)
                if not (isinstance(rest, Tensor) or is_number(rest)):
                    raise cannot_mask(self, f"its {name} is reset to {rest!r:.40}")
                states[name] = reset_samples(state, mask, rest)
        return functools.partial(_assign, self, states)

    def _note_read(self, name: str, state: object) -> None:
        if not (is_dynamo_compiling() or is_plain_forward()) and (region := current_region()):
            self._own_regions().note_read(name, _kind(state), region)

    def _note_assignment(
        self, names: Collection[str], value: object = None, unwatched: Tensor | None = None
    ) -> None:
        """Called when its states are reset, or when one is assigned that value.

        `unwatched` is the state's old value, if reads of it are not noted.
        """
        if may_export():
            note_states(self._owner, names)
        if not (is_dynamo_compiling() or is_plain_forward()) and (region := current_region()):
            self._own_regions().note_assignment(names, value, unwatched, region)

    def _check_recomputation(self, trace: Trace, region: object) -> None:
        read = trace.states if trace.failure else trace.read_states
        starts = zip(trace.states, self._kinds(trace), strict=True)
        self._own_regions().check_call(self, {n: kind for n, kind in starts if n in read}, region)

    def _own_regions(self) -> Regions:
        regions: Regions = self._regions or vars(self).setdefault("_regions", Regions())
        return regions

    def _current_trace(self) -> Trace:
        """The trace for the module's current attributes and states, made anew if need be."""
        trace = self._trace
        try:
            is_valid = trace is not None and trace.holds_for(self)[0]
        except (AttributeError, KeyError):
            is_valid = False
        if trace is None or not is_valid:
            return self._prepare()
        starts = tuple(map(self._memories.get, trace.states))
        is_from_rest = ONLY_FLOATS.issuperset(map(type, starts))
        if (
            trace.failure
            or (starts if is_from_rest else self._kinds(trace)) in trace.validated_starts
        ):
            return trace
        return self._prepare(trace.validated_starts)

    def _kinds(self, trace: Trace) -> tuple[Any, ...]:
        """Returns each state if it is a number or None, and else its type."""
        memories = self._memories
        starts = (memories[n] if n in memories else getattr(self, n, ABSENT) for n in trace.states)
        return tuple(map(_kind, starts))

    @never_compiled
    def _prepare(self, validated_starts: Set[Hashable] = frozenset()) -> Trace:
        trace = Trace(owner=weakref.ref(self._owner), validated_starts=set(validated_starts))
        assumed, dependencies = trace.assumptions, Dependencies()
        try:
            tracing.fill(trace, self, dependencies)
            self._validate_start(trace, dependencies)
            assumed.guards, assumed.roots = dependencies.guards, dependencies.roots
        except Exception as error:
            is_explained = isinstance(error, TraceError)
            trace.failure = str(error if is_explained else explain_failure(type(self), error))
        self._hint_if_repeated(assumed.guards)
        assumed.tensors = trace.params
        trace.holds_for = assumed.test_for(self)
        self._check_states(trace.states)
        vars(self)["_trace"] = trace
        return trace

    def _hint_if_repeated(self, guards: Guards) -> None:
        is_repeated = self._trace is not None and self._trace.assumptions.guards.unwatched
        if guards.unwatched and is_repeated and not self._has_hinted:
            vars(self)["_has_hinted"] = True
            warnings.warn(
                f"{type(self).__name__} is traced again at each call, which is slow, since it "
                f"reads {guards.unwatched}. Keep what it needs of that as a number or a tensor "
                "on the neuron.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _validate_start(self, trace: Trace, dependencies: Dependencies) -> None:
        kinds, cls = self._kinds(trace), type(self)
        tensors = [name for name, kind in zip(trace.states, kinds, strict=True) if kind is Tensor]
        first = tracing.first_step(trace, self, dependencies, tensors)
        fixed = (value for value in trace.assumptions.values.values() if not is_number(value))
        identities = (id(getattr(value, "__code__", value)) for value in fixed)
        codes = (id(c.constant) for c in dependencies.guards.checks if inspect.iscode(c.constant))
        grad_mode = grad_mode_for(dependencies.guards)
        key = (trace.program("cpu", ())[0].text, kinds, first, grad_mode, *identities, *codes)
        if key not in (passed := _validated.setdefault(cls, set())):
            compare = functools.partial(validation.compare, trace, self, cls._step_on_tensors)
            run_isolated(cls, compare, grad_mode)
        for known, new in ((passed, key), (trace.validated_starts, kinds)):
            if len(known) >= _MAX_KNOWN:
                known.clear()
            known.add(new)

    def _replicate_for_data_parallel(self) -> Any:
        """Makes a replica that shares the original's trace, since it lasts only one call."""
        if failure := self._current_trace().failure:
            self._warn_of_loop(failure)
        replica = nn.Module._replicate_for_data_parallel(self)
        vars(replica).update(_memories=dict(self._memories), _regions=Regions())
        return replica

    def _warn_of_loop(self, reason: str) -> None:
        if not self._has_warned and not is_dynamo_compiling():
            vars(self)["_has_warned"] = True
            message = f"{type(self).__name__} runs as a slow Python loop: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    @constant_under_compile
    def _describe_to_compiler(
        self,
        device_type: str,
        record: tuple[str, ...],
        needs_guards: bool,
        changing: tuple[str, ...] = (),
    ) -> Any:
        """The trace as constants for `run_compiled`, or None if the compiler cannot use it.

        The numbers at the paths in `changing` become parameters.
        It is a method, since torch 2.11 cannot pass a module to a constant function.
        """
        trace = self._current_trace()
        if trace.failure:
            self._warn_of_loop(trace.failure)
            return None
        # The code then serves one instance alone, which torch's own backends would compile slowly.
        is_own = needs_guards and trace.assumptions.has_own_object
        if is_own and not (compiles_for_us() and trace.assumptions.guard_own_objects(self)):
            return None
        if changing:
            own, trace = trace, validation.with_tensors_at(self, changing)._prepare()
            if trace.failure:
                return None
            try:
                run_isolated(type(self), lambda: validation.compare_traces(own, trace, self))
            except TraceError:
                return None
        if (settings := trace.assumptions.settings(needs_guards)) is None:
            return None  # The compiler must follow the methods, and so guards them itself.
        capture_notes().append(trace.before_backward)
        step, literals = trace.program(device_type, record)
        names = (trace.states, trace.read_states, trace.params, step.names.params, trace.detached)
        return step.text, *names, literals, is_own, settings

    def _preference(self) -> Preference:
        return Preference.current()

    def _explain(self, x: Tensor) -> Choice:
        trace = self._current_trace()
        if trace.failure:
            return explain_loop(trace.failure)
        return self._explain_program(Program.load(trace.program(x.device.type, ())[0].text), x)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {name: state[name] for name in state if name not in CACHES}
