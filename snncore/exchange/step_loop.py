"""The plain loop that `over_time(step)` stands for, as a module to export."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from snncore import _torch

OVER_TIME_MODULE = "snncore.compiler.over_time"  # By name, since the compiler lies above us.


def is_over_time(model: object) -> bool:
    return type(model).__module__ == OVER_TIME_MODULE


class StepLoop(nn.Module):
    """Holds the modules that the step names, so that an export finds and restores their states."""

    _step: Any

    def __init__(self, run: Any, passes_state: bool) -> None:
        super().__init__()
        self._axis, self._passes_state = int(run.batch_first), passes_state
        vars(self)["_step"] = run.step
        for name, module in _modules_of(run.step).items():
            self.add_module(f"{name}_" if hasattr(self, name) else name, module)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs, state = [], None
        for parts in zip(*(x.unbind(self._axis) for x in inputs), strict=True):
            x_t = parts[0] if len(parts) == 1 else parts
            output, state = (
                self._step(x_t, state) if self._passes_state else (self._step(x_t), None)
            )
            outputs.append(_torch.tree_leaves(output))
        return [torch.stack(series, self._axis) for series in zip(*outputs, strict=True)]


def _modules_of(step: Any) -> dict[str, nn.Module]:
    named = {"step": getattr(step, "__self__", step)}
    if inspect.isfunction(step):
        found = inspect.getclosurevars(step)
        named = {**found.globals, **found.nonlocals}
    return {name: each for name, each in named.items() if isinstance(each, nn.Module)}
