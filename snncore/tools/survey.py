"""Watches one plain run of a model, to find its neurons, its norms and its loops over time."""

import collections
import contextlib
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from snncore import _torch
from snncore.compiler import functions
from snncore.compiler.findings import Finding, LoopPlace, users_place
from snncore.compiler.single_steps import call_site
from snncore.monitoring.attaching import is_neuron

_NORMS = (_torch.BatchNorm.__base__, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# How a neuron that is written by hand fires.
_THRESHOLDS = functions.named("gt", "ge", "__gt__", "__ge__", "heaviside")
_UNKNOWN_LOOP = (
    "only a `for` over a range or a tensor is lifted, outside any checkpoint or generator, and "
    "from torch 2.11 on. Write `for t in range(T)`"
)


class Survey(TorchFunctionMode):
    """A loop shows as a neuron or a threshold that runs again from the same chain of calls."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        super().__init__()
        self.norms: dict[str, nn.Module] = {}
        self._names, self._depth = names, 0
        self._inputs: dict[nn.Module, tuple[Any, ...]] = {}  # Of each neuron's first call.
        self._counts = collections.Counter[Hashable]()
        self._stacks: dict[Hashable, traceback.StackSummary] = {}
        self._neuron_stacks: dict[nn.Module, traceback.StackSummary] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _THRESHOLDS and not self._depth:
            self._count()
        return func(*args, **kwargs or {})

    def enter_neuron(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in self._inputs:
            self._inputs[module] = (*args, *kwargs.values())
            self._neuron_stacks[module] = traceback.extract_stack()
        self._depth += 1
        self._count()

    def leave_neuron(self, *_: object) -> None:
        self._depth -= 1

    def enter_norm(self, module: nn.Module, _: object) -> None:
        self.norms[self._names[module]] = module

    def _count(self) -> None:
        self._counts[site := tuple(call_site())] += 1
        if self._counts[site] == 2:
            self._stacks[site] = traceback.extract_stack()

    def neurons(self) -> list[tuple[str, nn.Module, tuple[Any, ...]]]:
        return [(self._names[module], module, given) for module, given in self._inputs.items()]

    def is_lifted(self, neuron: nn.Module, loops: Mapping[LoopPlace, str | None]) -> bool:
        stack = self._neuron_stacks[neuron]
        return any(place.is_around(stack) for place, refusal in loops.items() if not refusal)

    def loops(self, captured: Mapping[LoopPlace, str | None]) -> list[Finding]:
        """The loops over time that are not lifted. `captured` has the reasons that are known."""
        rows = []
        for site, stack in self._stacks.items():
            around = {place: why for place, why in captured.items() if place.is_around(stack)}
            if None in around.values():
                continue
            why: str | None = _UNKNOWN_LOOP
            name, source = users_place(stack)
            if around:  # The first is the outermost.
                (*_, name, source), why = next(iter(around.items()))
            text = f"`{source}` runs {self._counts[site]} times, a step at a time: {why}"
            rows.append(Finding("loop", name, False, text))
        return [*dict.fromkeys(rows)]


@contextlib.contextmanager
def surveying(model: nn.Module, is_layer: Callable[[nn.Module], bool]) -> Iterator[Survey]:
    """`is_layer` tells our own layers. Their parts get no hook, which would change their path."""
    survey = Survey({module: name for name, module in model.named_modules()})
    neurons = [module for module in model.modules() if is_layer(module) or is_neuron(module)]
    parts = {part for neuron in neurons for part in neuron.modules() if part is not neuron}
    with contextlib.ExitStack() as hooks:
        add = hooks.enter_context
        for module in model.modules():
            if module in neurons and module not in parts:
                add(module.register_forward_pre_hook(survey.enter_neuron, with_kwargs=True))
                add(module.register_forward_hook(survey.leave_neuron, always_call=True))
            elif isinstance(module, _NORMS):
                add(module.register_forward_pre_hook(survey.enter_norm))
        yield add(survey)
