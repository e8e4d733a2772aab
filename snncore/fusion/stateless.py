"""Puts a model to rest before each call, for `compile(stateless=True)`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from snncore.nn.layer import SpikingLayer
from snncore.nn.recurrent import Recurrent


def mark_layers(modules: Iterable[nn.Module], *, is_waiting: bool) -> tuple[SpikingLayer, ...]:
    """Tells our layers whether they wait for a call of a stateless model, and returns them."""
    # A recurrent layer's neuron carries all its state.
    layers = tuple(
        m for m in modules if isinstance(m, SpikingLayer) and not isinstance(m, Recurrent)
    )
    for layer in layers:
        vars(layer)["_awaits_stateless_call"] = is_waiting
    return layers


def reset_all(modules: Iterable[Any]) -> None:
    """Resets our layers, and those of SpikingJelly and snnTorch."""
    for module in modules:
        if isinstance(module, SpikingLayer):
            module._forget()
        elif "_memories" in vars(module):  # Such as the mask of SpikingJelly's Dropout.
            module.reset()
        elif hasattr(type(module), "reset_mem"):
            module.reset_mem()
