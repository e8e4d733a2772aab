"""Work on a padded sequence, whose number of real steps is in the device's memory."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype


@functools.cache  # It drops none, since a CUDA graph of the user's may read it.
def as_device_count(count: int, device: torch.device) -> Tensor:
    """Nothing may change the result. It is float32, so that it is copied with other inputs."""
    with torch.inference_mode(False):
        return torch.tensor(count, dtype=torch.float32, device=device)


def sum_of_first(
    x: Tensor,
    count: Tensor,
    axis: int,
    axes: Sequence[int],
    is_mean: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """Sums over the `axes`, with only the first `count` entries along the one that is `axis`."""
    is_real = torch.arange(x.shape[axis], device=x.device) < count
    real = torch.where(is_real.view(-1, *[1] * (x.dim() - axis - 1)), x, 0)
    total = real.sum([*axes], dtype=torch.promote_types(arithmetic_dtype(x.dtype), dtype))
    if is_mean:  # It rounds as torch's own mean does on each device.
        terms = count.to(total.dtype) * math.prod(x.shape[at] for at in axes if at != axis)
        total = total * terms.reciprocal() if x.is_cuda else total / terms
    return total.reshape(shape).to(dtype)
