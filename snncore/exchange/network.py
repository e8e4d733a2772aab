"""`Network`, the module that runs an imported graph. Pickles name it, and need no `nir`."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from snncore import _torch
from snncore.errors import SnnError, check_format
from snncore.exchange import state_dicts
from snncore.exchange.layers import Delay, DelayedRecurrent, SumPool2d
from snncore.nn.carrying import Carrier
from snncore.nn.hooked_steps import has_hooks
from snncore.nn.neuron import Neuron
from snncore.runtime.fx import as_leaf
from snncore.runtime.onnx import is_exporting_onnx, warn_of_fixed_length
from snncore.runtime.op_call import is_stored

Shape = tuple[int, ...]  # Without time and batch.
# A layer's key, the shape that it takes, and the keys whose sum it gets: those of the same time
# step, and those of the one before. Keys of inputs have no layer.
Wire = tuple[str, Shape, tuple[str, ...], tuple[str, ...]]
Stage = tuple[Wire, ...]  # One layer, or all those of a cycle.

# Of pickles and state dicts. Version 2 adds `SumPool2d`, `DelayedRecurrent` and the extra state,
# and starts at rest.
_VERSION = 2
_ONE_BATCH_AXIS = (nn.Conv1d, nn.Conv2d, nn.AvgPool2d)


def without_leading_ones(shape: Iterable[int]) -> Shape:
    """Drops a shape's leading ones, since some tools write a batch of 1 into each shape."""
    sizes = tuple(shape)
    return without_leading_ones(sizes[1:]) if sizes[:1] == (1,) else sizes


def total(parts: Iterable[Tensor], shape: Shape) -> Tensor:
    shaped = [x if x.dim() == 2 + len(shape) else x.reshape(*x.shape[:2], *shape) for x in parts]
    return functools.reduce(operator.add, shaped)


