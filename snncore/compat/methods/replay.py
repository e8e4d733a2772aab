"""Results that a call did not store. They are computed from its inputs if something reads them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from snncore.autograd import SPENT_STATE, Route
from snncore.errors import SnnError


class Late:
    """It stands where a tensor would."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read

    def detach(self) -> "Late":
        return Late(lambda: self.read().detach())


def _stamps(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Moving a module gives its parameters new memory, and no new version."""
    return [(0 if t.is_inference() else t._version, t.data_ptr()) for t in tensors]


class Replay:
    """`run` repeats a call that read `tensors`. If those have changed, `cure` is in the error."""

    def __init__(
        self, run: Callable[[], Sequence[Tensor]], tensors: Sequence[Tensor], cure: str
    ) -> None:
        self._pending: Any = run, tensors, _stamps(tensors)
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._results: Sequence[Tensor] = ()
        self._cure, self._is_spent = cure, False
        self._last: Tensor | None = None

    def late(self, index: int) -> Late:
        return Late(functools.partial(self._result, index))

    def ends_with(self, last: Tensor) -> None:
        """An inference tensor has no version, so only another last result shows a change to it."""
        self._last = last

    def settle_in_backward(self, spikes: Tensor, route: Route) -> None:
        """Backward frees the input, and the optimizer then changes the parameters."""
        replay = weakref.ref(self)

        def settle(_: object) -> None:
            if (alive := replay()) and alive._pending and alive._is_intact():
                alive._settle(route)

        assert spikes.grad_fn
        spikes.grad_fn.register_prehook(settle)

    def _settle(self, route: Route) -> None:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            self._compute()
        else:
            self._results = route.final_states(self._pending[1])
            self._pending, self._is_spent = None, True

    def _is_intact(self) -> bool:
        return bool(_stamps(self._pending[1]) == self._pending[2])

    def _result(self, index: int) -> Tensor:
        if self._pending:
            self._compute()
        if self._is_spent:
            self._results, self._is_spent = [*map(_refusing_backward, self._results)], False
        return self._results[index]

    def _compute(self) -> None:
        is_inference, has_grad = self._modes
        with (
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
        ):
            results = self._pending[0]() if self._is_intact() else None
            if results is None or not (
                self._last is None or torch.allclose(results[-1], self._last, 0, 0, equal_nan=True)
            ):
                raise SnnError(
                    "this value is computed from the neuron's last input when it is first read, "
                    f"but that input or a parameter has been changed in place since. {self._cure}"
                )
        self._results, self._pending, self._last = results, None, None


def _refusing_backward(state: Tensor) -> Tensor:
    """As a state does whose call has had its backward."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(f"Trying to backward through the graph a second time.\n{SPENT_STATE}")

    with torch.inference_mode(False):
        state.requires_grad_().register_hook(refuse)
        return state.clone()
