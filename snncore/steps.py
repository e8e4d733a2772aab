"""The equations of the built-in neurons. Each is a step function like any user's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A step's arguments are tensors, or symbols while it is traced.
_Outputs = tuple[Any, ...]


def _for_reset(s: Tensor, detach_reset: bool) -> Tensor:
    return s.detach() if detach_reset else s


def hard_reset(h: Tensor, s: Tensor, v_reset: Any) -> Any:
    """The membrane, set to `v_reset` where it fired."""
    return s * v_reset + (1 - s) * h


def soft_reset(h: Tensor, s: Tensor, v_threshold: Any) -> Any:
    """The membrane, less the threshold where it fired."""
    return h - s * v_threshold


def fire(
    h: Tensor, v_threshold: Tensor, v_reset: Tensor | None, surrogate: Any, detach_reset: bool
) -> tuple[Tensor, Tensor]:
    """The spike, and the membrane after its reset."""
    s = surrogate(h - v_threshold)
    fired = _for_reset(s, detach_reset)
    v = soft_reset(h, fired, v_threshold) if v_reset is None else hard_reset(h, fired, v_reset)
    return s, v


def leak(
    x: Tensor, v: Tensor, over_tau: Callable[[Tensor], Any], v_reset: Any, decay_input: bool
) -> Any:
    above_rest = v if v_reset is None else v - v_reset
    return v + over_tau(x - above_rest) if decay_input else v - over_tau(above_rest) + x


def _times(k: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda value: value * k


def quadratic_drive(x: Tensor, v: Tensor, v_c: Any, a0: Any, v_rest: Any) -> Any:
    return x + a0 * (v - v_rest) * (v - v_c)


def exponential_drive(x: Tensor, v: Tensor, delta_T: Any, theta_rh: Any, v_rest: Any) -> Any:
    return x + v_rest - v + delta_T * torch.exp((v - theta_rh) / delta_T)


def recovery(h: Tensor, w: Tensor, v_rest: Any, tau_w: Any, a: Any) -> Any:
    return w + (a * (h - v_rest) - w) / tau_w


def integrate_and_fire(
    x: Tensor, v: Tensor, *, v_threshold: Tensor, v_reset: Any, surrogate: Any, detach_reset: bool
) -> _Outputs:
    h = v + x
    return *fire(h, v_threshold, v_reset, surrogate, detach_reset), {"h": h}


def leaky(
    x: Tensor, v: Tensor, *, tau: Tensor, decay_input: bool,
    v_threshold: Tensor, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    h = leak(x, v, _times(1 / tau), v_reset, decay_input)
    return *fire(h, v_threshold, v_reset, surrogate, detach_reset), {"h": h}


def parametric_leaky(
    x: Tensor, v: Tensor, *, w: Tensor, decay_input: bool,
    v_threshold: Tensor, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    h = leak(x, v, _times(torch.sigmoid(w)), v_reset, decay_input)
    return *fire(h, v_threshold, v_reset, surrogate, detach_reset), {"h": h}


def quadratic(
    x: Tensor, v: Tensor, *, tau: Tensor, v_c: Tensor, a0: Tensor, v_rest: Tensor,
    v_threshold: Tensor, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    h = v + quadratic_drive(x, v, v_c, a0, v_rest) * (1 / tau)
    return *fire(h, v_threshold, v_reset, surrogate, detach_reset), {"h": h}


def exponential(
    x: Tensor, v: Tensor, *, tau: Tensor, delta_T: Tensor, theta_rh: Tensor, v_rest: Tensor,
    v_threshold: Tensor, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    h = v + exponential_drive(x, v, delta_T, theta_rh, v_rest) * (1 / tau)
    return *fire(h, v_threshold, v_reset, surrogate, detach_reset), {"h": h}


def izhikevich(
    x: Tensor, v: Tensor, w: Tensor, *, tau: Tensor, v_c: Tensor, a0: Tensor, v_rest: Tensor,
    w_rest: Tensor, tau_w: Tensor, a: Tensor, b: Tensor,
    v_threshold: Tensor, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    h = v + (quadratic_drive(x, v, v_c, a0, v_rest) - w) * (1 / tau)
    s, v = fire(h, v_threshold, v_reset, surrogate, detach_reset)
    return s, v, recovery(h, w, v_rest, tau_w, a) + b * s, {"h": h}


def synaptic(
    x: Tensor, v: Tensor, i: Tensor, *, alpha: Tensor, beta: Tensor,
    v_threshold: Tensor, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    i = alpha * i + x
    h = beta * v + i
    return *fire(h, v_threshold, v_reset, surrogate, detach_reset), i, {"h": h}


def adaptive(
    x: Tensor, v: Tensor, w: Tensor, s: Tensor, *, alpha: Tensor, beta: Tensor, a: Tensor,
    b: Tensor, v_threshold: Tensor, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    w = beta * w + a * v + b * s
    v = alpha * (v - _for_reset(s, detach_reset) * v_threshold) + (1 - alpha) * (x - w)
    s = surrogate(v - v_threshold)
    return s, v, w, s, {"h": v}


def integer(x: Tensor, v: Tensor, *, decay: Tensor, levels: Tensor) -> _Outputs:
    h = decay * v + x
    clamped = torch.where(h < 0, 0, torch.where(h > levels, levels, h))
    s = clamped + (clamped.round() - clamped).detach()  # Exactly the rounded value, with slope 1.
    return s, h - s.detach(), {"h": h}


def integrator(x: Tensor, v: Tensor, *, tau: Tensor) -> _Outputs:
    v = v + (x - v) * (1 / tau)
    return v, v, {"h": v}
