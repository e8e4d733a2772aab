"""What a stateful layer carries from call to call."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from snncore import _torch
from snncore._torch import in_backward, is_tracing
from snncore.errors import SnnError
from snncore.nn.layer import Resettable, check_mask, detached, dropped_state, reset_samples
from snncore.runtime.fx import has_proxy
from snncore.runtime.onnx import is_exporting_onnx, is_retrying_onnx
from snncore.runtime.op_call import is_exporting
from snncore.runtime.values import Value

NOT_PICKLED = (
    "_carried",
    "_pending_reset",
    "_ended_in_replica",
    "_has_lost_state",
    "_has_dropped_state",
)


class Carrier(Resettable):
    stateful: bool
    batch_first: bool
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
        """Forget the carried state, so that the next call starts from rest.

        With a bool `mask` of the shape `[batch]`, only the samples where it is true do.
        """
        if mask is None:
            self._carry_named({})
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
            self._carry_named({})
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

    def _carry_named(self, states: dict[str, Tensor]) -> None:
        # Past `__setattr__`, which would take longer than the launch.
        object.__setattr__(self, "_carried", states)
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
                "DataParallel dropped the state that this layer's last call ended in. Reset the "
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
        rest = self._initial_state()  # A history or a recurrent layer's feedback rests at 0.
        return {
            name: reset_samples(state, mask, rest.get(name, 0.0))
            for name, state in self._carried.items()
        }

    def _initial_state(self) -> dict[str, Value]:
        """The states that do not rest at 0, or may not."""
        return {}

    def _check_inputs(self, inputs: Sequence[Tensor]) -> None:
        """Checks the inputs of `forward_step`."""
        raise NotImplementedError

    def _with_carried(self, given: Mapping[str, Value]) -> Mapping[str, Value]:
        if not is_compiling():
            if in_backward():
                raise _cannot_follow("torch.utils.checkpoint")
            if is_tracing() and is_exporting_onnx():
                raise _cannot_follow("torch.onnx.export")
            if self._carried and torch.is_grad_enabled():
                self._leave_inference_mode()
            if self._ended_in_replica is not None:
                self._note_parallel_call(self._ended_in_replica)
        elif is_exporting() or is_retrying_onnx():
            raise _cannot_follow("torch.export")
        carried = self._carried_after_reset()
        return {**carried, **given} if given else carried


def for_pickle(carrier: Carrier, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes, with the state that the next call would start from, and not its graph."""
    kept = {name: value for name, value in attributes.items() if name not in NOT_PICKLED}
    return kept | {"_carried": detached(carrier._carried_after_reset())}


def take_one_step(
    layer: Callable[..., Tensor], carrier: Carrier, inputs: Sequence[Tensor]
) -> Tensor:
    """`forward_step` of a layer that is `carrier`, or holds it."""
    if not carrier.stateful:
        raise SnnError(
            "forward_step goes on from the state of the last step, but this layer carries "
            "none. Build it with stateful=True, and call snncore.reset(model) between "
            "sequences."
        )
    time_axis = int(carrier.batch_first)
    if not has_proxy(inputs):
        carrier._check_inputs(inputs)
        if inputs[0].dim() < time_axis:
            raise ValueError("with batch_first, one step of x must be [batch, ...], but got []")
    spikes: Tensor = layer(*[x.unsqueeze(time_axis) for x in inputs])
    return spikes.squeeze(time_axis)


def _cannot_follow(tool: str) -> SnnError:
    return SnnError(
        f"{tool} cannot follow the state that a stateful layer carries. Use stateful=False, and "
        "pass a neuron's state in and out through scan(), or a filter its whole input."
    )
