"""A convolution over time as one matrix product, and its gradients as one each.

With the batch first in memory, the steps that an output needs lie side by side. So the rows of
the matrix are overlapping views of the input, which is copied once, and not once for each tap.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends import product_launch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.layout import is_aligned, is_in_memory
from snncore.backends.product_tasks import Staging
from snncore.backends.selection import Preference
from snncore.backends.task_launch import task_kernel

_ENOUGH_ROWS = 48  # A matrix with fewer rows takes about as long as one with this many.
_ALIGNMENT = 8  # Other sizes rule out the fast kernels of the tensor cores.


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Operand(NamedTuple):
    """A tensor as the product takes it. If `unit` is set, its values are divided by that."""

    values: Tensor
    unit: Tensor | None


class Convolution:
    """`y[t] = sum(x[t - k] @ kernel[k].T)`, for `x` of `[T, batch, in]` after `padding` zeros.

    Only steps with a whole window have a result, which is in the kernel's dtype.
    """

    def __init__(self, x: Tensor, kernel: Tensor, padding: int, preference: Preference) -> None:
        self._x, self._kernel, self._padding, self._preference = x, kernel, padding, preference
        self._count, self._batch = len(kernel), x.shape[1]
        self._is_scaled = takes_halves(kernel, len(x) * self._batch)
        self._dtype = torch.float16 if self._is_scaled else kernel.dtype
        if not kernel.is_cuda:  # torch would copy every window of a 16-bit input.
            self._dtype = arithmetic_dtype(kernel.dtype)

    def output(self) -> Tensor:
        count, width, _ = self._kernel.shape
        steps = len(self._x) + self._padding - count + 1
        # A window starts with its oldest step, which meets the last tap.
        (taps,) = self._staged(self._kernel, (count, _aligned(width)), is_reversed=True)
        (x,) = self._staged(self._x, (self._length(steps), self._batch), self._padding)
        matrix = taps.values.transpose(0, 1).flatten(1).t()
        product = self._over_windows(x.values, matrix, steps, self._kernel.dtype)
        return _finished(product[..., :width], x, taps, self._kernel.dtype)

    def gradients(self, incoming: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        """The wanted gradients among those of `x` and the kernel."""
        (count, width, size), steps, found = self._kernel.shape, len(self._x), []
        layouts = (True,) * wanted[0] + (False,) * wanted[1]
        shape, before = (self._length(steps), self._batch), count - 1 - self._padding
        copies = self._staged(incoming, shape, before, rows_first=layouts)
        if wanted[0]:
            taps = self._dense(self._kernel, _aligned(width))
            product = self._over_windows(
                copies[0].values, taps.values.flatten(0, 1), steps, self._x.dtype
            )
            found.append(_finished(product[..., :size], copies[0], taps, self._x.dtype))
        if wanted[1]:  # With time first, what meets one tap is a run of whole steps.
            gradient, x = copies[-1].values, self._dense(self._x, self._batch)
            wide, rows = gradient.shape[2], steps * self._batch
            windows = gradient.as_strided((count, wide, rows), (self._batch * wide, 1, wide))
            product = self._new((count, wide, _aligned(size)), self._kernel.dtype)
            _multiply(windows, x.values.flatten(0, 1), product)
            found.append(_finished(product[:, :width, :size], copies[-1], x, self._kernel.dtype))
        return found

    def _length(self, steps: int) -> int:
        """The steps of the copy that gives that many windows."""
        whole = (-(-steps // self._count) + 1) * self._count
        return whole if self._batch * whole < _ENOUGH_ROWS * steps else steps + self._count - 1

    def _over_windows(self, x: Tensor, matrix: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
        (length, batch, size), (depth, width), count = x.shape, matrix.shape, self._count
        if length < steps + count:  # Each step is a matrix, with a row for each sample.
            product = self._new((steps, batch, width), dtype)
            _multiply(
                x.as_strided((steps, batch, depth), (size, length * size, 1)), matrix, product
            )
            return product
        # With few samples, a matrix also takes every K-th step of each.
        product, rows = self._new((batch, length, width), dtype), batch * length // count - 1
        places = product.as_strided((count, rows, width), (width, count * width, 1))
        _multiply(x.as_strided((count, rows, depth), (size, depth, 1)), matrix, places)
        return product[:, :steps].transpose(0, 1)

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Room for a product that must end in `dtype`. cuBLAS can widen 16 bits to float32."""
        is_wide = self._is_scaled or dtype == torch.float32
        stored = torch.float32 if is_wide and self._dtype.itemsize == 2 else self._dtype
        return self._x.new_empty(shape, dtype=stored)

    def _dense(self, source: Tensor, rows: int) -> _Operand:
        """The source with its steps first in memory. That often needs no copy."""
        is_whole = source.shape[1:] == (rows, _aligned(source.shape[2]))
        is_ready = source.is_contiguous() and is_aligned(source) and is_in_memory(source)
        if is_whole and is_ready and source.dtype == self._dtype and not self._is_scaled:
            return _Operand(source, None)
        return self._staged(source, (len(source), rows), rows_first=(False,))[0]

    def _staged(
        self,
        source: Tensor,
        sizes: tuple[int, int],
        before: int = 0,
        *,
        is_reversed: bool = False,
        rows_first: tuple[bool, ...] = (True,),
    ) -> list[_Operand]:
        """Copies with those steps and rows. The other arguments are as in a `Staging`."""
        if not self._kernel.is_cuda:  # Rounded as on a GPU, although the product is wider.
            source = source.to(self._kernel.dtype)
        source = source if is_in_memory(source) else source.clone()
        padded = steps, rows, size = *sizes, _aligned(source.shape[2])
        layout: Any = source.dtype, tuple(source.shape), product_launch.strided(source)
        settings: Any = self._dtype, padded, before, is_reversed, rows_first, self._is_scaled
        strides = {True: (size, steps * size, 1), False: (rows * size, size, 1)}
        copies = [
            source.new_empty_strided(padded, strides[x], dtype=self._dtype) for x in rows_first
        ]
        unit = source.new_empty((), dtype=torch.float32)
        task_kernel(Staging(source.device, *layout, *settings), self._preference)(
            source, unit, *copies
        )
        return [_Operand(copy, unit if self._is_scaled else None) for copy in copies]


