"""`compile(stateless=True)`: each call of a model starts from rest, and of its copies too."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from snncore import _torch
from snncore.compiler.capture import capture_paused
from snncore.compiler.own_resets import Held, OwnResets
from snncore.compiler.single_steps import SingleSteps
from snncore.errors import check_format
from snncore.nn.layer import SpikingLayer, spiking_layer
from snncore.nn.resetting import reset_all, with_state

_T = TypeVar("_T")
_PICKLE_VERSION = 1


class StatelessForward:
    """Stands as the attribute `forward` of a model, where copies and pickles keep it."""

    def __init__(self, model: nn.Module, replaced: Callable[..., Any] | None) -> None:
        """`replaced` is the `forward` that the instance had, if it had one of its own."""
        self._model, self.replaced = model, replaced
        self._running: list[nn.Module] = []
        self._own_resets, self._single_steps = OwnResets(), SingleSteps()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if not self._running:  # It is not our compiler, which resets before the graph.
                reset_all(self._model.modules())
            return self._forward(self._model, args, kwargs)
        model = _torch.called_module("forward", self) or self._model
        if model in self._running:
            return self._forward(model, args, kwargs)
        return self.from_rest(model, lambda: self._forward(model, args, kwargs))

    def _forward(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(model).forward(model, *args, **kwargs)

    def from_rest(
        self,
        model: nn.Module,
        plain: Callable[[], _T],
        compiled: Callable[[Sequence[SpikingLayer]], _T] | None = None,
    ) -> _T:
        """Runs one call. `compiled` takes the layers whose states it must drop."""
        stateful = with_state(modules := _torch.all_modules(model))
        layers = tuple([layer for layer in map(spiking_layer, stateful) if layer is not None])
        reset_all(stateful)
        self._running.append(model)
        try:
            with self._own_resets.checking(modules) as is_watched:
                if self._single_steps.needs_count(modules, stateful):
                    with capture_paused():
                        outputs = self._single_steps.counted(modules, plain)
                elif compiled and not is_watched:
                    return compiled(layers)
                else:
                    with capture_paused() if is_watched else contextlib.nullcontext():
                        outputs = plain()
        finally:
            self._running.remove(model)
        for layer in layers:
            layer._drop_state()
        return outputs

    @property
    def __wrapped__(self) -> Any:
        """The model's own `forward`, whose signature tools then find."""
        return self.replaced or type(self._model).forward.__get__(self._model)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__

    def __getstate__(self) -> dict[str, Any]:
        held = [(*each,) for each in self._own_resets.held() if _is_copied_whole(each.module)]
        state = {"model": self._model, "replaced": self.replaced, "held": held}
        return {"version": _PICKLE_VERSION, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this stateless model was saved", state["version"], _PICKLE_VERSION)
        StatelessForward.__init__(self, state["model"], state["replaced"])
        self._own_resets = OwnResets(Held(*each) for each in state["held"])


def _is_copied_whole(module: nn.Module) -> bool:
    return type(module).__getstate__ is nn.Module.__getstate__


def make_stateless(model: nn.Module) -> StatelessForward:
    forward = vars(model)["forward"] = StatelessForward(model, vars(model).get("forward"))
    return forward


def undo_stateless(model: nn.Module) -> None:
    if isinstance(forward := vars(model).get("forward"), StatelessForward):
        del vars(model)["forward"]
        if forward.replaced is not None:
            vars(model)["forward"] = forward.replaced
        reset_all(model.modules())  # Its last call has dropped the states.
