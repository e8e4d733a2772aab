"""Converts snnTorch's cells. A trace follows their own equations."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from snncore import _torch, surrogate
from snncore.backends.contract import arithmetic_dtype
from snncore.compat.converter import Converter
from snncore.compat.methods import feedback
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.running import run_fused
from snncore.frontend.binding import given_states, record_names
from snncore.frontend.signature import check_names
from snncore.functional import Result
from snncore.nn.derived import refresh_derived
from snncore.program.fields import Results
from snncore.program.refusals import UntraceableError
from snncore.runtime.checks import check_input, check_operand
from snncore.runtime.spike import as_tensor
from snncore.runtime.values import Value


def _sigmoid_slope(spike_grad: Any) -> Any:
    """Its argument, if it is snnTorch's sigmoid, whose gradient is NaN far below the threshold."""
    is_theirs = inspect.isfunction(spike_grad) and spike_grad.__module__ == "snntorch.surrogate"
    is_sigmoid = is_theirs and spike_grad.__qualname__.startswith("sigmoid.")
    return inspect.getclosurevars(spike_grad).nonlocals["slope"] if is_sigmoid else None


def _fire(spike_grad: Any, u: Any) -> Any:
    if (slope := _sigmoid_slope(spike_grad)) is None:
        return spike_grad(u)
    return surrogate.Sigmoid._from_attributes({"alpha": slope, "strict": True})(u)


class _Converted(TracedModule):
    """The base of a converted neuron. It precedes snnTorch's class, whose attributes it uses."""

    _theirs: ClassVar[Any]
    _usual_states: ClassVar[tuple[str, ...]] = ("mem",)  # In the order of `forward`'s arguments.
    mem: Any
    threshold: Any
    spike_grad: Any
    graded_spikes_factor: Any
    state_function: Any
    reset_mechanism: str
    reset_mechanism_val: Tensor

    def _step(self, x: Any) -> Any:
        return self._unit_spikes(x) * self.graded_spikes_factor

    def _unit_spikes(self, x: Any) -> Any:
        """snnTorch's `forward`, less its handling of shapes and its `graded_spikes_factor`."""
        if self.inhibition or self.state_quant:
            raise UntraceableError("it uses inhibition or state_quant.")
        charge = self.state_function.__name__
        for name, theirs in (("fire",) * 2, ("mem_reset",) * 2, ("state_function", charge)):
            own = getattr(getattr(self, name), "__func__", None)
            if own is None or own is not getattr(self._theirs, theirs, None):
                raise UntraceableError(f"it has its own {name}.")
        # A spike resets the membrane one step later, so the last step's spike is recomputed here.
        self.reset = due = _fire(self.spike_grad, self.mem - self.threshold).detach()
        charged = getattr(self, charge)(x)
        del self.reset
        names = [name for name in self._usual_states if name != "spk"]
        for name, state in zip(names, charged if names[1:] else [charged], strict=True):
            setattr(self, name, state)
        spikes = _fire(self.spike_grad, self.mem - self.threshold)
        if not getattr(self, "reset_delay", True) and self.reset_mechanism != "none":
            drop = self.threshold if self.reset_mechanism == "subtract" else self.mem
            self.mem = self.mem - (spikes - due) * drop
        return spikes

    def _step_on_tensors(self, x: Tensor) -> Any:
        self.reset_mechanism = self.reset_mechanism  # The setter puts its buffer on the CPU.
        if (slope := _sigmoid_slope(theirs := self.spike_grad)) is not None:
            self.spike_grad = lambda u: theirs(u.clamp(min=-300 / slope))  # Its slope is 0 by then.
        return self._step_as_snntorch(x)

    def _step_as_snntorch(self, x: Tensor) -> Any:
        states = () if self.init_hidden else [getattr(self, name) for name in self._usual_states]
        outputs = self._theirs.forward(self, x, *states)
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

    def forward(self, input_: Tensor, *states: Tensor | None, **named: Tensor | None) -> Any:
        names = self._usual_states
        if len(states) > len(names) or [name for name in named if name not in names[len(states) :]]:
            raise TypeError(f"{type(self).__name__} takes input_, and then {', '.join(names)}")
        named |= {names[place]: state for place, state in enumerate(states)}
        given = {name: state for name, state in named.items() if state is not None}
        if given and self.init_hidden:
            raise TypeError(f"with init_hidden=True, the neuron keeps {', '.join(given)} itself")
        for name, state in given.items():
            setattr(self, name, state)
        spikes = self._fused_step(input_.unsqueeze(0))
        spikes = self._step_as_snntorch(input_) if spikes is None else spikes
        if self.init_hidden and not self.output:
            return spikes
        return spikes, *(getattr(self, name) for name in names if name != "spk")

    def _fused_step(self, x: Tensor) -> Tensor | None:
        """For a sequence of one step. It returns that step's spikes."""
        fused = run_fused(self, x)
        return fused.output.squeeze(0) if fused else None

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
        results = self._fused_scan(x, record, starts) or self._loop(x, record)
        finals = {name: getattr(self, name) for name in names}
        return Result(results.output, finals, dict(zip(record, results.traces, strict=True)))

    def _fused_scan(
        self, x: Tensor, record: tuple[str, ...], starts: Mapping[str, Value]
    ) -> Results[Tensor] | None:
        return run_fused(self, x, record)

    def _loop(self, x: Tensor, record: tuple[str, ...]) -> Results[Tensor]:
        history = [
            (self._step_as_snntorch(current), *(getattr(self, name) for name in record))
            for current in x.unbind()
        ]
        spikes, *traces = (torch.stack(series) for series in zip(*history, strict=True))
        return Results(spikes, traces)


