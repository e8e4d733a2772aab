"""When convolutions run channels-last."""

import torch
from torch import Tensor

_FIRST_WITH_TENSOR_CORES = 7


def convolution_dtype(x: Tensor) -> torch.dtype:
    is_cast = x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def channels_last_pays(x: Tensor) -> bool:
    """cuDNN's 16-bit kernels are channels-last, and it transposes any other tensor."""
    return (
        x.is_cuda
        and convolution_dtype(x).itemsize == 2
        and torch._C._get_cudnn_enabled()
        and torch.cuda.get_device_capability(x.device)[0] >= _FIRST_WITH_TENSOR_CORES
    )


def is_channels_last(x: Tensor) -> bool:
    """Of images, after any number of axes for time and batch."""
    is_strided = x.layout == torch.strided and not x.is_nested
    return is_strided and x.dim() >= 4 and x.stride(-3) == 1 and not x.is_contiguous()
