"""Each operation that a step may use: its value, and torch's gradient, ties included."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import snncore
from snncore.testing.case import Case, case
from snncore.testing.oracle import around, assert_matches, loop, require, state_names, uniform

EXACT: dict[str, Callable[[Any, Any], Any]] = {
    "arithmetic": lambda a, b: (a + b) * (a - b) / (b * b + 1) - (-a) + (+b),
    "literals": lambda a, b: 0.1 + 0.3 * a - (0.7 - b) * 3,
    "division by literals": lambda a, b: a / 3 + b / 0.7 + a / 1.7 + b / 0.9 + a / 0.013,
    "division of a literal": lambda a, b: 0.3 / (a * a + 0.7),
    "comparisons": lambda a, b: (a < b) * a + (a <= b) * b + (a > b) * a * b + (a >= 0.5) * a,
    "equality": lambda a, b: (a == b) * a + (a != 0) * b + (1 < a) * b,  # noqa: SIM300
    "logic": lambda a, b: ((a > 0) & ~(b > 0) | (a == b)).to(a) * a,
    "boolean arithmetic": lambda a, b: ((a > 0) + (b > 0)) * a + (a > 0) * (b > 0) * b,
    "float32 by default": lambda a, b: ((a > 0) * 0.1 + 0.2) * b + torch.where(a > b, 0.1, 0.7),
    "where": lambda a, b: torch.where(a > b, a * 2, b) + a.where(b > 0, 0.3),
    "where on booleans": lambda a, b: torch.where(a > 0, b > 0, b < 0) * a,
    "detach": lambda a, b: a.detach() * b + a,
    "clamp": lambda a, b: a.clamp(-1, 0.5) + torch.clamp(b, min=0) + torch.clamp(a, max=1),
    "clamp between values": lambda a, b: torch.clamp(a, b, b * b) + a.clamp(max=b),
    "extremes": lambda a, b: torch.maximum(a, b) + 3 * a.minimum(b),
    "abs and sign": lambda a, b: abs(a) + b.abs() * torch.sign(a),
    "relu": lambda a, b: torch.relu(a) + b.relu() + F.relu(a - b),
    "floor and round": lambda a, b: a.floor() * b + torch.round(b) * a,
    "simple powers": lambda a, b: a**2 + b**3 + a**1 + b**0,
}
ROUNDED: dict[str, Callable[[Any, Any], Any]] = {
    "exp and log": lambda a, b: a.exp() + torch.log(b * b + 0.5),
    "sqrt": lambda a, b: (a * a + 1).sqrt() + (b * b + 1) ** 0.5,
    "tanh and sigmoid": lambda a, b: torch.tanh(a) * b.sigmoid(),
    "softplus": lambda a, b: F.softplus(a * 60) + F.softplus(b, beta=2.0, threshold=1.0),
    "erf": lambda a, b: torch.erf(a) * b,
    "sin and cos": lambda a, b: a.sin() * torch.cos(b),
    "powers": lambda a, b: (a * a + 1) ** b + 2**a + b**4 + (a * a + 1) ** -1 + (b + 3) ** -2,
    "power of zero": lambda a, b: a.abs() ** (b.abs() + 1),
}


def _operation(name: str, dtype: torch.dtype, device: torch.device) -> None:
    ties = torch.arange(-2, 2.5, 0.5, dtype=dtype)
    pairs = torch.cat([torch.cartesian_prod(ties, ties), torch.rand(200, 2, dtype=dtype) * 4 - 2])
    a, b = (column.contiguous().to(device).requires_grad_() for column in pairs.unbind(1))

    def step(x: Tensor, *, b: Tensor) -> Any:
        return ((EXACT | ROUNDED)[name](x, b),)

    assert_matches(step, a.unsqueeze(0), {"b": b}, exact=name in EXACT)


def _rounding_to(dtype: torch.dtype, device: torch.device) -> None:
    """Checks rounding at ties, overflow, infinity and NaN, which a gradient scaler relies on."""

    def step(x: Tensor, *, shift: Tensor) -> Any:
        return (torch.maximum(x + shift, x - math.inf),)

    half_ulp = torch.finfo(dtype).eps / 2
    shift = torch.tensor(
        [half_ulp, 3 * half_ulp, 0.3, 1e5, 3.4e38, math.inf, math.nan], device=device
    )
    x = torch.ones(1, len(shift), dtype=dtype, device=device)
    got, wanted = (run(step, x, {"shift": shift}).spikes for run in (snncore.scan, loop))
    require(torch.allclose(got, wanted, 0, 0, equal_nan=True), f"got {got}, and not {wanted}")


def _float32_spikes_in_float64(device: torch.device) -> None:
    """Checks that ptxas does not reuse one step's conversion of a 0 or a 1 for the next."""

    def step(
        x: Any, v: Any, *, threshold: Any, r: Any, c: Any, dt: Any, gain: Any, fire: Any
    ) -> Any:
        due = fire(v - threshold).detach().float()
        v = x * r * (1 / (r * c)) * dt + (1 - dt / (r * c)) * v - due * threshold
        return fire(v - threshold) * gain, v

    x = uniform(6, 18, device=device, dtype=torch.float64)
    numbers = {"threshold": 0.7, "r": 1.5, "c": 2.0, "dt": 0.8, "gain": 0.9}
    params = {name: x.new_tensor([value]) for name, value in numbers.items()}
    fire = snncore.surrogate.ATan(strict=True)
    assert_matches(step, x, params | {"fire": fire}, record=["v"], exact=False)


def _unusual_states(device: torch.device) -> None:
    def step(x: Any, a: Any, b: Any, held: Any, flag: Any, literal: Any, *, gain: Any) -> Any:
        return x * a + held * flag + literal, b, a + x * gain, held, x > 1, 0.5

    state = {name: uniform(5, device=device) for name in state_names(step)}
    params = {"gain": around(0.5, 5, device=device)}
    assert_matches(step, uniform(18, 5, device=device), params, state, record=["a", "literal"])


def _output_ignores_the_input(device: torch.device) -> None:
    def step(x: Tensor, *, level: Tensor) -> Any:
        return (level * level,)

    assert_matches(step, uniform(3, 5, device=device), {"level": around(0.5, 5, device=device)})


def _names_never_reach_the_kernel(device: torch.device) -> None:
    def step(tl: Any, n: Any, x: Any, *, block: Any, float: Any, t7: Any) -> Any:
        return tl * block + n, x * float, n + t7, {"class; import os": tl}

    params = {"block": 0.5, "float": 0.25, "t7": 2.0}
    assert_matches(step, uniform(3, 5, device=device), params, record=["class; import os"])


def cases() -> Iterator[Case]:
    for name in EXACT | ROUNDED:
        yield from (case(_operation, name, dtype) for dtype in (torch.float32, torch.float64))
    yield from (case(_rounding_to, dtype) for dtype in (torch.float16, torch.bfloat16))
    yield case(_float32_spikes_in_float64)
    yield from map(
        case, (_unusual_states, _output_ignores_the_input, _names_never_reach_the_kernel)
    )
