"""What every GPU backend needs from torch."""

from collections.abc import Iterable

import torch

from snncore import _torch


def architecture(device: torch.device) -> int:
    """Return the compute capability of the GPU `device` as one number, such as 90 for sm_90.

    Example:
        >>> snncore.plugin.architecture(torch.device("cuda", 0))  # doctest: +SKIP
        90
    """
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def current_stream(device: torch.device) -> int:
    """Return the handle of torch's current stream on `device`, without making a Stream object.

    Example:
        >>> stream = snncore.plugin.current_stream(torch.device("cuda", 0))  # doctest: +SKIP
    """
    return _torch.current_cuda_stream(device.index)


def raw_arguments(arguments: Iterable[torch.Tensor | float]) -> list[int | float]:
    """Return a kernel's `arguments`, with each tensor as its address.

    Example:
        >>> x = torch.zeros(4)
        >>> snncore.plugin.raw_arguments([x, 0.5]) == [x.data_ptr(), 0.5]
        True
    """
    return [value if isinstance(value, float) else value.data_ptr() for value in arguments]