def apply(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not isinstance(layer, _ONE_BATCH_AXIS):
        return layer(x)
    output: Tensor = layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    return output


def is_cycle(stage: Stage) -> bool:
    return any([earlier for *_, earlier in stage])  # noqa: C419 - Dynamo needs the list.


class Network(nn.Module):
    """Runs a NIR graph, from a `[T, batch, ...]` for each Input node to one for each Output."""

    _version = _VERSION  # torch writes it into a state dict.
    _merged: tuple[state_dicts.Keys, ...] = ()

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        inputs: Mapping[str, Shape],
        stages: Sequence[Stage],
        outputs: Sequence[Wire],
        resting: Sequence[str],
        merged: Sequence[state_dicts.Keys] = (),
    ) -> None:
        """`resting` has the keys of the neurons whose node states no start, and so is at rest."""
        super().__init__()
        self._resting = tuple(resting)
        self._inputs, self._stages, self._outputs = dict(inputs), tuple(stages), tuple(outputs)
        for key, layer in layers.items():
            self.add_module(key, layer)
        self._merged = tuple(merged)
        for neuron, delay, weight in merged:
            # These nodes are attributes, but not children, so a state dict has each tensor once.
            recurrent: Any = layers[neuron]
            vars(self).update({delay: recurrent.delay, weight: _linear_of(recurrent)})
        readers = enumerate((*stages, outputs))
        self._last_reader = {key: at for at, stage in readers for wire in stage for key in wire[2]}

    def forward(self, *inputs: Tensor) -> Any:
        """Return the output, or a tuple of several."""
        if inputs and isinstance(inputs[0], Proxy):
            return as_leaf(Network.forward, self, inputs[0])(*inputs[1:])
        self._check(inputs)
        self._prepare_delays()
        if any([*map(is_cycle, self._stages)]) and self._has_stateful(Carrier):
            raise SnnError(
                "this network has a stepwise cycle, which starts anew with each call, so its "
                "neurons and delays cannot be stateful. Pass each sequence whole."
            )
        return self._run(inputs, self._step_through)

    def detach(self) -> None:
        """Keep what the neurons and delays carry, but let no gradient flow into earlier calls."""
        for layer in self.modules():
            if isinstance(layer, Carrier):
                layer.detach()

    def _prepare_delays(self) -> None:
        """Makes the delays carry their inputs for as long as a neuron carries its state."""
        streams = self._has_stateful(Neuron)
        for layer in self.children():
            if isinstance(layer, Delay) and layer._is_in_a_stream != streams:
                layer._is_in_a_stream = streams

    def _has_stateful(self, cls: type[Carrier]) -> bool:
        return any([isinstance(m, cls) and m.stateful for m in self.modules()])  # noqa: C419

    def _run(self, inputs: Sequence[Any], run_cycle: Callable[..., dict[str, Any]]) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for at, stage in enumerate(self._stages):
            if is_cycle(stage):
                values.update(run_cycle(stage, values))
            else:
                key, shape, sources, _ = stage[0]
                values[key] = apply(getattr(self, key), total([values[s] for s in sources], shape))
            values = {key: x for key, x in values.items() if self._last_reader.get(key, 0) > at}
        outputs = [total([values[s] for s in now], shape) for _, shape, now, _ in self._outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _step_through(self, stage: Stage, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for key, *_ in stage:
            _check_hooks(key, getattr(self, key))
        if is_exporting_onnx():
            warn_of_fixed_length("a cycle of the imported graph takes one step at a time.")
        outside = {s: values[s].split(1) for wire in stage for s in wire[2] if s in values}
        series: dict[str, list[Tensor]] = {key: [] for key, *_ in stage}
        states: dict[str, Any] = {}
        first = next(iter(outside.values()))
        for t, like in enumerate(first):
            for key, shape, now, earlier in stage:
                parts = [outside[s][t] if s in outside else series[s][t] for s in now]
                parts += [series[s][t - 1] for s in earlier if t]
                x = total(parts, shape) if parts else like.new_zeros(*like.shape[:2], *shape)
                output, states[key] = _take_step(getattr(self, key), x, states.get(key))
                series[key].append(output)
        return {key: torch.cat(outputs) for key, outputs in series.items()}

    @_torch.outside_jit_trace
    def _check(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != len(self._inputs) or not all([isinstance(x, Tensor) for x in inputs]):  # noqa: C419
            raise TypeError(
                f"this network takes one tensor for each of {list(self._inputs)}, but got "
                f"{[type(x).__name__ for x in inputs]}"
            )
        for (key, shape), x in zip(self._inputs.items(), inputs, strict=True):
            fits = without_leading_ones(x.shape[2:]) == without_leading_ones(shape)
            if x.dim() < 2 or not fits or x.shape[:2] != inputs[0].shape[:2]:
                raise ValueError(
                    f"{key} must have the shape [{', '.join(['T', 'batch', *map(str, shape)])}], "
                    f"but got {list(x.shape)}"
                )
        for keys in self._merged:
            self._check_merged(*keys)

    def _check_merged(self, neuron: str, *others: str) -> None:
        """Refuses a change to a `DelayedRecurrent`'s nodes that would have no effect."""
        are_kept = [key in self.__dict__ and not has_hooks(getattr(self, key)) for key in others]
        if not all(are_kept) or not isinstance(getattr(self, neuron), DelayedRecurrent):
            raise SnnError(
                f"the nodes {[neuron, *others]} run as one Recurrent, so they cannot be replaced "
                f"or hooked one by one. Change or hook {neuron}, which has a neuron, a delay and "
                "a weight."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts all but the neurons' constants, which keep 32 bits: in 16, 0.999 would be 1."""
        kept = {id(b): b for m in self.modules() if isinstance(m, Neuron) for b in m.buffers()}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return (
                tensor.to(result.device) if id(tensor) in kept and result.itemsize < 4 else result
            )

        super()._apply(convert, recurse)
        return self

    def get_extra_state(self) -> Tensor:
        """Return the neurons' constants that are numbers, for the state dict."""
        return state_dicts.table_of(self)

    def set_extra_state(self, state: Tensor) -> None:
        """Load what `get_extra_state` returned."""
        state_dicts.load_table(self, state)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        version = metadata.get("version", 1)
        check_format("this imported network's state dict was saved", version, _VERSION)
        for keys in self._merged:
            state_dicts.merge(getattr(self, keys[0]), state_dict, prefix, keys)
        if version == 1:
            state_dicts.upgrade(self, state_dict, prefix, self._resting)
        state_dicts.make_room(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _VERSION, "module": super().__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this imported network was saved", state["version"], _VERSION)
        super().__setstate__(state["module"])
        if state["version"] == 1:
            self._resting = ()  # It already has the starts of format 1.
            for layer in self.children():
                if type(layer) is nn.AvgPool2d and layer.divisor_override == 1:
                    layer.__class__ = SumPool2d


def _linear_of(recurrent: Any) -> nn.Linear:
    """A Linear that shares the layer's table of parameters, so that a change reaches both."""
    linear = nn.Linear(recurrent.size, recurrent.size, device="meta")
    vars(linear)["_parameters"] = _torch.own_parameters(recurrent)
    return linear


def _check_hooks(key: str, layer: nn.Module) -> None:
    """Refuses a hook that a stepwise cycle would skip, or would call on another input."""
    if isinstance(layer, Neuron | Delay) and has_hooks(layer):
        raise SnnError(
            f"{key} is in a cycle that takes one step at a time, which cannot run its hooks. "
            "Register them on the layer that reads its output."
        )


def _take_step(layer: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    if isinstance(layer, Neuron):
        result = layer.scan(x, state)
        return result.spikes, result.state
    if isinstance(layer, Delay):
        history = x if state is None else torch.cat([state, x])
        # An exporter cannot read the longest delay, and unrolls the whole sequence anyway.
        kept = history if is_stored() else history[-1 - int(layer.steps.max()) :]
        return layer(history)[-1:], kept
    return apply(layer, x), None
