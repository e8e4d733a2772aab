"""Converts the neurons of SpikingJelly 0.0.0.0.12, 0.0.0.0.14 and 2.0.0."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from snncore.compat.converter import Converter
from snncore.compat.libraries import is_spikingjelly
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.validation import compare, shallow_copy
from snncore.compat.spikingjelly import neuron
from snncore.compat.spikingjelly.surrogate import heaviside
from snncore.errors import TraceError
from snncore.frontend.validation import run_isolated
from snncore.program.fields import Results

_RULES = ("neuronal_charge", "neuronal_fire", "neuronal_reset", "neuronal_adaptation")
_DERIVE = "Derive it from snncore.compat.spikingjelly.neuron, which follows every override."


class _ClockDriven(neuron.BaseNode):
    _starts_as_a_number = True


class _WithoutGradientInEval(neuron.BaseNode):
    """0.0.0.0.14's `IFNode` and `LIFNode`, whose spikes have no gradient in eval mode."""

    def neuronal_fire(self) -> Tensor:
        return super().neuronal_fire() if self.training else heaviside(self.v - self.v_threshold)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._as_returned(super().forward(*args, **kwargs))

    def multi_step_forward(self, x_seq: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        return self._as_returned(super().multi_step_forward(x_seq, lengths=lengths))

    def _with_feedback(self, *arguments: Any) -> Results[Tensor] | None:
        if (results := super()._with_feedback(*arguments)) is None or self.training:
            return results
        *states, last = results.states
        return Results(results.output.detach(), results.traces, [*states, last.detach()])

    def _as_returned(self, spikes: Tensor) -> Tensor:
        """A kernel's spikes would give the layers before it zeros, where the library gives None."""
        return spikes if self.training else spikes.detach()


class _Version2(neuron.BaseNode):
    """The behaviour that differs in SpikingJelly 2.0.0, where `v_seq` is a plain attribute."""

    _detaches_only_the_charge = False

    def _start(self, name: str, x: Tensor) -> Any:
        state = getattr(self, name)
        if isinstance(state, Tensor) and state.shape != x.shape[1:]:
            return self.w_rest if name == "w" else self.v_reset or 0.0
        return state.to(x.device) if isinstance(state, Tensor) else state

    def single_step_forward(self, x: Tensor) -> Tensor:
        for name in self._usual_states if isinstance(x, Tensor) else ():
            setattr(self, name, self._start(name, x[None]))
        return super().single_step_forward(x)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        spikes = super().forward(*args, **kwargs)
        if self._store_v_seq and self._step_mode == "s":
            earlier, latest = self.v_seq, self.v[None]
            goes_on = earlier is not None and _kind(earlier) == _kind(latest)
            self.v_seq = torch.cat([earlier, latest] if goes_on else [latest])
        return spikes

    def reset(self) -> None:
        super().reset()
        vars(self)["v_seq"] = None

    def detach(self) -> None:
        super().detach()
        self.v_seq = None if self.v_seq is None else self.v_seq.detach()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_neuron_precision" and value is not None:
            raise ValueError("a converted neuron has no precision setting. Use snncore.Precision.")
        if name == "store_v_seq":
            vars(self)["v_seq"] = None
        super().__setattr__(name, value)


def _kind(series: Tensor) -> tuple[object, ...]:
    return series.shape[1:], series.dtype, series.device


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
            return _Version2, *ours
        if self._is_clock_driven:
            return _ClockDriven, *ours
        return (_WithoutGradientInEval, *ours) if self._has_own_eval_mode else ours

    def _known_objection(self, module: Any) -> str | None:
        backend = getattr(module, "backend", "torch")
        if backend == "lava" or getattr(module, "_neuron_precision", None) is not None:
            return "it has its own low-precision arithmetic. See snncore.Precision."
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

    def apply(self, module: Any) -> None:
        super().apply(module)
        if "backend" in vars(module):
            vars(module)["_backend"] = vars(module).pop("backend")
