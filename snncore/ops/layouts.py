"""Runs convolutions channels-last, and leaves their weights as they are."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snncore.memory import origin, saved

_FIRST_WITH_TENSOR_CORES = 7


def convolution_dtype(x: Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def channels_last_pays(x: Tensor) -> bool:
    """Whether cuDNN would use its 16-bit kernels, which transpose all but channels-last input."""
    is_narrow = x.is_cuda and convolution_dtype(x).itemsize == 2
    return is_narrow and torch.backends.cudnn.enabled and _has_tensor_cores(x.get_device())


@functools.cache
def _has_tensor_cores(index: int) -> bool:
    return torch.cuda.get_device_capability(index)[0] >= _FIRST_WITH_TENSOR_CORES


def is_channels_last(x: Tensor) -> bool:
    """Whether `x` holds channels-last sequences or images, after any axes for time and batch."""
    is_strided = x.layout == torch.strided and not x.is_nested and x.dim() >= 3
    return is_strided and 1 in x.stride()[-3:-1] and not x.is_contiguous()


@functools.lru_cache(maxsize=256)
def is_dense_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    """Whether such a tensor is contiguous but for the place of its channels."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    if (channels := next((axis for axis in axes[-3:-1] if axis[1] == 1), None)) is None:
        return False
    sizes, found = zip(
        channels, *[axis for axis in reversed(axes) if axis != channels], strict=True
    )
    return found == tuple(itertools.accumulate(sizes[:-1], operator.mul, initial=1))


def laid_out_as(model: Tensor, x: Tensor) -> Tensor:
    if x.shape != model.shape or x.stride() == model.stride():
        return x
    return origin.pass_on(x, x.new_empty_strided(x.shape, model.stride()).copy_(x))


def convolve(func: Callable[..., Tensor], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """torch's `conv1d` or `conv2d`, channels-last."""
    is_flat = func is functional.conv1d
    x = to_channels_last(x.unsqueeze(2) if is_flat else x)
    return saved.saving_only(x, _conv1d if is_flat else func, x, *args, **kwargs)


def to_channels_last(x: Tensor) -> Tensor:
    if x.stride(1) == 1:
        return x
    converted = x.to(convolution_dtype(x), copy=True, memory_format=torch.channels_last)
    return origin.pass_on(x, converted)


def _conv1d(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`conv1d` as a `conv2d` on images of height 1, since torch's makes its input contiguous."""

    def in_2d(setting: Any, neutral: int) -> Any:
        if isinstance(setting, str):
            return setting
        return (neutral, setting) if isinstance(setting, int) else (neutral, *setting)

    settings = (in_2d(stride, 1), in_2d(padding, 0), in_2d(dilation, 1), groups)
    return functional.conv2d(images, weight.unsqueeze(2), bias, *settings).squeeze(2)
