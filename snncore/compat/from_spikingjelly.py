"""Converts the neurons of SpikingJelly 0.0.0.0.12, 0.0.0.0.14 and 2.0.0."""

from collections.abc import Mapping
from typing import Any, ClassVar

from snncore.compat import spikingjelly_nodes as nodes
from snncore.compat.converter import Converter
from snncore.compat.libraries import is_spikingjelly
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.validation import compare, shallow_copy
from snncore.compat.spikingjelly import neuron
from snncore.errors import TraceError
from snncore.frontend.validation import run_isolated

_RULES = ("neuronal_charge", "neuronal_fire", "neuronal_reset", "neuronal_adaptation")
_DERIVE = "Derive it from snncore.compat.spikingjelly.neuron, which follows every override."


class FromSpikingJelly(Converter):
    _ours: ClassVar[Mapping[str, type[TracedModule]]] = {
        name: getattr(neuron, name) for name in neuron.__all__ if name.endswith("Node")
    }

    @staticmethod
    def _defines(cls: type) -> bool:
        return is_spikingjelly(cls, "neuron")

    @property
    def _is_version_2(self) -> bool:
        return hasattr(self.theirs, "functional_forward")

    @property
    def _is_clock_driven(self) -> bool:
        return "clock_driven" in self.theirs.__module__

    @property
    def _has_own_eval_mode(self) -> bool:
        return not self._is_clock_driven and self.theirs.__name__ in ("IFNode", "LIFNode")

    def _bases(self) -> tuple[type, ...]:
        ours = super()._bases()
        if self._is_version_2:
            return nodes.Version2, *ours
        if self._is_clock_driven:
            return nodes.ClockDriven, *ours
        return nodes.WithoutGradientInEval if self._has_own_eval_mode else nodes.Node, *ours

    def _known_objection(self, module: Any) -> str | None:
        backend = getattr(module, "backend", "torch")
        for name in self._overrides(module):
            if name not in (*_RULES, "single_step_forward"):
                return f"it has its own {name}."
            if self._is_version_2:
                return f"this SpikingJelly may ignore its {name}. {_DERIVE}"
            if backend != "torch" or getattr(module, "cupy_fp32_inference", False):
                return f"SpikingJelly ignores its {name} with CuPy. {_DERIVE}"
            if self._has_own_eval_mode:
                return f"SpikingJelly ignores its {name} in eval mode. {_DERIVE}"
        return None

    def _validate(self, candidate: Any, module: Any) -> str | None:
        """Compares the trace with the library's own code, which may be of an unknown version."""
        real = shallow_copy(module)
        candidate.training = real.training = True  # 0.0.0.0.14 has no gradient in eval mode.
        trace = candidate._current_trace()
        base: Any = next(cls for cls in self.theirs.__mro__ if cls.__name__ == "BaseNode")
        if not trace.failure:
            step = base.forward if self._is_clock_driven else self.cls.single_step_forward  # type: ignore[attr-defined]
            try:
                run_isolated(self.cls, lambda: compare(trace, real, step))
            except TraceError as error:
                return str(error)
        failure: str | None = trace.failure
        return failure
