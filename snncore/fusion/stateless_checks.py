"""Refuses the models for which a reset before each call would change the result."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from snncore import _torch
from snncore.errors import SnnError
from snncore.nn.layer import takes_one_step
from snncore.nn.neuron import Neuron
from snncore.nn.resetting import reset_of
from snncore.runtime.fx import has_proxy

_T = TypeVar("_T")
_Stamps = dict[str, tuple[int, int]]  # Each tensor's identity and version, by its name.


class SingleSteps:
    """Finds a time loop that is outside the model, whose neurons would forget at every step."""

    def __init__(self) -> None:
        self._counted: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def needs_count(self, modules: Sequence[nn.Module]) -> bool:
        if all(each in self._counted for each in filter(_may_take_one_step, modules)):
            return False
        return not any(getattr(each, "step_mode", None) == "m" for each in modules)

    def counted(self, modules: Sequence[nn.Module], call: Callable[[], _T]) -> _T:
        """Runs the uncompiled call, and raises if no layer has taken a second step in it."""
        steps = _Steps()
        with contextlib.ExitStack() as hooks:
            for module in filter(reset_of, modules):
                hooks.enter_context(module.register_forward_pre_hook(steps.add, with_kwargs=True))
            outputs = call()
        if steps.remembering and max(steps.counts.values()) == 1:
            raise SnnError(
                f"this {type(steps.remembering[0]).__name__} takes one time step in a call of the "
                "model, and stateless=True would reset it before the next. Compile with "
                "stateless=False and call snncore.reset(model) between sequences, or move the "
                "loop over time into forward."
            )
        self._counted.update(filter(_may_take_one_step, modules))
        return outputs


class _Steps:
    def __init__(self) -> None:
        self.counts: collections.Counter[nn.Module] = collections.Counter()
        self.remembering: list[nn.Module] = []  # The layers that took a step from a hidden state.

    def add(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        x, *others = (*args, *kwargs.values())
        if not isinstance(x, Tensor) or has_proxy(args):
            return
        axis = int(getattr(module, "batch_first", False))
        self.counts[module] += 1 if takes_one_step(module) or x.dim() <= axis else x.shape[axis]
        is_given_state = hasattr(module, "reset_mem") and any(each is not None for each in others)
        if _may_take_one_step(module) and not is_given_state:
            self.remembering.append(module)


def _may_take_one_step(module: nn.Module) -> bool:
    if isinstance(module, Neuron):
        return module.stateful
    return reset_of(module) is not None and takes_one_step(module)


class OwnResets:
    """Finds a state that only a module's own `reset()` clears, and that nobody has cleared.

    We cannot call such a method, since it may as well clear weights or a metric.
    """

    def __init__(self) -> None:
        self._left: weakref.WeakKeyDictionary[nn.Module, _Stamps] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def checking(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """For one call of the model."""
        classes: Any = tuple(map(type, modules))
        own = [modules[place] for place in _with_own_reset(classes)]
        before = {module: _stamps(module) for module in own if not reset_of(module)}
        for module, stamps in before.items():
            if (left := self._left.get(module)) and left.items() <= stamps.items():
                raise SnnError(
                    f"this {type(module).__name__} still holds the {next(iter(left))} of the last "
                    "call, and stateless=True does not call a reset() of your own. Call it, or "
                    "reset_net, between calls. If it should go on, compile with stateless=False."
                )
        yield
        for module, stamps in before.items():
            self._left[module] = dict(_stamps(module).items() - stamps.items())


@functools.lru_cache(maxsize=16)
def _with_own_reset(classes: Sequence[Any]) -> list[int]:
    """The places of the classes that have a `reset`, unless a `forward` of the user's calls one."""
    for cls in classes:
        names = getattr(getattr(cls.forward, "__code__", None), "co_names", ())
        if not cls.forward.__module__.startswith("snn") and {"reset", "reset_net"} & {*names}:
            return []
    return [place for place, cls in enumerate(classes) if callable(getattr(cls, "reset", None))]


def _stamps(module: nn.Module) -> _Stamps:
    values = vars(module) | _torch.own_buffers(module)
    return {
        name: (id(value), _torch.known_version(value))
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
