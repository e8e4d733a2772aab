"""Checks on the taps of a filter."""

from torch import Tensor

from snncore import _torch
from snncore.runtime.values import check_dense_floats

MAX_TAPS = 256


@_torch.outside_jit_trace
def check_taps(taps: object, x: Tensor | None = None, time_axis: int = 0) -> None:
    """With an input `x`, it also checks that each tap fits one step of that."""
    if not isinstance(taps, Tensor):
        raise TypeError(
            f"taps must be a tensor [K, ...], but got a {type(taps).__name__}. Convert numbers "
            "with torch.tensor. For a Filter or a Delay, pass its .taps."
        )
    check_dense_floats("taps", taps)
    if taps.dim() == 0 or not 1 <= taps.shape[0] <= MAX_TAPS:
        raise ValueError(
            f"taps has the shape {list(taps.shape)}, but must be [K, ...] with K from 1 to "
            f"{MAX_TAPS}. Put the taps on the first axis. For a longer filter, use longer time "
            "steps, or two filters in a row."
        )
    if x is None:
        return
    step = [size for axis, size in enumerate(x.shape) if axis != time_axis]
    sizes = zip(taps.shape[1:][::-1], step[::-1])  # noqa: B905 - torch 2.8 cannot compile `strict=False`.
    if taps.dim() > x.dim() or not all([size == 1 or size == full for size, full in sizes]):  # noqa: C419
        raise ValueError(
            f"taps has the shape {list(taps.shape)}, so each tap is {list(taps.shape[1:])}, but it "
            f"must broadcast to one time step of the input, {step}. Sizes line up from the right: "
            "[K, C, 1, 1] for the channels of [T, batch, C, H, W]. Give a Delay that size."
        )
    if taps.device != x.device:
        raise ValueError(
            f"taps is on {taps.device}, but must be on the input's device, {x.device}. Move it, "
            "or its module, with .to(device)."
        )
