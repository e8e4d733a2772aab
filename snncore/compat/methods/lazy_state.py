"""Results that a call did not store. They are computed from its inputs if something reads them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference, ambient_preference
from snncore.compat.methods.call import Call
from snncore.errors import SnnError
from snncore.runtime.autograd import SPENT_STATE, BoundKernel


class LazyState:
    """It stands where one of a replay's results would."""

    __slots__ = ("_changes", "_index", "_replay")

    def __init__(self, replay: "Replay", index: int, *changes: Callable[[Tensor], Tensor]) -> None:
        self._replay, self._index, self._changes = replay, index, changes

    def read(self) -> Tensor:
        value = self._replay.results()[self._index]
        for change in self._changes:
            value = change(value)
        return value

    def then(self, change: Callable[[Tensor], Tensor]) -> "LazyState":
        return LazyState(self._replay, self._index, *self._changes, change)

    def detach(self) -> "LazyState":
        return self.then(Tensor.detach)


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Moving a module gives its parameters new memory, and no new version."""
    return 0 if tensor.is_inference() else _torch.version(tensor), tensor.data_ptr()


class Replay:
    """Runs a call again, for the traces in `record` and then the final states.

    A change in inference mode or through NumPy has no version, but ends elsewhere than `last`.
    """

    _results: Sequence[Tensor] = ()

    def __init__(self, call: Call, record: tuple[str, ...], last: Tensor | None = None) -> None:
        self._call: Any = call
        self._record, self._last, self._ambient = record, last, ambient_preference()
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        # BatchNorm's mean and inverse deviation belong to this call alone.
        self._watched = [*call.tensors, *call.norm[2:4]] if call.norm else call.tensors
        self._last_stamp = None if last is None else _stamp(last)
        self._stamps = [*map(_stamp, self._watched)]

    def results(self) -> Sequence[Tensor]:
        if self._call:
            results = self._run() if [*map(_stamp, self._watched)] == self._stamps else None
            if results is None or not self._ends_as_before(results[-1]):
                cure = "Set store_v_seq = True on" if self._record else "Read it sooner, or reset"
                raise SnnError(
                    "this value is computed from the neuron's last input when it is first read, "
                    f"but that input or a parameter has been changed in place since. {cure} "
                    "the neuron."
                )
            self._keep(results)
        return self._results

    def _ends_as_before(self, last: Tensor) -> bool:
        if self._last is None or _stamp(self._last) != self._last_stamp:
            return True  # Nothing is left to compare with.
        return torch.allclose(last, self._last, 0, 0, equal_nan=True)

    def _keep(self, results: Sequence[Tensor]) -> None:
        self._results, self._call, self._watched, self._last = results, None, [], None

    def _run(self) -> Sequence[Tensor]:
        (is_inference, has_grad), backend = self._modes, Preference.of(self._ambient).text
        with (
            _torch.no_torch_function(),
            _torch.no_dispatch_modes(),
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
        ):
            results: Sequence[Tensor] = self._call.run(self._record, True, backend)[1:]
        return results


class StatesUntilBackward(Replay):
    """Backward settles them, since it frees the input and the optimizer then changes weights."""

    _is_spent = False

    def __init__(self, call: Call, spikes: Tensor) -> None:
        super().__init__(call, ())
        spikes.grad_fn.listener = weakref.ref(self)  # type: ignore[union-attr]

    def before_backward(self, route: BoundKernel) -> None:
        if self._call and _torch.backward_keeps_graph():
            self._keep(self._run())
        elif self._call:
            self._keep(route.final_states(self._call.inputs))
            self._is_spent = True

    def results(self) -> Sequence[Tensor]:
        if self._is_spent:
            self._results, self._is_spent = [*map(_refusing_backward, self._results)], False
        return super().results()


def _refusing_backward(state: Tensor) -> Tensor:
    """As a state does whose call has had its backward."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(f"Trying to backward through the graph a second time.\n{SPENT_STATE}")

    with torch.inference_mode(False):
        state.requires_grad_().register_hook(refuse)
        return state.clone()
