"""Converts snnTorch's `Leaky` and `Synaptic`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from snncore import _torch, surrogate
from snncore.backends.contract import arithmetic_dtype
from snncore.compat.converter import Converter
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.running import run_fused
from snncore.frontend.binding import given_states, record_names
from snncore.frontend.signature import check_names
from snncore.functional import Result
from snncore.nn.derived import refresh_derived
from snncore.program.fields import Results
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Symbol
from snncore.runtime.checks import check_input, check_operand
from snncore.runtime.spike import Surrogate, as_tensor
from snncore.runtime.values import Value


def _ours(cls: type[Surrogate], u: Symbol, **numbers: Any) -> Any:
    lifted = {name: u.lift(number) for name, number in numbers.items()}
    return cls._from_attributes(lifted).derivative(u)  # type: ignore[arg-type]


# For each function of `snntorch.surrogate`, its slope from `u` and that function's arguments.
_SLOPES: dict[str, Callable[..., Any]] = {
    "atan": lambda u, alpha: _ours(surrogate.ATan, u, alpha=alpha),
    "fast_sigmoid": lambda u, slope: _ours(surrogate.FastSigmoid, u, slope=slope),
    "sigmoid": lambda u, slope: _ours(surrogate.Sigmoid, u, alpha=slope),
    "SFS": lambda u, slope, B: _ours(surrogate.FastSigmoid, u, slope=slope) * (u > B).to(u),
    "spike_rate_escape": lambda u, beta, slope: slope * torch.exp(-beta * (u - 1).abs()),
    "triangular": lambda u, threshold: (1 - 2 * (u >= 0).to(u)) * threshold,
    "heaviside": lambda u: (u > 0).to(u),
    "straight_through_estimator": lambda u: 1,
}


_HELPERS = ("fire", "mem_reset", "_base_state_function")


def _fire(spike_grad: Any, u: Symbol) -> Any:
    """Spikes where `u > 0`. The surrogate's arguments are read from snnTorch's closure."""
    if not inspect.isfunction(spike_grad) or not spike_grad.__module__.startswith("snntorch."):
        return spike_grad(u)
    spikes, maker = u.lift(u > 0), spike_grad.__qualname__.partition(".")[0]
    if spike_grad.__name__ == "_surrogate_bypass":
        return spikes
    if maker not in _SLOPES:
        raise UntraceableError(f"its surrogate is not one of {', '.join(_SLOPES)}.")
    return spikes.with_slope(u, _SLOPES[maker](u, **inspect.getclosurevars(spike_grad).nonlocals))


class _Converted(TracedModule):
    """The base of a converted neuron. It precedes snnTorch's class, whose attributes it uses."""

    _theirs: ClassVar[Any]
    mem: Any
    beta: Any
    threshold: Any
    graded_spikes_factor: Any
    state_function: Any
    reset_mechanism: str
    reset_mechanism_val: Tensor

    def _charge(self, x: Any, kept: Any) -> Any:
        """The membrane before any subtraction. `kept` is 0 where a reset to zero is due."""
        raise NotImplementedError

    def _step(self, x: Any) -> Any:
        if self.inhibition or self.state_quant:
            raise UntraceableError("it uses inhibition or state_quant.")
        for name in _HELPERS:
            if getattr(getattr(self, name), "__func__", None) is not getattr(self._theirs, name):
                raise UntraceableError(f"it has its own {name}.")
        # A spike resets the membrane one step later, so the last step's spike is recomputed here.
        due = _fire(self.spike_grad, self.mem - self.threshold).detach()
        mechanism = self.state_function.__name__
        mem = self._charge(x, 1 - due if mechanism == "_base_zero" else 1)
        if mechanism == "_base_sub":
            mem = mem - due * self.threshold
        spikes = _fire(self.spike_grad, mem - self.threshold) * self.graded_spikes_factor
        if not self.reset_delay and self.reset_mechanism != "none":
            drop = self.threshold if self.reset_mechanism == "subtract" else mem
            mem = mem - (spikes / self.graded_spikes_factor - due) * drop
        self.mem = mem
        return spikes

    def _step_on_tensors(self, x: Tensor) -> Any:
        self.reset_mechanism = self.reset_mechanism  # The setter puts its buffer on the CPU.
        return self._step_as_snntorch(x)

    def _step_as_snntorch(self, x: Tensor) -> Any:
        outputs = self._theirs.forward(self, x)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    def _start(self, name: str, x: Tensor) -> Any:
        state = getattr(self, name)
        if state.shape == x.shape[1:]:
            return state
        if torch.compiler.is_compiling() or _torch.is_plain_forward():
            return 0.0
        # Checkpointing's second pass gets zeros of this shape, and must save the same tensors.
        return x.new_zeros(x.shape[1:], dtype=arithmetic_dtype(x.dtype))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if not (stored := self.reset_mechanism_val).is_meta:  # Read now, so no call waits.
            self._reset_mechanism = list(self._theirs.reset_dict)[int(stored)]

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name in self._usual_states:
            self._note_read(name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._usual_states:  # First, since torch reads a buffer as it assigns it.
            self._note_assignment((name,), value)
        super().__setattr__(name, value)

    def _forget(self) -> None:
        self.reset_mem()

    def _rest_states(self) -> dict[str, Any]:
        return dict.fromkeys(self._usual_states, 0.0)

    def _call(self, x: Tensor, **states: Tensor | None) -> Any:
        given = {name: state for name, state in states.items() if state is not None}
        if given and self.init_hidden:
            raise TypeError(f"with init_hidden=True, the neuron keeps {', '.join(given)} itself")
        for name, state in given.items():
            setattr(self, name, state)
        fused = run_fused(self, x.unsqueeze(0))
        spikes = fused.output.squeeze(0) if fused else self._step_as_snntorch(x)
        if self.init_hidden and not self.output:
            return spikes
        return spikes, *(getattr(self, name) for name in states)

    def scan(
        self, x: Tensor, state: Mapping[str, Value] | None = None, record: Iterable[str] = ()
    ) -> Result:
        """Run all of `[T, ...]` in one kernel, as `snncore.Neuron.scan` does.

        What `state` leaves out starts at 0, or with `init_hidden` where the last call ended.
        """
        check_input(x)
        refresh_derived(self)
        names, record = self._usual_states, record_names(record)
        check_names("record", record, "states", names)
        starts = dict.fromkeys(() if self.init_hidden else names, 0.0) | given_states(names, state)
        for name, start in starts.items():
            if isinstance(start, Tensor):
                check_operand(f"state {name!r}", start, x)
        dtype = arithmetic_dtype(x.dtype)
        for name, start in starts.items():
            setattr(self, name, as_tensor(start, dtype, x.device).expand(x.shape[1:]))
        results = run_fused(self, x, record) or self._loop(x, record)
        finals = {name: getattr(self, name) for name in names}
        return Result(results.output, finals, dict(zip(record, results.traces, strict=True)))

    def _loop(self, x: Tensor, record: tuple[str, ...]) -> Results[Tensor]:
        history = [
            (self._step_as_snntorch(current), *(getattr(self, name) for name in record))
            for current in x.unbind()
        ]
        spikes, *traces = (torch.stack(series) for series in zip(*history, strict=True))
        return Results(spikes, traces)


class _Leaky(_Converted):
    _usual_states = ("mem",)

    def _charge(self, x: Any, kept: Any) -> Any:
        return self.beta.clamp(0, 1) * (kept * self.mem) + x

    def forward(self, input_: Tensor, mem: Tensor | None = None) -> Any:
        return self._call(input_, mem=mem)


class _Synaptic(_Converted):
    syn: Any
    alpha: Any
    _usual_states = ("syn", "mem")

    def _charge(self, x: Any, kept: Any) -> Any:
        self.syn = self.alpha.clamp(0, 1) * self.syn + x
        return kept * (self.beta.clamp(0, 1) * self.mem + self.syn)

    def forward(self, input_: Tensor, syn: Tensor | None = None, mem: Tensor | None = None) -> Any:
        return self._call(input_, syn=syn, mem=mem)


class FromSnnTorch(Converter):
    _packages = ("snntorch._neurons",)
    _ours: ClassVar[Mapping[str, type[TracedModule]]] = {"Leaky": _Leaky, "Synaptic": _Synaptic}

    def _known_objection(self, module: Any) -> str | None:
        for name in self._overrides(module):
            return f"it has its own {name}."
        if id(getattr(module.state_function, "__self__", None)) != id(module):
            return "it has its own state_function."
        stored = module.reset_mechanism_val
        if not stored.is_meta and int(stored) != module.reset_dict[module.reset_mechanism]:
            return "its reset_mechanism_val does not match its reset_mechanism."
        return None

    def apply(self, module: Any) -> None:
        super().apply(module)
        vars(module).pop("reset", None)  # snnTorch's last step set this, and it would go stale.
