"""Converts snnTorch's cells."""

from collections.abc import Mapping
from typing import Any, ClassVar

from snncore.compat.converter import Converter
from snncore.compat.methods.module import TracedModule
from snncore.compat.snntorch_cells import Alpha, Cell, Synaptic
from snncore.compat.snntorch_recurrent import RLeaky, RSynaptic


class FromSnnTorch(Converter):
    _ours: ClassVar[Mapping[str, type[TracedModule]]] = {
        "Leaky": Cell,
        "Lapicque": Cell,
        "Synaptic": Synaptic,
        "Alpha": Alpha,
        "RLeaky": RLeaky,
        "RSynaptic": RSynaptic,
    }

    @staticmethod
    def _defines(cls: type) -> bool:
        is_neuron = any(base.__name__ == "SpikingNeuron" for base in cls.__mro__)
        return is_neuron and cls.__module__.startswith("snntorch._neurons")

    def _known_objection(self, module: Any) -> str | None:
        if reason := super()._known_objection(module):
            return reason
        if id(getattr(module.state_function, "__self__", None)) != id(module):
            return "it has its own state_function."
        stored = module.reset_mechanism_val
        if not stored.is_meta and int(stored) != module.reset_dict[module.reset_mechanism]:
            return "its reset_mechanism_val does not match its reset_mechanism."
        return None
