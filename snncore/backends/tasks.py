"""Tasks: work other than neurons, such as pooling. torch does any that a backend leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

MAX_TAPS = 64  # A pooling's kernel unrolls its window.


@dataclass(frozen=True)
class Task:
    """Work other than a neuron's, on `device`. `Backend.build_task` returns a function for it.

    Each subclass says what that function is called with. It does not wait. Tensors are dense and
    start at a multiple of 16 bytes, unless the subclass says otherwise.

    Attributes:
        operation: What a backend lists in its `operations` to be given such tasks.

    Example:
        >>> operations = snncore.plugin.OPERATIONS | {snncore.plugin.Pack.operation}
    """

    operation: ClassVar[str]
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
    """Packs spikes into bits. Its function takes `(spikes, bits, invalid)`.

    It sets bit `i % 8` of byte `i // 8` where `word[i] & magnitude`, and pads with zeros.

    Attributes:
        count: The number of spikes.
        word: The integer dtype as which their memory is read.
        one: The word of a spike.
        magnitude: The bits of a word that are set only if it is no zero.
        checked: If so, it stores 1 in the byte `invalid` when such a word is not `one`, and may
            then write any bits.

    Example:
        >>> snncore.plugin.Pack.operation
        'pack'
    """

    operation = "pack"
    magnitude: int
    checked: bool


@dataclass(frozen=True)
class Unpack(Packing):
    """Undoes `Pack`. Its function takes `(bits, spikes)`.

    It writes `count` integers of the dtype `word`: `one` for each bit that is set, and else 0.

    Example:
        >>> snncore.plugin.Unpack.operation
        'unpack'
    """

    operation = "unpack"


@dataclass(frozen=True)
class Moments(Task):
    """Finds BatchNorm's statistics.

    Its function takes `(x, mean, invstd, running_mean, running_var, eps, momentum)`. `x` has this
    `dtype` and its channels on axis 1, and lies in memory with the sizes `outer`, `channels` and
    `inner`. The running statistics have the dtype `running`, and may start at any address. If that
    is None, they are dummies to leave alone.

    Attributes:
        steps: How many such tensors lie in `x`, one after the other. `mean` and `invstd` have a row
            for each. Only a backend that lists `STEPS` gets more than 1, in any task.
        shares_running: Whether each step in turn updates the same running statistics. Otherwise
            those have a row for each step too.

    Example:
        >>> snncore.plugin.Moments.operation
        'moments'
    """

    operation = "moments"
    dtype: torch.dtype
    outer: int
    channels: int
    inner: int
    running: torch.dtype | None
    steps: int = 1
    shares_running: bool = False


@dataclass(frozen=True)
class Normalizing(Task):
    """The fields `dtype`, `outer`, `channels`, `inner` and `steps`, which `Moments` describes."""

    dtype: torch.dtype
    outer: int
    channels: int
    inner: int
    steps: int


@dataclass(frozen=True)
class Normalize(Normalizing):
    """Applies BatchNorm. Its function takes `(x, y, mean, invstd, weight, bias)`, and writes `y`.

    `dtype`, `outer`, `channels`, `inner` and `steps` describe `x` and `y`, as in `Moments`. Each
    vector has a row for each step, in the dtype of the arithmetic.

    Example:
        >>> snncore.plugin.Normalize.operation
        'normalize'
    """

    operation = "normalize"


@dataclass(frozen=True)
class NormGradient(Normalizing):
    """Finds the gradients of `Normalize`, whose fields it has.

    Its function takes `(x, dy, mean, invstd, weight, dx, dweight, dbias)`, and writes the last
    three. If `follows_batch`, it adds the gradient that reaches `x` through the statistics.

    Example:
        >>> snncore.plugin.NormGradient.operation
        'norm_gradient'
    """

    operation = "norm_gradient"
    follows_batch: bool


@dataclass(frozen=True)
class ColumnSums(Task):
    """Adds up folded gradients. Its function takes `(terms, totals)`, both of this `dtype`.

    `terms` holds `count` dense matrices of `rows` by `columns`, which start `pitch` elements apart.
    `totals` gets the sum of each column of each, in an order that is the same in every run.

    Example:
        >>> snncore.plugin.ColumnSums.operation
        'column_sums'
    """

    operation = "column_sums"
    dtype: torch.dtype
    count: int
    pitch: int
    rows: int
    columns: int


class PooledAxis(NamedTuple):
    size: int
    pooled: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def is_tiled(self) -> bool:
        """Whether each element lies in exactly one window, and each window is full."""
        is_apart = self.stride == self.kernel and (self.padding, self.dilation) == (0, 1)
        return is_apart and self.size == self.pooled * self.kernel


class Window(NamedTuple):
    """The arguments of torch's max-pooling, with a value for each of two or three axes."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool

    def axes_of(self, sizes: Sequence[int]) -> tuple[PooledAxis, ...] | None:
        """How it pools axes of those sizes, or None to leave that to torch."""
        if min(*self.kernel, *self.stride, *self.dilation) < 1:
            return None
        axes = []
        for size, kernel, stride, padding, dilation in zip(sizes, *self[:4], strict=True):
            slack = size + 2 * padding - (kernel - 1) * dilation - 1
            pooled = (slack + (stride - 1) * self.ceil_mode) // stride + 1
            pooled -= self.ceil_mode and (pooled - 1) * stride >= size + padding
            # With a dilation that steps over the whole axis, a window may hold only padding.
            if pooled < 1 or not 0 <= padding <= kernel // 2 or dilation > size:
                return None
            axes.append(PooledAxis(size, pooled, kernel, stride, padding, dilation))
        return tuple(axes)


