"""The spike function: a step going forward, and a surrogate's derivative going back."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.reference import scalar
from snncore.errors import check_flag
from snncore.program.recorder import Derivative, StepRecorder
from snncore.program.symbol import Symbol
from snncore.runtime.custom_gradients import with_slope
from snncore.runtime.fx import function_as_node
from snncore.runtime.values import ANY, Limit, check_value, is_number, without_numpy

_T = TypeVar("_T", Tensor, Symbol)


class Surrogate:
    """Called on `u`, it gives 1 where `u >= 0` and 0 elsewhere, with `derivative(u)` as its slope.

    Subclass it and write `derivative` with the operations that a step may use. Numbers and tensors
    stored on `self` are run-time values with no gradient, and `derivative` sees them as tensors.

    Args:
        strict: Fire only where `u > 0`.

    Example:
        >>> class Tent(snncore.Surrogate):
        ...     def derivative(self, u):
        ...         return (1 - u.abs()).clamp(min=0)
        >>> Tent()(torch.tensor([-0.5, 0.5]))
        tensor([0., 1.])
    """

    _limits: ClassVar[Mapping[str, Limit]] = {}
    # A subclass that never passes `strict` to `__init__` may have its own meaning for the name.
    _has_strict = False
    # Any assignment clears it, so that `_snapshot` shows a change to a slot too.
    _revision: object = None
    # Its attributes. It may have slots, and torch.compile cannot read a __dict__ in torch 2.11.
    _names: tuple[str, ...] = ()
    # The class's own numbers and flags, which an instance may override without `__setattr__`.
    _class_settings: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._class_settings = tuple(
            name
            for name in dir(cls)
            if not hasattr(Surrogate, name)
            and isinstance(getattr(cls, name, ()), int | float | str | None)
        )

    def __init__(self, *args: Any, strict: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # A subclass may have further bases.
        if strict is not None:
            self._has_strict = True
            self.strict = strict

    def derivative(self, u: Tensor) -> Tensor:
        """The slope that gradients see at `u`."""
        raise NotImplementedError(f"{type(self).__name__} must define derivative(self, u)")

    def __call__(self, u: _T) -> _T:
        if isinstance(u, Symbol):
            lifted = self._map_values(u.lift)
            draws = getattr(u.graph, "draw_count", 0)
            slope = lifted.derivative(u)  # type: ignore[arg-type]
            result = (fired := u.lift(self._fires(u))).with_slope(u, slope)
            if isinstance(u.graph, StepRecorder):
                again = (fired, u.clone()), functools.partial(_derive_again, result.node), draws
                u.graph.derivatives.append(Derivative(type(lifted), "derivative", lifted, *again))
            return result
        if isinstance(u, Proxy):
            return function_as_node(self, u)
        if not isinstance(u, Tensor) or not u.is_floating_point():
            raise TypeError(f"a surrogate takes a floating-point tensor, but got {u!r:.80}")
        if _torch.is_transformed():
            return self._fire_under_transform(u)
        spikes: Tensor = _Spike.apply(u, self._as_tensors(arithmetic_dtype(u.dtype), u.device))
        return spikes

    @_torch.outside_graphs
    def _fire_under_transform(self, u: Tensor) -> Tensor:
        """torch.func would miss the tensors of a surrogate that a Function is given."""
        wide = u.to(arithmetic_dtype(u.dtype))
        slope = self._as_tensors(wide.dtype, u.device).derivative(wide)
        return with_slope(
            self._fires(wide).to(wide), wide, as_tensor(slope, wide.dtype, u.device)
        ).to(u)

    def _fires(self, u: Any) -> Any:
        return u > 0 if self._has_strict and self.strict else u >= 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "strict" and self._has_strict:
            check_flag(name, value)
        limit = self._limits.get(name)
        if not isinstance(value, Symbol) and (limit or is_number(value) or torch.is_tensor(value)):
            wording, holds, _ = limit or ANY
            limit = Limit(wording, holds, differentiable=False)
            check_value(f"{type(self).__name__}'s {name}", value, limit)
            value = without_numpy(value)
        self._store(name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        vars(self).update(_revision=None, _names=tuple(n for n in self._names if n != name))

    def __repr__(self) -> str:
        shown = dict(self._attributes())
        if self._has_strict:
            shown.pop("_has_strict", None)
            shown |= {"strict": True} if shown.pop("strict", False) else {}
        arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        return self._attributes()

    def __setstate__(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            self._store(name, value)

    def _store(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        object.__setattr__(self, "_revision", None)
        if name not in self._names and not isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, "_names", (*self._names, name))

    def _snapshot(self) -> list[object]:
        """The objects that `vars(self)` holds until something changes."""
        if self._revision is None:
            object.__setattr__(self, "_revision", object())
        return [*vars(self).values()]

    def _attributes(self) -> dict[str, Any]:
        # A frozen dataclass sets its fields without our __setattr__.
        names = self._names or getattr(type(self), "__dataclass_fields__", ())
        if is_dynamo_compiling():
            names = (*names, *[n for n in self._class_settings if self._differs_from_class(n)])
        elif issubclass(type(self), Surrogate):  # In another library's neuron, it is a stand-in.
            known = {*names, "_names", "_revision"}
            if unseen := [n for n in vars(self) if n not in known and self._is_setting(n)]:
                object.__setattr__(self, "_names", names := (*names, *unseen))
        return {name: getattr(self, name) for name in names}

    def _differs_from_class(self, name: str) -> bool:
        value = getattr(self, name)
        return isinstance(value, Tensor) or bool(value != getattr(type(self), name))

    def _is_setting(self, name: str) -> bool:
        """For an attribute that got past `__setattr__`, as in `vars(self).update(options)`."""
        if hasattr(type(self), name):
            return not isinstance(getattr(type(self), name), functools.cached_property)
        return not isinstance(vars(self)[name], list | dict | set)  # nn.Module has many of these.

    @classmethod
    def _from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        surrogate = object.__new__(cls)
        Surrogate.__setstate__(surrogate, attributes)
        return surrogate

    def _map_values(self, convert: Callable[[Any], Any]) -> Self:
        """A copy with each of its numbers and tensors converted."""
        return self._from_attributes(
            {name: map_value(value, convert) for name, value in self._attributes().items()}
        )

    def _as_tensors(self, dtype: torch.dtype, device: torch.device) -> Self:
        """A copy with tensors of its own, so that backward sees the values of the forward pass."""

        def convert(value: Any) -> Tensor:
            return as_tensor(value.clone() if isinstance(value, Tensor) else value, dtype, device)

        return self._map_values(convert)


def _derive_again(old: int, surrogate: Any, operands: Any) -> list[tuple[int, int]]:
    fired, u = operands
    return [(old, fired.with_slope(u, surrogate.derivative(u)).node)]


def map_value(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert a run-time value, or those in a surrogate. Structure stays as it is."""
    if isinstance(value, Surrogate):
        return value._map_values(convert)
    return convert(value) if isinstance(value, Tensor) or is_number(value) else value


def as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else scalar(float(value), dtype, device)


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, surrogate: Surrogate) -> Tensor:
        ctx.save_for_backward(u)
        ctx.surrogate = surrogate
        spikes: Tensor = surrogate._fires(u).to(u.dtype)
        return spikes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (u,) = ctx.saved_tensors
        slope = ctx.surrogate.derivative(u.to(arithmetic_dtype(u.dtype)))
        return (gradient * slope).to(u.dtype), None
