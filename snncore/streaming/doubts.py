"""Finds the calls that may treat a later step otherwise than any step of the example."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.compiler import functions
from snncore.compiler.passes.stretches.time_axes import expanded_index

_NUMBERING = functions.named("arange", "linspace", "logspace", "eye")
_SCALING = functions.named("mul", "div", "truediv", "mul_", "div_", "imul", "itruediv")
_NO_END = torch.iinfo(torch.int32).max  # Traced code writes `x[1:]` with such a bound.


class Doubt(NamedTuple):
    """A longer example settles it, or else raises it again."""

    text: str
    steps: int = 0  # How long that example must be.


def doubt_of(
    function: Any, args: Any, result: Any, steps: int, *, is_constant: bool
) -> Doubt | None:
    """The arguments and the result are those for an example of that many steps."""
    if function in _NUMBERING and steps in result.shape:
        return Doubt("makes another constant for each step. Pass that in x.")
    if function in _SCALING and any(type(n) in (int, float) and n == steps for n in args):
        return Doubt("depends on T, which a stream never knows. Apply that to its outputs.")
    if function not in (operator.getitem, operator.setitem) or not isinstance(args[0], Tensor):
        return None
    parts = [part for part in expanded_index(args[1], args[0].dim()) or () if part is not None]
    for part, size in zip(parts, args[0].shape, strict=False):
        bounds = [abs(n) for n in (part.start, part.stop) if n] if type(part) is slice else []
        if size == steps and steps < (bound := max(bounds, default=0)) < _NO_END:
            return Doubt("reaches past the example's end.", bound + 2)
        if is_constant and bounds and part.stop == steps < size and not part.start:
            return Doubt("takes a constant for each step. Pass that in x.")
    return None
