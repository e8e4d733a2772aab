"""What a converted snnTorch cell runs. A trace follows the library's own equations."""

import inspect
import types
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from snncore import _torch, surrogate
from snncore.backends.contract import arithmetic_dtype
from snncore.compat.companion import Companion
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.running import no_lengths, run_fused, run_padded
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
    """Returns the slope of snnTorch's sigmoid, whose gradient is NaN far below the threshold."""
    is_theirs = inspect.isfunction(spike_grad) and spike_grad.__module__ == "snntorch.surrogate"
    is_sigmoid = is_theirs and spike_grad.__qualname__.startswith("sigmoid.")
    return inspect.getclosurevars(spike_grad).nonlocals["slope"] if is_sigmoid else None


def _fire(spike_grad: Any, u: Any) -> Any:
    if (slope := _sigmoid_slope(spike_grad)) is None:
        return spike_grad(u)
    return surrogate.Sigmoid._from_attributes({"alpha": slope, "strict": True})(u)


class _RegisterBuffer:
    """Stands as a cell's `register_buffer`, which torch calls whenever code assigns a state."""

    def __init__(self, cell: "Cell") -> None:
        self._cell = cell
        self.__func__ = nn.Module.register_buffer  # torch would inspect our signature each time.

    def __call__(self, name: str, tensor: Any, persistent: bool = True) -> None:
        self._cell._note_state(name, tensor)
        nn.Module.register_buffer(self._cell._owner, name, tensor, persistent)


class Cell(Companion, TracedModule):
    """The companion of a snnTorch cell. Its other base is snnTorch's class."""

    _calls: ClassVar = {"forward": "_fused_forward", "scan": "scan"}
    _services: ClassVar = {**Companion._services, "_load_from_state_dict": "_load_from_state_dict"}
    _switches: ClassVar[tuple[str, ...]] = ("init_hidden", "output")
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
        """Does what snnTorch's `forward` does, less its shapes and its `graded_spikes_factor`."""
        if self.inhibition or self.state_quant:
            raise UntraceableError("it uses inhibition or state_quant.")
        charge = self.state_function.__name__
        helpers = {"fire": "fire", "mem_reset": "mem_reset", "state_function": charge}
        for name, theirs in helpers.items():
            own = getattr(getattr(self, name), "__func__", None)
            if own is None or own is not getattr(self._theirs, theirs, None):
                raise UntraceableError(f"it has its own {name}.")
        # A spike resets the membrane one step later, so the last step's spike is recomputed here.
        self.reset = due = _fire(self.spike_grad, self.mem - self.threshold).detach()
        charged = getattr(self, charge)(x)
        del self.reset
        names = [name for name in self._usual_states if name != "spk"]
        for name, state in zip(names, charged if len(names) > 1 else [charged], strict=True):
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
        outputs = self._theirs.forward(self._owner, x, *states)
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

    def _watch_states(self) -> None:
        self._install(register_buffer=vars(self).get("register_buffer") or _RegisterBuffer(self))
        vars(self).pop("reset", None)  # snnTorch's last step set this, and it would go stale.

    def _restore(self, state: dict[str, Any]) -> None:
        """Also binds `state_function` to this cell, since `copy.copy` passes the original's."""
        charge, cell = state.get("state_function"), self._owner
        if isinstance(charge, types.MethodType) and type(charge.__self__) is type(cell):
            state = state | {"state_function": types.MethodType(charge.__func__, cell)}
        super()._restore(state)

    def _note_state(self, name: str, value: object) -> None:
        if name in self._usual_states:
            self._note_assignment((name,), value, _torch.own_buffers(self).get(name))

    def __setattr__(self, name: str, value: Any) -> None:
        is_state = name in self._usual_states and type(value) is Tensor
        if is_state and name in (buffers := _torch.own_buffers(self)):
            self._note_state(name, value)
            buffers[name] = value  # As torch's checks would, in a fraction of the time.
        else:
            self._set_attribute(name, value)

    def _forget(self) -> None:
        self._owner.reset_mem()

    def _rest_states(self) -> dict[str, Any]:
        return dict.fromkeys(self._usual_states, 0.0)

    def _fused_forward(self, input_: Tensor, *states: Tensor | None, **named: Tensor | None) -> Any:
        """Take one time step, with the arguments and results of snnTorch's `forward`."""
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
        if spikes is None:
            return None
        if self.init_hidden and not self.output:
            return spikes
        return spikes, *(getattr(self, name) for name in names if name != "spk")

    def _fused_step(self, x: Tensor) -> Tensor | None:
        """Runs a sequence of one step in a kernel. Returns that step's spikes, or None."""
        fused = run_fused(self, x)
        return fused.output.squeeze(0) if fused else None

    def scan(
        self,
        x: Tensor,
        state: Mapping[str, Value] | None = None,
        record: Iterable[str] = (),
        *,
        lengths: Tensor | None = None,
    ) -> Result:
        """Run all of `[T, ...]` in one kernel, as `snncore.Neuron.scan` does.

        What `state` leaves out starts at 0, or with `init_hidden` where the last call ended.
        """
        check_input(x)
        refresh_derived(self._owner)
        names, record = self._usual_states, record_names(record)
        check_names("record", record, "states", names)
        starts = dict.fromkeys(() if self.init_hidden else names, 0.0) | given_states(names, state)
        for name, start in starts.items():
            if isinstance(start, Tensor):
                check_operand(f"state {name!r}", start, x)
        # An empty state counts as 0, and costs no kernel.
        resting = [name for name, start in starts.items() if isinstance(start, float) and not start]
        self._assign_starts({name: starts[name] for name in starts if name not in resting}, x)
        for name in resting:
            setattr(self, name, x.new_empty(0, dtype=arithmetic_dtype(x.dtype)))
        if (results := self._fused_scan(x, record, lengths)) is None:
            if lengths is not None:
                raise no_lengths(self)
            self._assign_starts(dict.fromkeys(resting, 0.0), x)
            results = self._loop(x, record)
        if self._snncore_probe is not None:
            self._snncore_probe.observe("firing", results.output, lengths)
        finals = {name: getattr(self, name) for name in names}
        if _torch.is_transformed() and not self.init_hidden:  # vmap's tensors must not outlive it.
            for name in names:
                setattr(self, name, torch.empty(0, device=x.device))
        return Result(results.output, finals, dict(zip(record, results.traces, strict=True)))

    def _assign_starts(self, starts: Mapping[str, Value], x: Tensor) -> None:
        dtype = arithmetic_dtype(x.dtype)
        for name, start in starts.items():
            setattr(self, name, as_tensor(start, dtype, x.device).expand(x.shape[1:]))

    def _fused_scan(
        self, x: Tensor, record: tuple[str, ...], lengths: Tensor | None
    ) -> Results[Tensor] | None:
        return (
            run_fused(self, x, record) if lengths is None else run_padded(self, x, record, lengths)
        )

    def _loop(self, x: Tensor, record: tuple[str, ...]) -> Results[Tensor]:
        history = [
            (self._step_as_snntorch(current), *(getattr(self, name) for name in record))
            for current in x.unbind()
        ]
        spikes, *traces = (torch.stack(series) for series in zip(*history, strict=True))
        return Results(spikes, traces)


class Synaptic(Cell):
    _usual_states = ("syn", "mem")


class Alpha(Cell):
    _usual_states = ("syn_exc", "syn_inh", "mem")
