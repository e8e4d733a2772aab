"""A module with named memories, which it carries from call to call until `reset()`."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, nn

from snncore import _torch
from snncore.compat.methods.lazy_state import DROPPED, LazyState
from snncore.compat.methods.module import TracedModule, may_export
from snncore.errors import SnnError, check_format
from snncore.nn.layer import cannot_mask, detached
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Symbol
from snncore.runtime.onnx import refuse_carried_states
from snncore.runtime.spike import Surrogate

_PICKLE_KEY, _LOST_KEY, _PICKLE_VERSION = "_snncore_version", "_snncore_was_running", 1
SETTINGS = ("v_threshold", "v_reset")  # Memories in 0.0.0.0.12, though they are only settings.


class MemoryModule(TracedModule):
    """Holds memories in two dictionaries named as SpikingJelly's, so a companion shares them.

    In a companion, `super()` is SpikingJelly's class, whose own versions must not run.
    """

    _memories_rv: dict[str, Any]

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(_memories={}, _memories_rv={})

    def register_memory(self, name: str, value: Any) -> None:
        """Add a state, which starts at `value` and goes back to it on `reset()`."""
        if hasattr(self, name):
            raise ValueError(f"{type(self).__name__} already has {name!r}. Choose another name.")
        self._memories[name] = value
        self.set_reset_value(name, value)

    def set_reset_value(self, name: str, value: Any) -> None:
        """Set what `reset()` gives that memory."""
        self._memories_rv[name] = copy.deepcopy(value)
        if name in SETTINGS and name in vars(self):
            self._memories[name] = vars(self).pop(name)

    def reset(self) -> None:
        """Put every memory back to its reset value."""
        memories, rests = self._memories, self._memories_rv
        for name in memories:
            rest = rests[name]
            memories[name] = rest if rest is None or type(rest) is float else copy.deepcopy(rest)
        self._note_assignment(memories)

    def detach(self) -> None:
        """Keep every memory, but let no gradient flow back into earlier calls."""
        for name, value in self._memories.items():
            if isinstance(value, (Tensor, LazyState)) and not isinstance(value, nn.Parameter):
                self._memories[name] = value.detach()

    def named_memories(self) -> Iterator[tuple[str, Any]]:
        """Yield each memory's name and value."""
        return ((name, getattr(self, name)) for name in self._memories)

    def memories(self) -> Iterator[Any]:
        """Yield each memory's value."""
        return (value for _, value in self.named_memories())

    def _forget(self) -> None:
        self.reset()

    def _drop_state(self) -> None:
        is_stored = getattr(self, "_store_v_seq", False)
        for name, value in list(self._memories.items()):
            is_kept = name in SETTINGS or (name == "v_seq" and is_stored)
            if isinstance(value, (Tensor, LazyState)) and not is_kept:
                self._memories[name] = DROPPED

    def _rest_states(self) -> dict[str, Any]:
        if not type(self).reset.__module__.startswith("snncore."):
            raise cannot_mask(self, "it has its own reset()")
        trace = self._current_trace()
        if trace.failure:
            raise cannot_mask(self, "it runs as a Python loop, and its states are unknown")
        return {name: self._memories_rv[name] for name in trace.states if name in self._memories}

    def __getattr__(self, name: str) -> Any:
        memories = self._memories
        return self._read(memories, name) if name in memories else nn.Module.__getattr__(self, name)

    def _read(self, memories: dict[str, Any], name: str) -> Any:
        if name in self._usual_states and may_export():  # A subclass may never reach our kernels.
            refuse_carried_states(self._owner, (name,))
        if type(memories[name]) is LazyState:
            memories[name] = memories[name].read()
        self._note_read(name, memories[name])
        return memories[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Symbol):
            raise UntraceableError("it reaches its module by another way than `self`.")
        if name in (memories := self._memories):
            memories[name] = value
        else:
            if isinstance(value, Surrogate):  # It is not a module, but may replace one.
                _torch.own_children(self).pop(name, None)
            self._set_attribute(name, value)
        self._note_assignment((name,), value)

    def __delattr__(self, name: str) -> None:
        if name in self._memories:
            del self._memories[name], self._memories_rv[name]
        else:
            nn.Module.__delattr__(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for values in (self._memories, self._memories_rv):
            values.update({k: fn(v) for k, v in values.items() if isinstance(v, Tensor)})
            values.update({k: v.then(fn) for k, v in values.items() if isinstance(v, LazyState)})
        nn.Module._apply(self, fn, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        memories = detached({name: self._memory_to_copy(name) for name in self._memories})
        tables = {"_memories": memories, "_memories_rv": dict(self._memories_rv)}
        return super().__getstate__() | tables | {_PICKLE_KEY: _PICKLE_VERSION}

    def _memory_to_copy(self, name: str) -> Any:
        memory = self._memories[name]
        if memory is DROPPED:
            return copy.deepcopy(self._memories_rv[name])
        try:
            return memory.read() if type(memory) is LazyState else memory
        except SnnError:
            if name != "v_seq":  # That one only records, and no later call starts from it.
                raise
            return None

    def __setstate__(self, state: dict[str, Any]) -> None:
        was_running = state.pop(_LOST_KEY, False)  # Files up to 0.5.0 have no running state.
        check_format("this neuron was saved", state.pop(_PICKLE_KEY, 1), _PICKLE_VERSION)
        super().__setstate__(state)
        if was_running and type(self).reset.__module__.partition(".")[0] != "snncore":
            self.reset()  # A subclass's reset may give other values.
