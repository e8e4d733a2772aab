"""`TracedModule`: keeps a module's trace up to date, and says when it has none."""

import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor

from snncore.backends.discovery import installed
from snncore.backends.selection import Choice, Preference
from snncore.binding import constant_under_compile
from snncore.compat.methods import rehearsal, tracing
from snncore.compat.methods.assumptions import lookup
from snncore.compat.methods.tracing import Trace
from snncore.errors import TraceError
from snncore.functional import explain_call
from snncore.host import SpikingLayer
from snncore.program.trace import explain_failure
from snncore.rehearsal import run_apart
from snncore.values import is_number

# For each class, the traces that have passed. A new number alone needs no new rehearsal.
_rehearsed: weakref.WeakKeyDictionary[type, set[Hashable]] = weakref.WeakKeyDictionary()


class TracedModule(SpikingLayer):
    batch_first = False
    _usual_states: ClassVar[tuple[str, ...]]
    # The states that are read through `Late.read`, and so may be left for later.
    _memories: dict[str, Any] = {}  # noqa: RUF012 - Nothing is ever added to this one.
    _trace: Trace | None = None
    _has_warned = False

    def _step(self, x: Any) -> Any:
        """One time step. It runs on a stand-in for `self`, and on symbols."""
        raise NotImplementedError

    def _step_on_tensors(self, x: Tensor) -> Any:
        """What a trace of `_step` must equal."""
        return self._step(x)

    @staticmethod
    def _substitute(cls: type) -> Callable[..., Any] | None:
        """See `stand_in.Substitute`."""
        return None

    def _start(self, name: str, x: Tensor) -> Any:
        """That state before the sequence `x`."""
        return getattr(self, name, None)

    def _current_trace(self) -> tuple[Trace, list[Tensor]]:
        """The trace, and the tensors that it reads."""
        try:
            if (trace := self._trace) and trace.holds_for(self)[0]:
                if not trace.params:
                    return trace, []
                params = [lookup(self, path) for path in trace.params]
                if all(map(torch.is_tensor, params)):
                    return trace, params
        except (AttributeError, KeyError):
            pass
        trace = self._new_trace()
        trace.holds_for = trace.assumptions.test_for(self)
        vars(self)["_trace"] = trace
        return trace, [lookup(self, path) for path in trace.params]

    def _new_trace(self) -> Trace:
        trace, cls = Trace(), type(self)
        try:
            tracing.fill(trace, self)
        except Exception as error:
            trace.failure = str(explain_failure(cls, error))
            return trace
        fixed = (value for value in trace.assumptions.values.values() if not is_number(value))
        key = (trace.program("cpu", ())[0].text, *(id(getattr(v, "__code__", v)) for v in fixed))
        if trace.has_first_step or key not in _rehearsed.setdefault(cls, set()):
            self._rehearse(trace, self, cls._step_on_tensors)
        if not trace.failure and not trace.has_first_step:
            _rehearsed[cls].add(key)
        return trace

    @classmethod
    def _rehearse(cls, trace: Trace, real: Any, take_step: Callable[[Any, Tensor], Any]) -> None:
        try:
            run_apart(cls, lambda: rehearsal.compare(trace, real, take_step))
        except TraceError as error:
            trace.failure = str(error)

    def _warn_of_loop(self, reason: str) -> None:
        if not self._has_warned and not torch.compiler.is_dynamo_compiling():
            vars(self)["_has_warned"] = True
            message = f"{type(self).__name__} runs as a slow Python loop: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    @constant_under_compile
    def _describe_to_compiler(self, device_type: str, record: tuple[str, ...]) -> Any:
        """It is a method, since torch 2.11 cannot pass a module to a constant function."""
        trace, _ = self._current_trace()
        if trace.failure:
            self._warn_of_loop(trace.failure)
            return None
        settings = tuple(
            (path, value)
            for path, value in trace.assumptions.values.items()
            if value is None or isinstance(value, bool | str) or is_number(value)
        )
        program, literals = trace.program(device_type, record)
        return program.text, trace.states, trace.read_states, trace.params, literals, settings

    def _preference(self) -> Preference:
        return Preference.current()

    def _explain(self, x: Tensor) -> Choice:
        trace, _ = self._current_trace()
        if trace.failure:
            others = installed().keys() - {"reference"}
            return Choice("reference", {name: [trace.failure] for name in sorted(others)})
        return explain_call(trace.program(x.device.type, ())[0], x, None)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {name: state[name] for name in state if name not in ("_trace", "_has_warned")}
