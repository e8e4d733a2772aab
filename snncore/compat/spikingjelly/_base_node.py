"""`BaseNode`: charge, fire and reset, for one time step or a whole sequence."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Proxy

from snncore import steps
from snncore.compat.methods import feedback
from snncore.compat.methods.running import run_fused, run_padded
from snncore.compat.spikingjelly import surrogate
from snncore.compat.spikingjelly._memory import SETTINGS, MemoryModule
from snncore.compat.spikingjelly._real_surrogates import equivalent_of
from snncore.errors import SnnError, check_flag
from snncore.program.fields import Results
from snncore.runtime.checks import check_input
from snncore.runtime.fx import as_leaf, has_proxy
from snncore.runtime.values import check_value

SurrogateFunction = Callable[[Tensor], Tensor]
BACKENDS = ("torch", "cupy", "triton")


class HasStepMode:
    """Gives a node or a layer its `step_mode`."""

    _modes: ClassVar[tuple[str, ...]] = ("s", "m")  # The first is the default.
    _step_mode = "s"

    def supported_step_mode(self) -> tuple[str, ...]:
        """Return the values that `step_mode` takes."""
        return self._modes

    @property
    def step_mode(self) -> str:
        """Whether a call takes one time step, "s", or a sequence, "m"."""
        return self._step_mode

    @step_mode.setter
    def step_mode(self, step_mode: str) -> None:
        self._step_mode = one_of("step_mode", step_mode, self.supported_step_mode())


class BaseNode(HasStepMode, MemoryModule):
    """A neuron with the membrane `v`. A subclass writes `neuronal_charge(self, x)`.

    Args:
        v_threshold: It fires where `v` reaches this.
        v_reset: Where `v` starts, and goes after a spike. None subtracts the threshold instead.
        surrogate_function: From `v - v_threshold` to the spikes.
        detach_reset: Pass no gradient through the spike that resets `v`.
        step_mode: "s" takes one time step a call, and "m" takes `[T, ...]`.
        backend: Stored, but changes nothing: the best installed backend runs.
        store_v_seq: Keep `v` after each step of a sequence, as `v_seq`.

    Example:
        >>> class Halving(snncore.compat.spikingjelly.neuron.BaseNode):
        ...     def neuronal_charge(self, x):
        ...         self.v = self.v / 2 + x
        >>> Halving(step_mode="m")(torch.full((3,), 0.7))
        tensor([0., 1., 0.])
    """

    v: Any
    v_seq: Any
    v_threshold: Any
    v_reset: Any
    _usual_states: ClassVar[tuple[str, ...]] = ("v",)
    _substitute = staticmethod(equivalent_of)
    # A converted node may come from a version that has none of these.
    _backend, _store_v_seq = "torch", False
    _always_has_v_seq = cupy_fp32_inference = False
    _starts_as_a_number = False  # As in 0.0.0.0.12, whose subclasses may look for a float `v`.

    def __init__(
        self,
        v_threshold: Any = 1.0,
        v_reset: Any = 0.0,
        surrogate_function: SurrogateFunction = surrogate.Sigmoid(),
        detach_reset: bool = False,
        step_mode: str = "s",
        backend: str = "torch",
        store_v_seq: bool = False,
    ) -> None:
        check_value("v_threshold", v_threshold)
        if v_reset is not None:
            check_value("v_reset", v_reset)
        if not callable(surrogate_function) or isinstance(surrogate_function, type):
            raise TypeError(
                "surrogate_function must be an instance, such as surrogate.ATan(), but got "
                f"{surrogate_function!r:.80}"
            )
        check_flag("detach_reset", detach_reset)
        super().__init__()
        self.register_memory("v", as_rest(v_reset))
        self.v_threshold, self.v_reset, self.detach_reset = v_threshold, v_reset, detach_reset
        self.surrogate_function = surrogate_function
        self.step_mode, self.backend, self.store_v_seq = step_mode, backend, store_v_seq

    def neuronal_charge(self, x: Tensor) -> None:
        """Assign `self.v` its value after the input `x`."""
        raise NotImplementedError(f"{type(self).__name__} must define neuronal_charge(self, x)")

    def neuronal_fire(self) -> Tensor:
        """Return the spikes for `self.v`."""
        return self.surrogate_function(self.v - self.v_threshold)

    def neuronal_reset(self, spike: Tensor) -> None:
        """Assign `self.v` its value after those spikes."""
        fired = spike.detach() if self.detach_reset else spike
        if self.v_reset is None:
            self.v = self.jit_soft_reset(self.v, fired, self.v_threshold)
        else:
            self.v = self.jit_hard_reset(self.v, fired, self.v_reset)

    jit_hard_reset, jit_soft_reset = staticmethod(steps.hard_reset), staticmethod(steps.soft_reset)

    def v_float_to_tensor(self, x: Tensor) -> None:
        """Give `v` the shape of `x`, if it is still a number."""
        self.v = per_neuron(self.v, x)

    def single_step_forward(self, x: Tensor) -> Tensor:
        """Take one time step in plain Python. A call traces this method into a kernel."""
        if not self._starts_as_a_number:
            self.v_float_to_tensor(x)
        self.neuronal_charge(x)
        spike = self.neuronal_fire()
        self.neuronal_reset(spike)
        return spike

    def multi_step_forward(self, x_seq: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        """Return the spikes for `[T, ...]`. `lengths` is as for `snncore.Neuron`."""
        if isinstance(x_seq, Proxy):
            return as_leaf(BaseNode.multi_step_forward, self, x_seq)(lengths=lengths)
        spikes = self._fused_sequence(x_seq, lengths=lengths)
        return self._loop(x_seq) if spikes is None else spikes

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the spikes for one time step, or for `[T, ...]` if `step_mode` is "m"."""
        if has_proxy(args):
            return as_leaf(BaseNode.forward, self, args[0])(*args[1:], **kwargs)
        if self.step_mode == "m" and not self._always_has_v_seq:
            return self.multi_step_forward(*args, **kwargs)
        spikes = self._fused_step(*args, **kwargs)
        return self.single_step_forward(*args, **kwargs) if spikes is None else spikes

    def _fused_sequence(self, x_seq: Tensor, *, lengths: Tensor | None = None) -> Tensor | None:
        """Runs `[T, ...]` in a kernel. Returns the spikes, or None if it needs a Python loop."""
        is_stored = self._store_v_seq
        record = ("v",) if is_stored or self._always_has_v_seq else ()
        results: Results[Any] | None
        if lengths is not None:
            results = run_padded(self, x_seq, record, lengths)
        elif (results := run_fused(self, x_seq, record, bool(record) and not is_stored)) is None:
            return None
        if record:
            self._keep_v_seq(results.traces[0])
        return results.output

    def _fused_step(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """Runs one time step in a kernel. Returns the spikes, or None if Python must run it."""
        if len(args) != 1 or kwargs:  # A subclass's step may take more.
            if "lengths" in kwargs and type(self).single_step_forward.__module__.startswith("snn"):
                raise TypeError(
                    f"this {type(self).__name__} takes one time step a call, and lengths are for "
                    "a whole sequence. Set its step_mode to 'm', or use a MultiStep node."
                )
            return None
        if not isinstance(x := args[0], Tensor):
            check_input(x)
        fused: Results[Tensor] | None = run_fused(self, x.unsqueeze(0))
        return fused.output.squeeze(0) if fused else None

    def _keep_v_seq(self, v_seq: Any) -> None:
        if "v_seq" in (memories := self._memories):
            memories["v_seq"] = v_seq
        else:
            object.__setattr__(self._owner, "v_seq", v_seq)

    def _is_one_plain_step(self, needs_guard: bool) -> bool:
        """Whether a call takes the traced step once, and does no more."""
        does_more = self._has_own_forward(needs_guard) or self._store_v_seq
        return not does_more and self.step_mode == "s"

    def _has_own_forward(self, needs_guard: bool) -> bool:
        is_ours = type(self).forward.__module__.startswith("snncore.")
        return not is_ours or "forward" in self.__dict__

    def _with_feedback(self, *arguments: Any) -> Results[Tensor] | None:
        """Runs a whole sequence for a recurrent container."""
        return feedback.run(self, *arguments)

    def _step(self, x: Any) -> Any:
        return self.single_step_forward(x)

    def _check_states(self, states: tuple[str, ...]) -> None:
        has_own_reset = type(self).reset is not MemoryModule.reset
        for name in () if has_own_reset else set(SETTINGS) & set(states) - self._memories.keys():
            raise SnnError(
                f"{type(self).__name__} assigns {name} in its step, and SpikingJelly's versions "
                "disagree on whether reset() undoes that. To undo it as in 0.0.0.0.12, call "
                f"set_reset_value({name!r}, value). To keep it as in 0.0.0.0.14, give the class a "
                "reset() that calls super().reset()."
            )

    def _loop(self, x_seq: Tensor) -> Tensor:
        if not isinstance(x_seq, Tensor) or not x_seq.dim() or not len(x_seq):
            check_input(x_seq)
        spikes, voltages = [], []
        for x in x_seq.unbind():
            spikes.append(self._step(x))
            if self._always_has_v_seq or self._store_v_seq:
                voltages.append(self.v.clone())  # The next step may change it in place.
        if voltages:
            self._keep_v_seq(torch.stack(voltages))
        return torch.stack(spikes)

    @property
    def supported_backends(self) -> tuple[str, ...]:
        """The values that `backend` takes."""
        return BACKENDS

    @property
    def backend(self) -> str:
        """The backend asked for. Only `snncore.use_backend` and `SNN_BACKEND` choose what runs."""
        return self._backend

    @backend.setter
    def backend(self, backend: str) -> None:
        self._backend = one_of("backend", backend, (*BACKENDS, *self.supported_backends))

    @property
    def store_v_seq(self) -> bool:
        """Whether each sequence writes `v_seq` as it runs."""
        return self._store_v_seq

    @store_v_seq.setter
    def store_v_seq(self, store_v_seq: bool) -> None:
        self._store_v_seq = store_v_seq
        if store_v_seq and "v_seq" not in self._memories and "v_seq" not in vars(self):
            self.register_memory("v_seq", None)

    def extra_repr(self) -> str:
        shown = ("v_threshold", "v_reset", "detach_reset", "step_mode", "backend", *self._shown)
        return ", ".join(f"{name}={getattr(self, name)}" for name in shown)

    _shown: ClassVar[tuple[str, ...]] = ()


def as_rest(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else float(value or 0)


def per_neuron(state: Any, x: Tensor) -> Any:
    return torch.full_like(x, state) if isinstance(state, (int, float)) else state


def one_of(name: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {sorted(set(allowed))}, but got {value!r:.80}")
    return value
