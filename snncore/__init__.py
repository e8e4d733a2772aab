"""Fused spiking-neuron kernels for PyTorch, generated from one step function."""

from torch import serialization as _serialization

from snncore import registry, surrogate
from snncore.backends.selection import available_backends, use_backend
from snncore.compat.conversion import convert
from snncore.errors import BackendError, SnnError, TraceError
from snncore.frontend.precision import Precision
from snncore.functional import Result, scan
from snncore.fusion.norm_neuron import NormNeuron
from snncore.fusion.optimize import optimize
from snncore.memory.packing import PackedSpikes, pack, unpack
from snncore.memory.saved import packed_spikes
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
from snncore.nn.neuron import Neuron, explain, reset
from snncore.runtime.spike import Surrogate
from snncore.tools.timing import time_ms

__version__ = "0.4.0"
__all__ = [
    "EIF",
    "IF",
    "LIF",
    "PLIF",
    "QIF",
    "AdaptiveLIF",
    "BackendError",
    "IntegerLIF",
    "Izhikevich",
    "LeakyIntegrator",
    "Neuron",
    "NormNeuron",
    "PackedSpikes",
    "Precision",
    "Result",
    "SnnError",
    "Surrogate",
    "SynapticLIF",
    "TraceError",
    "available_backends",
    "convert",
    "explain",
    "optimize",
    "pack",
    "packed_spikes",
    "registry",
    "reset",
    "scan",
    "surrogate",
    "time_ms",
    "unpack",
    "use_backend",
]

# Pickles then name each class by its public path, and the modules behind it stay free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
optimize.__module__ = convert.__module__ = __name__  # Their modules are unpickled through them.
_serialization.add_safe_globals([PackedSpikes])
