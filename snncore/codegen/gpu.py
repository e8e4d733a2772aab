"""What every GPU backend needs from torch."""

from collections.abc import Iterable

import torch

from snncore import _torch


def architecture(device: torch.device) -> int:
    """The GPU's compute capability as one number, such as 90 for sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def current_stream(device: torch.device) -> int:
    """The handle of torch's current stream, without making a Stream object for each call."""
    return _torch.current_cuda_stream(device.index)


def raw_arguments(arguments: Iterable[torch.Tensor | float]) -> list[int | float]:
    """Each tensor's address, and each number as it is."""
    return [value if isinstance(value, float) else value.data_ptr() for value in arguments]
