"""NIR's neurons after forward Euler. Pickled networks name these functions.

With `surrogate=None`, a neuron never fires and its output is its voltage.
"""

from typing import Any

from torch import Tensor

from snncore.steps import fire, leak

_Outputs = tuple[Any, ...]


def _respond(
    h: Tensor, v_threshold: Any, v_reset: Any, surrogate: Any, detach_reset: bool
) -> _Outputs:
    return (h, h) if surrogate is None else fire(h, v_threshold, v_reset, surrogate, detach_reset)


def integrating(
    x: Tensor, v: Tensor, *, gain: Tensor,
    v_threshold: Any, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    """I and IF, with `gain = r * dt`."""
    h = v + gain * x
    return *_respond(h, v_threshold, v_reset, surrogate, detach_reset), {"h": h}


def leaking(
    x: Tensor, v: Tensor, *, rate: Tensor, gain: Tensor | None, v_leak: Tensor,
    v_threshold: Any, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    """LI and LIF, with `rate = dt / tau` and `gain = r * rate`, or None for `r = 1`.

    The two forms round as `LIF` does with and without `decay_input`.
    """
    h = leak(x if gain is None else gain * x, v, lambda change: change * rate, v_leak, gain is None)
    return *_respond(h, v_threshold, v_reset, surrogate, detach_reset), {"h": h}


def current_based(
    x: Tensor, v: Tensor, i: Tensor, *, alpha: Tensor, beta: Tensor, gain: Tensor, drift: Tensor,
    v_threshold: Any, v_reset: Any, surrogate: Any, detach_reset: bool,
) -> _Outputs:  # fmt: skip
    """CubaLI and CubaLIF. As in `SynapticLIF`, `i` is what the current adds to `v` in a step."""
    i = alpha * i + gain * x
    h = beta * v + i + drift
    return *_respond(h, v_threshold, v_reset, surrogate, detach_reset), i, {"h": h}


def threshold(x: Tensor, *, v_threshold: Tensor, surrogate: Any) -> Any:
    return surrogate(x - v_threshold)
