"""Says where a float32 product is faster as a `SpikeProduct`, and runs it."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.layout import is_aligned, is_in_memory
from snncore.backends.product_tasks import SpikeProduct
from snncore.backends.selection import Preference
from snncore.backends.task_launch import backend_for, task_kernel
from snncore.backends.tasks import Strided

# Below these, torch is as fast. It must first copy a batch of matrices, so that needs less.
FEWEST_TERMS, SHORTEST_SIDE = 1 << 29, 64
_TERMS_IN_A_BATCH, _SIDE_IN_A_BATCH = 1 / 8, 1 / 4
_MOST_BATCH_AXES = 3
# On these GPUs, bfloat16 products are 15 times faster than float32. On others it may be only twice.
_CAPABILITIES = ((8, 0), (9, 0))


def pays(device: torch.device, sizes: Sequence[int], preference: Preference) -> bool:
    """`sizes` are the batch's, and then the product's rows, depth and columns."""
    terms, side = (_TERMS_IN_A_BATCH, _SIDE_IN_A_BATCH) if len(sizes) > 3 else (1, 1)
    is_large = math.prod(sizes) >= terms * FEWEST_TERMS and min(sizes[-3:]) >= side * SHORTEST_SIDE
    if len(sizes) > 3 + _MOST_BATCH_AXES or uses_tf32():
        return False
    return is_large and has_fast_bfloat16(device) and _has_kernel(device, preference)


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
    is_exact: tuple[bool, bool],
    preference: Preference,
    order: Sequence[int] = (0, 1),
    bias: Tensor | None = None,
) -> Tensor:
    """`a @ b + bias` with no gradient. Its axes lie in that `order` in memory, if they can."""
    shape = (*a.shape[:-1], b.shape[-1])
    order = order if order[-1] >= a.dim() - 2 else range(a.dim())
    product = torch.empty_permuted(shape, tuple(order), dtype=a.dtype, device=a.device)
    tensors, vectors = [_readable(a), _readable(b), product], []
    if bias is not None:
        vectors.append(_readable(bias))
    settings = (*map(strided, tensors), is_exact, bias is not None)
    task = SpikeProduct(a.device, a.dtype, shape, a.shape[-1], *settings)  # type: ignore[arg-type]
    task_kernel(task, preference)(*tensors, *vectors)
    return product


def _readable(tensor: Tensor) -> Tensor:
    if is_in_memory(tensor) and 1 in tensor.stride()[-2:]:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
