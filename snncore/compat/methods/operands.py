"""Gathers what a traced module's kernel takes, and gives the module the states that it ends in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.compat.methods.module import TracedModule
from snncore.runtime.call import Call
from snncore.runtime.checks import check_input, fits
from snncore.runtime.values import Value, as_operand


def as_real(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        check_input(x)
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())


def on_device_of(x: Tensor, tensor: Tensor) -> Tensor:
    """Moves a 0-d CPU tensor to the device of `x`. torch can mix the two, but a kernel cannot."""
    is_scalar = tensor.is_cpu and not x.is_cpu and not tensor.dim()
    return tensor.to(x.device, non_blocking=True) if is_scalar else tensor


def starts_of(
    module: TracedModule, states: Sequence[str], read: Sequence[str], x: Tensor
) -> list[Value]:
    starts: list[Value] = []
    for name in states:
        start = module._start(name, x) if name in read else None
        if type(start) is not float:
            start = 0.0 if start is None else as_operand(name, start)
        starts.append(start if isinstance(start, float) else on_device_of(x, start))
    return starts


def assign_states(
    module: TracedModule, finals: dict[str, Any], detached: Sequence[tuple[str, Sequence[str]]]
) -> None:
    """Assigns the final states, and detaches those that the step did, which a kernel does not."""
    for name, sources in () if _torch.is_transformed() else detached:  # A transform gets the loop.
        if not any(getattr(module._lookup(path), "requires_grad", False) for path in sources):
            finals[name] = finals[name].detach()
    for name, final in finals.items():
        setattr(module, name, final)


def widening_parameter(call: Call) -> str | None:
    """Says which parameter would make the output larger than the input, which only a loop can do.

    It raises for a carried state that does not fit.
    """
    names, ((x,), _, starts, params) = call.step.names, call.operands
    check_input(x)
    for name, start in zip(names.states, starts, strict=True):
        if isinstance(start, Tensor) and not fits(start, x):
            raise ValueError(
                f"this neuron carries {name} with the shape {list(start.shape)} on {start.device}, "
                f"but one time step of x is {list(x.shape[1:])} on {x.device}. Call "
                "functional.reset_net(model) or snncore.reset(model) between sequences."
            )
    for path, param in zip(names.params, params, strict=True):
        if isinstance(param, Tensor) and param.device == x.device and not fits(param, x):
            return (
                f"{path} has the shape {list(param.shape)}, which does not broadcast to one time "
                f"step of the input, {list(x.shape[1:])}."
            )
    return None
