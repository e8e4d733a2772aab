"""The tracer for a model that loops. It runs each neuron's own code."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.compat.companion import undo_convert
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.compat.spikingjelly._step_modes import Remembering, Stateless
from snncore.compat.spikingjelly.layer import Dropout
from snncore.exchange.exporting import neurons, weights
from snncore.exchange.exporting.loops.loop import Loop, OneStep
from snncore.exchange.exporting.loops.samples import Step
from snncore.exchange.exporting.loops.written import Written, written
from snncore.exchange.exporting.signal import Signal
from snncore.exchange.exporting.tracing import Tracer
from snncore.exchange.exporting.values import Value
from snncore.frontend.precision import formats_of
from snncore.nn.derived import refresh_derived
from snncore.nn.history_layer import HistoryLayer
from snncore.nn.layer import companion_of, takes_one_step
from snncore.nn.neuron import Neuron
from snncore.nn.recurrent import Recurrent
from snncore.runtime.spike import Surrogate

_IN_PLACE = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_"}


class LoopTracer(Tracer):
    """If the sizes have no T, the model gets the same input at each step."""

    has_run = False  # Whether the model's last call has returned.
    _has_time = False

    def progress(self) -> tuple[int, int, int]:
        if not self._has_time:
            return self.entered, 0, self.furthest
        return self.entered if self._loop.has_begun else -1, 2, self.furthest

    def run(self, model: nn.Module, inputs: Sequence[Value]) -> list[Value]:
        self._loop, self._has_time = Loop(self.place), "a" in self.place.sizes
        self.has_run = False
        if not self._has_time:
            inputs = [*map(self._loop.input, inputs)]
        with contextlib.ExitStack() as self._undo, _torch.scripts_as_python():
            results = super().run(model, inputs)
        self.has_run = True
        for each in results:
            if type(each) is not Value:
                raise getattr(each, "place", self.place).refusal(
                    "returns a single step, a final state or a sum over time", weights.OVER_TIME
                )
        if not self._loop.has_stacked:
            self.entered = -1  # The trace with no loop has the cause.
            raise self.place.refusal("has no loop over time", weights.OVER_TIME)
        return results

    def _leaves(self, returned: Any) -> list[Any]:
        return super()._leaves(_torch.tree_map_only(Written, Written.read, returned))

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _torch.tree_map_only(Written, Written.read, (args, kwargs))
        if isinstance(own := getattr(module, "surrogate_function", None), nn.Module) and _has_step(
            args
        ):
            vars(module)["surrogate_function"] = _Unknown(own)
        return super().call_module(module, forward, args, kwargs)

    def _needs_convert(self, module: nn.Module, args: Any) -> bool:
        return not _has_step(args) and super()._needs_convert(module, args)

    def _layer(self, module: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
        layer, x = companion_of(module), args[0]
        if isinstance(x.value, OneStep) and isinstance(layer, Neuron) and method == "forward":
            return self._neuron_step(layer, *args, **kwargs)
        if isinstance(x.value, OneStep) and isinstance(layer, HistoryLayer | Recurrent):
            raise self.place.refusal(
                "takes one step at a time, which to_nir cannot follow for this layer",
                "Call it on the whole sequence, outside the loop.",
            )
        if not _has_step(args):
            return super()._layer(module, method, *args, **kwargs)
        if isinstance(layer, Stateless | Dropout) and layer.step_mode == "s":
            return super()._layer(module, method, *args, **kwargs)
        if method == "forward" and takes_one_step(layer):
            if undo_convert(module):
                return module.forward(*args, **kwargs)
            if isinstance(layer, BaseNode | Remembering):
                self._check_formats(layer)
                return layer.single_step_forward(*args, **kwargs)
        if not self._has_time:
            self.entered = -1  # The model is for whole sequences.
        raise self.place.refusal(
            "takes whole sequences, but gets one step", "Call it outside the loop."
        )

    def _neuron_step(self, neuron: Neuron, x: Any) -> Any:
        if not neuron.stateful or x.value.axis != neuron.batch_first:
            raise self.place.refusal("gets a sequence of one step", "Call its forward_step.")
        self._check_formats(neuron)
        refresh_derived(neuron)
        if not neuron._carried:
            neurons.check_noise(neuron, x.dtype, self.place.where)
        axis, starts = x.value.axis, neuron._initial_state()
        results = neuron._step(
            x.squeeze(axis), *(neuron._carried or starts).values(), **neuron.params
        )
        output, *states = results if isinstance(results, tuple) else (results,)
        neuron._carry(states)
        return output.unsqueeze(axis)

    def _check_formats(self, layer: Any) -> None:
        if any(formats_of(getattr(layer, "_precision", None)) or ()):
            raise self.place.refusal("has number formats of its own", "Set its precision to None.")

    def _translate(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        first = args[0] if args else None
        if isinstance(surrogate := getattr(target, "function", None), Surrogate):
            return surrogate._fires(args[0]).to(args[0].dtype)
        if name == "__setitem__":
            return self._write(*args)
        if name == "__getitem__" and isinstance(first, Written) and first.step(args[1]) is not None:
            return first.step(args[1])
        given, kwargs = _torch.tree_map_only(Written, Written.read, (args, kwargs))
        name = _IN_PLACE.get(name, name)
        if isinstance(first, Tensor) and name.endswith("_") and not name.endswith("__"):
            first = written(first, self, self._undo)
            result = getattr(first.read(), name[:-1])(*given[1:], **kwargs)
            first.whole = result.to(first.dtype)
            return first
        return super()._translate(kind, target, given, kwargs)

    def _write(self, target: Any, index: Any, value: Any) -> None:
        value = value.read() if isinstance(value, Written) else value
        if isinstance(target, Signal):
            if isinstance(index, Signal) and index.dtype == torch.bool:
                target.masked_fill_(index, value)
                return
        elif written(target, self, self._undo).write(index, value):
            return
        raise self.place.refusal(
            "writes into a part of a tensor", "Write whole steps, or collect and stack them."
        )

    def _operation(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        result = self._loop.translate(name, function, args, kwargs)
        if result is NotImplemented:
            return super()._operation(name, function, args, kwargs)
        return result


class _Unknown:
    """Wraps a surrogate, since SpikingJelly runs a neuron as one op if it knows the surrogate."""

    def __init__(self, surrogate: nn.Module) -> None:
        self._surrogate = surrogate

    def __call__(self, *args: Any) -> Any:
        return _torch.call_uncompiled(self._surrogate, *args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._surrogate, name)


def _has_step(args: Any) -> bool:
    return bool(args) and isinstance(args[0], Signal) and isinstance(args[0].value, Step)
