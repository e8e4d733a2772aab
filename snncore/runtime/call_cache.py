"""Remembers how each kind of call of a program runs.

Checking a call, choosing its backend and writing its launch take far longer than the launch. Their
outcome depends only on what the key holds. Numbers are no part of it, so a new one costs nothing.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from snncore._torch import (
    dispatch_mode_count,
    in_forward_mode,
    in_functorch_transform,
    is_tracing,
)
from snncore.backends.layout import geometry
from snncore.backends.selection import ambient_preference
from snncore.memory.origin import tracking
from snncore.program.program import Program
from snncore.runtime.call import Call

_T = TypeVar("_T")
# Each entry is a few small functions. The compiled code behind it stays with the plan.
_MAX_ENTRIES = 1024
# Fake tensors and other subclasses may have no memory to hand to a kernel.
PLAIN_TYPES = frozenset((Tensor, nn.Parameter))


def describe(call: Call) -> tuple[Hashable, list[Tensor], list[float]] | None:
    """The call's key, and its operands as `split` gives them. None if it must not be cached."""
    _, (inputs, lengths, states, params), options, norm = call
    if (is_tracing() or dispatch_mode_count()) and not options.inside_op:
        return None
    tensors, numbers = [], []
    value: Any
    key: list[Hashable] = [
        options,
        norm and norm.key,
        len(inputs),
        ambient_preference(),
        torch.is_grad_enabled(),
        in_forward_mode(),
        in_functorch_transform(),
        tracking(),
    ]
    for value in (*inputs, *states, *params) if lengths is None else call.operands.flat():
        if type(value) is float:
            numbers.append(value)
            key.append(None)
        elif type(value) in PLAIN_TYPES:
            tensors.append(value)
            try:
                key += (value.device, value.requires_grad, geometry(value))
            except RuntimeError:  # A sparse tensor has no strides, and one under vmap no memory.
                return None
        else:
            return None
    return tuple(key), tensors, numbers


def remember(program: Program, key: Hashable, entry: _T) -> _T:
    if len(program.call_cache) >= _MAX_ENTRIES:
        program.call_cache.clear()
    program.call_cache[key] = entry
    return entry
