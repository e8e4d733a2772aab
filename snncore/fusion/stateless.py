"""Puts a model to rest before each call, for `compile(stateless=True)`."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from snncore.nn.layer import Resettable, SpikingLayer
from snncore.nn.recurrent import Recurrent
from snncore.runtime.onnx import note_reset


def mark_layers(modules: Iterable[nn.Module], *, is_waiting: bool) -> tuple[SpikingLayer, ...]:
    """Tells our layers whether they wait for a call of a stateless model, and returns them."""
    # A recurrent layer's neuron carries all its state.
    layers = tuple(
        m for m in modules if isinstance(m, SpikingLayer) and not isinstance(m, Recurrent)
    )
    for layer in layers:
        vars(layer)["_awaits_stateless_call"] = is_waiting
    return layers


def reset_all(modules: Iterable[nn.Module]) -> None:
    note_reset(modules := list(modules))
    for reset in filter(None, map(_reset_of, modules)):
        reset()


def _reset_of(module: Any) -> Callable[[], object] | None:
    """For our layers, and those of SpikingJelly and snnTorch."""
    if isinstance(module, Resettable):
        return module._forget
    if "_memories" in vars(module):  # Such as the mask of SpikingJelly's Dropout.
        return module.reset  # type: ignore[no-any-return]
    return module.reset_mem if hasattr(type(module), "reset_mem") else None


def warn_of_other_resets(modules: Iterable[nn.Module]) -> None:
    """`reset_net` would call them, but such a method may as well clear weights or a metric."""
    unknown = (type(module) for module in modules if _reset_of(module) is None)
    if names := sorted({cls.__name__ for cls in unknown if callable(getattr(cls, "reset", None))}):
        warnings.warn(
            f"stateless=True does not call the reset() of {', '.join(names)}. If that clears a "
            "state, go on calling it, or reset_net, between calls.",
            RuntimeWarning,
            stacklevel=3,
        )
