"""torch's elementwise functions, each written in the few operations that a kernel has.

Each takes symbols, and serves as a function of torch, as a method, and as an in-place method.
Only those that draw random numbers need an operation that a backend may lack.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch

from snncore.program.refusals import UntraceableError, unsupported

# At a bound, clamp passes its whole gradient to its input up to torch 2.13. From 2.14 it passes
# half at a tensor bound, and none at a plain number.
_CLAMP_SHARES_TIES = torch.__version__ >= "2.14"
_ATAN_TERMS = 11  # After two halvings of the angle, the next term is below float64's last bit.


def _is_literal(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def where(condition: Any, input: Any, other: Any) -> Any:
    if all(getattr(value, "is_boolean", False) for value in (input, other)):
        return (condition & input) | (~condition & other)
    symbol = next(value for value in (condition, input, other) if not _is_literal(value))
    return symbol.compute("where", input, other, condition=condition)


def _unary(op: str) -> Callable[[Any], Any]:
    return lambda x: x.compute(op, x)


def _extreme(op: str) -> Callable[..., Any]:
    def extreme(x: Any, other: Any = None, **options: Any) -> Any:
        if other is None or options or _is_literal(other):
            raise UntraceableError(
                f"a step sees one neuron at a time, so a {op} takes two tensors. With a plain "
                "number, write .clamp(...)."
            )
        return x.compute(op, x, other)

    return extreme


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise UntraceableError("clamp needs `min`, `max` or both.")
    bounds = [bound is not None and not _is_literal(bound) for bound in (min, max)]
    if not _CLAMP_SHARES_TIES:
        if all(bounds):
            min = where(min < max, min, min.detach())  # No gradient if `min >= max`.
        return _bounded(x, min, max, operator.lt)
    if not any(bounds):
        return _bounded(x, min, max, operator.le)
    raised = x if min is None else x.compute("maximum", x, min)
    shared = raised if max is None else x.compute("minimum", raised, max)
    return where(min == max, _bounded(x, min, max, operator.lt), shared) if all(bounds) else shared


def _bounded(x: Any, low: Any, high: Any, is_beyond: Callable[[Any, Any], Any]) -> Any:
    raised = x if low is None else where(is_beyond(x, low), low, x)
    return raised if high is None else where(is_beyond(high, raised), high, raised)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    z = x * float(beta)
    is_linear = z > float(threshold)
    value = where(is_linear, x, z.exp().log1p() / beta)
    # The branch not taken overflows, and differentiating through it would give 0 * inf.
    return value.with_slope(x, where(is_linear, 1, z.sigmoid()))


def _expm1(x: Any) -> Any:
    """Computes `exp(x) - 1` in a form that loses no digits near 0."""
    grown = x.exp()
    return ((x * 0.5).tanh() * (grown + 1)).with_slope(x, grown)


def _atan(x: Any) -> Any:
    """The Taylor series, on an angle of at most a quarter of 45 degrees."""
    is_steep = x.abs() > 1
    z = where(is_steep, 1 / x, x)
    for _ in range(2):
        z = z / (1 + (1 + z * z).sqrt())
    series: Any = 4 / (2 * _ATAN_TERMS - 1)
    for term in reversed(range(_ATAN_TERMS - 1)):
        series = 4 / (2 * term + 1) - z * z * series
    angle = z * series
    value = where(is_steep, x.sign() * (math.pi / 2) - angle, angle)
    return value.with_slope(x, 1 / (1 + x * x))


def _trunc(x: Any) -> Any:
    return where(x < 0, x.ceil(), x.floor())


def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "trunc"):
        # A floor division goes by the exact remainder, so that 1 // 0.1 is 9.
        raise UntraceableError(
            f"`div` is not supported with rounding_mode={rounding_mode!r}. Write (a / b).floor()."
        )
    return _trunc(x / other) if rounding_mode else x / other


def _to(x: Any, *targets: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if unknown := options.keys() - {"non_blocking"}:
        raise unsupported(f"to({unknown.pop()}=)")
    for target in (*targets, dtype, device):
        x = x if target is None else x.cast(target)
    return x.cast(x)


def _full_like(x: Any, fill_value: Any, requires_grad: bool = False, **options: Any) -> Any:
    if requires_grad:
        raise UntraceableError("it makes a tensor that requires grad. Pass that as a parameter.")
    dtype = options.pop("dtype", None)
    return _to(x.lift(fill_value), x if dtype is None else dtype, **options).detach()


def _drawing(op: str) -> Callable[..., Any]:
    def draw_like(x: Any, generator: Any = None, **options: Any) -> Any:
        if generator is not None:
            raise UntraceableError(
                "it draws from a generator of its own, and a kernel's seed comes from torch's. "
                "Leave out generator=, and call torch.manual_seed."
            )
        return _full_like(x, x.draw(op), **options)

    return draw_like


def _bernoulli(x: Any, p: Any = None, *, generator: Any = None) -> Any:
    return (_drawing("uniform")(x, generator) < (x if p is None else p)).to(x).detach()


def _normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Any:
    """As in torch, it passes no gradient to its arguments."""
    like = std if _is_literal(mean) else mean
    return (_drawing("normal")(like, generator) * std + mean).detach()


def _scaled(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def scaled(x: Any, other: Any, *, alpha: Any = None) -> Any:
        return combine(x, other if alpha is None else other * alpha)

    return scaled


def _with_other(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, other: combine(x, other)


_BY_NAMES: dict[str, Callable[..., Any]] = {
    **{op: _unary(op) for op in ("abs", "floor", "round", "sqrt", "exp", "log", "log1p")},
    **{op: _unary(op) for op in ("erf", "tanh", "sigmoid", "sin", "cos")},
    "ge greater_equal": _with_other(operator.ge),
    "gt greater": _with_other(operator.gt),
    "le less_equal": _with_other(operator.le),
    "lt less": _with_other(operator.lt),
    "eq": _with_other(operator.eq),
    "ne": _with_other(operator.ne),
    "add": _scaled(operator.add),
    "sub subtract": _scaled(operator.sub),
    "mul multiply": _with_other(operator.mul),
    "div divide": _div,
    "true_divide": _with_other(operator.truediv),
    "rsub": lambda x, other: other - x,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 / tensor2,
    "pow": lambda x, exponent: x**exponent,
    "neg negative": operator.neg,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "ceil": lambda x: -(-x).floor(),
    "trunc fix": _trunc,
    "frac": lambda x: x - _trunc(x).detach(),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sign sgn": lambda x: (x > 0).to(x) - (x < 0).to(x),
    "relu": lambda x: where(x <= 0, 0, x),
    "relu6": lambda x: _bounded(x, 0, 6, operator.le),
    "silu": lambda x: x * x.sigmoid(),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "heaviside": lambda x, values: where(x == 0, values, x > 0).to(x).detach(),
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "softplus": _softplus,
    "expm1": _expm1,
    "atan arctan": _atan,
    "maximum max": _extreme("maximum"),
    "minimum min": _extreme("minimum"),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _bounded(x, min_val, max_val, operator.le),
    "where": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x).to(x),
    "logical_and": lambda x, other: x.bool() & other.bool(),
    "logical_or": lambda x, other: x.bool() | other.bool(),
    "logical_xor": lambda x, other: x.bool() ^ other.bool(),
    "logical_not": lambda x: ~x.bool(),
    "to": _to,
    "type type_as": lambda x, other: x.cast(other),
    "float": lambda x: x.cast(torch.float32),
    "bool": lambda x: x.cast(torch.bool),
    "contiguous": lambda x: x.cast(x),
    "full_like": _full_like,
    "rand_like": _drawing("uniform"),
    "randn_like": _drawing("normal"),
    "bernoulli": _bernoulli,
    "normal": _normal,
    "zeros_like empty_like": lambda x, **options: _full_like(x, 0, **options),
    "ones_like": lambda x, **options: _full_like(x, 1, **options),
    "clone": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
}
DECOMPOSITIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
