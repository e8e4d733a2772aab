"""SpikingJelly's surrogates. Each takes a tensor of any shape, and returns spikes of that shape.

With `spiking=False`, a surrogate returns its smooth primitive function instead. Each built-in
class also has a lower-case form, which stands for SpikingJelly's autograd.Function.

Example:
    >>> from snncore.compat.spikingjelly import surrogate
    >>> surrogate.atan.apply(torch.tensor([-1.0, 1.0]), 2.0)
    tensor([0., 1.])
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from snncore import surrogate as core
from snncore.compat.spikingjelly._missing import explaining_absence
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import check_value, is_number

__all__ = [
    "S2NN",
    "ATan",
    "Erf",
    "FakeNumericalGradient",
    "LeakyKReLU",
    "LogTailedReLU",
    "MultiArgsSurrogateFunctionBase",
    "NonzeroSignLogAbs",
    "PiecewiseExp",
    "PiecewiseLeakyReLU",
    "PiecewiseQuadratic",
    "QPseudoSpike",
    "Rect",
    "Sigmoid",
    "SoftSign",
    "SquarewaveFourierSeries",
    "SuperSpike",
    "SurrogateFunctionBase",
    "heaviside",
    *("atan", "erf", "fake_numerical_gradient", "leaky_k_relu", "log_tailed_relu"),
    *("nonzero_sign_log_abs", "piecewise_exp", "piecewise_leaky_relu", "piecewise_quadratic"),
    *("q_pseudo_spike", "rect", "s2nn", "sigmoid", "soft_sign", "squarewave_fourier_series"),
    "super_spike",
]
__getattr__ = explaining_absence(__name__)


def heaviside(x: Tensor) -> Tensor:
    """Return 1 where `x >= 0` and 0 elsewhere, in the dtype of `x`, with no gradient.

    Example:
        >>> from snncore.compat.spikingjelly import surrogate
        >>> surrogate.heaviside(torch.tensor([-1.0, 0.0]))
        tensor([0., 1.])
    """
    return (x >= 0).to(x)


class MultiArgsSurrogateFunctionBase(nn.Module):
    """The base of a surrogate that keeps its own arguments and writes its own `forward`.

    Args:
        spiking: If false, `forward` should return the smooth primitive function.

    Example:
        >>> from snncore.compat.spikingjelly import surrogate
        >>> surrogate.MultiArgsSurrogateFunctionBase(spiking=False).spiking
        False
    """

    def __init__(self, spiking: bool, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.spiking = spiking

    def set_spiking_mode(self, spiking: bool) -> None:
        """Choose between spikes and the primitive function."""
        self.spiking = spiking


class SurrogateFunctionBase(MultiArgsSurrogateFunctionBase):
    """The base of a surrogate that writes `spiking_function`, and perhaps `primitive_function`.

    Args:
        alpha: The second argument of both functions, usually the sharpness.
        spiking: If false, a call returns the smooth primitive function.

    Example:
        >>> from snncore.compat.spikingjelly import surrogate
        >>> class Mine(surrogate.SurrogateFunctionBase):
        ...     spiking_function = staticmethod(surrogate.atan.apply)
        >>> Mine(alpha=2.0)(torch.ones(1))
        tensor([1.])
    """

    _arguments: ClassVar[tuple[str, ...]] = ("alpha",)

    def __init__(self, alpha: Any, spiking: bool = True) -> None:
        super().__init__(spiking)
        self.alpha = alpha

    @classmethod
    def spiking_function(cls, x: Tensor, *arguments: Any) -> Tensor:
        """Return the spikes, with the surrogate gradient."""
        raise NotImplementedError(f"{cls.__name__} must define spiking_function(x, alpha)")

    @classmethod
    def primitive_function(cls, x: Tensor, *arguments: Any) -> Any:
        """Return the smooth function whose derivative is the surrogate gradient."""
        raise NotImplementedError(f"{cls.__name__} has no primitive function. Set spiking=True.")

    def forward(self, x: Tensor) -> Any:
        """Return the spikes, or the primitive function if `spiking` is off."""
        function = self.spiking_function if self.spiking else self.primitive_function
        return function(x, *(getattr(self, name) for name in self._arguments))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*self._arguments, "spiking"))


class _BuiltIn(SurrogateFunctionBase):
    _derivative: ClassVar[type[Surrogate]]
    _primitive: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, spiking: bool, *arguments: Any) -> None:
        MultiArgsSurrogateFunctionBase.__init__(self, spiking)
        for name, value in zip(self._arguments, arguments, strict=True):
            if is_number(value) and (limit := self._derivative._limits.get(name)):
                check_value(f"{type(self).__name__}'s {name}", value, limit)
            setattr(self, name, value)

    @classmethod
    def spiking_function(cls, x: Tensor, *arguments: Any) -> Tensor:
        named = dict(zip(cls._arguments, arguments, strict=True))
        return cls._derivative._from_attributes(named)(x)

    @classmethod
    def primitive_function(cls, x: Tensor, *arguments: Any) -> Any:
        return (cls._primitive or super().primitive_function)(x, *arguments)


def _odd(x: Tensor, right_half: Callable[[Tensor], Any]) -> Any:
    """Extends `right_half` to an odd function. Unlike with `abs`, 0 gets the right half's slope."""
    side = 2 * heaviside(x) - 1
    return side * right_half(side * x)


