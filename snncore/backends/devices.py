"""Allocating and launching on a tensor's device, with as little host time as possible."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from snncore import _torch

_T = TypeVar("_T")


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """An `empty(shape, strides, dtype)` for the device. On a GPU, call it with that GPU current."""
    if device.type == "cuda":
        return _torch.empty_on_current_gpu
    if device.type == "cpu":
        return _torch.empty_on_the_cpu
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def on_device(device: torch.device, function: Callable[..., _T]) -> Callable[..., _T]:
    """`function`, made to run with that device current."""
    return functools.partial(_on_gpu, device.index, function) if device.type == "cuda" else function


def _on_gpu(index: int, function: Callable[..., _T], *arguments: Any) -> _T:
    if _torch.current_cuda_device() == index:
        return function(*arguments)
    with torch.cuda.device(index):
        return function(*arguments)
