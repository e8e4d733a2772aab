"""The stand-in for a tensor while a step is traced. It records what torch would compute."""

import dataclasses
import functools
import inspect
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snncore.program.decompositions import DECOMPOSITIONS, where
from snncore.program.graph import Graph, round_to_float32
from snncore.program.recorder import StepRecorder
from snncore.program.refusals import (
    ASKS_FOR_DTYPE,
    RECURRENT,
    SEVERAL_INPUTS,
    UntraceableError,
    refusing,
    unsupported,
)

_NO_INDEX = "a step sees one neuron at a time, so it cannot index, except with a comparison"


def _binary(op: str, *, swap: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: self.compute(op, *((other, self) if swap else (self, other)))


def _logical(op: str) -> Callable[..., "Symbol"]:
    def combine(self: "Symbol", *others: Any) -> "Symbol":
        node = self.graph.apply(op, *map(_condition, (self, *others)))
        return Symbol(self.graph, node, selection=_selection_of(self, *others))

    return combine


def _arithmetic(op: str, *, on_booleans: str) -> Callable[["Symbol", Any], "Symbol"]:
    def combine(self: "Symbol", other: Any) -> "Symbol":
        if self.is_boolean and isinstance(other, Symbol) and other.is_boolean:
            return _logical(on_booleans)(self, other)
        return self.compute(op, self, other)

    return combine


def _in_place(operation: Callable[..., Any]) -> Any:
    return lambda self, *args, **kwargs: self.overwrite(operation(self, *args, **kwargs))


@dataclasses.dataclass(eq=False)
class Memory:
    """Stands for a storage. Symbols share one where their tensors may share memory."""

    version: int = 0
    holder: str | None = None  # An autograd.Function that keeps it for its backward.


class Symbol:
    """A node of a graph, with the operators and methods of a tensor.

    `narrow` marks a value made of booleans and literals alone, such as `(v > 1) * 0.1`. torch
    gives those float32 even when the input is float64. `selection` is the node of `mask`, for a
    value that comes from `x[mask]`.
    """

    __array_ufunc__ = None  # Makes NumPy scalars defer to our reflected operators.

    def __init__(
        self, graph: Graph, node: int, *, narrow: bool = False, selection: int | None = None
    ) -> None:
        self.graph, self.selection = graph, selection
        self.is_boolean = graph.is_boolean(node)
        self.narrow = narrow or self.is_boolean
        self._node, self.memory, self._version = node, Memory(), 0

    @property
    def node(self) -> int:
        if self._version != self.memory.version:
            raise UntraceableError(
                "it reads a value whose memory was changed in place through another tensor, such "
                "as its .detach(), .data, .to(...) or .float(). Change a .clone() instead."
            )
        return self._node

    @property
    def is_changed(self) -> bool:
        """Whether the symbol, or one that may share its memory, has been changed in place."""
        return self.memory.version > 0

    def real(self, value: Any, *, narrow: bool = False) -> int:
        """The node for a symbol or a literal used as a number."""
        graph, value = self.graph, self._adopted(value)
        if isinstance(value, Symbol):
            if value.graph is not graph:
                raise UntraceableError("it uses a value kept from another call. Make it a state.")
            if value.is_boolean:
                return graph.apply("where", value.node, graph.constant(1), graph.constant(0))
            return value.node
        if not isinstance(value, numbers.Real):
            raise UntraceableError(f"it uses a {type(value).__name__} where a number belongs.")
        if math.isnan(value):
            raise UntraceableError("it uses the constant NaN. Any other number is accepted.")
        return graph.constant(round_to_float32(float(value)) if narrow else float(value))

    def _adopted(self, value: Any) -> Any:
        """A tensor of one number becomes a constant. Guards see one that comes from outside."""
        if not isinstance(value, Tensor):
            return value
        if value.numel() != 1 or value.dim() > 1 or value.requires_grad:
            raise UntraceableError(
                "it uses a tensor that is not one of its arguments. Pass that tensor as a "
                "keyword-only parameter, or write a plain number."
            )
        constant = Symbol(self.graph, self.real(value.item()), narrow=value.dtype != torch.float64)
        return constant != 0 if value.dtype == torch.bool else constant

    def lift(self, value: Any) -> "Symbol":
        """A symbol or a literal, as a value of the arithmetic's dtype."""
        return Symbol(self.graph, self.real(value), selection=_selection_of(value))

    def draw(self, op: str) -> "Symbol":
        """A new random number for each neuron, as a value of the arithmetic's dtype."""
        assert isinstance(self.graph, StepRecorder)
        return Symbol(self.graph, self.graph.draw(op), selection=self.selection)

    def compute(self, op: str, *operands: Any, condition: Any = None) -> "Symbol":
        selection = _selection_of(*operands, condition)
        given = [self._adopted(value) for value in operands]
        if selection is not None:
            given = [v._selected(selection) if isinstance(v, Symbol) else v for v in given]
        narrow = all(value.narrow for value in given if isinstance(value, Symbol))
        args = [self.real(value, narrow=narrow) for value in given]
        if op == "where":
            args.insert(0, _condition(condition))
        node = self.graph.apply(op, *args)
        if narrow and op != "where" and not self.graph.is_boolean(node):
            node = self.graph.apply("single", node)
        return Symbol(self.graph, node, narrow=narrow, selection=selection)

    def _selected(self, mask: int) -> "Symbol":
        """Selects the neurons in `mask`. The others may give NaN, so they pass no gradient."""
        graph, node = self.graph, self.node
        if self.selection is None and not self.is_boolean:
            node = graph.apply("where", mask, node, graph.apply("detach", node))
        return Symbol(graph, node, narrow=self.narrow, selection=mask)

    __add__ = __radd__ = _arithmetic("add", on_booleans="or")
    __mul__ = __rmul__ = _arithmetic("mul", on_booleans="and")
    __truediv__ = _binary("div")
    __rpow__ = _binary("pow", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __and__, __or__, __invert__ = _logical("and"), _logical("or"), _logical("not")
    __hash__ = object.__hash__
    __abs__ = DECOMPOSITIONS["abs"]
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ipow__ = _in_place(operator.pow)

    __bool__ = refusing(
        "Python's `if`, `and`, `or`, `not`, `max` and `min` need one answer, but each neuron has "
        "its own. Write torch.where(condition, a, b), & | ~, torch.maximum or .clamp(min=...)."
    )
    __float__ = __int__ = __index__ = __round__ = item = refusing(
        "it needs a Python number, but this value is only known at run time. Write torch's "
        "function (torch.exp, not math.exp)."
    )
    __len__ = __iter__ = refusing(
        f"it unpacks a value, which is one number, or gives it to torch.tensor. {SEVERAL_INPUTS}."
    )
    __matmul__ = __rmatmul__ = refusing(f"`@` is not supported. {RECURRENT}.")

    def __getitem__(self, mask: Any) -> "Symbol":
        return self._selected(self._mask(mask, SEVERAL_INPUTS))

    def __setitem__(self, mask: Any, value: Any) -> None:
        node = self._mask(mask, "Write torch.where(condition, a, b)")
        if isinstance(value := self._adopted(value), Symbol):
            _selection_of(value, self._selected(node))
            value = Symbol(self.graph, value.node, narrow=value.narrow)
        self.overwrite(where(mask, value, self).cast(self))

    def _mask(self, mask: Any, advice: str) -> int:
        if not (isinstance(mask, Symbol) and mask.is_boolean) or _selection_of(self, mask):
            raise UntraceableError(f"{_NO_INDEX}. {advice}.")
        return mask.node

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

    def __xor__(self, other: Any) -> "Symbol":
        return _logical("and")(self | other, ~(self & other))

    def __pos__(self) -> "Symbol":
        return self

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self.compute("mul", self.compute("div", 1, self), other)  # As torch does.

    def __pow__(self, exponent: Any) -> "Symbol":
        if isinstance(exponent, numbers.Real) and exponent in _SIMPLE_POWERS:
            return _SIMPLE_POWERS[exponent](self)
        return self.compute("pow", self, exponent)

    def with_slope(self, u: "Symbol", slope: Any) -> "Symbol":
        """Returns the same value, with `slope` as its derivative by `u` and no other gradient."""
        return self.compute("with_slope", self, u, slope)

    # Memory. Whether `.to(x)` copies depends on the dtypes, so it counts as sharing.

    def clone(self) -> "Symbol":
        return Symbol(self.graph, self.node, narrow=self.narrow, selection=self.selection)

    def detach(self) -> "Symbol":
        return self._view(self.clone() if self.is_boolean else self.compute("detach", self))

    data = property(detach, refusing("it assigns to .data. Assign the value itself."))

    def cast(self, target: Any) -> "Symbol":
        """`.to(target)`, for another symbol, a dtype, or a symbol's dtype or device."""
        if isinstance(target, _Property):
            target = target.for_cast(self)
        if isinstance(target, Symbol) and target is self:
            return self._view(self.clone())
        if isinstance(target, Symbol):
            target = torch.bool if target.is_boolean else torch.float32 if target.narrow else None
        if target is torch.bool:
            return self._view(self.clone() if self.is_boolean else self != 0)
        if target is not None and target is not torch.float32:
            raise UntraceableError(f"it converts a value to {target}. Write .to(x) for another x.")
        node, narrow = self.real(self), target is not None
        if narrow and not self.narrow:
            node = self.graph.apply("single", node)
        return self._view(Symbol(self.graph, node, narrow=narrow, selection=self.selection))

    def _view(self, result: "Symbol") -> "Symbol":
        if result.is_boolean == self.is_boolean:
            result.memory, result._version = self.memory, self._version
        return result

    def overwrite(self, result: "Symbol") -> "Symbol":
        """Changes this symbol itself, so that each name for it sees the change."""
        if (self.is_boolean and not result.is_boolean) or result.selection != self.selection:
            raise UntraceableError("it changes in place a value that cannot hold the result.")
        if self.memory.holder:
            raise UntraceableError(
                f"it changes in place a value that {self.memory.holder} keeps for its backward. "
                "Write it out of place, as with torch.where."
            )
        self._node = result.cast(self).node
        self._version = self.memory.version = self.memory.version + 1
        return self

    def fill_(self, value: Any) -> "Symbol":
        return self.overwrite(self.lift(value).cast(self))

    copy_, zero_ = fill_, functools.partialmethod(fill_, 0)

    def uniform_(self, low: Any = 0.0, /, to: Any = 1.0, **options: Any) -> "Symbol":
        return self.fill_((self.rand_like(**options) * (to - low) + low).detach())

    def normal_(self, mean: Any = 0.0, std: Any = 1.0, **options: Any) -> "Symbol":
        return self.fill_((self.randn_like(**options) * std + mean).detach())

    def bernoulli_(self, p: Any = 0.5, **options: Any) -> "Symbol":
        return self.fill_(self.lift(0).rand_like(**options) < p)

    @property
    def dtype(self) -> "_Property":
        return _Property(self, "dtype")

    @property
    def device(self) -> "_Property":
        return _Property(self, "device")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_operation(name), self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), func.__name__
        name = name[2:-2] if name.startswith("__") else name
        given = (v.owner if isinstance(v, _Property) else v for v in (*args, *kwargs.values()))
        symbol = next((value for value in given if isinstance(value, Symbol)), None)
        if symbol is not None and name in ("tensor", "as_tensor"):
            return symbol._constant(*args, **kwargs)
        if symbol is None or kwargs.pop("out", None) is not None:
            raise unsupported(name if symbol is None else f"{name}(out=)")
        name += "_" * bool(kwargs.pop("inplace", False))
        is_method = name != "where" or func is not torch.where
        operation = _operation(name) if is_method else where
        if not args and "input" in kwargs and is_method:
            args = (kwargs.pop("input"),)
        if name.endswith("_") and not isinstance(args[0], Symbol):
            raise UntraceableError("it changes a constant in place. Write `a = a + b`.")
        kwargs = {key: symbol._adopted(value) for key, value in kwargs.items()}
        return operation(*map(symbol._adopted, args), **kwargs)

    def _constant(self, data: Any, dtype: Any = None, device: Any = None) -> Any:
        """`torch.tensor`, with a symbol's dtype or device. torch truly divides by such a tensor."""
        exact = self._adopted(torch.tensor(data, dtype=torch.float64, device="cpu"))
        constant = exact.to(torch.float32 if dtype is None else dtype, device=device)
        return constant if device is None else constant.detach()


class _Property:
    """A symbol's dtype or device. A trace serves every one, so it may only convert to them."""

    def __init__(self, owner: Symbol, name: str) -> None:
        self.owner, self._name, self._token = owner, name, object()
        if name == "dtype" and isinstance(owner.graph, StepRecorder):
            owner.graph.unused_dtypes.add(self._token)  # Nothing else would show an `is` on it.

    def for_cast(self, value: Symbol) -> Symbol:
        """The symbol whose dtype `value.to(self)` has."""
        getattr(self.owner.graph, "unused_dtypes", set()).discard(self._token)
        return self.owner if self._name == "dtype" else value

    __getattr__ = __eq__ = __str__ = refusing(ASKS_FOR_DTYPE)
    __torch_function__ = Symbol.__torch_function__


def _operation(name: str) -> Callable[..., Any]:
    if (function := DECOMPOSITIONS.get(name.strip("_"))) is None:
        raise unsupported(name)

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            reason = f"`{name}` is not supported with those arguments: {error}."
            raise UntraceableError(reason) from None
        return function(*args, **kwargs)

    return _in_place(checked) if name.endswith("_") else checked


def _condition(value: Any) -> int:
    if isinstance(value, Symbol) and value.is_boolean:
        return value.node
    raise UntraceableError("& | ~ and torch.where need a comparison, such as `s > 0`.")


def _selection_of(*values: Any) -> int | None:
    masks = {value.selection for value in values if isinstance(value, Symbol)} - {None}
    if len(masks) > 1:
        raise UntraceableError("it combines what two different masks select, which mixes neurons.")
    return next(iter(masks), None)


# torch computes these powers without pow().
_SIMPLE_POWERS: dict[Any, Callable[[Any], Symbol]] = {
    0: lambda x: x.lift(1),
    0.5: lambda x: x.sqrt(),
    1: lambda x: x.clone(),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
