"""Where the neurons of a recurrent call lie in memory."""

import torch
from torch import Tensor

from snncore.backends.contract import Series
from snncore.backends.layout import Layout


class SampleLayout(Layout):
    """A layout of `[T, batch, size]` in which each row is one sample, whatever the input's strides.

    New tensors are contiguous, with the batch first in memory if `batch_first`.
    """

    def __init__(self, x: Tensor, batch_first: bool) -> None:
        self.shape, self.order = tuple(x.shape), [1, 0, 2] if batch_first else [0, 1, 2]
        self._neuron_axes, self._outer, self._inner = [1, 2], [1], [2]

    def new_series(self, name: str, dtype: torch.dtype, steps: int) -> Series:
        _, strides = self.series_geometry(steps)
        return Series(name, dtype, True, *strides)

    def as_later_input(self, name: str, tensor: Tensor) -> Series | None:
        """A recurrent job takes no `Broadcast`."""
        return self.as_series(name, tensor.expand(self.shape))
