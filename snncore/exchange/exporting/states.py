"""Puts a signal that raises when it is read into each state, since no neuron runs in a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from snncore import _torch
from snncore.compat.snntorch_cells import Cell
from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.exchange.exporting.signal import Signal
from snncore.exchange.exporting.values import Place
from snncore.nn.history_layer import HISTORY, HistoryLayer
from snncore.nn.neuron import Neuron


def hide(place: Place, layer: Any, takes_sequences: bool) -> None:
    """Makes the layer's states stale, at the point where it would have run."""
    if isinstance(layer, Neuron | HistoryLayer):
        names = [*layer._initial] if isinstance(layer, Neuron) else [HISTORY]
        layer._carried = dict.fromkeys(names if layer.stateful else (), place.stale)
        return
    rests = _rests(layer)
    for name, rest in rests.items():
        start = getattr(layer, name)
        is_unchanged = start is place.stale or (takes_sequences and _is_same(start, rest))
        if layer in place.hidden and not is_unchanged:
            raise place.refusal(
                f"has its {name} assigned, or reset at each step",
                "Reset the model outside its forward.",
            )
        _assign(layer, name, place.stale)
    place.hidden[layer] = rests


def _rests(layer: Any) -> dict[str, Any]:
    if isinstance(layer, Cell):  # snnTorch takes an empty state for 0.
        return dict.fromkeys(layer._usual_states, torch.zeros(0))
    return {"y": None} if isinstance(layer, FusedFeedback) else {"v": layer._memories_rv["v"]}


def _assign(layer: Any, name: str, value: Any) -> None:
    if name in (buffers := _torch.own_buffers(layer)):  # torch would accept only a tensor.
        buffers[name] = value
    else:
        setattr(layer, name, value)


def _is_same(start: Any, rest: Any) -> bool:
    if start is None or rest is None or isinstance(start, Signal):
        return start is rest
    return torch.equal(torch.as_tensor(start), torch.as_tensor(rest))


@contextlib.contextmanager
def at_rest(place: Place) -> Iterator[None]:
    """Puts the hidden states at rest, since the proof that a neuron spikes runs its methods."""
    with contextlib.ExitStack() as undo:
        for layer, rests in place.hidden.items():
            for name, rest in rests.items():
                undo.callback(_assign, layer, name, getattr(layer, name))
                _assign(layer, name, rest)
        yield
