"""The tasks that serve matrix products, and their definitions in torch operations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snncore.backends.tasks import MatMul, Strided, Task

_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class SpikeProduct(MatMul):
    """A `MatMul` in float32, as accurate as torch's with TF32 off.

    Its function takes `(a, b, product)`, and then the bias if there is one. There are at most three
    batch axes, and no size is 0. In each tensor, one of the last two axes has the stride 1.

    Attributes:
        is_exact: For `a` and for `b`, whether bfloat16 holds each value exactly, as for spikes.
        has_bias: Whether a dense vector, at any address, is added to each row of the product.

    Example:
        >>> snncore.plugin.SpikeProduct.operation
        'spike_product'
    """

    operation = "spike_product"
    is_exact: tuple[bool, bool]
    has_bias: bool


def multiply(task: SpikeProduct, a: Tensor, b: Tensor, product: Tensor, *bias: Tensor) -> None:
    with torch.autocast(task.device.type, enabled=False):
        product.copy_(sum(bias, a @ b))


@dataclass(frozen=True)
class Staging(Task):
    """Copies `[steps, rows, size]` of this `dtype` into operands for a product over time.

    Its function takes `(source, unit, *copies)`. Each copy has the dtype `target` and the shape
    `padded`, and is 0 outside the source's values. Its last size is a multiple of 8.

    Attributes:
        shape: The source's. It may have any strides and address, which `source` holds.
        before: The step of a copy at which the values start.
        is_reversed: Whether the source's steps are taken from the last to the first.
        rows_first: For each copy, whether its rows are outermost in memory, and not its steps.
        is_scaled: Whether the values are divided by a power of two, which it stores in the float32
            `unit`. That takes the largest finite one to between 2^14 and 2^15, if it can.

    Example:
        >>> snncore.plugin.Staging.operation
        'staging'
    """

    operation = "staging"
    dtype: torch.dtype
    shape: tuple[int, ...]
    source: Strided
    target: torch.dtype
    padded: tuple[int, ...]
    before: int
    is_reversed: bool
    rows_first: tuple[bool, ...]
    is_scaled: bool


def stage(task: Staging, source: Tensor, unit: Tensor, *copies: Tensor) -> None:
    values, (steps, rows, size) = source.flip(0) if task.is_reversed else source, task.shape
    if task.is_scaled:
        largest = torch.linalg.vector_norm(source.nan_to_num(0, 0, 0), math.inf).float()
        power = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        unit.copy_((power * 2.0**-14).clamp(min=torch.finfo(torch.float32).tiny))
        values = values.float() / unit
    for copy in copies:
        copy.zero_()[task.before : task.before + steps, :rows, :size] = values
