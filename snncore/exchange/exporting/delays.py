"""Delays and filters as NIR's Delay, which shifts each element by a whole number of steps."""

import functools
from typing import Any, NamedTuple

import nir
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snncore.exchange import layers as imported
from snncore.exchange.exporting import arithmetic, neurons, operations, weights
from snncore.exchange.exporting.builder import array_of
from snncore.exchange.exporting.values import Place, Value
from snncore.exchange.network import Shape
from snncore.nn.delays import Delay, DelayLinear

_ROUND = (
    "Set its width to 0 and round its delays, as with layer.width = 0 and "
    "layer.delay.data.round_(). Then check the model's accuracy."
)


class Shift(NamedTuple):
    """Each element's output is `gain` times its input of `steps` time steps ago."""

    steps: Any
    gain: Any

    def node(self, dt: float) -> Any:
        return nir.Delay(self.steps * dt)


def shift_of(place: Place, source: Any, shape: Shape) -> Shift:
    """The shift that a layer or a tensor of taps applies to elements of that shape."""
    if isinstance(source, imported.Delay):
        steps, gain = source.steps, 1
    elif getattr(type(source), "taps", None) is Delay.taps:  # A subclass may have other taps.
        steps, gain = _whole_delays(place, source), 1
    else:
        steps, gain = _single_taps(place, getattr(source, "taps", source))
    return Shift(*(neurons.full(each, shape, torch.float64, place.where) for each in (steps, gain)))


def _whole_delays(place: Place, layer: Any) -> Any:
    if layer.width:
        raise place.refusal(
            f"has a width of {layer.width:g}, which spreads a delay over several steps", _ROUND
        )
    steps = array_of(layer.delay).clip(0, layer.max_delay)
    if np.isnan(steps).any():
        raise place.refusal("has a delay of nan", "Give each delay a whole number of steps.")
    if (between := steps[steps % 1 != 0]).size:
        raise place.refusal(f"has a delay of {between[0]!s} steps, which is not whole", _ROUND)
    return steps


def _single_taps(place: Place, taps: Tensor) -> tuple[Any, Any]:
    """The position and the value of each element's only tap that is not 0."""
    array = array_of(taps)
    if (odd := array[~np.isfinite(array)]).size:
        raise place.refusal(f"has a tap of {odd[0]}", "Give each tap a finite value.")
    rows = array.reshape(len(array), -1).T
    for row in rows[np.count_nonzero(rows, axis=1) > 1][:1]:
        shown = np.array2string(row, separator=", ", threshold=8, max_line_width=200)
        raise place.refusal(
            f"has the taps {shown}, which mix several time steps",
            "NIR's Delay takes one. Keep one tap for each element, or add the outputs of several "
            "such filters. If these are a Delay's taps, set its width to 0 and round its delays.",
        )
    return (array != 0).argmax(0), array.sum(0)


def translate(place: Place, layer: Any, x: Value) -> Value:
    """Translates a `Filter`, a `Delay` or a `DelayLinear`."""
    if isinstance(layer, DelayLinear):
        return _branches(place, layer, x)
    shift = shift_of(place, layer, x.shape)
    late = place.through(shift.node(place.dt), x, x.meta, "delay")
    return late if (shift.gain == 1).all() else arithmetic.times(place, x.meta, late, shift.gain)


def _branches(place: Place, layer: Any, x: Value) -> Value:
    """A sum of one Delay and one Linear for each distinct delay. The first has the bias."""
    place.expect(x, 1, "features")
    weight = layer.weight
    output = operations.output_of("linear", functional.linear, (x, weight.to(x.meta.dtype)), {})
    steps = _whole_delays(place, layer)
    branches: list[Value] = []
    for count in np.unique(steps):
        late = Shift(np.full(x.shape, count, np.float64), 1).node(place.dt)
        own = weight.where(torch.as_tensor(steps == count, device=weight.device), 0)
        product = weights.dense(own, None if branches else layer.bias)
        branch = x
        for role, content, meta in (("delay", late, x.meta), ("linear", product, output)):
            branch = place.through(content, branch, meta, role)
            branch.sources[0].name = f"{place.name}.{role}_{int(count)}".removeprefix(".")
        branches.append(branch)
    return functools.reduce(functools.partial(arithmetic.plus, place, output), branches)
