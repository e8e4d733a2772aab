"""The product of a `DelayLinear`: a convolution over time, as one matrix product for each result.

With the batch first in memory, the steps that an output needs lie side by side. So the rows of
the matrix are overlapping views of the input, which is copied once, and not once for each tap.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from snncore import _torch
from snncore.backends import product_launch
from snncore.backends.contract import Request, arithmetic_dtype
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference, choose
from snncore.runtime.autograd import last_derivative, refuse_second_derivative
from snncore.runtime.history import padded
from snncore.runtime.op_call import is_stored

_ENOUGH_ROWS = 48  # A matrix with fewer rows takes about as long as one with this many.
_EXPONENT_BITS = 0x7F800000
_HEADROOM = 2.0**-14  # The largest value then lies just below float16's limit.


def delay_product(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """`y[t] = sum(x[t - k] @ kernel[k].T) + bias`, in the kernel's dtype.

    `x` is `[T, batch, in]`, after `padding` steps of zeros. Only steps with a whole window have a
    result.
    """
    if not _needs_torch(x):
        product: Tensor = _forward(x, kernel, bias, padding)
        return product
    images = padded(x, padding).to(kernel.dtype).permute(1, 2, 0)
    bias = None if bias is None else bias.to(kernel.dtype)
    return functional.conv1d(images, kernel.flip(0).permute(1, 2, 0), bias).permute(2, 0, 1)


def _needs_torch(x: Tensor) -> bool:
    """Whether a tool must see each operation, or the user has asked for the reference backend."""
    if _torch.is_transformed() or is_stored():
        return True
    if is_compiling():
        return False
    backend = choose(Preference.current(), Request(x.device, x.dtype, frozenset()))
    return type(backend) is ReferenceBackend


class _Factor(NamedTuple):
    """An operand, and how the product gets it: in that dtype, and divided by `unit` if set."""

    values: Tensor
    dtype: torch.dtype
    unit: Tensor | None

    def write(self, target: Tensor) -> Tensor:
        if self.unit is None:
            return target.copy_(self.values)
        return torch.div(self.values, self.unit, out=target)

    def dense(self) -> Tensor:
        if self.values.is_contiguous() and self.values.dtype == self.dtype:
            return self.values
        return self.write(self.values.new_empty(self.values.shape, dtype=self.dtype))

    def padded(self, before: int, steps: int, *, batch_first: bool) -> Tensor:
        """A `[steps, batch, size]` copy, whose values start at the step `before`."""
        shape, order = (steps, *self.values.shape[1:]), (1, 0, 2) if batch_first else (0, 1, 2)
        copy = torch.empty_permuted(shape, order, dtype=self.dtype, device=self.values.device)
        end = before + len(self.values)
        copy[:before].zero_()
        copy[end:].zero_()
        self.write(copy[before:end])
        return copy


def _factors(kernel: Tensor, *series: Tensor) -> list[_Factor]:
    dtype, operands = kernel.dtype, (kernel, *series)
    if not kernel.is_cuda:  # torch would copy every window of a 16-bit input.
        return [_Factor(each.to(dtype), arithmetic_dtype(dtype), None) for each in operands]
    if not _takes_halves(kernel, math.prod(series[0].shape[:2])):
        return [_Factor(each, dtype, None) for each in operands]
    return [_Factor(each.float(), torch.float16, _unit(each.float())) for each in operands]


def _takes_halves(kernel: Tensor, rows: int) -> bool:
    """Whether a convolution would run in TF32. float16 has as many digits, and is much faster."""
    is_large = kernel.numel() * rows >= product_launch.FEWEST_TERMS
    if kernel.dtype != torch.float32 or not is_large or torch.version.cuda is None:
        return False
    has_tf32 = torch.cuda.get_device_capability(kernel.device) >= (8, 0)
    is_allowed = product_launch.uses_tf32(in_convolutions=True)
    return has_tf32 and is_allowed and not torch.backends.cuda.matmul.allow_fp16_accumulation


def _unit(x: Tensor) -> Tensor:
    """A power of two that takes the finite values of `x` into float16's range."""
    largest = torch.linalg.vector_norm(x.nan_to_num(0, 0, 0), math.inf)
    power: Tensor = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return (power * _HEADROOM).clamp(min=torch.finfo(torch.float32).tiny)


def _multiply(a: Tensor, b: Tensor, product: Tensor) -> None:
    """`a` has a batch axis. With `out`, autocast leaves the product alone."""
    widening: Any = {} if product.dtype == a.dtype else {"out_dtype": product.dtype}
    torch.bmm(a, b.expand(len(a), -1, -1), **widening, out=product)


