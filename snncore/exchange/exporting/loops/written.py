"""Real tensors that a loop writes signals into, as by `spikes[t] = ...` or `v += x`."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.exchange.exporting.loops.loop import step_at
from snncore.exchange.exporting.signal import Signal

_QUERIES = ("__get__", "__len__", "size", "dim", "numel", "is_floating_point")


class Written(Tensor):
    """The class that such a tensor has until the trace ends. Each call on it goes to the tracer."""

    tracer: Any
    whole: Any  # What it holds, unless that is in `steps`.
    steps: dict[int, Any]
    axis: int | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _QUERIES:
            return super().__torch_function__(func, (cls,), args, kwargs)
        first = next(x for x in _torch.tree_leaves((args, kwargs)) if isinstance(x, Written))
        return first.tracer.create_proxy("call_function", func, args, kwargs or {})

    def read(self) -> Any:
        if self.steps:
            steps = [self.steps.get(t) for t in range(self.shape[self.axis or 0])]
            self.whole, self.steps = torch.stack(steps, self.axis or 0), {}  # type: ignore[arg-type]
        return self.whole

    def step(self, index: Any) -> Any:
        """What was written at that index, or None."""
        axis, t = step_at(index, self.dim()) or (-1, 0)
        return self.steps.get(t % self.shape[axis]) if self.steps and axis == self.axis else None

    def write(self, index: Any, value: Any) -> bool:
        """Returns whether the index is a mask or one step."""
        found = step_at(index, self.dim())
        if isinstance(index, Signal) and index.dtype == torch.bool:
            self.whole = self.read().masked_fill(index, value)
        elif found and self.axis in (None, found[0]) and not isinstance(self.whole, Signal):
            self.axis, t = found
            if self.whole.select(*found).shape != getattr(value, "shape", None):
                return False
            self.steps[t % self.shape[self.axis]] = value.to(self.dtype).clone()
        else:
            return False
        return True


def written(tensor: Any, tracer: Any, undo: contextlib.ExitStack) -> Written:
    if not isinstance(tensor, Written):
        state = {"tracer": tracer, "whole": tensor.clone(), "steps": {}, "axis": None}
        undo.callback(tensor.data.copy_, state["whole"])
        if tensor.is_floating_point():
            tensor.data.fill_(
                torch.nan
            )  # Its views do not follow, and must not pass for constants.
        undo.callback(setattr, tensor, "__class__", type(tensor))
        undo.callback(setattr, tensor, "__dict__", vars(tensor))
        tensor.__dict__, tensor.__class__ = state, Written
    return tensor  # type: ignore[no-any-return]
