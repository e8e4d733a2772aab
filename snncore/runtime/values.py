"""Checks on the numbers and tensors that users give as parameters and states."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import DTYPES

Value = float | Tensor


class Limit(NamedTuple):
    """The values that a parameter accepts. `holds` takes a number or a tensor."""

    wording: str
    holds: Callable[[Any], Any]
    differentiable: bool = True


POSITIVE = Limit("above 0", lambda value: value > 0)
ABOVE_ONE = Limit("above 1", lambda value: value > 1)
AT_LEAST_ONE = Limit("at least 1", lambda value: value >= 1)
ANY = Limit("any number", lambda value: value == value)


def is_number(value: object) -> bool:
    return isinstance(value, float) or (
        isinstance(value, numbers.Real) and not isinstance(value, bool)
    )


def without_numpy(value: Any) -> Any:
    """A NumPy scalar as a float, since it would tie pickles and torch.compile to NumPy."""
    return float(value) if is_number(value) and not isinstance(value, int) else value


def as_operand(name: str, value: Any) -> Value:
    """The checks that cost no wait for the GPU, so each call can make them."""
    if isinstance(value, Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise TypeError(
                f"{name} must be a real, dense tensor: got {value.dtype}, {value.layout}"
            )
        return value
    if not is_number(value):
        raise TypeError(f"{name} must be a number or a tensor, but got {value!r:.80}")
    if value != value:
        raise ValueError(f"{name} is NaN, but must be a number")
    return float(value)


def check_value(name: str, value: Any, limit: Limit = ANY) -> None:
    """All checks, for when a value is assigned."""
    value = as_operand(name, value)
    if isinstance(value, Tensor):
        if value.requires_grad and not limit.differentiable:
            raise no_gradient(name)
        if torch.compiler.is_compiling() or not _torch.has_values(value):
            return
        flat = value.detach().flatten()
        for wrong in flat[~limit.holds(flat)][:1].tolist():
            check_value(f"an element of {name}", wrong, limit)
    elif not limit.holds(value):
        raise ValueError(f"{name} must be {limit.wording}, but got {value}")


def no_gradient(name: str) -> ValueError:
    return ValueError(
        f"{name} has no gradient, but got a tensor with requires_grad=True. Pass a number or a "
        "detached tensor."
    )


def check_dense_floats(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor of floats, but got {tensor.dtype}, {tensor.layout}. "
            "Convert it with float() or to_dense()."
        )