class Sigmoid(_BuiltIn):
    """As `snncore.surrogate.Sigmoid`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.Sigmoid()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.Sigmoid

    def __init__(self, alpha: Any = 4.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return torch.sigmoid(alpha * x)


class ATan(_BuiltIn):
    """As `snncore.surrogate.ATan`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.ATan()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.ATan

    def __init__(self, alpha: Any = 2.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return 0.5 + torch.atan(math.pi / 2 * alpha * x) / math.pi


class PiecewiseQuadratic(_BuiltIn):
    """As `snncore.surrogate.PiecewiseQuadratic`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.PiecewiseQuadratic()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.PiecewiseQuadratic

    def __init__(self, alpha: Any = 1.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @classmethod
    def spiking_function(cls, x: Tensor, *arguments: Any) -> Tensor:
        """Return the spikes. Outside the window the gradient is 0, even for an infinite one."""
        (alpha,) = arguments
        return super().spiking_function(torch.where(x.abs() > 1 / alpha, x.detach(), x), alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return 0.5 + _odd(x, lambda u: (1 - torch.relu(1 - alpha * u) ** 2) / 2)


class PiecewiseExp(_BuiltIn):
    """As `snncore.surrogate.PiecewiseExp`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.PiecewiseExp()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.PiecewiseExp

    def __init__(self, alpha: Any = 1.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return 0.5 + _odd(x, lambda u: (1 - torch.exp(-alpha * u)) / 2)


class SoftSign(_BuiltIn):
    """As `snncore.surrogate.SoftSign`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.SoftSign()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.SoftSign

    def __init__(self, alpha: Any = 2.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return 0.5 + x / (2 / alpha + 2 * x.abs())


class SuperSpike(_BuiltIn):
    """As `snncore.surrogate.SuperSpike`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.SuperSpike()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.SuperSpike

    def __init__(self, alpha: Any = 1.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)


class NonzeroSignLogAbs(_BuiltIn):
    """As `snncore.surrogate.NonzeroSignLogAbs`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.NonzeroSignLogAbs()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.NonzeroSignLogAbs

    def __init__(self, alpha: Any = 1.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return _odd(x, lambda u: torch.log(1 + alpha * u))


class Erf(_BuiltIn):
    """As `snncore.surrogate.Erf`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.Erf()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.Erf

    def __init__(self, alpha: Any = 2.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return (1 + torch.erf(alpha * x)) / 2


class Rect(_BuiltIn):
    """As `snncore.surrogate.Rect`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.Rect()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.Rect

    def __init__(self, alpha: Any = 1.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return (0.5 + alpha * x).clamp(0, 1)


class _SteeperLeakyReLU(core.PiecewiseLeakyReLU):
    def derivative(self, u: Tensor) -> Tensor:
        return super().derivative(u) * (1 + (u.abs() < self.w).to(u))


class PiecewiseLeakyReLU(_BuiltIn):
    """A slope of `1 / w` within `w` of 0, else `c`. In `snncore.surrogate` it is `1 / (2 * w)`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.PiecewiseLeakyReLU()(torch.ones(1))
        tensor([1.])
    """

    _derivative, _arguments = _SteeperLeakyReLU, ("w", "c")

    def __init__(self, w: Any = 1.0, c: Any = 0.01, spiking: bool = True) -> None:
        super().__init__(spiking, w, c)

    @staticmethod
    def _primitive(x: Tensor, w: Any, c: Any) -> Any:
        return 0.5 + _odd(x, lambda u: torch.where(u > w, 0.5 + c * (u - w), u / (2 * w)))


class _Cosines(Surrogate):
    harmonics: tuple[int, ...]
    period: Any

    def derivative(self, u: Tensor) -> Any:
        waves = (torch.cos(k * 2 * math.pi / self.period * u) for k in self.harmonics)
        return 4 / self.period * sum(waves, 0 * u)


class SquarewaveFourierSeries(_BuiltIn):
    """The slope of a Fourier series of a square wave of `T_period`, with one term fewer than `n`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.SquarewaveFourierSeries()(torch.ones(1))
        tensor([1.])
    """

    _derivative, _arguments = _Cosines, ("n", "T_period")

    def __init__(self, n: int = 2, T_period: Any = 8, spiking: bool = True) -> None:
        super().__init__(spiking, n, T_period)

    @classmethod
    def spiking_function(cls, x: Tensor, *arguments: Any) -> Tensor:
        n, period = arguments
        return _Cosines._from_attributes({"harmonics": _harmonics(n), "period": period})(x)

    @staticmethod
    def _primitive(x: Tensor, n: int, period: Any) -> Any:
        waves = (torch.sin(k * 2 * math.pi / period * x) / k for k in _harmonics(n))
        return 0.5 + 2 / math.pi * sum(waves, 0 * x)


def _harmonics(n: int) -> tuple[int, ...]:
    return tuple(range(1, 2 * n - 1, 2))


class S2NN(_BuiltIn):
    """As `snncore.surrogate.S2NN`, with `alpha` and `beta`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.S2NN()(torch.ones(1))
        tensor([1.])
    """

    _derivative, _arguments = core.S2NN, ("alpha", "beta")

    def __init__(self, alpha: Any = 4.0, beta: Any = 1.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha, beta)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any, beta: Any) -> Any:
        above = 0.5 + beta * torch.log(1e-5 + (1 + x).abs())
        return torch.where(x < 0, torch.sigmoid(alpha * x), above)


class QPseudoSpike(_BuiltIn):
    """As `snncore.surrogate.QPseudoSpike`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.QPseudoSpike()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.QPseudoSpike

    def __init__(self, alpha: Any = 2.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        return 0.5 + _odd(x, lambda u: (1 - (1 + 2 * u / (alpha - 1)) ** (1 - alpha)) / 2)


class LeakyKReLU(_BuiltIn):
    """As `snncore.surrogate.LeakyKReLU`, with `leak` and `k`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.LeakyKReLU()(torch.ones(1))
        tensor([1.])
    """

    _derivative, _arguments = core.LeakyKReLU, ("leak", "k")

    def __init__(self, spiking: bool = True, leak: Any = 0.0, k: Any = 1.0) -> None:
        super().__init__(spiking, leak, k)

    @staticmethod
    def _primitive(x: Tensor, leak: Any, k: Any) -> Any:
        return torch.where(x >= 0, k * x, leak * x)


class FakeNumericalGradient(_BuiltIn):
    """As `snncore.surrogate.FakeNumericalGradient`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.FakeNumericalGradient()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.FakeNumericalGradient

    def __init__(self, alpha: Any = 0.3) -> None:
        super().__init__(True, alpha)


class LogTailedReLU(_BuiltIn):
    """As `snncore.surrogate.LogTailedReLU`.

    Example:
        >>> snncore.compat.spikingjelly.surrogate.LogTailedReLU()(torch.ones(1))
        tensor([1.])
    """

    _derivative = core.LogTailedReLU

    def __init__(self, alpha: Any = 0.0, spiking: bool = True) -> None:
        super().__init__(spiking, alpha)

    @staticmethod
    def _primitive(x: Tensor, alpha: Any) -> Any:
        below = torch.where(x > 0, x, alpha * x)
        return torch.where(x > 1, 1 + torch.log(x.clamp(min=1)), below)


class _FunctionForm:
    """Stands for one of SpikingJelly's autograd.Functions, as in `sigmoid.apply(x, 4.0)`."""

    _surrogate: type[_BuiltIn]
    _defaults: tuple[float, ...]

    def __init__(self, surrogate: type[_BuiltIn], *defaults: float) -> None:
        vars(self).update(_surrogate=surrogate, _defaults=defaults)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"assigning {name} would change no node here. Give the nodes your own "
            "autograd.Function's `apply` as their surrogate_function."
        )

    def apply(self, x: Tensor, *arguments: Any) -> Tensor:
        """Return the spikes, with the surrogate's gradient."""
        arguments += self._defaults[len(arguments) :]
        if len(arguments) != len(names := self._surrogate._arguments):
            raise TypeError(f"apply takes x, and then {', '.join(names)}")
        return self._surrogate.spiking_function(x, *arguments)


atan = _FunctionForm(ATan)
erf = _FunctionForm(Erf)
fake_numerical_gradient = _FunctionForm(FakeNumericalGradient)
leaky_k_relu = _FunctionForm(LeakyKReLU)
log_tailed_relu = _FunctionForm(LogTailedReLU)
nonzero_sign_log_abs = _FunctionForm(NonzeroSignLogAbs)
piecewise_exp = _FunctionForm(PiecewiseExp)
piecewise_leaky_relu = _FunctionForm(PiecewiseLeakyReLU, 1, 0.01)
piecewise_quadratic = _FunctionForm(PiecewiseQuadratic)
q_pseudo_spike = _FunctionForm(QPseudoSpike)
rect = _FunctionForm(Rect)
s2nn = _FunctionForm(S2NN)
sigmoid = _FunctionForm(Sigmoid)
soft_sign = _FunctionForm(SoftSign)
squarewave_fourier_series = _FunctionForm(SquarewaveFourierSeries)
super_spike = _FunctionForm(SuperSpike)
