"""Splits a step's parameters into run-time values, and the structure that selects a program."""

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from snncore.runtime.spike import Surrogate
from snncore.runtime.values import Value, as_operand, is_number, no_gradient

# (name, kind, detail) for each parameter. The kind is None for a run-time value, _FIXED with the
# value as the detail, or a surrogate's class with the structure of its attributes.
Structure = tuple[tuple[str, Any, Any], ...]
_FIXED = "fixed"


def split(
    params: Mapping[str, Any], values: list[Value], owner: str = "", literals: Container[str] = ()
) -> Structure:
    """Return the structure of `params`, and append their run-time values to `values`.

    A number whose name is in `literals` counts as structure.
    """
    structure: list[tuple[str, Any, Any]] = []
    for name, value in params.items():
        # Each call runs this, so the common cases come before the slower isinstance checks.
        # torch.compile fails on the class of a default that it was given as a constant.
        if name in literals and is_number(value):
            structure.append((name, _FIXED, value))
        elif isinstance(value, float) and value == value:
            values.append(float(value))
            structure.append((name, None, None))
        elif value is None or isinstance(value, (bool, str)):
            structure.append((name, _FIXED, value))
        elif isinstance(value, Surrogate):
            attributes = split(value._attributes(), values, f"{owner}{name}.")
            structure.append((name, type(value), attributes))
        elif isinstance(value, Tensor) or is_number(value):
            if owner and isinstance(value, Tensor) and value.requires_grad:
                raise no_gradient(owner + name)
            values.append(as_operand(owner + name, value))
            structure.append((name, None, None))
        elif owner and _is_hashable(value):
            structure.append((name, _FIXED, value))
        else:
            raise TypeError(
                f"{owner}{name} must be a number, a tensor, a Surrogate instance, the `apply` of "
                f"an autograd.Function, a bool, a str or None, but got {value!r:.80}"
            )
    return tuple(structure)


def _is_hashable(value: object) -> bool:
    return not isinstance(value, list | dict | set | torch.nn.Module) and isinstance(
        value, Hashable
    )


def value_names(structure: Structure) -> list[str]:
    names = []
    for name, kind, detail in structure:
        if kind is None:
            names.append(name)
        elif not isinstance(kind, str):
            names += [f"{name}.{inner}" for inner in value_names(detail)]
    return names


def fixed_parts(structure: Structure) -> Iterator[tuple[str, Any, bool]]:
    """Yields `(name, value, False)` for a fixed value, and `(name, cls, True)` for a surrogate."""
    for name, kind, detail in structure:
        if isinstance(kind, str):
            yield name, detail, False
        elif kind is not None:
            yield name, kind, True
            yield from fixed_parts(detail)


def assemble(structure: Structure, values: Iterable[Any]) -> dict[str, Any]:
    """Undoes `split`, with other values: tensors, or symbols for a trace."""
    rest: Iterator[Any] = iter(values)
    params = {}
    for name, kind, detail in structure:
        if kind is None:
            params[name] = next(rest)
        elif isinstance(kind, str):
            params[name] = detail
        else:
            params[name] = kind._from_attributes(assemble(detail, rest))
    return params
