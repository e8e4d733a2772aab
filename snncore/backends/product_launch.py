"""Says where a float32 product is faster as a `SpikeProduct`, and runs it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.layout import is_aligned, is_in_memory
from snncore.backends.product_tasks import SpikeProduct
from snncore.backends.selection import Preference
from snncore.backends.task_launch import backend_for, task_kernel
from snncore.backends.tasks import Strided

# Below these, torch is about as fast.
FEWEST_TERMS, SHORTEST_SIDE = 1 << 29, 64
_MOST_BATCH_AXES = 3
# On these GPUs, bfloat16 products are 15 times faster than float32. On others it may be only twice.
_CAPABILITIES = ((8, 0), (9, 0))


def pays(device: torch.device, sizes: Sequence[int], preference: Preference) -> bool:
    """`sizes` are the batch's, and then the product's rows, depth and columns."""
    *batch, rows, depth, columns = sizes
    terms, side = math.prod(sizes), min(rows, depth, columns)
    if batch:  # torch must first copy the matrices, so smaller ones pay too.
        is_suited = 8 * terms >= FEWEST_TERMS and 4 * side >= SHORTEST_SIDE
    else:  # Other lengths rule out the wide loads.
        is_suited = (
            terms >= FEWEST_TERMS and side >= SHORTEST_SIDE and depth % 4 == columns % 4 == 0
        )
    if not is_suited or len(batch) > _MOST_BATCH_AXES or uses_tf32():
        return False
    return has_fast_bfloat16(device) and _has_kernel(device, preference)


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in _CAPABILITIES


def _has_kernel(device: torch.device, preference: Preference) -> bool:
    layout = Strided((), is_aligned=False)
    task = SpikeProduct(device, torch.float32, (), 0, layout, layout, layout, (True, False), False)
    return backend_for(task, preference) is not None


def uses_tf32(*, in_convolutions: bool = False) -> bool:
    """Whether torch's settings let a GPU round the operands of a float32 product."""
    in_matmul, *in_cudnn = _torch.precisions()
    if in_convolutions and torch.backends.cudnn.enabled:
        return next((each for each in in_cudnn if each != "none"), None) == "tf32"
    return in_matmul == "tf32"


def strided(tensor: Tensor) -> Strided:
    return Strided(tensor.stride(), is_aligned(tensor))


def spike_product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    product: Tensor,
    is_exact: tuple[bool, bool],
    preference: Preference,
) -> None:
    """Writes `a @ b + bias` to `product`. Each of them may have any layout."""
    is_direct = 1 in product.stride()[-2:]
    tensors = [_readable(a), _readable(b), product if is_direct else a.new_empty(product.shape)]
    vectors = [] if bias is None else [_readable(bias)]
    settings: Any = (*map(strided, tensors), is_exact, bias is not None)
    task = SpikeProduct(a.device, a.dtype, tuple(product.shape), a.shape[-1], *settings)
    task_kernel(task, preference)(*tensors, *vectors)
    if not is_direct:
        product.copy_(tensors[2])


def _readable(tensor: Tensor) -> Tensor:
    if is_in_memory(tensor) and 1 in tensor.stride()[-2:]:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