def takes_halves(kernel: Tensor, rows: int) -> bool:
    """Whether a convolution would run in TF32. float16 has as many digits, and is much faster."""
    is_large = math.prod(kernel.shape) * rows >= product_launch.FEWEST_TERMS
    if kernel.dtype != torch.float32 or not (is_large and kernel.is_cuda and torch.version.cuda):
        return False
    has_tf32 = torch.cuda.get_device_capability(kernel.device) >= (8, 0)
    is_allowed = product_launch.uses_tf32(in_convolutions=True)
    return has_tf32 and is_allowed and not torch.backends.cuda.matmul.allow_fp16_accumulation


def _multiply(a: Tensor, b: Tensor, product: Tensor) -> None:
    """`a` has a batch axis. With `out`, autocast leaves the product alone."""
    widening: Any = {} if product.dtype == a.dtype else {"out_dtype": product.dtype}
    torch.bmm(a, b.expand(len(a), -1, -1), **widening, out=product)


def _finished(product: Tensor, a: _Operand, b: _Operand, dtype: torch.dtype) -> Tensor:
    """The product in its own unit, contiguous and in that dtype."""
    is_ready = product.is_contiguous() and product.dtype == dtype
    result = product if is_ready else product.new_empty(product.shape, dtype=dtype)
    if a.unit is not None and b.unit is not None:
        return torch.mul(product, a.unit * b.unit, out=result)
    return result if is_ready else result.copy_(product)
