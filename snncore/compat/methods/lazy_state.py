"""Results that a call did not store. They are computed from its inputs if something reads them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference, ambient_preference
from snncore.errors import SnnError
from snncore.nn.layer import dropped_state
from snncore.program.fields import Results
from snncore.runtime.autograd import SPENT_STATE
from snncore.runtime.bound_kernel import BoundKernel
from snncore.runtime.call import Normalization, Options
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


def with_own_parameters(
    tensors: Sequence[Tensor], count: int, norm: Normalization | None
) -> tuple[list[Tensor], Normalization | None]:
    """Copies the last `count` tensors, for a replay that may come after the optimizer's step."""
    first = len(tensors) - count
    norm = norm and norm._replace(weight=norm.weight.clone(), bias=norm.bias.clone())
    return [*tensors[:first], *map(Tensor.clone, tensors[first:])], norm


class Replay:
    """Runs a call again, for its traces and final states.

    A change in inference mode, or through `.data` or NumPy, leaves no version behind. To notice
    one, the replay compares its last state with `last`, which the first run gave.
    """

    _results: Results[Any] = Results(None)

    def __init__(
        self,
        template: CallTemplate,
        tensors: Sequence[Tensor],
        norm: Normalization | None,
        last: Tensor | None = None,
    ) -> None:
        self._call: Any = template, tensors, norm
        self._record, self._last, self._ambient = template.step.record, last, ambient_preference()
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._watched = tensors  # Only this call has the vectors of `norm`.
        self._last_stamp = None if last is None else _stamp(last)
        self._stamps = [*map(_stamp, self._watched)]

    def lazy(self, field: str, count: int) -> list[LazyState]:
        return [*map(LazyState, [self] * count, [field] * count, range(count))]

    def results(self) -> Results[Any]:
        if self._call:
            with _torch.no_torch_function():  # An optimized model would take these for its own.
                results = self._run() if [*map(_stamp, self._watched)] == self._stamps else None
                is_same = results is not None and self._ends_as_before(results.states[-1])
            if results is None or not is_same:
                cure = "Set store_v_seq = True on" if self._record else "Read it sooner, or reset"
                raise SnnError(
                    "this value is computed from the neuron's last input when it is first read, "
                    f"but that input has been changed in place since. {cure} "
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
            template, tensors, norm = self._call
            step, operands, _, _ = template.fill(tensors)
            results = run_program(
                CallTemplate(step, operands, Options(True, backend)), tensors, norm
            )
        return Results(None, results.traces, results.states)  # The spikes would only take memory.


class StatesUntilBackward(Replay):
    """Final states that are computed when read, or at the latest just before backward.

    They cannot wait longer, since backward frees the input.
    """

    _is_spent = False

    def __init__(
        self,
        template: CallTemplate,
        tensors: Sequence[Tensor],
        norm: Normalization | None,
        spikes: Tensor,
    ) -> None:
        super().__init__(template, tensors, norm)
        spikes.grad_fn.listener = weakref.ref(self)  # type: ignore[union-attr]

    def before_backward(
        self, kernel: BoundKernel, saved: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        if self._call and _torch.backward_keeps_graph():
            self._keep(self._run())
        elif self._call:
            _, tensors, norm = self._call  # They have the parameters as forward saw them.
            tensors = (saved[0], *tensors[1:], *norm.vectors)
            self._keep(Results(None, states=kernel.final_states(tensors, numbers)))
            self._is_spent = True

    def results(self) -> Results[Any]:
        if self._is_spent:
            states = [*map(_refusing_backward, self._results.states)]
            self._results, self._is_spent = Results(None, states=states), False
        return super().results()


def _refusing_backward(state: Tensor) -> Tensor:
    """A copy of `state` that raises in backward, as any tensor does once its graph is freed."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(f"Trying to backward through the graph a second time.\n{SPENT_STATE}")

    with torch.inference_mode(False):
        state.requires_grad_().register_hook(refuse)
        return state.clone()
