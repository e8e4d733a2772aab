"""Fused spiking-neuron kernels for PyTorch, generated from one step function."""

from snncore import registry, surrogate
from snncore.backends.selection import available_backends, use_backend
from snncore.errors import BackendError, SnnError, TraceError
from snncore.functional import Result, scan
from snncore.modules import Neuron, explain, reset
from snncore.neurons import (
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
from snncore.precision import Precision
from snncore.spike import Surrogate
from snncore.timing import time_ms

__version__ = "0.2.0"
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
    "Precision",
    "Result",
    "SnnError",
    "Surrogate",
    "SynapticLIF",
    "TraceError",
    "available_backends",
    "explain",
    "registry",
    "reset",
    "scan",
    "surrogate",
    "time_ms",
    "use_backend",
]

# Pickles then name each class by its public path, and the modules behind it stay free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