@dataclass(frozen=True)
class Pooling(Task):
    """The fields of a max-pooling's tasks, which `MaxPool` describes.

    They are `dtype`, `batch`, `channels`, `channels_last`, `axes`, `normalized`, `steps` and
    `needs_taps`.
    """

    dtype: torch.dtype
    batch: int
    channels: int
    channels_last: bool
    axes: tuple[PooledAxis, ...]
    normalized: bool
    steps: int = 1
    needs_taps: bool = True


@dataclass(frozen=True)
class MaxPool(Pooling):
    """Max-pools `[batch, channels, ...]`.

    Its function takes `(x, pooled, taps, mean, invstd, weight, bias)`. It picks an element in each
    window as torch would, and stores it unnormalised. A tap is a uint8 that gives its place in the
    window, counted in row-major order.

    Attributes:
        dtype: That of `x` and `pooled`.
        batch: The size of axis 0.
        channels: The size of axis 1.
        channels_last: The layout of all three tensors.
        axes: Two or three, each with its `size`, `pooled` size, `kernel`, `stride`, `padding` and
            `dilation`.
        normalized: Whether it compares the elements after BatchNorm. Only then does the function
            get the arguments after the third.
        steps: The batch has this many equal parts, and each vector has a row for each.
        needs_taps: If not, it may leave `taps` alone, and pick any of the largest elements.

    Example:
        >>> snncore.plugin.MaxPool.operation
        'max_pool'
    """

    operation = "max_pool"


@dataclass(frozen=True)
class MaxPoolBits(Pooling):
    """Max-pools spikes that are packed as `Pack` does it. The fields are those of `MaxPool`.

    Its function takes `(bits, pooled, taps, pooled_bits)`, and writes the result both ways. It is
    channels-last, with whole bytes of channels.

    Example:
        >>> snncore.plugin.MaxPoolBits.operation
        'max_pool_bits'
    """

    operation = "max_pool_bits"


@dataclass(frozen=True, kw_only=True)
class PoolBits(Pooling):
    """Pools packed spikes in windows that tile the images. It has the fields of `MaxPoolBits`.

    Its function takes `(bits, pooled, winners, pooled_bits)`. It has two axes, and a window of more
    than 64 elements lies in one row.

    Attributes:
        is_average: Whether it writes just each window's mean. Otherwise it writes the maximum, both
            ways.
        needs_taps: Whether it also writes `winners`. They lie as `bits` do, and mark each
            window's first spike, or else its first element.

    Example:
        >>> snncore.plugin.PoolBits.operation
        'pool_bits'
    """

    operation = "pool_bits"
    is_average: bool


@dataclass(frozen=True)
class MaxUnpool(Pooling):
    """Finds the gradient of `MaxPool`, whose fields it has.

    Its function takes `(dpooled, taps, dx, x, mean, invstd, weight, dweight, dbias, share)`. If
    `normalized`, it adds the gradient that reaches `x` through the batch's statistics. `share` is 1
    over the number of elements in a channel of one step.

    Example:
        >>> snncore.plugin.MaxUnpool.operation
        'max_unpool'
    """

    operation = "max_unpool"


class Strided(NamedTuple):
    strides: tuple[int, ...]
    is_aligned: bool  # Whether it starts at a multiple of 16 bytes.


@dataclass(frozen=True)
class MatMul(Task):
    """Multiplies batches of matrices of this `dtype`. Its function takes `(a, b, product)`.

    It writes `a @ b`, of this `shape`, summed over `depth` in float32 or wider. The three have the
    same batch axes, and may have any strides and address: the fields `a`, `b` and `product` each
    hold `strides` and `is_aligned`.

    Example:
        >>> snncore.plugin.MatMul.operation
        'matmul'
    """

    operation = "matmul"
    dtype: torch.dtype
    shape: tuple[int, ...]
    depth: int
    a: Strided
    b: Strided
    product: Strided