def _sum_dtype(a: _Factor, dtype: torch.dtype) -> torch.dtype:
    """What a product that must end in `dtype` is written in. cuBLAS can widen 16 bits."""
    return torch.float32 if a.unit is not None or dtype == torch.float32 else a.dtype


def _finished(product: Tensor, a: _Factor, b: _Factor, dtype: torch.dtype) -> Tensor:
    if a.unit is not None and b.unit is not None:
        product = product.mul_(a.unit * b.unit)
    return product.to(dtype).contiguous()


def _over_windows(x: _Factor, taps: _Factor, before: int, steps: int, dtype: torch.dtype) -> Tensor:
    """Multiplies `steps` windows of `x`, after `before` zeros, by `taps` of `[K, in, out]`."""
    (count, size, width), batch = taps.values.shape, x.values.shape[1]
    matrix, length = taps.dense().flatten(0, 1), steps + count - 1
    new = lambda *shape: matrix.new_empty(shape, dtype=_sum_dtype(x, dtype))  # noqa: E731
    whole = (-(-steps // count) + 1) * count
    if batch * whole >= _ENOUGH_ROWS * steps:  # Each step is a matrix, with a row for each sample.
        copy, product = x.padded(before, length, batch_first=True), new(steps, batch, width)
        windows = copy.as_strided((steps, batch, count * size), (size, length * size, 1))
        _multiply(windows, matrix, product)
        return _finished(product, x, taps, dtype)
    # With few samples, a matrix also takes every K-th step of each.
    copy, product = x.padded(before, whole, batch_first=True), new(batch, whole, width)
    rows = batch * whole // count - 1
    windows = copy.as_strided((count, rows, count * size), (size, count * size, 1))
    _multiply(windows, matrix, product.as_strided((count, rows, width), (width, count * width, 1)))
    return _finished(product[:, :steps].transpose(0, 1), x, taps, dtype)


def _empty_product(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    steps = x.shape[0] + padding - kernel.shape[0] + 1
    return kernel.new_empty((steps, x.shape[1], kernel.shape[1]))


@torch.library.custom_op("snncore::delay_product", mutates_args=())
def _forward(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    if not x.numel():
        return _empty_product(x, kernel, bias, padding)
    # A window starts with its oldest step, which meets the last tap.
    taps, series = _factors(kernel.mT.flip(0), x)
    steps = len(x) + padding - len(kernel) + 1
    product = _over_windows(series, taps, padding, steps, kernel.dtype)
    return product if bias is None else product.add_(bias.to(kernel.dtype))


@torch.library.custom_op("snncore::delay_product_backward", mutates_args=())
def _backward(
    incoming: Tensor, x: Tensor, kernel: Tensor, padding: int, wanted: Sequence[bool]
) -> list[Tensor]:
    """The wanted gradients among those of `x` and the kernel."""
    if not x.numel():
        return [each.zero_() for each in _empty_gradients(incoming, x, kernel, padding, wanted)]
    taps, gradient, *series = _factors(kernel, incoming, *[x] * wanted[1])
    (count, width, size), found = kernel.shape, []
    if wanted[0]:
        found.append(_over_windows(gradient, taps, count - 1 - padding, len(x), x.dtype))
    if wanted[1]:  # With time first, one tap's inputs are a run of whole steps.
        copy, batch = series[0].padded(padding, len(x) + padding, batch_first=False), x.shape[1]
        windows = copy.as_strided((count, size, len(incoming) * batch), (batch * size, 1, size))
        product = kernel.new_empty((count, size, width), dtype=_sum_dtype(taps, kernel.dtype))
        _multiply(windows, gradient.dense().flatten(0, 1), product)
        found.append(_finished(product.mT.flip(0), gradient, series[0], kernel.dtype))
    return found


def _empty_gradients(
    incoming: Tensor, x: Tensor, kernel: Tensor, padding: int, wanted: Sequence[bool]
) -> list[Tensor]:
    pairs = zip((x, kernel), wanted, strict=True)
    return [each.new_empty(each.shape) for each, is_wanted in pairs if is_wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, kernel, _, ctx.padding = inputs
    ctx.save_for_backward(x, kernel)


def _differentiate(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    wanted, wants_bias = [*ctx.needs_input_grad[:2]], ctx.needs_input_grad[2]

    def run(given: Sequence[Any], _: object) -> tuple[Tensor, ...]:
        return tuple(_backward(*given, ctx.padding, wanted))

    found = iter(last_derivative(run, [incoming, *ctx.saved_tensors]) if any(wanted) else ())
    dx, dkernel = (next(found) if is_wanted else None for is_wanted in wanted)
    return dx, dkernel, incoming.sum((0, 1)) if wants_bias else None, None


_forward.register_fake(_empty_product)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative)
