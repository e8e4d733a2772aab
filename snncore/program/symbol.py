"""The stand-in for a tensor while a step is traced. It records what torch would compute."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from snncore.program.graph import Graph, round_to_float32

# At a bound, clamp passes its whole gradient to its input up to torch 2.13. From 2.14 it passes
# half at a tensor bound, and none at a plain number.
_CLAMP_SHARES_TIES = torch.__version__ >= "2.14"
_FUNCTIONS = (
    *("where", "clamp", "minimum", "maximum", "abs", "sign", "relu", "exp", "log", "sqrt"),
    *("tanh", "sigmoid", "softplus", "erf", "sin", "cos", "floor", "round"),
)
_SUPPORTED = (
    "A step may use + - * / **, comparisons, & | ~, .detach(), .to(other) and torch's "
    + ", ".join(_FUNCTIONS)
)
_SEVERAL_INPUTS = (
    "For several inputs, name each as an argument, as in step(exc, inh, v), and build the layer "
    "with inputs=2"
)
_RECURRENT = (
    "A step sees one neuron at a time, so it cannot multiply by a matrix. For a recurrent layer, "
    "take the product out of the step, and wrap the neuron in snncore.Recurrent, or give scan the "
    "weight as recurrent="
)
_PRODUCTS = "matmul __matmul__ __rmatmul__ mm bmm mv addmm linear einsum T t mT"
_ADVICE = {
    name: advice
    for names, advice in {
        "sum mean amax amin norm std var prod any all softmax": (
            "A step sees one neuron at a time: combine neurons in a layer before or after it"
        ),
        _PRODUCTS: _RECURRENT,
        "rand_like randn_like bernoulli poisson dropout": "Pass the noise as one more input",
        "unbind chunk split": _SEVERAL_INPUTS,
        "max min": "For the larger or smaller of two values write torch.maximum or torch.minimum",
        "float double half type type_as dtype": "To make a comparison a number write .to(x)",
        "zeros_like ones_like full_like": "Write the plain number instead",
        "clip clamp_min clamp_max": "Write .clamp(min=..., max=...)",
        "add sub mul div pow square neg reciprocal": "Write it with + - * / **",
    }.items()
    for name in names.split()
}


class UntraceableError(Exception):
    """Says what is wrong and what to write instead. The tracer adds the user's line."""


def _unsupported(name: str) -> UntraceableError:
    return UntraceableError(f"`{name}` is not supported. {_ADVICE.get(name, _SUPPORTED)}.")


