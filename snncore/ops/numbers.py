"""Computes with a Python number as a float64 tensor on the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype


def to_device(number: Tensor, device: torch.device) -> Tensor:
    return number.to(device, non_blocking=device.type == "cuda")


def with_number(operation: Callable[..., Tensor], dtype: torch.dtype, *operands: Any) -> Tensor:
    """Computes in the precision that torch uses for a tensor and a Python number."""
    return operation(*(each.to(arithmetic_dtype(dtype)) for each in operands)).to(dtype)
