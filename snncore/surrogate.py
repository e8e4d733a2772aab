"""The built-in surrogates. They differ in the derivative.

Each fires where `u >= 0`, or with `strict=True` where `u > 0`.
"""

import functools
import math
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from snncore.runtime.spike import Surrogate
from snncore.runtime.values import ABOVE_ONE, ANY, POSITIVE, Limit, Value

__all__ = [
    "S2NN",
    "ATan",
    "Erf",
    "FakeNumericalGradient",
    "FastSigmoid",
    "LeakyKReLU",
    "LogTailedReLU",
    "NonzeroSignLogAbs",
    "PiecewiseExp",
    "PiecewiseLeakyReLU",
    "PiecewiseQuadratic",
    "QPseudoSpike",
    "Rect",
    "Sigmoid",
    "SoftSign",
    "StraightThrough",
    "SuperSpike",
]


_LIMITS: Mapping[str, Limit] = {
    **dict.fromkeys(("alpha", "slope", "w"), POSITIVE),
    **dict.fromkeys(("beta", "c", "leak", "k"), ANY),
}


@dataclass(eq=False, repr=False)
class _BuiltIn(Surrogate):
    strict: bool = field(default=False, kw_only=True)
    _has_strict = True
    _limits = _LIMITS  # With an annotation, it would count among the fields.


def _sigmoid_slope(u: Tensor, alpha: Value) -> Tensor:
    p = torch.sigmoid(alpha * u)
    return alpha * p * (1 - p)


def _select(condition: Tensor, a: Value, b: Value, like: Tensor) -> Tensor:
    # torch.where would make two plain numbers float32, whatever the dtype of `like`.
    chosen = condition.to(like)
    return chosen * a + (1 - chosen) * b


@dataclass(eq=False, repr=False)
class Sigmoid(_BuiltIn):
    """`alpha * p * (1 - p)`, with `p = sigmoid(alpha * u)`."""

    alpha: Value = 4.0

    def derivative(self, u: Tensor) -> Tensor:
        return _sigmoid_slope(u, self.alpha)


@dataclass(eq=False, repr=False)
class ATan(_BuiltIn):
    """`(alpha / 2) / (1 + (pi / 2 * alpha * u)^2)`."""

    alpha: Value = 2.0

    def derivative(self, u: Tensor) -> Tensor:
        return (self.alpha / 2) / (1 + (math.pi / 2 * self.alpha * u) ** 2)


@dataclass(eq=False, repr=False)
class PiecewiseQuadratic(_BuiltIn):
    """`max(0, alpha - alpha^2 * |u|)`."""

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return torch.relu(self.alpha - self.alpha**2 * u.abs())


@dataclass(eq=False, repr=False)
class PiecewiseExp(_BuiltIn):
    """`alpha / 2 * exp(-alpha * |u|)`."""

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return self.alpha / 2 * torch.exp(-self.alpha * u.abs())


@dataclass(eq=False, repr=False)
class SoftSign(_BuiltIn):
    """`1 / (2 * alpha * (1 / alpha + |u|)^2)`."""

    alpha: Value = 2.0

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / (2 * self.alpha * (1 / self.alpha + u.abs()) ** 2)


@dataclass(eq=False, repr=False)
class SuperSpike(_BuiltIn):
    """`alpha / (1 + |u|)^2`."""

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return self.alpha / (1 + u.abs()) ** 2


@dataclass(eq=False, repr=False)
class FastSigmoid(_BuiltIn):
    """`1 / (1 + slope * |u|)^2`."""

    slope: Value = 25.0

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / (1 + self.slope * u.abs()) ** 2


@dataclass(eq=False, repr=False)
class Erf(_BuiltIn):
    """`alpha / sqrt(pi) * exp(-(alpha * u)^2)`."""

    alpha: Value = 2.0

    def derivative(self, u: Tensor) -> Tensor:
        return self.alpha / math.sqrt(math.pi) * torch.exp(-((self.alpha * u) ** 2))


@dataclass(eq=False, repr=False)
class Rect(_BuiltIn):
    """`alpha` where `|u| < 0.5 / alpha`, else 0."""

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return (u.abs() < 0.5 / self.alpha).to(u) * self.alpha


@dataclass(eq=False, repr=False)
class NonzeroSignLogAbs(_BuiltIn):
    """`1 / (1 / alpha + |u|)`."""

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / (1 / self.alpha + u.abs())


@dataclass(eq=False, repr=False)
class PiecewiseLeakyReLU(_BuiltIn):
    """`1 / (2 * w)` where `|u| < w`, else `c`."""

    w: Value = 1.0
    c: Value = 0.01

    def derivative(self, u: Tensor) -> Tensor:
        return _select(u.abs() < self.w, 1 / (2 * self.w), self.c, like=u)


@dataclass(eq=False, repr=False)
class S2NN(_BuiltIn):
    """Sigmoid's derivative where `u < 0`, else `beta / (u + 1)`."""

    alpha: Value = 4.0
    beta: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return torch.where(u < 0, _sigmoid_slope(u, self.alpha), self.beta / (u.relu() + 1))


@dataclass(eq=False, repr=False)
class QPseudoSpike(_BuiltIn):
    """`(1 + 2 * |u| / (alpha - 1))^-alpha`."""

    alpha: Value = 2.0
    _limits: ClassVar[Mapping[str, Limit]] = {"alpha": ABOVE_ONE}

    def derivative(self, u: Tensor) -> Tensor:
        return (1 + 2 * u.abs() / (self.alpha - 1)) ** -self.alpha


@dataclass(eq=False, repr=False)
class LeakyKReLU(_BuiltIn):
    """`k` where `u >= 0`, else `leak`."""

    leak: Value = 0.0
    k: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return _select(u >= 0, self.k, self.leak, like=u)


@dataclass(eq=False, repr=False)
class FakeNumericalGradient(_BuiltIn):
    """`min(1 / |u|, alpha)`."""

    alpha: Value = 0.3

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / u.abs().clamp(min=1 / self.alpha)


@dataclass(eq=False, repr=False)
class LogTailedReLU(_BuiltIn):
    """`alpha` where `u <= 0`, 1 up to `u = 1`, then `1 / u`."""

    alpha: Value = 0.0
    _limits: ClassVar[Mapping[str, Limit]] = {"alpha": ANY}

    def derivative(self, u: Tensor) -> Tensor:
        return torch.where(u <= 0, self.alpha, 1 / u.clamp(min=1))


@dataclass(eq=False, repr=False)
class StraightThrough(_BuiltIn):
    """1 everywhere."""

    def derivative(self, u: Tensor) -> Tensor:
        return u**0


_METHODS = (types.MethodType, types.BuiltinMethodType)  # Newer torch has `apply` in C.


class _OfFunction(Surrogate):
    """An autograd.Function as a parameter. Each has a class, since Dynamo can guard on that."""

    function: ClassVar[Any]

    def __call__(self, u: Any) -> Any:
        return self.function.apply(u)

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_surrogate, (self.function.apply,)


def _as_surrogate(value: Any) -> Any:
    """Makes a surrogate of `SomeFunction.apply`, and leaves other values. Pickles name it."""
    owner = value.__self__ if isinstance(value, _METHODS) else None
    is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return _class_for(owner)() if is_apply and value.__name__ == "apply" else value


@functools.cache
def _class_for(function: type) -> Any:
    return type(function.__name__, (_OfFunction,), {"function": function})
