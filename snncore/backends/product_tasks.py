"""The task that multiplies spikes, and its definition in torch operations."""

from dataclasses import dataclass

from torch import Tensor

from snncore.backends.tasks import Task


@dataclass(frozen=True)
class SpikeProduct(Task):
    """Multiplies spikes by a matrix.

    Example:
        >>> snncore.plugin.SpikeProduct.operation
        'spike_product'
    """

    operation = "spike_product"


def multiply(task: SpikeProduct, *tensors: Tensor) -> None:
    raise NotImplementedError