def _refuse(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise UntraceableError(message)

    return refuse


def _unary(op: str) -> Callable[["Symbol"], "Symbol"]:
    return lambda self: self.compute(op, self)


def _binary(op: str, *, swap: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: self.compute(op, *((other, self) if swap else (self, other)))


def _logical(op: str) -> Callable[..., "Symbol"]:
    def combine(self: "Symbol", *others: Any) -> "Symbol":
        return type(self)(self.graph, self.graph.apply(op, *map(self._condition, (self, *others))))

    return combine


def _arithmetic(op: str, *, on_booleans: str) -> Callable[["Symbol", Any], "Symbol"]:
    def combine(self: "Symbol", other: Any) -> "Symbol":
        if self.is_boolean and isinstance(other, Symbol) and other.is_boolean:
            return _logical(on_booleans)(self, other)
        return self.compute(op, self, other)

    return combine


class Symbol:
    """A node of a graph, with the operators and methods of a tensor.

    `narrow` marks a value made of booleans and literals alone, such as `(v > 1) * 0.1`. torch
    gives those float32 even when the input is float64.
    """

    __array_ufunc__ = None  # Makes NumPy scalars defer to our reflected operators.

    def __init__(self, graph: Graph, node: int, *, narrow: bool = False) -> None:
        self.graph = graph
        self.node = node
        self.is_boolean = graph.is_boolean(node)
        self.narrow = narrow or self.is_boolean

    def real(self, value: Any, *, narrow: bool = False) -> int:
        """The node for a symbol or a literal used as a number."""
        graph = self.graph
        if isinstance(value, Symbol):
            if value.graph is not graph:
                raise UntraceableError("it uses a value kept from another call. Make it a state.")
            if value.is_boolean:
                return graph.apply("where", value.node, graph.constant(1), graph.constant(0))
            return value.node
        if isinstance(value, torch.Tensor):
            raise UntraceableError(
                "it uses a tensor that is not one of its arguments. Pass that tensor as a "
                "keyword-only parameter, or write a plain number."
            )
        if not isinstance(value, numbers.Real):
            raise UntraceableError(f"it uses a {type(value).__name__} where a number belongs.")
        if math.isnan(value):
            raise UntraceableError("it uses the constant NaN. Any other number is accepted.")
        return graph.constant(round_to_float32(float(value)) if narrow else float(value))

    def lift(self, value: Any) -> "Symbol":
        """A symbol or a literal, as a value of the arithmetic's dtype."""
        return type(self)(self.graph, self.real(value))

    def compute(self, op: str, *operands: Any, condition: Any = None) -> "Symbol":
        narrow = all(value.narrow for value in operands if isinstance(value, Symbol))
        args = [self.real(value, narrow=narrow) for value in operands]
        if op == "where":
            args.insert(0, self._condition(condition))
        node = self.graph.apply(op, *args)
        if narrow and op != "where" and not self.graph.is_boolean(node):
            node = self.graph.apply("single", node)
        return type(self)(self.graph, node, narrow=narrow)

    def _condition(self, value: Any) -> int:
        if isinstance(value, Symbol) and value.is_boolean:
            return value.node
        raise UntraceableError("& | ~ and torch.where need a comparison, such as `s > 0`.")

    __add__ = __radd__ = _arithmetic("add", on_booleans="or")
    __mul__ = __rmul__ = _arithmetic("mul", on_booleans="and")
    __truediv__ = _binary("div")
    __rpow__ = _binary("pow", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __and__, __or__, __invert__ = _logical("and"), _logical("or"), _logical("not")
    __hash__ = object.__hash__
    abs = __abs__ = _unary("abs")
    exp, log, sqrt, erf = _unary("exp"), _unary("log"), _unary("sqrt"), _unary("erf")
    tanh, sigmoid, sin, cos = _unary("tanh"), _unary("sigmoid"), _unary("sin"), _unary("cos")
    floor, round = _unary("floor"), _unary("round")

    __bool__ = _refuse(
        "Python's `if`, `and`, `or`, `not`, `max` and `min` need one answer, but each neuron has "
        "its own. Write torch.where(condition, a, b), & | ~, torch.maximum or .clamp(min=...)."
    )
    __float__ = __int__ = __index__ = __round__ = _refuse(
        "it needs a Python number, but this value is only known at run time. Write torch's "
        "function (torch.exp, not math.exp)."
    )
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = _refuse(
        "it changes a value in place. Write `v = v + x`, not `v += x`."
    )
    __getitem__ = _refuse(
        f"a step sees one neuron at a time, so it cannot index. {_SEVERAL_INPUTS}."
    )
    __len__ = __iter__ = _refuse(f"it unpacks a value, which is one number. {_SEVERAL_INPUTS}.")
    __setitem__ = _refuse(
        "a step sees one neuron at a time, so it cannot index. Write torch.where(condition, a, b)."
    )
    __matmul__ = __rmatmul__ = _refuse(f"`@` is not supported. {_RECURRENT}.")

    def _not_boolean(self, *others: Any) -> None:
        if any(isinstance(value, Symbol) and value.is_boolean for value in (self, *others)):
            raise UntraceableError("torch cannot subtract a comparison. Write `(v > 1).to(v)`.")

    def __sub__(self, other: Any) -> "Symbol":
        self._not_boolean(other)
        return self.compute("sub", self, other)

    def __rsub__(self, other: Any) -> "Symbol":
        self._not_boolean(other)
        return self.compute("sub", other, self)

    def __neg__(self) -> "Symbol":
        self._not_boolean()
        return self.compute("neg", self)

    def __pos__(self) -> "Symbol":
        return self

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self.compute("mul", self.compute("div", 1, self), other)  # As torch does.

    def __pow__(self, exponent: Any) -> "Symbol":
        if isinstance(exponent, numbers.Real) and exponent in _SIMPLE_POWERS:
            return _SIMPLE_POWERS[exponent](self)
        return self.compute("pow", self, exponent)

    def detach(self) -> "Symbol":
        return self if self.is_boolean else self.compute("detach", self)

    def to(self, other: Any) -> "Symbol":
        if not isinstance(other, Symbol):
            raise UntraceableError("`.to` takes another value of the step. Write .to(x).")
        if other.is_boolean:
            return self if self.is_boolean else self != 0
        return self.as_float32() if other.narrow else self.lift(self)

    def as_float32(self) -> "Symbol":
        return type(self)(self.graph, self.graph.apply("single", self.real(self)), narrow=True)

    def with_slope(self, u: "Symbol", slope: Any) -> "Symbol":
        """This value, with `slope` as its derivative by `u` and no other gradient."""
        return self.compute("with_slope", self, u, slope)

    def where(self, condition: Any, other: Any) -> "Symbol":
        return where(condition, self, other)

    def minimum(self, other: Any) -> "Symbol":
        return self._extreme("minimum", other)

    def maximum(self, other: Any) -> "Symbol":
        return self._extreme("maximum", other)

    def _extreme(self, op: str, other: Any) -> "Symbol":
        if isinstance(other, numbers.Real):
            raise UntraceableError(f"torch.{op} takes no plain number. Write .clamp(...).")
        return self.compute(op, self, other)

    def clamp(self, min: Any = None, max: Any = None) -> "Symbol":
        if min is None and max is None:
            raise UntraceableError("clamp needs `min`, `max` or both.")
        bounds = [isinstance(bound, Symbol) for bound in (min, max)]
        if not _CLAMP_SHARES_TIES:
            if all(bounds):
                min = where(min < max, min, min.detach())  # No gradient if `min >= max`.
            return _clamp(self, min, max, operator.lt)
        if not any(bounds):
            return _clamp(self, min, max, operator.le)
        raised = self if min is None else self.compute("maximum", self, min)
        shared = raised if max is None else self.compute("minimum", raised, max)
        return (
            where(min == max, _clamp(self, min, max, operator.lt), shared)
            if all(bounds)
            else shared
        )

    def sign(self) -> "Symbol":
        return (self > 0).to(self) - (self < 0).to(self)

    def relu(self) -> "Symbol":
        return where(self <= 0, 0, self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _unsupported(name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> "Symbol":
        kwargs = dict(kwargs or {})
        given, name = (*args, *kwargs.values()), func.__name__
        if name in _PRODUCTS.split():
            raise _unsupported(name)
        for value in given:
            if isinstance(value, torch.Tensor):
                _any_symbol(*given).real(value)
        if name not in _FUNCTIONS:
            raise _unsupported(name)
        if kwargs.pop("inplace", False) or kwargs.pop("out", None) is not None:
            raise UntraceableError(f"it runs {name} in place. Assign the result instead.")
        function: Callable[..., Symbol] = _FREE_FUNCTIONS.get(name) or getattr(cls, name)
        if not args and "input" in kwargs and name != "where":
            args = (kwargs.pop("input"),)
        return function(*args, **kwargs)


def _any_symbol(*values: Any) -> Symbol:
    return next(value for value in values if isinstance(value, Symbol))


def where(condition: Any, input: Any, other: Any) -> Symbol:
    if all(isinstance(value, Symbol) and value.is_boolean for value in (input, other)):
        chosen: Symbol = (condition & input) | (~condition & other)
        return chosen
    return _any_symbol(condition, input, other).compute("where", input, other, condition=condition)


def _clamp(x: Symbol, low: Any, high: Any, is_beyond: Callable[[Any, Any], Any]) -> Symbol:
    raised = x if low is None else where(is_beyond(x, low), low, x)
    return raised if high is None else where(is_beyond(high, raised), high, raised)


def _softplus(x: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    z = x * float(beta)
    is_linear = z > float(threshold)
    value = where(is_linear, x, x.compute("log1p", z.exp()) / beta)
    # The branch not taken overflows, and differentiating through it would give 0 * inf.
    return value.with_slope(x, where(is_linear, 1, z.sigmoid()))


_FREE_FUNCTIONS: dict[str, Callable[..., Symbol]] = {"where": where, "softplus": _softplus}
# torch computes these powers without pow().
_SIMPLE_POWERS: dict[Any, Callable[[Symbol], Symbol]] = {
    0: lambda x: x.lift(1),
    0.5: lambda x: x.sqrt(),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
