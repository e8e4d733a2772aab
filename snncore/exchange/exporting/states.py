"""No neuron runs in a trace, so each state holds a stale signal, which raises when it is read."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.exchange.exporting.signal import Signal
from snncore.exchange.exporting.values import Place
from snncore.nn.neuron import Neuron


def hide(place: Place, layer: Any, takes_sequences: bool) -> None:
    """Call it where the layer would have run."""
    if isinstance(layer, Neuron):
        layer._carried = dict.fromkeys(layer._initial if layer.stateful else (), place.stale)
        return
    name, rest = ("y", None) if isinstance(layer, FusedFeedback) else ("v", layer._memories_rv["v"])
    start = getattr(layer, name)
    is_unchanged = start is place.stale or (takes_sequences and _is_same(start, rest))
    if layer in place.hidden and not is_unchanged:
        raise place.refusal(
            f"has its {name} assigned, or reset at each step",
            "Reset the model outside its forward.",
        )
    place.hidden[layer] = name, rest
    setattr(layer, name, place.stale)


def _is_same(start: Any, rest: Any) -> bool:
    if start is None or rest is None or isinstance(start, Signal):
        return start is rest
    return torch.equal(torch.as_tensor(start), torch.as_tensor(rest))


@contextlib.contextmanager
def at_rest(place: Place) -> Iterator[None]:
    """The proof that a neuron spikes runs its methods."""
    with contextlib.ExitStack() as undo:
        for layer, (name, rest) in place.hidden.items():
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, rest)
        yield
