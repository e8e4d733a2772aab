"""Runs convolutions channels-last, and moves tensors and their gradients between layouts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.backends.layout import memory_order
from snncore.backends.product_launch import uses_tf32
from snncore.memory import origin, saved

_FIRST_WITH_TENSOR_CORES, _FIRST_WITH_TF32 = 7, 8


def convolution_dtype(x: Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def channels_last_pays(x: Tensor) -> bool:
    """Whether cuDNN would use the tensor cores, for which it transposes any other layout."""
    if not (x.is_cuda and torch.backends.cudnn.enabled):
        return False
    dtype, generation = convolution_dtype(x), _generation(x.get_device())
    if dtype == torch.float32:
        return generation >= _FIRST_WITH_TF32 and uses_tf32(in_convolutions=True)
    return dtype.itemsize == 2 and generation >= _FIRST_WITH_TENSOR_CORES


@functools.cache
def _generation(index: int) -> int:
    return torch.cuda.get_device_capability(index)[0]


def convolve(
    func: Callable[..., Tensor], x: Tensor, weight: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    """One of torch's convolutions, on input that is channels-last."""
    if func is functional.conv1d:
        func, x = _conv1d, x.mT.unsqueeze(1).movedim(-1, 1)
    if weight.dtype != convolution_dtype(weight) and not weight.movedim(1, -1).is_contiguous():
        weight = _Converted.apply(
            weight, convolution_dtype(weight), (0, *range(2, weight.dim()), 1)
        )
    return saved.saving_only(x, func, x, weight, *args, **kwargs)


class _Converted(torch.autograd.Function):
    """Changes a tensor's dtype and layout in one kernel, and its gradient's back in another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, order: tuple[int, ...]) -> Tensor:
        ctx.plain = x.dtype, memory_order(x.stride())
        ctx.set_materialize_grads(False)
        return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device).copy_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        dtype, order = ctx.plain
        converted = gradient.permute(order).to(dtype, memory_format=torch.contiguous_format)
        return converted.movedim(tuple(range(len(order))), order), None, None


def to_channels_last(x: Tensor) -> Tensor:
    """A convolution's input, which it also casts as autocast would."""
    last, dtype = x.movedim(1, -1), convolution_dtype(x)
    if last.is_contiguous() and x.dtype == dtype:
        return x
    converted = last.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return origin.pass_on(x, converted).movedim(-1, 1)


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


def reshape(function: Any, x: Tensor, *args: Any) -> Tensor:
    """Calls a function that may copy. A copy of spikes is then saved as bits too."""
    result: Tensor = function(x, *args)
    return result if _torch.share_memory(x, result) else origin.pass_on(x, result)


def reduce(function: Any, x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    """A sum or mean whose gradient is laid out as `x`. torch's would be contiguous."""
    order, axes = memory_order(x.stride()), [dim] if isinstance(dim, int) else dim
    total = function(x.permute(order), [order.index(axis % x.dim()) for axis in axes], True)
    places = tuple(range(x.dim()))
    total = with_gradient_in_order(total, places).movedim(places, order)
    return total if keepdim else total.squeeze(axes)


def in_order(x: Tensor, order: tuple[int, ...], must_copy: bool = False) -> Tensor:
    """`x`, dense, with its axes in that order in memory."""
    if not must_copy and x.permute(order).is_contiguous():
        return x
    strides = torch.empty_permuted(x.shape, order, device="meta").stride()
    return origin.pass_on(x, x.new_empty_strided(x.shape, strides).copy_(x))


def laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    """`x`, with its axes in memory as those of `like` are, unless that is expanded."""
    return x if 0 in like.stride() else in_order(x, memory_order(like.stride()))


def with_gradient_in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    if x.grad_fn is not None:
        x.register_hook(lambda gradient: None if gradient is None else in_order(gradient, order))
    return x


def hooked_view(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """For a caller's tensor, on which a hook would stay."""
    return with_gradient_in_order(x.view_as(x), order) if torch.is_grad_enabled() else x


def as_batch(image: Tensor, axes: int) -> Tensor:
    return image.reshape(-1, *image.shape[1 - axes :])


def repeat(features: Tensor, steps: int) -> Tensor:
    """Repeats them as `[steps * batch, ...]`, with the channels where they are in memory."""
    if features.stride(1) != 1:
        return features.expand(steps, *features.shape).flatten(0, 1)
    last = features.movedim(1, -1)
    return last.expand(steps, *last.shape).flatten(0, 1).movedim(-1, 1)
