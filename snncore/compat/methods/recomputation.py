"""Refuses to run again, under checkpointing, from another state than the first pass had.

Checkpointing repeats a region of code during backward, and does not restore a module's state. The
repeat is right if the region itself sets the state, or if it starts from rest both times.
"""

import collections
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.errors import SnnError
from snncore.memory import saved
from snncore.runtime.call_cache import PLAIN_TYPES

_MAX_SUMS = 1024


def current_region() -> object:
    """Identifies the checkpointed region. Returns None if this code will not be repeated."""
    if _torch.in_backward():
        return _torch.backward_step()
    if _torch.FUSION.missing:  # torch cannot say, so each call counts as a region.
        return object()
    # One form has its own hooks. The other runs in an autograd.Function, where tangents are off.
    hook = saved.foreign_hook()
    is_inside = not (_torch.tangents_enabled() or torch.is_inference_mode_enabled())
    if hook is None and not is_inside:
        return None
    try:
        return hook and weakref.ref(hook), is_inside and _torch.forward_position()
    except TypeError:
        return object()


class Regions:
    """What one module's states were, on entering the regions that it has run in."""

    def __init__(self) -> None:
        self._region: object = None
        self._own: set[str] = set()  # The states that the current region has set.
        self._read: dict[str, Any] = {}  # What its own code found in a state before setting it.
        self._entered_with: dict[str, Any] = {}  # Each state's number, or Tensor if that varied.
        # The memory and the sum of each tensor that a first pass gave an unwatched state.
        self._storages = weakref.WeakSet[torch.UntypedStorage]()
        self._sums = collections.defaultdict[str, Any](lambda: collections.deque(maxlen=_MAX_SUMS))

    def _enter(self, region: object) -> None:
        if region != self._region:
            self._region, self._own, self._read = region, set(), {}

    def note_read(self, name: str, start: object, region: object) -> None:
        self._enter(region)
        if name not in self._own:
            self._read.setdefault(name, start)

    def note_assignment(
        self, names: Iterable[str], value: object, unwatched: Tensor | None, region: object
    ) -> None:
        """Records that the region sets those states, unless from their old values.

        After a read, a tensor may be made from the old state, as in `v = v.detach()`.
        """
        self._enter(region)
        for name in {*names} - self._own:
            if isinstance(value, Tensor) and unwatched is not None:
                if self._is_as_in_first_pass(name, value, unwatched):
                    self._own.add(name)
            elif name not in self._read or not isinstance(value, Tensor):
                self._own.add(name)
            elif self._read[name] != 0 and _is_zero(value):  # Such as `zeros_like(v)`.
                self._read[name] = 0.0

    def _is_as_in_first_pass(self, name: str, value: Tensor, old: Tensor) -> bool:
        """Judges by the value, for a state whose reads we cannot see. A first pass records it."""
        if type(value) not in PLAIN_TYPES or _torch.is_transformed() or cannot_wait(value):
            return True
        if _torch.in_backward() and value.untyped_storage() in self._storages:
            return True
        with _torch.no_dispatch_modes():
            total = value.detach().sum(dtype=torch.float32).nan_to_num()
            if not _torch.in_backward():
                self._storages.add(value.untyped_storage())
                self._sums[name].append(total)
                return True
            sums = [each for each in self._sums[name] if each.device == total.device]
            same = torch.stack(sums or [total + torch.nan]) == total
            # After a reset between the passes, zeros may just be the old state handed on.
            return bool(same.all() if total == 0 and _is_zero(old) else same.any())

    def check_call(self, module: Any, starts: dict[str, Any], region: object) -> None:
        """Raises if a second pass may start elsewhere than the first.

        `starts` has each state that the call reads: its number, or else its class.
        """
        self._enter(region)
        for name in starts.keys() - self._own:
            start = self._read.get(name, starts[name])
            is_as_before = self._entered_with.get(name, start) == start
            if not _torch.in_backward():
                self._entered_with[name] = start if is_as_before else Tensor
            elif start is Tensor or not is_as_before:
                raise SnnError(
                    f"torch.utils.checkpoint runs this {type(module).__name__} again in backward, "
                    f"but its {name} may no longer be what the first pass started from. Reset the "
                    "neuron at the start of the checkpointed function, or give that function the "
                    "state as an argument and assign it there."
                )
        self._own.update(starts)


def _is_zero(state: Tensor) -> bool:
    return cannot_wait(state) or not (state.requires_grad or state.any())


def cannot_wait(state: Tensor) -> bool:
    """Whether its value is out of reach, as in a CUDA graph. The run before the capture read it."""
    return state.is_meta or (state.is_cuda and torch.cuda.is_current_stream_capturing())
