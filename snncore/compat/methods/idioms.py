"""A symbol that also accepts common tensor idioms, such as `+=`, `.float()` and `zeros_like`."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from snncore.program.symbol import Symbol, UntraceableError
from snncore.program.trace import StepRecorder


def _like(x: Symbol, value: Any) -> Symbol:
    return x.lift(value).to(x).detach()


def _pairwise(method: Callable[[Any, Any], Symbol]) -> Callable[..., Symbol]:
    def extreme(a: Any, b: Any = None, **options: Any) -> Symbol:
        if not isinstance(b, Symbol) or options:
            raise UntraceableError("it takes a maximum or minimum over several neurons.")
        return method(a, b)

    return extreme


# The extra operations. Each works both as a method and as a function of torch.
_SPELLINGS: dict[str, Callable[..., Symbol]] = {
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg")},
    "div": operator.truediv,
    "square": lambda x: x * x,
    "clip": Symbol.clamp,
    "clamp_min": lambda x, min: x.clamp(min=min),
    "clamp_max": lambda x, max: x.clamp(max=max),
    "max": _pairwise(Symbol.maximum),
    "min": _pairwise(Symbol.minimum),
    "float": Symbol.as_float32,
    "type_as": Symbol.to,
    "clone": lambda x: type(x)(x.graph, x.node, narrow=x.narrow),
    "zeros_like": lambda x: _like(x, 0),
    "ones_like": lambda x: _like(x, 1),
    "full_like": lambda x, fill_value: _like(x, fill_value),
}


def _in_place(operation: Callable[[Any, Any], Symbol]) -> Any:
    def change(self: Symbol, other: Any) -> Symbol:
        """Updates the symbol itself, so that its aliases see the change, as with a tensor."""
        result = operation(self, other)
        self.node, self.is_boolean = result.node, result.is_boolean
        return self

    return change


class LenientSymbol(Symbol):
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)

    @property
    def data(self) -> Symbol:
        return self.detach()

    @property
    def dtype(self) -> Symbol:
        """The symbol itself, so that `.to(x.dtype)` works. It has no other use."""
        return self

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and isinstance(self.graph, StepRecorder):
            self.graph.check_grad_mode()
        if spelling := _SPELLINGS.get(name):
            return lambda *args, **kwargs: spelling(self, *args, **kwargs)
        return super().__getattr__(name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Symbol:
        spelling = _SPELLINGS.get(func.__name__)
        if spelling is None or any(isinstance(value, torch.Tensor) for value in args):
            return super().__torch_function__(func, types, args, kwargs)
        return spelling(*args, **(kwargs or {}))
