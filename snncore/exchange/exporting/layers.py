"""Translates snncore's layers, which a trace does not look into."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import nir
import numpy as np
from torch import Tensor, nn

from snncore import _torch
from snncore.compat.snntorch_cells import Cell
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.compat.spikingjelly._step_modes import Stateless
from snncore.compat.spikingjelly.functional import seq_to_ann_forward
from snncore.compat.spikingjelly.layer import Dropout
from snncore.exchange import network
from snncore.exchange.exporting import cells, delays, neurons, states, weights
from snncore.exchange.exporting.builder import Node
from snncore.exchange.exporting.signal import Signal
from snncore.exchange.exporting.values import Place, Value, in_order
from snncore.exchange.layers import BiasedRecurrent, StackedLinear
from snncore.frontend.binding import record_names
from snncore.functional import Result
from snncore.nn.derived import refresh_derived
from snncore.nn.history_layer import HistoryLayer
from snncore.nn.hooked_steps import has_hooks
from snncore.nn.neuron import Neuron
from snncore.nn.norm_neuron import NormNeuron
from snncore.nn.recurrent import Recurrent
from snncore.runtime.feedback import FEEDBACK


def translate(place: Place, layer: Any, method: str, x: Any, *others: Any, **named: Any) -> Any:
    if isinstance(layer, network.Network):
        inputs = (x, *others)
        layer._check([each.value.meta for each in inputs])
        return layer._run(inputs, functools.partial(_cycle, layer))
    if isinstance(layer, Cell):
        return _cell(place, layer, method, x, (*others, *named.values()))
    if method == "scan":
        raise place.refusal("calls scan, and NIR has no states or traces", "Call the layer itself.")
    if named:
        raise place.refusal(f"takes {', '.join(named)}", "Call it with its input alone.")
    if isinstance(layer, NormNeuron):
        return layer.neuron(seq_to_ann_forward(x, layer.norm), *others)
    if isinstance(layer, Stateless):
        plain = super(Stateless, layer).forward
        return plain(x) if layer.step_mode == "s" else seq_to_ann_forward(x, plain)
    if isinstance(layer, Dropout) and _has_own_steps(layer, Dropout):
        return x
    if isinstance(layer, FusedFeedback):
        return _container(place, layer, method, x)
    return x.standing_for(_through(place, layer, method, x.value))


def _through(place: Place, layer: Any, method: str, x: Value) -> Value:
    if isinstance(layer, Neuron):
        return _neuron(place, layer, x, int(layer.batch_first))
    if isinstance(layer, BaseNode):
        return _neuron(place, layer, x, _time_axis(layer, method))
    if isinstance(layer, Recurrent):
        if has_hooks(layer.neuron):
            raise place.refusal("has a hook on its neuron", "Remove it for the export.")
        for part in layer.children():  # The layer does not call them, so their hooks do not run.
            refresh_derived(part)
        bias = layer.bias if isinstance(layer, BiasedRecurrent) else None
        spikes = _neuron(place, layer.neuron, x, int(layer.batch_first))
        return _with_feedback(
            place, spikes, layer._connected(layer.weight), bias, layer._feedback_delay()
        )
    if isinstance(layer, HistoryLayer):
        _enter(place, layer, x, int(layer.batch_first))
        return delays.translate(place, layer, x)
    if isinstance(layer, StackedLinear):
        output = x.meta.new_empty(*x.meta.shape[:2], *layer.weight.shape[:-1])
        return place.through(weights.dense(layer.weight, layer.bias), x, output, "linear")
    raise place.refusal("has a step of its own", "For feedback, use snncore.Recurrent.")


def _has_own_steps(layer: Any, cls: type) -> bool:
    methods = [getattr(layer, name) for name in ("single_step_forward", "multi_step_forward")]
    return all(method.__module__ == cls.__module__ for method in methods)


def _time_axis(layer: Any, method: str) -> int | None:
    return 0 if layer.step_mode == "m" or method == "multi_step_forward" else None


def check_time(place: Place, x: Value, time_axis: int | None) -> None:
    """Raises unless `x` starts with time and batch, or with no `time_axis` with the batch alone."""
    if not x.is_in_order or [*map(len, x.lead)] != [1] * (1 if time_axis is None else 2):
        wanted = {None: "batch", 0: "T, batch", 1: "batch, T"}[time_axis]
        raise place.refusal(
            f"takes [{wanted}, ...], but its input, {list(x.meta.shape)}, has other axes first",
            "Keep time and batch apart and first, and use one step mode for all neurons.",
        )
    if time_axis is not None:
        place.time = place.time or x.lead[time_axis]
        if place.time != x.lead[time_axis]:
            raise place.refusal(
                "takes the batch of an earlier neuron for time", "Check each batch_first."
            )


def _enter(place: Place, layer: Any, x: Value, time_axis: int | None) -> None:
    """Checks the call of a layer that has a state, and hides that state."""
    check_time(place, x, time_axis)
    if layer in place.carriers:
        raise place.refusal(
            "is called twice, and carries its state from one call to the other",
            f"Use one layer for each place. {weights.OVER_TIME}",
        )
    scans_from_rest = isinstance(layer, Cell) and time_axis == 0 and not layer.init_hidden
    if getattr(layer, "stateful", not scans_from_rest):
        place.carriers.add(layer)
    states.hide(place, layer, time_axis is not None)


def _neuron(place: Place, layer: Any, x: Value, time_axis: int | None) -> Value:
    _enter(place, layer, x, time_axis)
    if not x.shape:
        raise place.refusal(
            f"gets {list(x.meta.shape)}, with no axis of neurons",
            "Give the example the shape [T, batch, features].",
        )
    like = place.example.new_empty(0, dtype=x.meta.dtype)
    arguments = (layer, x.shape, like, place.dt, place.where)
    return place.through(functools.partial(neurons.node_of, *arguments), x, x.meta, "neuron")


def _with_feedback(
    place: Place, spikes: Value, weight: Tensor, bias: Tensor | None, delay: Any = None
) -> Value:
    """`delay` is a layer or its taps, which the spikes pass before the weight."""
    place.expect(spikes, 1, "features")
    (neuron,), shape = spikes.sources, spikes.shape
    if weight.shape[1:] != shape:
        raise place.refusal(
            f"has {weight.shape[1]} neurons, but gets {list(spikes.meta.shape)}",
            "Give the example the model's shape.",
        )
    back = {"w_rec": weights.dense(weight, bias)}
    if delay is not None:
        shift = delays.shift_of(place, delay, shape)
        back["w_rec"].weight *= shift.gain
        back = {"delay": shift.node(place.dt), **back}
    neuron.content = functools.partial(_recurrent, neuron.content, back)
    return spikes


def _recurrent(make_neuron: Callable[[], Any], back: Mapping[str, Any]) -> Any:
    """Puts the cycle into a graph of its own, since snnTorch miswires it otherwise."""
    size = np.array(back["w_rec"].weight.shape[:1])
    nodes = {"input": nir.Input(size), "neuron": make_neuron(), **back, "output": nir.Output(size)}
    return nir.NIRGraph(
        nodes, [*itertools.pairwise(["input", "neuron", *back, "neuron", "output"])]
    )


def scanned(
    place: Place, step: Any, x: Any, params: Any, state: Any, *, record: Any, backend: Any,
    precision: Any, lengths: Any, into: Any, recurrent: Any, taps: Any,
) -> Result:  # fmt: skip
    """Translates a call of `snncore.scan` as the layer that does the same."""
    starts, inputs = state or {}, x if isinstance(x, tuple) else (x,)
    constants = _torch.tree_leaves((params, starts, recurrent, taps))
    if lengths is not None or FEEDBACK in starts or any(isinstance(c, Signal) for c in constants):
        raise place.refusal(
            "gives scan lengths, earlier feedback, or a signal in the place of a constant",
            "Pass a signal only as x, and start with no feedback.",
        )
    if recurrent is None and (into is not None or taps is not None):
        raise place.refusal("gives scan taps or into, but no weight", "Pass recurrent=weight.")
    layer = Neuron(step, params, initial=starts, precision=precision, inputs=len(inputs))
    spikes, stale = _neuron(place, layer, inputs[0].value, 0), [*layer._initial]
    if recurrent is not None:
        spikes, stale = _with_feedback(place, spikes, recurrent, None, taps), [*stale, FEEDBACK]
    final = dict.fromkeys(stale, place.stale)
    traces = dict.fromkeys(record_names(record), place.stale)
    return Result(inputs[0].standing_for(spikes), final, traces)


def _container(place: Place, layer: Any, method: str, x: Signal) -> Signal:
    """Translates a `LinearRecurrentContainer` in the form that the recurrent kernels run."""
    *linears, node = layer._inner_layers()
    if layer._why_not_fusable(linears, node):
        raise place.refusal(
            "feeds back through more than plain Linear layers and one neuron",
            "Use snncore.Recurrent.",
        )
    currents, weight = layer._currents_and_weight(x, linears)
    spikes = _neuron(place, node, currents.value, time_axis := _time_axis(layer, method))
    states.hide(place, layer, time_axis is not None)
    return x.standing_for(_with_feedback(place, spikes, weight, None))


def _cell(place: Place, cell: Any, method: str, x: Signal, others: Sequence[Any]) -> Any:
    """Returns what snnTorch's cell would, with a stale signal for each state."""
    cells.check(place, cell)
    if any(each is not None and not (isinstance(each, tuple) and not each) for each in others):
        raise place.refusal(
            "takes more than its input, and NIR has no states or traces",
            "Call it with its input alone: build it with init_hidden=True, or use scan(x).spikes.",
        )
    refresh_derived(cell._owner)
    value = _neuron(place, cell, x.value, 0 if method == "scan" else None)
    if feedback := cells.feedback(place, cell, value.shape[-1]):
        value = _with_feedback(place, value, *feedback)
    spikes: Any = x.standing_for(value)
    stale = dict.fromkeys(cell._usual_states, place.stale)
    if method == "scan":
        return Result(spikes, stale, {})
    if cell.init_hidden and not cell.output:
        return spikes
    return spikes, *(stale[name] for name in stale if name != "spk")


def _cycle(owner: nn.Module, stage: network.Stage, values: Mapping[str, Any]) -> dict[str, Any]:
    found, like = dict(values), next(iter(values.values()))
    delayed = []
    for key, shape, now, earlier in stage:
        parts = [found[source] for source in now]
        for source in earlier:
            delayed.append((node := Node("", None, [], shape, shape), source))
            meta = like.value.meta.new_empty(*like.shape[:2], *shape)
            parts.append(
                like.standing_for(Value((node,), meta, in_order(like.value.lead, len(shape))))
            )
        found[key] = network.apply(getattr(owner, key), network.total(parts, shape))
    for node, source in delayed:
        fed_back: Any = network.total([found[source]], node.takes)
        node.sources += fed_back.value.sources
    return found
