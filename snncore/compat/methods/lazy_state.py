"""Results that a call did not store. They are computed from its inputs if something reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference, ambient_preference
from snncore.errors import SnnError
from snncore.nn.layer import dropped_state
from snncore.program.fields import Results
from snncore.runtime.call import Options
from snncore.runtime.call_cache import CallTemplate
from snncore.runtime.dispatch import run_program


class LazyState:
    """Stands for one of a replay's results: an entry of its `traces` or of its `states`."""

    __slots__ = ("_changes", "_field", "_index", "_replay")

    def __init__(
        self, replay: "Replay", field: str, index: int, *changes: Callable[[Tensor], Tensor]
    ) -> None:
        self._replay, self._field, self._index, self._changes = replay, field, index, changes

    def read(self) -> Tensor:
        value: Tensor = getattr(self._replay.results(), self._field)[self._index]
        for change in self._changes:
            value = change(value)
        return value

    def then(self, change: Callable[[Tensor], Tensor]) -> "LazyState":
        return LazyState(self._replay, self._field, self._index, *self._changes, change)

    def detach(self) -> "LazyState":
        return self.then(Tensor.detach)


class _Dropped:
    def results(self) -> Results[Any]:
        raise dropped_state()


DROPPED = LazyState(_Dropped(), "states", 0)  # type: ignore[arg-type]


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """A tensor's version and address. Moving a module changes only its parameters' addresses."""
    return 0 if tensor.is_inference() else _torch.version(tensor), tensor.data_ptr()


def with_own_parameters(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """Copies the last `count` tensors, for a replay that may come after the optimizer's step."""
    first = len(tensors) - count
    return [*tensors[:first], *map(Tensor.clone, tensors[first:])]


class Replay:
    """Runs a call again, for its traces and final states.

    A change in inference mode, or through `.data` or NumPy, leaves no version behind. To notice
    one, the replay compares its last state with `last`, which the first run gave.
    """

    _results: Results[Any] = Results(None)

    def __init__(self, template: CallTemplate, tensors: Sequence[Tensor], last: Tensor) -> None:
        self._call: Any = template, tensors
        self._last: Tensor | None = last
        self._ambient = ambient_preference()
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._watched = tensors
        self._last_stamp = _stamp(last)
        self._stamps = [*map(_stamp, self._watched)]

    def lazy_traces(self, count: int) -> list[LazyState]:
        return [*map(LazyState, [self] * count, ["traces"] * count, range(count))]

    def results(self) -> Results[Any]:
        if self._call:
            with _torch.no_torch_function():
                results = self._run() if [*map(_stamp, self._watched)] == self._stamps else None
                is_same = results is not None and self._ends_as_before(results.states[-1])
            if results is None or not is_same:
                raise SnnError(
                    "this value is computed from the neuron's last input when it is first read, "
                    "but that input has been changed in place since. Set store_v_seq = True on "
                    "the neuron."
                )
            self._keep(results)
        return self._results

    def _ends_as_before(self, last: Tensor) -> bool:
        if self._last is None or last.is_meta or _stamp(self._last) != self._last_stamp:
            return True  # Nothing is left to compare with.
        if last.is_cuda and torch.cuda.is_current_stream_capturing():
            return True  # A graph cannot wait for the answer. The run before its capture did.
        return torch.allclose(last, self._last, 0, 0, equal_nan=True)

    def _keep(self, results: Results[Any]) -> None:
        self._results, self._call, self._watched, self._last = results, None, [], None

    def _run(self) -> Results[Any]:
        (is_inference, has_grad), backend = self._modes, Preference.of(self._ambient).text
        with (
            _torch.no_torch_function(),
            _torch.no_dispatch_modes(),
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
        ):
            template, tensors = self._call
            step, operands, _ = template.fill(tensors)
            results = run_program(CallTemplate(step, operands, Options(True, backend)), tensors)
        return Results(None, results.traces, results.states)  # The spikes would only take memory.
