"""The task that multiplies spikes, and its definition in torch operations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snncore.backends.tasks import MatMul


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
