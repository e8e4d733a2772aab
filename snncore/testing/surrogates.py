"""Every surrogate against its formula in plain Python."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore.testing.case import Case, case
from snncore.testing.oracle import (
    assert_close,
    assert_matches,
    fatigue,
    fatigue_params,
    require,
    uniform,
)


def _bell(z: float) -> float:
    return math.exp(-abs(z)) / (1 + math.exp(-abs(z))) ** 2


# Arguments other than the defaults, and the derivative in plain Python.
FORMULAS: dict[str, tuple[tuple[float, ...], Callable[[float], float]]] = {
    "Sigmoid": ((3.0,), lambda u: 3 * _bell(3 * u)),
    "ATan": ((3.0,), lambda u: 1.5 / (1 + (1.5 * math.pi * u) ** 2)),
    "PiecewiseQuadratic": ((2.0,), lambda u: max(0, 2 - 4 * abs(u))),
    "PiecewiseExp": ((3.0,), lambda u: 1.5 * math.exp(-3 * abs(u))),
    "SoftSign": ((3.0,), lambda u: 1 / (6 * (1 / 3 + abs(u)) ** 2)),
    "SuperSpike": ((3.0,), lambda u: 3 / (1 + abs(u)) ** 2),
    "FastSigmoid": ((7.0,), lambda u: 1 / (1 + 7 * abs(u)) ** 2),
    "Erf": ((1.5,), lambda u: 1.5 / math.sqrt(math.pi) * math.exp(-2.25 * u * u)),
    "Rect": ((2.0,), lambda u: 2 if abs(u) < 0.25 else 0),
    "NonzeroSignLogAbs": ((3.0,), lambda u: 1 / (1 / 3 + abs(u))),
    "PiecewiseLeakyReLU": ((0.75, 0.1), lambda u: 1 / 1.5 if abs(u) < 0.75 else 0.1),
    "S2NN": ((3.0, 0.7), lambda u: 3 * _bell(3 * u) if u < 0 else 0.7 / (u + 1)),
    "QPseudoSpike": ((2.5,), lambda u: (1 + 2 * abs(u) / 1.5) ** -2.5),
    "LeakyKReLU": ((0.1, 0.7), lambda u: 0.7 if u >= 0 else 0.1),
    "FakeNumericalGradient": ((0.8,), lambda u: min(1 / abs(u), 0.8) if u else 0.8),
    "LogTailedReLU": ((0.1,), lambda u: 0.1 if u <= 0 else 1 if u <= 1 else 1 / u),
    "StraightThrough": ((), lambda u: 1),
}
GRID = [i / 8 for i in range(-24, 25)]  # It holds every kink above.


def _fire(x: Tensor, *, spike: Any) -> Any:
    return spike(x)


def _surrogate(name: str, dtype: torch.dtype, device: torch.device) -> None:
    arguments, formula = FORMULAS[name]
    spike = getattr(snncore.surrogate, name)(*arguments)
    largest = torch.finfo(dtype).max
    u = torch.tensor([[*GRID, largest, -largest, 1e-30]], dtype=dtype, device=device)
    spikes = snncore.scan(_fire, u.requires_grad_(), {"spike": spike}).spikes
    (slope,) = torch.autograd.grad(spikes.sum(), u)
    expected = torch.tensor([formula(point) for point in GRID], dtype=dtype, device=device)
    require(torch.equal(spikes, (u >= 0).to(dtype)), "it does not fire exactly where u >= 0")
    require(slope.isfinite().all(), "the derivative is not finite for every finite u")
    assert_close(slope[0, : len(GRID)], expected, "the derivative")


def _strict_surrogate(device: torch.device) -> None:
    u = torch.tensor([GRID], device=device, requires_grad=True)
    spikes = snncore.scan(_fire, u, {"spike": snncore.surrogate.ATan(3.0, strict=True)}).spikes
    require(torch.equal(spikes, (u > 0).float()), "it does not fire exactly where u > 0")
    expected = torch.tensor([[*map(FORMULAS["ATan"][1], GRID)]], device=device)
    assert_close(torch.autograd.grad(spikes.sum(), u)[0], expected, "the derivative")


class _Triangle(snncore.Surrogate):
    def __init__(self, width: Any, normalised: bool) -> None:
        self.width = width
        self.normalised = normalised

    def derivative(self, u: Tensor) -> Tensor:
        peak = torch.relu(1 - (u / self.width).abs())
        return peak / torch.sqrt(self.width) if self.normalised else peak


def _user_surrogate(normalised: bool, device: torch.device) -> None:
    params = fatigue_params(5, device=device) | {"surrogate": _Triangle(0.7, normalised)}
    assert_matches(fatigue, uniform(4, 3, 5, device=device), params)


def cases() -> Iterator[Case]:
    for name in FORMULAS:
        yield from (case(_surrogate, name, dtype) for dtype in (torch.float32, torch.float64))
    yield case(_strict_surrogate)
    yield from (case(_user_surrogate, normalised) for normalised in (True, False))
