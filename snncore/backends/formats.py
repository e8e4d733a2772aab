"""What a program's formats mean for tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.program.graph import Formats


class Dtypes(NamedTuple):
    """The dtype of each kind of tensor in a call."""

    arithmetic: torch.dtype
    spikes: torch.dtype
    traces: torch.dtype

    @staticmethod
    def of(formats: Formats, input_dtype: torch.dtype) -> "Dtypes":
        arithmetic = arithmetic_dtype(input_dtype)
        spikes = getattr(torch, formats.spikes) if formats.spikes else input_dtype
        traces = getattr(torch, formats.storage) if formats.storage else arithmetic
        return Dtypes(arithmetic, spikes, traces)


def effective_formats(formats: Formats | None, input_dtype: torch.dtype) -> Formats:
    """Drops the formats that change nothing for this input, so they need no backend support."""
    if formats is None:
        return Formats()
    arithmetic, names = arithmetic_dtype(input_dtype), []
    for role, name in zip(Formats._fields, formats, strict=True):
        if role != "spikes" and name == "float64" and arithmetic != torch.float64:
            raise ValueError(
                f"precision has {role}=torch.float64, but {input_dtype} input is computed in "
                "float32, and a format can only narrow that. Pass x.double()."
            )
        default = input_dtype if role == "spikes" else arithmetic
        names.append(None if name is None or getattr(torch, name) == default else name)
    return Formats(*names)


def kept_dtype(formats: Formats, x: Tensor) -> torch.dtype | None:
    """The dtype of the copy that backward gets in place of `x`, if a copy is smaller."""
    dtype: torch.dtype = getattr(torch, formats.storage) if formats.storage else x.dtype
    if dtype.itemsize >= x.dtype.itemsize:
        return None
    is_expanded = any(
        step == 0 and size != 1 for step, size in zip(x.stride(), x.shape, strict=True)
    )
    return None if is_expanded else dtype


def carries_gradient(dtype: torch.dtype) -> bool:
    return dtype.itemsize > 1


def narrow(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `value` to `dtype`, in the way that every backend must match.

    Example:
        >>> snncore.plugin.narrow(torch.tensor([-1.0, 2.9, 300.0]), torch.uint8).tolist()
        [0, 2, 255]
    """
    if dtype in (torch.bool, torch.float64):
        return value.to(dtype)
    value = value.float()
    if dtype == torch.uint8:
        value = value.nan_to_num(0).clamp(0, 255)
    elif dtype == torch.float8_e4m3fn:  # It has no infinity, and some torch versions give NaN.
        value = value.clamp(-448, 448)
    return value.to(dtype)


def round_to(value: Tensor, dtype: torch.dtype) -> Tensor:
    return narrow(value, dtype).to(value.dtype)
