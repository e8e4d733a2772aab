"""Turns delays into the taps of a filter, in one kernel whose time steps are the taps."""

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.functional import scan
from snncore.runtime.op_call import is_stored

_FAR = 1e30  # Beyond any range, but finite.


def delay_taps(
    delay: Tensor, width: Tensor, max_delay: int, dtype: torch.dtype, weight: Tensor | float = 1.0
) -> Tensor:
    """Returns `[max_delay + 1, *delay.shape]` in that dtype. Each delay's taps sum to `weight`."""
    lags = torch.arange(max_delay + 1, dtype=dtype, device=delay.device)
    lags = lags.view(-1, *[1] * delay.dim()).expand(-1, *delay.shape)
    params = {"delay": delay, "width": width, "last": float(max_delay), "weight": weight}
    if is_stored():  # An exporter can fold plain arithmetic on parameters into a constant.
        real = arithmetic_dtype(dtype)
        params |= {"delay": delay.to(real), "width": width.to(real)}
        return _tap(lags.to(real), **params).to(dtype)  # type: ignore[arg-type]
    return scan(_tap, lags, params).spikes


def _tap(lag: Tensor, *, delay: Tensor, width: Tensor, last: Tensor, weight: Tensor) -> Tensor:
    """The triangle `max(0, 1 + width - abs(lag - delay))`, over its sum from 0 to `last`.

    At a whole delay the triangle has a corner, where torch would find a slope of 0, and the delay
    would stay. Here the slope is that toward the next step, or at `last` toward the one before.
    """
    # A delay outside the range counts as the nearest end, and gets that end's gradient.
    finite = delay.clamp(-_FAR, _FAR)
    inside = finite.detach().clamp(min=0).clamp(max=last) + (finite - finite.detach())
    below = inside.detach().floor().clamp(max=last - 1)
    # The taps at `below` and the one after it. From there, each side falls by 1 with each tap.
    left, right = (1 + width) - (inside - below), width + (inside - below)
    on_left = left.detach().ceil().clamp(min=1).clamp(max=below + 1)
    on_right = right.detach().ceil().clamp(min=1).clamp(max=last - below)
    total = on_left * (left - (on_left - 1) * 0.5) + on_right * (right - (on_right - 1) * 0.5)
    height = torch.where(lag <= below, left - (below - lag), right - (lag - below - 1))
    is_under = (lag > below - on_left) & (lag <= below + on_right)
    return torch.where(is_under, height, 0) / total * weight
