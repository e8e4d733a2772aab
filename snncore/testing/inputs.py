"""Steps with several inputs: each way to broadcast one, and each dtype that it may have."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore.testing.case import Case, case
from snncore.testing.layouts import COPIED, DENSE, WIDE
from snncore.testing.lengths import assert_matches_each_sample
from snncore.testing.oracle import DTYPES, around, assert_matches, real_dtype, require, uniform

# For a first input of the shape [T, 2, 3, 4, 5], the axes along which a later one varies.
_VARYING = {
    "every axis": (0, 1, 2, 3, 4),
    "no axis": (),
    "time": (0,),
    "all but time": (1, 2, 3, 4),
    "time and batch": (0, 1),
    "time and channels": (0, 2),
    "all but batch": (0, 2, 3, 4),
    "axes apart": (0, 1, 4),
}
_LAYOUTS = {"contiguous": Tensor.contiguous} | DENSE


def gated(x: Tensor, leak: Tensor, gate: Tensor, v: Tensor, *, gain: Tensor, surrogate: Any) -> Any:
    """A neuron with a decay that varies in time, and a mask on its current."""
    h = leak * v + gain * x * gate
    s = surrogate(h - 1)
    return s, h * (1 - s), {"h": h}


def gated_params(*shape: int, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    gain = around(0.9, *shape, device=device, dtype=real_dtype(dtype))
    return {"gain": gain, "surrogate": snncore.surrogate.ATan()}


def gated_inputs(*shape: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The shapes are `[T, batch, H]`, `[T, 1, H]`, and `[T, batch, H]` for the bool."""
    steps, _, features = shape
    x = uniform(*shape, device=device, dtype=dtype)
    leak = uniform(steps, 1, features, high=1, device=device, dtype=dtype)
    return x, leak, (torch.rand(shape) < 0.8).to(device)


def _three_inputs(dtype: torch.dtype, steps: int, device: torch.device) -> None:
    inputs = gated_inputs(steps, 3, 11, device=device, dtype=dtype)
    params = gated_params(11, device=device, dtype=dtype)
    state = {"v": uniform(3, 11, high=0.5, device=device, dtype=real_dtype(dtype))}
    spikes = assert_matches(gated, inputs, params, state, record=["h"])
    require(spikes.min() < spikes.max(), "the check's own neurons all do the same")


def _three_inputs_wide(dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    steps, batch, features = shape
    batch = batch if device.type == "cuda" else 2
    inputs = gated_inputs(steps, batch, features, device=device, dtype=dtype)
    assert_matches(gated, inputs, gated_params(device=device, dtype=dtype))


def _later_input_varies_along(axes: str, layout: str, device: torch.device) -> None:
    x = _LAYOUTS[layout](uniform(3, 2, 3, 4, 5, device=device))
    shape = [size if axis in _VARYING[axes] else 1 for axis, size in enumerate(x.shape)]
    leak, gate = uniform(*shape, high=1, device=device), (torch.rand(shape) < 0.8).to(device)
    assert_matches(gated, (x, leak, gate), gated_params(device=device, dtype=x.dtype))


def _later_input_layout(name: str, device: torch.device) -> None:
    x, leak = (uniform(3, 2, 3, 4, 5, high=high, device=device) for high in (2, 1))
    inputs = (x, *map((DENSE | COPIED)[name], (leak, leak > 0.2)))
    assert_matches(gated, inputs, gated_params(device=device, dtype=x.dtype))


def _mixed_dtypes(first: torch.dtype, later: torch.dtype, device: torch.device) -> None:
    x, leak, gate = gated_inputs(3, 2, 5, device=device, dtype=later)
    inputs = (x.detach().to(first).requires_grad_(), leak, gate.to(later).requires_grad_())
    # A float64 gradient that comes from float32 arithmetic is only as exact as that.
    coarsest = torch.float32 if later == torch.float64 else None
    params = gated_params(device=device, dtype=first)
    assert_matches(gated, inputs, params, gradient_dtype=coarsest)


def _gradient_of_a_later_input_alone(device: torch.device) -> None:
    x, leak, gate = gated_inputs(18, 3, 5, device=device, dtype=torch.float32)
    params = {"gain": 0.9, "surrogate": snncore.surrogate.ATan()}
    assert_matches(gated, (x.detach(), leak, gate), params)


def _unread_and_repeated_inputs(device: torch.device) -> None:
    def step(unread: Tensor, a: Tensor, b: Tensor, v: Tensor) -> Any:
        return a * b + v, 0.5 * v + a

    shared = uniform(3, 1, 5, device=device)
    assert_matches(step, (uniform(3, 2, 5, device=device), shared, shared), {})


def _three_inputs_with_lengths(steps: int, device: torch.device) -> None:
    x, leak, gate = gated_inputs(steps, 3, 5, device=device, dtype=torch.float32)
    params = gated_params(5, device=device, dtype=x.dtype)
    assert_matches_each_sample(gated, (x, leak, gate), params, [steps, 0, steps - 2])


def cases() -> Iterator[Case]:
    yield from (case(_three_inputs, dtype, steps) for dtype in DTYPES for steps in (5, 35))
    yield from (case(_three_inputs_wide, *pair) for pair in WIDE.items())
    for axes in _VARYING:
        yield from (case(_later_input_varies_along, axes, layout) for layout in _LAYOUTS)
    yield from (case(_later_input_layout, name) for name in DENSE | COPIED)
    half, single, double = torch.float16, torch.float32, torch.float64
    for pair in ((half, single), (single, torch.bfloat16), (single, double), (double, half)):
        yield case(_mixed_dtypes, *pair)
    yield from (case(_three_inputs_with_lengths, steps) for steps in (4, 19))
    yield from map(case, (_gradient_of_a_later_input_alone, _unread_and_repeated_inputs))
