"""Notices that a step drew a random number while it was traced, and takes the draw back."""

import functools
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snncore import _torch
from snncore.program.symbol import Symbol

_State = tuple[Callable[[], Any], Callable[[Any], Any]]


def _state_of(generator: Any) -> _State | None:
    """The functions that get and set a generator's state, or None for any other value."""
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return generator.getstate, generator.setstate
    if isinstance(generator, torch.Generator):
        return (lambda: generator.get_state().numpy()), (
            lambda state: generator.set_state(torch.from_numpy(state))
        )
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(generator, numpy.RandomState):
            return generator.get_state, generator.set_state
        if isinstance(generator, numpy.Generator):
            bits = generator.bit_generator
            return (lambda: bits.state), functools.partial(setattr, bits, "state")
    return None


@functools.cache
def _is_seeded(name: str) -> bool:
    """Whether torch's operation of that name draws."""
    op = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(op, overload) for overload in getattr(op, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


class Draws(TorchFunctionMode):
    """Notices draws, only from generators that the step can reach, since other threads draw too."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[_State, Any]] = {}
        self._torch_drew = False

    def watch(self, generator: object) -> bool:
        """Remembers a generator's state. Returns False for any other value."""
        state = _state_of(generator)
        if state and id(generator) not in self._before:
            with _torch.no_dispatch_modes():  # A generator's state must not become a fake tensor.
                self._before[id(generator)] = state, state[0]()
        return state is not None

    def watch_shared_generators(self) -> None:
        self.watch(random.random.__self__)  # type: ignore[attr-defined]
        if numpy := sys.modules.get("numpy.random"):
            self.watch(numpy.rand.__self__)

    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A draw on a symbol is part of the trace.
        if _is_seeded(getattr(func, "__name__", "__")) and Symbol not in types:
            self._torch_drew = self.watch(torch.default_generator)
        return func(*args, **(kwargs or {}))

    def undo(self) -> bool:
        """Puts each generator back, and says whether one was drawn from."""
        drew = self._torch_drew
        with _torch.no_dispatch_modes():
            for (get_state, set_state), before in self._before.values():
                if pickle.dumps(get_state()) != pickle.dumps(before):
                    set_state(before)
                    drew = True
        return drew
