"""`lengths=`: how many steps each sample of a padded batch has."""

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.runtime.call import Values
from snncore.runtime.call_cache import PLAIN_TYPES

# A kernel counts its steps in float32, which holds every whole number up to this one.
MAX_STEPS = 1 << 24
_OUT_OF_RANGE = "snncore: each of lengths must be from 0 to T. Pad x to the longest sample."


@_torch.outside_jit_trace
def check_lengths(lengths: object, x: Tensor, time_axis: int) -> None:
    """All but the range, which depends on the values."""
    if not isinstance(lengths, Tensor):
        raise TypeError(
            f"lengths must be a tensor of integers, but got a {type(lengths).__name__}. Convert it "
            "with torch.tensor(lengths)."
        )
    is_real = lengths.is_floating_point() or lengths.is_complex()
    if is_real or lengths.dtype == torch.bool or lengths.layout != torch.strided:
        raise TypeError(
            f"lengths must be a dense tensor of integers, but got {lengths.dtype}, "
            f"{lengths.layout}. Give each sample's number of steps, as in lengths.long(). For a "
            "mask, that is its sum over time."
        )
    form = "[batch, T, ...]" if time_axis else "[T, batch, ...]"
    if x.dim() < 2:
        raise ValueError(
            f"lengths has the shape {list(lengths.shape)}, but x has the shape {list(x.shape)}, "
            f"with no batch. Give x the shape {form}, or cut it to its length."
        )
    if lengths.dim() != 1 or lengths.shape[0] != x.shape[1 - time_axis]:
        raise ValueError(
            f"lengths has the shape {list(lengths.shape)}, but must have [{x.shape[1 - time_axis]}]"
            f", since x has the shape {list(x.shape)}, as {form}. Give one length for each sample."
        )


def with_kernel_lengths(operands: Values) -> Values:
    if operands.lengths is None:
        return operands
    return operands._replace(lengths=kernel_lengths(operands.lengths, operands.inputs[0]))


def kernel_lengths(lengths: Tensor, x: Tensor) -> Tensor:
    """The lengths as new, real numbers that broadcast to one time step of `x`.

    A GPU checks the range of its own lengths, as for an embedding, so that the call need not wait.
    """
    if x.shape[0] > MAX_STEPS and x.dtype != torch.float64:
        raise ValueError(
            f"with lengths, x may have {MAX_STEPS} time steps, but has {x.shape[0]}. Split it "
            "over time, and pass the state on."
        )
    is_readable = type(lengths) in PLAIN_TYPES and _torch.has_values(lengths)
    real = lengths.to(arithmetic_dtype(x.dtype))
    if is_readable and lengths.is_cuda and x.is_cuda:
        _torch.assert_on_device(real.clamp(0, x.shape[0]).eq(real).all(), _OUT_OF_RANGE)
    elif is_readable:
        _check_range(lengths, x)
    if real.device != x.device:
        real = real.to(x.device, non_blocking=x.is_cuda)
    return real.view(x.shape[1], *[1] * (x.dim() - 2))


def _check_range(lengths: Tensor, x: Tensor) -> None:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "lengths is on the CPU, and a CUDA graph would never read it again. Move it to the "
            "GPU before the capture, and update it there in place."
        )
    # Under torch.func, torch 2.8 has no `tolist`.
    values, steps = (
        [*map(int, lengths)] if _torch.is_transformed() else lengths.tolist(),
        x.shape[0],
    )
    if values and not 0 <= min(values) <= max(values) <= steps:
        sample = next(index for index, length in enumerate(values) if not 0 <= length <= steps)
        raise ValueError(
            f"lengths[{sample}] is {values[sample]}, but must be from 0 to {steps}: lengths has "
            f"the shape {list(lengths.shape)}, and x is {list(x.shape)} once its time is put "
            "first. Pad x to the longest sample, and see that batch_first fits its axes."
        )
