"""Gathers and checks what a traced module's kernel takes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from snncore.compat.methods.assumptions import lookup
from snncore.functional import Operands, sort_operands
from snncore.runtime.checks import check_input, fits
from snncore.runtime.values import Value, as_operand

if TYPE_CHECKING:
    from snncore.compat.methods.module import TracedModule


class Misfit(Exception):
    """A parameter would widen the output, which only a loop can follow."""


def as_real(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        check_input(x)
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())


def beside(x: Tensor, tensor: Tensor) -> Tensor:
    """torch lets a tensor with no dimensions stay on the CPU."""
    is_scalar = tensor.is_cpu and not x.is_cpu and not tensor.dim()
    return tensor.to(x.device, non_blocking=True) if is_scalar else tensor


def starts_of(
    module: "TracedModule", states: Sequence[str], read: Sequence[str], x: Tensor
) -> list[Value]:
    starts: list[Value] = []
    for name in states:
        start = module._start(name, x) if name in read else None
        if type(start) is not float:
            start = 0.0 if start is None else as_operand(name, start)
        starts.append(start if isinstance(start, float) else beside(x, start))
    return starts


def assign_states(
    module: "TracedModule", finals: dict[str, Any], aside: Sequence[tuple[str, Sequence[str]]]
) -> None:
    """A kernel's results all lead back to it, though the step may have detached one."""
    for name, sources in aside:
        if not any(getattr(lookup(module, path), "requires_grad", False) for path in sources):
            finals[name] = finals[name].detach()
    for name, final in finals.items():
        setattr(module, name, final)


def checked(
    states: Sequence[str],
    paths: Sequence[str],
    x: Tensor,
    starts: Sequence[Value],
    params: Sequence[Tensor],
    literals: Sequence[float],
) -> Operands:
    check_input(x)
    for name, start in zip(states, starts, strict=True):
        if isinstance(start, Tensor) and not fits(start, x):
            raise ValueError(
                f"this neuron carries {name} with the shape {list(start.shape)} on {start.device}, "
                f"but one time step of x is {list(x.shape[1:])} on {x.device}. Call "
                "functional.reset_net(model) or snncore.reset(model) between sequences."
            )
    for path, param in zip(paths, params, strict=True):
        if param.device == x.device and not fits(param, x):
            raise Misfit(
                f"{path} has the shape {list(param.shape)}, which does not broadcast to one time "
                f"step of the input, {list(x.shape[1:])}."
            )
    return sort_operands(x, [*starts, *params, *literals], lambda: [*states, *paths])