class _Synaptic(_Converted):
    _usual_states = ("syn", "mem")


class _Alpha(_Converted):
    _usual_states = ("syn_exc", "syn_inh", "mem")


def _bias_alone(linear: Any, spikes: Any) -> Any:
    if spikes is not None:
        raise UntraceableError("it uses an nn.Linear for more than its own spikes.")
    return 0.0 if linear.bias is None else linear.bias


class _RLeaky(_Converted):
    """One to one, its feedback is part of the step. All to all, the product joins its input.

    That step leaves `graded_spikes_factor` out, since the kernels multiply bits much faster.
    """

    _usual_states: ClassVar[tuple[str, ...]] = ("spk", "mem")
    spk: Any
    recurrent: Any

    @staticmethod
    def _substitute(cls: type) -> Callable[..., Any] | None:
        return _bias_alone if cls is nn.Linear else None

    def _step(self, x: Any) -> Any:
        is_linear = self.recurrent.__class__ is nn.Linear
        forward = getattr(self.recurrent.forward, "__func__", None)
        if is_linear != bool(self.all_to_all) or is_linear != (forward is nn.Linear.forward):
            raise UntraceableError("its recurrent layer is neither one to one nor an nn.Linear.")
        if not is_linear:
            self.spk = super()._step(x)
            return self.spk
        self.spk = None
        spikes = self._unit_spikes(x)
        del self.spk
        return spikes

    def _step_on_tensors(self, x: Tensor) -> Any:
        if not self.all_to_all:
            return super()._step_on_tensors(x)
        # Half of the input comes by the way of the product, which checks that the two are summed.
        bias = _bias_alone(_torch.own_children(self)["recurrent"], None)
        vars(self).update(recurrent=lambda _: bias + x / 2, graded_spikes_factor=1.0)
        self.spk = x
        return super()._step_on_tensors(x / 2)

    def _with_last_spikes(self, x: Tensor) -> Tensor:
        """Adds their current to the first step, since the kernel's weight is scaled."""
        if not isinstance(last := self._start("spk", x), Tensor):
            return x
        first = x[:1] + functional.linear(last.to(x.dtype), self.recurrent.weight)
        return first if len(x) == 1 else torch.cat([first, x[1:]])

    def _fused_step(self, x: Tensor) -> Tensor | None:
        if not self.all_to_all or type(self.recurrent) is not nn.Linear:
            return super()._fused_step(x)
        x = self._with_last_spikes(x)
        if (spikes := super()._fused_step(x)) is not None:
            self.spk = spikes = spikes * self.graded_spikes_factor
        return spikes

    def _fused_scan(
        self, x: Tensor, record: tuple[str, ...], starts: Mapping[str, Value]
    ) -> Results[Tensor] | None:
        if not self.all_to_all or type(self.recurrent) is not nn.Linear:
            return super()._fused_scan(x, record, starts)
        factor, others = self.graded_spikes_factor, tuple([n for n in record if n != "spk"])
        if factor.dim() > 1:
            self._warn_of_loop("its graded_spikes_factor has more than one axis.")
            return None
        is_at_rest = isinstance(start := starts.get("spk"), float) and start == 0
        x = x if is_at_rest else self._with_last_spikes(x)
        results = feedback.run(self, x, self.recurrent.weight * factor, 0.0, others)
        if results is None:
            return None
        spikes, self.spk = results.output * factor, results.states[-1].to(x.dtype) * factor
        traces = {"spk": spikes} | dict(zip(others, results.traces, strict=True))
        return Results(spikes, [traces[name] for name in record])

    def _explain(self, x: Tensor) -> Any:
        choice = super()._explain(x)
        if not self.all_to_all or self._current_trace().failure:
            return choice
        return feedback.explain(self, x, self.recurrent.weight, choice)


class _RSynaptic(_RLeaky):
    _usual_states = ("spk", "syn", "mem")

    def _step(self, x: Any) -> Any:
        if not self.reset_delay:
            raise UntraceableError("snnTorch's RSynaptic does not follow reset_delay=False.")
        return super()._step(x)


class FromSnnTorch(Converter):
    _ours: ClassVar[Mapping[str, type[TracedModule]]] = {
        "Leaky": _Converted,
        "Lapicque": _Converted,
        "Synaptic": _Synaptic,
        "Alpha": _Alpha,
        "RLeaky": _RLeaky,
        "RSynaptic": _RSynaptic,
    }

    @staticmethod
    def _defines(cls: type) -> bool:
        is_neuron = any(base.__name__ == "SpikingNeuron" for base in cls.__mro__)
        return is_neuron and cls.__module__.startswith("snntorch._neurons")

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
