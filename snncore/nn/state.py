"""Where a neuron's states start, and what a stateful one carries from call to call."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from snncore import _torch
from snncore.errors import SnnError
from snncore.frontend.signature import check_names
from snncore.nn.layer import check_mask, dropped_state, reset_samples
from snncore.nn.parameters import ParameterOwner
from snncore.runtime.values import Value, as_operand, check_value

INITIAL_PREFIX = "initial_"


class StateOwner(ParameterOwner):
    # A number, a parameter's name, or None for a tensor that is stored under INITIAL_PREFIX.
    _initial: dict[str, float | str | None]
    _carried: dict[str, Tensor]
    # The samples that the next call starts from rest. As after a full reset, that call reads the
    # initial state, which an optimizer may have moved by then.
    _pending_reset: Tensor | None = None
    # Shared with DataParallel's replicas. It is set while the last state ended with one of them.
    _ended_in_replica: threading.Event | None = None
    _has_lost_state = _has_dropped_state = False

    @property
    def carried_state(self) -> Mapping[str, Tensor]:
        """Copies of the states that the next call starts from. It is empty after `reset()`."""
        return MappingProxyType({n: v.clone() for n, v in self._carried_after_reset().items()})

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget the carried state, so that the next call starts from `initial`.

        With a bool `mask` of the shape `[batch]`, only the samples where it is true do.
        """
        if mask is None:
            self._carry(())
            object.__setattr__(self, "_has_dropped_state", False)
            if self._ended_in_replica is not None:
                self._ended_in_replica.clear()
                self._has_lost_state = False
            return
        self._check_mask(mask)
        for state in list(self._carried.values())[:1]:
            flags, earlier = mask.to(state.device, copy=True), self._pending_reset
            self._pending_reset = flags if earlier is None else flags | earlier

    def detach(self) -> None:
        """Keep the carried state, but let no gradient flow back into earlier calls."""
        self._carried = {name: value.detach() for name, value in self._carried.items()}

    def _forget(self) -> None:
        self.reset()

    def _drop_state(self) -> None:
        if self._carried:
            self._carry(())
            object.__setattr__(self, "_has_dropped_state", True)

    def _prepare_masked_reset(self, mask: Tensor) -> Callable[[], None]:
        self._check_mask(mask)
        if not inspect.signature(self.reset).parameters:
            raise TypeError(
                f"{type(self).__name__} has its own reset(), which takes no mask. Give it the "
                "argument mask=None, and pass that on to super().reset."
            )
        return functools.partial(self.reset, mask)

    def _check_mask(self, mask: Tensor) -> None:
        check_mask(mask, next(iter(self._carried.values()), None))

    def _carry(self, states: Sequence[Tensor]) -> None:
        # Past `__setattr__`, which would take longer than the launch.
        pairs = zip(self._initial, states)  # noqa: B905 - torch 2.8 cannot compile `strict=False`.
        object.__setattr__(self, "_carried", dict(pairs))
        if self._pending_reset is not None:
            self._pending_reset = None

    def _replicate_for_data_parallel(self) -> Any:
        ended = self._ended_in_replica = self._ended_in_replica or threading.Event()
        replica = nn.Module._replicate_for_data_parallel(self)
        replica._has_lost_state = ended.is_set()
        return replica

    def _note_parallel_call(self, ended: threading.Event) -> None:
        is_replica = _torch.is_replica(self)
        if self._has_lost_state if is_replica else ended.is_set():
            raise SnnError(
                "DataParallel dropped the state that this neuron's last call ended in. Reset the "
                "model between calls, or use DistributedDataParallel to carry it."
            )
        (ended.set if is_replica else ended.clear)()

    def _leave_inference_mode(self) -> None:
        """Copies what was stored under `torch.inference_mode`, which autograd could not save."""
        for state in self._carried.values():
            if state.is_inference():
                self._carried = {name: value.clone() for name, value in self._carried.items()}
            break
        if self._pending_reset is not None and self._pending_reset.is_inference():
            self._pending_reset = self._pending_reset.clone()

    def _carried_after_reset(self) -> dict[str, Tensor]:
        if self._has_dropped_state:
            raise dropped_state()
        if (mask := self._pending_reset) is None:
            return self._carried
        rest = self._initial_state()  # A recurrent layer's feedback is not in it, and rests at 0.
        return {
            name: reset_samples(state, mask, rest.get(name, 0.0))
            for name, state in self._carried.items()
        }

    def _set_initial(self, name: str, start: Value | str) -> None:
        if isinstance(start, str):
            check_names(f"initial[{name!r}]", [start], "parameters", self._param_names)
            self._initial[name] = start
            return
        check_value(f"initial[{name!r}]", start)
        self._initial[name] = None if isinstance(start, Tensor) else float(start)
        if isinstance(start, nn.Parameter):
            self.register_parameter(INITIAL_PREFIX + name, start)
        elif isinstance(start, Tensor):
            self.register_buffer(INITIAL_PREFIX + name, start)

    def _load_from_state_dict(self, saved: Mapping[str, Any], prefix: str, *others: Any) -> None:
        for name, start in self._initial.items():
            found = saved.get(prefix + INITIAL_PREFIX + name)
            if start is not None and isinstance(found, Tensor):
                self._set_initial(name, self._own_copy(found))
        super()._load_from_state_dict(saved, prefix, *others)

    def _initial_source(self, name: str) -> float | str:
        """The number that a state starts from, or the attribute that holds its start."""
        start = self._initial[name]
        return INITIAL_PREFIX + name if start is None else start

    def _initial_state(self) -> dict[str, Value]:
        state = {}
        for name in self._initial:
            start: Any = self._initial_source(name)
            start = self._read_value(start) if isinstance(start, str) else start
            # A parameter that is None, as for a soft reset, gives 0.
            state[name] = 0.0 if start is None else as_operand(f"initial[{name!r}]", start)
        return state
