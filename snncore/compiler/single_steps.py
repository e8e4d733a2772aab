"""Refuses a stateless model whose time loop is outside it, and which would forget at each step."""

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, TypeVar

from torch import Tensor, nn

from snncore.errors import SnnError
from snncore.nn.layer import takes_one_step
from snncore.nn.neuron import Neuron
from snncore.nn.resetting import reset_of
from snncore.runtime.fx import has_proxy

_T = TypeVar("_T")


class SingleSteps:
    def __init__(self) -> None:
        self._counted: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def needs_count(self, modules: Sequence[nn.Module], stateful: Sequence[nn.Module]) -> bool:
        """`stateful` has those of the modules that may carry a state."""
        if stateful and getattr(stateful[0], "step_mode", None) == "m":
            return False
        if all(each in self._counted for each in filter(_may_take_one_step, stateful)):
            return False
        return not any(getattr(each, "step_mode", None) == "m" for each in modules)

    def counted(self, modules: Sequence[nn.Module], call: Callable[[], _T]) -> _T:
        """Runs the uncompiled call, and raises if no layer has taken a second step in it."""
        outputs, layer = count_steps(modules, call)
        if layer is not None:
            raise SnnError(
                f"this {type(layer).__name__} takes one time step in a call of the "
                "model, and stateless=True would reset it before the next. Compile with "
                "stateless=False and call snncore.reset(model) between sequences, or move the "
                "loop over time into forward. If it is there, make the first call with T above 1."
            )
        self._counted.update(filter(_may_take_one_step, modules))
        return outputs


def count_steps(
    modules: Sequence[nn.Module], call: Callable[[], _T]
) -> tuple[_T, nn.Module | None]:
    """Runs the uncompiled call. If no layer takes a second step, it names one that has a state."""
    steps = _Steps()
    with contextlib.ExitStack() as hooks:
        for module in filter(reset_of, modules):
            hooks.enter_context(module.register_forward_pre_hook(steps.add, with_kwargs=True))
        outputs = call()
    is_single = steps.remembering and max(steps.counts.values()) == 1
    return outputs, steps.remembering[0] if is_single else None


class _Steps:
    def __init__(self) -> None:
        # By call site, since a layer that a block uses twice takes no second step.
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self.remembering: list[nn.Module] = []  # The layers that took a step from a hidden state.

    def add(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        x, *others = (*args, *kwargs.values())
        if not isinstance(x, Tensor) or has_proxy(args):
            return
        axis = int(getattr(module, "batch_first", False))
        steps = 1 if takes_one_step(module) or x.dim() <= axis else x.shape[axis]
        self.counts[tuple(call_site())] += steps
        is_given_state = hasattr(module, "reset_mem") and any(each is not None for each in others)
        if _may_take_one_step(module) and not is_given_state:
            self.remembering.append(module)


def call_site() -> Iterator[Hashable]:
    """The call that each frame is at, and the module that it calls, if any."""
    frame: Any = sys._getframe()
    while frame:
        is_call = frame.f_globals is vars(nn.modules.module)
        yield _position(frame.f_code, frame.f_lasti), is_call and id(frame.f_locals.get("self"))
        frame = frame.f_back


@functools.lru_cache(maxsize=1024)
def _position(code: CodeType, offset: int) -> Hashable:
    """An instruction's place in the source. Its offset can move as Python optimizes the code."""
    return code, [*code.co_positions()][offset // 2]


def _may_take_one_step(module: nn.Module) -> bool:
    if isinstance(module, Neuron):
        return module.stateful
    return reset_of(module) is not None and takes_one_step(module)
