"""Fused spiking-neuron kernels for PyTorch, generated from one step function."""

import copyreg as _copyreg
import sys as _sys
from typing import Any as _Any

from torch import serialization as _serialization

from snncore import registry, surrogate
from snncore.backends.selection import available_backends, use_backend
from snncore.compat.conversion import convert
from snncore.compiler.compile import compile
from snncore.compiler.optimize import optimize
from snncore.compiler.over_time import over_time
from snncore.compiler.stateless import StatelessForward as _StatelessForward
from snncore.errors import BackendError, SnnError, TraceError
from snncore.exchange.entry import from_nir, to_nir
from snncore.frontend.precision import Precision
from snncore.functional import Result, scan
from snncore.memory.packing import PackedSpikes, pack, unpack
from snncore.memory.saved import packed_spikes
from snncore.monitoring.monitor import monitor
from snncore.nn.built_ins import (
    EIF,
    IF,
    LIF,
    PLIF,
    QIF,
    AdaptiveLIF,
    IntegerLIF,
    Izhikevich,
    LeakyIntegrator,
    SynapticLIF,
)
from snncore.nn.delays import Delay, DelayLinear, Filter
from snncore.nn.neuron import Neuron
from snncore.nn.norm_neuron import NormNeuron
from snncore.nn.recurrent import Recurrent
from snncore.nn.resetting import reset
from snncore.runtime import feedback_ops as _feedback_ops  # noqa: F401 - These register the ops.
from snncore.runtime import ops as _ops  # noqa: F401
from snncore.runtime.spike import Surrogate
from snncore.streaming.stream import Stream
from snncore.tools.explaining import explain
from snncore.tools.reverting import revert
from snncore.tools.timing import time_ms

__version__ = "0.6.0"
__all__ = [
    "EIF",
    "IF",
    "LIF",
    "PLIF",
    "QIF",
    "AdaptiveLIF",
    "BackendError",
    "Delay",
    "DelayLinear",
    "Filter",
    "IntegerLIF",
    "Izhikevich",
    "LeakyIntegrator",
    "Neuron",
    "NormNeuron",
    "PackedSpikes",
    "Precision",
    "Recurrent",
    "Result",
    "SnnError",
    "Stream",
    "Surrogate",
    "SynapticLIF",
    "TraceError",
    "available_backends",
    "compile",
    "convert",
    "explain",
    "from_nir",
    "monitor",
    "optimize",
    "over_time",
    "pack",
    "packed_spikes",
    "registry",
    "reset",
    "revert",
    "scan",
    "surrogate",
    "time_ms",
    "to_nir",
    "unpack",
    "use_backend",
]


def _new(name: str, *arguments: _Any) -> _Any:
    """Pickles call this, for an instance of a public class that has no state yet."""
    cls = _CLASSES[name]
    return cls.__new__(cls, *arguments)


def _reduce(instance: _Any) -> _Any:
    _, (cls, *arguments), *rest = instance.__reduce_ex__(2)
    return _new, (cls.__name__, *arguments), *rest


# A pickle names an instance's class by its public name, so the modules behind it are free to move.
_CLASSES: dict[str, _Any] = {
    name: cls
    for name in __all__
    if isinstance(cls := globals()[name], type) and not issubclass(cls, Exception | Stream)
}
for _cls in _CLASSES.values():
    _copyreg.pickle(_cls, _reduce)
# What these return is unpickled through them.
optimize.__module__ = convert.__module__ = over_time.__module__ = __name__
_StatelessForward.__module__, _StatelessForward.__qualname__ = __name__, "_StatelessForward"
# Stored pickles name these modules, from which a class or a hook has since moved.
for _old, _current in {
    "fusion": "nn",
    "fusion.norm_neuron": "nn.norm_neuron",
    "tools.monitoring": "monitoring",
    "tools.monitoring.attaching": "monitoring.attaching",
}.items():
    _sys.modules[f"{__name__}.{_old}"] = _sys.modules[f"{__name__}.{_current}"]
# Files from 0.4 name the class itself by that path, and torch.load looks it up by the name.
_serialization.add_safe_globals(
    [_new, _StatelessForward, *((cls, f"{__name__}.{name}") for name, cls in _CLASSES.items())]
)
