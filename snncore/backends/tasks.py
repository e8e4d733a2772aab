"""Tasks: work other than neurons, such as pooling. torch does any that a backend has no kernel for.

A task's kernel is called with the arguments that its docstring lists, and does not wait. Tensors
are dense and start at a multiple of 16 bytes, unless the docstring says otherwise.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch


@dataclass(frozen=True)
class Task:
    """A piece of work other than a neuron's, with its sizes."""

    operation: ClassVar[str]  # A backend lists it in `operations` to be given such tasks.
    device: torch.device


@dataclass(frozen=True)
class Packing(Task):
    count: int
    word: torch.dtype
    one: int

    def words(self, spikes: torch.Tensor) -> torch.Tensor:
        """The memory of the spikes, as integers."""
        return spikes.detach().as_strided((self.count,), (1,)).view(self.word)


@dataclass(frozen=True)
class Pack(Packing):
    """`(spikes, bits, invalid)`: sets bit `i % 8` of byte `i // 8` where `word[i] & magnitude`.

    The words are the memory of `spikes`, read as integers. The last byte is padded with zeros. If
    `checked`, it stores 1 in the byte `invalid` when such a word is not `one`, and may then write
    any bits.
    """

    operation = "pack"
    magnitude: int
    checked: bool


@dataclass(frozen=True)
class Unpack(Packing):
    """`(bits, spikes)`: writes the word `one` for each bit that is set, and 0 for the others."""

    operation = "unpack"


@dataclass(frozen=True)
class Moments(Task):
    """`(x, mean, invstd, running_mean, running_var, eps, momentum)`: BatchNorm's statistics.

    `x` has its channels on axis 1, and lies in memory as `[outer, channels, inner]`. The running
    statistics may start at any address. If `running` is None, they are dummies to leave alone.
    """

    operation = "moments"
    dtype: torch.dtype
    outer: int
    channels: int
    inner: int
    running: torch.dtype | None


class PooledAxis(NamedTuple):
    size: int
    pooled: int
    kernel: int
    stride: int
    padding: int
    dilation: int


@dataclass(frozen=True)
class Pooling(Task):
    """A max-pooling of `[batch, channels, ...]` over two or three `axes`. Tensors share a layout.

    A tap is a uint8 that gives a place in the window, counted in row-major order.
    """

    dtype: torch.dtype
    batch: int
    channels: int
    channels_last: bool
    axes: tuple[PooledAxis, ...]
    normalized: bool  # Only then does the kernel get the arguments after the third.


@dataclass(frozen=True)
class MaxPool(Pooling):
    """`(x, pooled, taps, mean, invstd, weight, bias)`: picks an element of `x` in each window.

    It picks as torch would, after BatchNorm if `normalized`, and stores the element unnormalised.
    """

    operation = "max_pool"


@dataclass(frozen=True)
class MaxPoolBits(Pooling):
    """`(bits, pooled, taps, pooled_bits)`: MaxPool on spikes that are packed as `Pack` does it.

    It writes the result both ways. It is channels-last, with whole bytes of channels.
    """

    operation = "max_pool_bits"


@dataclass(frozen=True)
class MaxUnpool(Pooling):
    """`(dpooled, taps, dx, x, mean, invstd, weight, dweight, dbias, share)`: MaxPool's gradient.

    If `normalized`, it adds the gradient that reaches `x` through the batch's statistics. `share`
    is 1 over the number of elements in a channel.
    """

    operation = "max_unpool"


class Strided(NamedTuple):
    strides: tuple[int, ...]
    is_aligned: bool  # Whether it starts at a multiple of 16 bytes.


@dataclass(frozen=True)
class MatMul(Task):
    """`(a, b, product)`: writes `a @ b`, of this `shape`, summed over `depth` in float32 or wider.

    The three have the same batch axes. Each may have any strides, and start at any address.
    """

    operation = "matmul"
    dtype: torch.dtype
    shape: tuple[int, ...]
    depth: int
    a: Strided
    b: Strided
    product: Strided
