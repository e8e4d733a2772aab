"""The built-in surrogates, which differ in the slope that gradients see.

Each takes a tensor `u` of any shape, usually the voltage less the threshold. It returns 1 where
`u >= 0`, or with `strict=True` where `u > 0`, and 0 elsewhere. Its other arguments may be numbers
or tensors. They can change at any time, and get no gradient.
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
    """Gives each built-in the keyword `strict`, and the limits of its arguments."""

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
    """The slope is `alpha * p * (1 - p)`, where `p` is the sigmoid of `alpha` times `u`.

    Example:
        >>> snncore.surrogate.Sigmoid().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.0707])
    """

    alpha: Value = 4.0

    def derivative(self, u: Tensor) -> Tensor:
        return _sigmoid_slope(u, self.alpha)


@dataclass(eq=False, repr=False)
class ATan(_BuiltIn):
    """The slope is `(alpha / 2) / (1 + (pi / 2 * alpha * u)^2)`. A larger `alpha` is sharper.

    Example:
        >>> snncore.surrogate.ATan().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.0920])
    """

    alpha: Value = 2.0

    def derivative(self, u: Tensor) -> Tensor:
        return (self.alpha / 2) / (1 + (math.pi / 2 * self.alpha * u) ** 2)


@dataclass(eq=False, repr=False)
class PiecewiseQuadratic(_BuiltIn):
    """The slope is `max(0, alpha - alpha^2 * |u|)`. A larger `alpha` is sharper.

    Example:
        >>> snncore.surrogate.PiecewiseQuadratic().derivative(torch.tensor([0.0, 1.0]))
        tensor([1., 0.])
    """

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return torch.relu(self.alpha - self.alpha**2 * u.abs())


@dataclass(eq=False, repr=False)
class PiecewiseExp(_BuiltIn):
    """The slope is `alpha / 2 * exp(-alpha * |u|)`. A larger `alpha` is sharper.

    Example:
        >>> snncore.surrogate.PiecewiseExp().derivative(torch.tensor([0.0, 1.0]))
        tensor([0.5000, 0.1839])
    """

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return self.alpha / 2 * torch.exp(-self.alpha * u.abs())


@dataclass(eq=False, repr=False)
class SoftSign(_BuiltIn):
    """The slope is `1 / (2 * alpha * (1 / alpha + |u|)^2)`. A larger `alpha` is sharper.

    Example:
        >>> snncore.surrogate.SoftSign().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.1111])
    """

    alpha: Value = 2.0

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / (2 * self.alpha * (1 / self.alpha + u.abs()) ** 2)


@dataclass(eq=False, repr=False)
class SuperSpike(_BuiltIn):
    """The slope is `alpha / (1 + |u|)^2`. The peak's height is `alpha`.

    Example:
        >>> snncore.surrogate.SuperSpike().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.2500])
    """

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return self.alpha / (1 + u.abs()) ** 2


@dataclass(eq=False, repr=False)
class FastSigmoid(_BuiltIn):
    """The slope is `1 / (1 + slope * |u|)^2`. A larger `slope` is sharper.

    Example:
        >>> snncore.surrogate.FastSigmoid().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.0015])
    """

    slope: Value = 25.0

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / (1 + self.slope * u.abs()) ** 2


@dataclass(eq=False, repr=False)
class Erf(_BuiltIn):
    """The slope is `alpha / sqrt(pi) * exp(-(alpha * u)^2)`. A larger `alpha` is sharper.

    Example:
        >>> snncore.surrogate.Erf().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.1284, 0.0207])
    """

    alpha: Value = 2.0

    def derivative(self, u: Tensor) -> Tensor:
        return self.alpha / math.sqrt(math.pi) * torch.exp(-((self.alpha * u) ** 2))


@dataclass(eq=False, repr=False)
class Rect(_BuiltIn):
    """The slope is `alpha` where `|u| < 0.5 / alpha`, else 0.

    Example:
        >>> snncore.surrogate.Rect().derivative(torch.tensor([0.0, 1.0]))
        tensor([1., 0.])
    """

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return (u.abs() < 0.5 / self.alpha).to(u) * self.alpha


@dataclass(eq=False, repr=False)
class NonzeroSignLogAbs(_BuiltIn):
    """The slope is `1 / (1 / alpha + |u|)`. The peak's height is `alpha`.

    Example:
        >>> snncore.surrogate.NonzeroSignLogAbs().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.5000])
    """

    alpha: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / (1 / self.alpha + u.abs())


@dataclass(eq=False, repr=False)
class PiecewiseLeakyReLU(_BuiltIn):
    """The slope is `1 / (2 * w)` within `w` of the threshold, else `c`.

    Example:
        >>> snncore.surrogate.PiecewiseLeakyReLU().derivative(torch.tensor([0.0, 1.0]))
        tensor([0.5000, 0.0100])
    """

    w: Value = 1.0
    c: Value = 0.01

    def derivative(self, u: Tensor) -> Tensor:
        return _select(u.abs() < self.w, 1 / (2 * self.w), self.c, like=u)


@dataclass(eq=False, repr=False)
class S2NN(_BuiltIn):
    """The slope is that of `Sigmoid` with `alpha` where `u < 0`, else `beta` over `u + 1`.

    Example:
        >>> snncore.surrogate.S2NN().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.5000])
    """

    alpha: Value = 4.0
    beta: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return torch.where(u < 0, _sigmoid_slope(u, self.alpha), self.beta / (u.relu() + 1))


@dataclass(eq=False, repr=False)
class QPseudoSpike(_BuiltIn):
    """The slope is `(1 + 2 * |u| / (alpha - 1))^-alpha`. `alpha` must be above 1.

    Example:
        >>> snncore.surrogate.QPseudoSpike().derivative(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.1111])
    """

    alpha: Value = 2.0
    _limits: ClassVar[Mapping[str, Limit]] = {"alpha": ABOVE_ONE}

    def derivative(self, u: Tensor) -> Tensor:
        return (1 + 2 * u.abs() / (self.alpha - 1)) ** -self.alpha


@dataclass(eq=False, repr=False)
class LeakyKReLU(_BuiltIn):
    """The slope is `k` where `u >= 0`, else `leak`.

    Example:
        >>> snncore.surrogate.LeakyKReLU().derivative(torch.tensor([0.0, 1.0]))
        tensor([1., 1.])
    """

    leak: Value = 0.0
    k: Value = 1.0

    def derivative(self, u: Tensor) -> Tensor:
        return _select(u >= 0, self.k, self.leak, like=u)


@dataclass(eq=False, repr=False)
class FakeNumericalGradient(_BuiltIn):
    """The slope is `1 / |u|`, but at most `alpha`.

    Example:
        >>> snncore.surrogate.FakeNumericalGradient().derivative(torch.tensor([0.0, 1.0]))
        tensor([0.3000, 0.3000])
    """

    alpha: Value = 0.3

    def derivative(self, u: Tensor) -> Tensor:
        return 1 / u.abs().clamp(min=1 / self.alpha)


@dataclass(eq=False, repr=False)
class LogTailedReLU(_BuiltIn):
    """The slope is `alpha` where `u <= 0`, 1 up to `u = 1`, then `1 / u`.

    Example:
        >>> snncore.surrogate.LogTailedReLU().derivative(torch.tensor([0.0, 1.0]))
        tensor([0., 1.])
    """

    alpha: Value = 0.0
    _limits: ClassVar[Mapping[str, Limit]] = {"alpha": ANY}

    def derivative(self, u: Tensor) -> Tensor:
        return torch.where(u <= 0, self.alpha, 1 / u.clamp(min=1))


@dataclass(eq=False, repr=False)
class StraightThrough(_BuiltIn):
    """The slope is 1 everywhere.

    Example:
        >>> snncore.surrogate.StraightThrough().derivative(torch.tensor([0.0, 1.0]))
        tensor([1., 1.])
    """

    def derivative(self, u: Tensor) -> Tensor:
        return u**0


_METHODS = (types.MethodType, types.BuiltinMethodType)  # Newer torch has `apply` in C.


class _OfFunction(Surrogate):
    """Wraps an autograd.Function. Each Function gets a subclass, which Dynamo can guard on."""

    function: ClassVar[Any]

    def __call__(self, u: Any) -> Any:
        return self.function.apply(u)

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_surrogate, (self.function.apply,)


def _as_surrogate(value: Any) -> Any:
    """Wraps `SomeFunction.apply`, and returns other values unchanged. Pickles name this."""
    owner = value.__self__ if isinstance(value, _METHODS) else None
    is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return _class_for(owner)() if is_apply and value.__name__ == "apply" else value


@functools.cache
def _class_for(function: type) -> Any:
    return type(function.__name__, (_OfFunction,), {"function": function})
