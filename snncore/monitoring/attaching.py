"""Finds a model's neurons and weights, and gives each a probe while a monitor is on."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from snncore import _torch
from snncore.compat.from_snntorch import FromSnnTorch
from snncore.compat.from_spikingjelly import FromSpikingJelly
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.monitoring.measures import Settings, shape_of
from snncore.monitoring.probe import Probe, Sink, Wishes
from snncore.monitoring.weights import TRANSPOSED, WEIGHTED
from snncore.nn.delays import DelayLinear
from snncore.nn.layer import SpikingLayer, companion_of, takes_one_step
from snncore.nn.neuron import Neuron
from snncore.nn.probe import ATTRIBUTE, probe_of
from snncore.nn.recurrent import Recurrent
from snncore.program.binary import has_binary_output

_lock = threading.Lock()


def is_neuron(module: nn.Module) -> bool:
    cls: type = type(module)
    return _is_neuron_class(cls)


@functools.lru_cache(maxsize=256)
def _is_neuron_class(cls: type) -> bool:
    is_ours = issubclass(cls, SpikingLayer)
    return is_ours or FromSpikingJelly.has_neuron(cls) or FromSnnTorch.has_neuron(cls)


def settings_for(layer: Any) -> Settings:
    if not isinstance(layer, WEIGHTED) or isinstance(layer, nn.Linear):
        return Settings()
    return Settings(False, len(layer.kernel_size), layer.groups, isinstance(layer, TRANSPOSED))


@contextlib.contextmanager
def attached(layer: nn.Module, sink: Sink, records: bool) -> Iterator[None]:
    """Gives the layer a probe that reports to `sink`. Monitors that overlap share the probe."""
    carriers: list[Any] = [layer]
    needs_hook = not isinstance(layer, Neuron | Recurrent | DelayLinear)  # Those call the probe.
    if isinstance(layer, WEIGHTED) and parametrize.is_parametrized(layer, "weight"):
        carriers.append(layer.parametrizations["weight"])  # type: ignore[index]
    with _lock:
        probe: Probe = vars(layer).get(ATTRIBUTE) or Probe(layer, settings_for(layer))
        probe.sinks[sink] = Wishes(records, _torch.backward_pass())
        probe.update()
        for module in carriers:
            vars(module)[ATTRIBUTE] = probe
            if needs_hook:
                _torch.set_monitor_hook(module, hook)
    try:
        yield
    finally:
        with _lock:
            del probe.sinks[sink]
            probe.update()
            for module in () if probe.sinks else carriers:
                del vars(module)[ATTRIBUTE]
                if needs_hook:
                    _torch.set_monitor_hook(module, None)


def hook(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """Hands a call to the module's probe. Copies and pickles keep this hook, but no probe."""
    if (probe := probe_of(module)) is None:
        return
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor):
        return
    if isinstance(module, parametrize.ParametrizationList):
        probe.observe("weight", output)
    elif isinstance(module, WEIGHTED):
        # Reading a parametrized weight would compute it again, and might draw or iterate.
        if not parametrize.is_parametrized(module, "weight"):
            probe.observe("weight", module.weight)
        x = args[0] if args else kwargs["input" if "input" in kwargs else "x"]
        probe.observe("inputs", x, shape_of(output))
    else:
        form = "one_step" if takes_one_step(module) else "time_first"
        probe.observe(
            "firing", output, kwargs.get("lengths"), form=form, is_binary=_is_binary(module)
        )


def _is_binary(neuron: Any) -> bool:
    """Whether the neuron's trace proves its output 0 or 1. A compiled graph finds out itself."""
    if is_dynamo_compiling() or not isinstance(neuron := companion_of(neuron), BaseNode):
        return False
    names, trace = ("forward", "multi_step_forward"), neuron._trace
    is_ours = all(getattr(neuron, name).__module__.startswith("snncore.") for name in names)
    return is_ours and trace is not None and not trace.failure and has_binary_output(trace.step)
