"""A `v_seq` that a call did not store, and that is computed from its inputs if it is read."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference, ambient_preference
from snncore.compat.methods.recomputation import cannot_wait
from snncore.errors import SnnError
from snncore.nn.layer import dropped_state
from snncore.runtime.call import Options
from snncore.runtime.call_cache import CallTemplate
from snncore.runtime.dispatch import run_program


class LazyState:
    """Stands for the tensor that `compute` gives, after each of the `changes`."""

    __slots__ = ("_changes", "_compute")

    def __init__(self, compute: Callable[[], Tensor], *changes: Callable[[Tensor], Tensor]) -> None:
        self._compute, self._changes = compute, changes

    def read(self) -> Tensor:
        value = self._compute()
        for change in self._changes:
            value = change(value)
        return value

    def then(self, change: Callable[[Tensor], Tensor]) -> "LazyState":
        return LazyState(self._compute, *self._changes, change)

    def detach(self) -> "LazyState":
        return self.then(Tensor.detach)


def _refuse_read() -> NoReturn:
    raise dropped_state()


DROPPED = LazyState(_refuse_read)


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Returns its version and address. Moving a module changes only its parameters' addresses."""
    return 0 if tensor.is_inference() else _torch.version(tensor), tensor.data_ptr()


class Replay:
    """Runs a call again, for its one trace.

    A change in inference mode, or through `.data` or NumPy, leaves no version behind. To notice
    one, the replay compares its last state with `last`, which the first run gave.
    """

    _trace: Tensor

    def __init__(self, template: CallTemplate, tensors: Sequence[Tensor], last: Tensor) -> None:
        self._call: Any = template, tensors, last
        self._stamps = [*map(_stamp, tensors)], _stamp(last)
        self._ambient = ambient_preference()
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def __call__(self) -> Tensor:
        if self._call:
            with _torch.no_torch_function():
                self._trace, self._call = self._run(*self._call), None
        return self._trace

    def _run(self, template: CallTemplate, tensors: Sequence[Tensor], last: Tensor) -> Tensor:
        if [*map(_stamp, tensors)] != self._stamps[0]:
            raise _input_changed()
        (is_inference, has_grad), backend = self._modes, Preference.of(self._ambient).text
        with (
            _torch.no_dispatch_modes(),
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
        ):
            step, operands, _ = template.fill(tensors)
            results = run_program(CallTemplate(step, operands, Options(True, backend)), tensors)
        can_compare = _stamp(last) == self._stamps[1] and not cannot_wait(last)
        if can_compare and not torch.allclose(results.states[-1], last, 0, 0, equal_nan=True):
            raise _input_changed()
        return results.traces[0]


def _input_changed() -> SnnError:
    return SnnError(
        "this value is computed from the neuron's last input when it is first read, but that input "
        "has been changed in place since. Set store_v_seq = True on the neuron."
    )
