"""Takes the place of `self` while a module's methods are traced, so that the module stays as it is.

The module's tensors become symbols. Numbers stay numbers, so Python may branch on them and call
`math`.
"""

import enum
import functools
import inspect
import numbers
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from snncore import _torch
from snncore.compat.methods.assumptions import Assumptions, is_plain
from snncore.frontend.guards.checks import ABSENT
from snncore.frontend.guards.dependencies import Dependencies
from snncore.memory.watching import is_users_hook
from snncore.nn.layer import Resettable
from snncore.program.recorder import StepRecorder
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Symbol
from snncore.runtime.spike import Surrogate

# For a class whose call cannot be traced, a function of the object and its arguments that can.
Substitute = Callable[[type], Callable[..., Any] | None]
_IMMUTABLE = (
    *(type(None), numbers.Real, str, tuple, torch.dtype, type, enum.Enum),
    *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType, functools.partial),
)


class SymbolicRun:
    """One run of a step on stand-ins, with `states` as symbols."""

    def __init__(
        self,
        states: Collection[str],
        assumptions: Assumptions,
        dependencies: Dependencies,
        substitute: Substitute,
    ) -> None:
        self.dependencies = dependencies
        self.graph, self.assumptions, self.substitute = StepRecorder(), assumptions, substitute
        self.x = self.new_symbol("x")
        self.assigned: dict[str, Any] = {
            name: self.new_symbol(f"s{index}") for index, name in enumerate(states)
        }
        self.tensors: dict[str, Symbol] = {}  # A symbol for each tensor that is read, by path.

    def new_symbol(self, name: str) -> Symbol:
        return Symbol(self.graph, self.graph.input(name))


class StandIn:
    """A proxy that records what a step reads and assigns on its target.

    `super()` and `isinstance` take it for the target, since they ask for `__class__`.
    """

    def __init__(self, target: Any, run: SymbolicRun, path: str = "") -> None:
        object.__setattr__(self, "parts", (target, run, path))

    def __getattribute__(self, name: str) -> Any:
        target, run, owner = _parts(self)
        if not owner and name in run.assigned:
            return run.assigned[name]
        if isinstance(member := inspect.getattr_static(type(target), name, None), property):
            run.dependencies.watch_property(type(target), name)
            return member.__get__(self)
        value, path = getattr(target, name, ABSENT), f"{owner}.{name}".lstrip(".")
        if value is ABSENT and name in getattr(target, "parametrizations", ()):
            raise UntraceableError(f"self.{path} has a parametrization, which runs at each step.")
        if isinstance(value, Tensor):
            return _symbol_for(value, path, run)
        if isinstance(value, (types.MethodType, *_IMMUTABLE)) and not is_plain(value):
            run.assumptions.has_own_object |= name in vars(target)
        if isinstance(value, types.MethodType):
            run.assumptions.values[f"{path}.__func__"] = value.__func__
            if not is_bound_to(value, target):
                run.assumptions.values[f"{path}.__self__"] = value.__self__
                run.dependencies.watch(value, f"self.{path}")
                return value
            run.dependencies.watch_method(value.__func__, type(target))
            return types.MethodType(value.__func__, self)
        if value is ABSENT or isinstance(value, _IMMUTABLE):
            run.assumptions.values[path] = value
            if name != "__class__":  # The code that reads from the class is watched already.
                run.dependencies.watch(value, f"self.{path}")
            if value is ABSENT:
                raise AttributeError(f"{type(target).__name__} has no attribute {name!r}")
            return value
        run.assumptions.values[f"{path}.__class__"] = type(value)
        if not hasattr(value, "__dict__") or isinstance(value, list | dict | set):
            raise UntraceableError(f"it uses self.{path}, which is a {type(value).__name__}.")
        if not isinstance(value, nn.Module | Surrogate):  # A replica has other modules.
            run.assumptions.values[path] = value
        if isinstance(value, Surrogate):
            value._attributes()  # This brings `_names` up to date before the stand-in reads it.
            run.assumptions.keys[f"{path}.__dict__"] = [*vars(value)]
            for name in value._class_settings:
                run.assumptions.values[f"{path}.{name}"] = getattr(value, name)
        return StandIn(value, run, path)

    def __setattr__(self, name: str, value: Any) -> None:
        target, run, owner = _parts(self)
        if owner or hasattr(inspect.getattr_static(type(target), name, None), "__set__"):
            raise UntraceableError(f"it assigns to {name!r}, which is not a state of its own.")
        run.assigned[name] = value

    def __delattr__(self, name: str) -> None:
        _, run, owner = _parts(self)
        if owner or name not in run.assigned:
            raise UntraceableError(f"it deletes {name!r}, which is not a state of its own.")
        del run.assigned[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target, run, path = _parts(self)
        if isinstance(target, nn.Module):
            _refuse_hooks(target, path, run.assumptions)
        if substitute := run.substitute(type(target)):
            run.graph.functions |= _functions_named_by(type(target))
            return substitute(self, *args, **kwargs)
        if isinstance(target, nn.Module):
            return self.forward(*args, **kwargs)
        run.dependencies.watch_method(type(target).__call__, type(target))
        if isinstance(target, Surrogate):  # It runs `derivative` on a copy of itself.
            run.dependencies.watch_instances(type(target))
        return type(target).__call__(self, *args, **kwargs)

    def __bool__(self) -> bool:
        target, run, path = _parts(self)
        if hasattr(target, "__bool__") or hasattr(target, "__len__"):
            run.dependencies.watch(target, f"self.{path}")
        return bool(target)


def _parts(stand_in: StandIn) -> tuple[Any, SymbolicRun, str]:
    parts: tuple[Any, SymbolicRun, str] = object.__getattribute__(stand_in, "parts")
    return parts


def is_bound_to(method: types.MethodType, target: object) -> bool:
    """Whether it is a method of the target, or of the module whose companion that is."""
    owner = target._owner if isinstance(target, Resettable) else target
    return method.__self__ is target or method.__self__ is owner


def real_object(value: Any) -> Any:
    return _parts(value)[0] if type(value) is StandIn else value


def _functions_named_by(surrogate: type) -> set[type]:
    """The autograd.Functions that a library's surrogate calls, which its substitute stands for."""
    method: Any = getattr(surrogate, "spiking_function", None)
    names = method.__code__.co_names if inspect.isfunction(method) else ()
    found = (method.__globals__.get(name) for name in names)
    return {cls for cls in found if isinstance(cls, type) and issubclass(cls, Function)}


def _symbol_for(tensor: Tensor, path: str, run: SymbolicRun) -> Symbol:
    if path not in run.tensors:
        run.tensors[path] = run.new_symbol(f"p{len(run.tensors)}")
    if tensor.dtype == torch.bool or tensor.is_complex():
        raise UntraceableError(f"self.{path} is {tensor.dtype}. Make it a float tensor.")
    return run.tensors[path]


def _refuse_hooks(module: nn.Module, path: str, assumptions: Assumptions) -> None:
    for name in _torch.MODULE_HOOKS:
        assumptions.keys[f"{path}.{name}".lstrip(".")] = [*getattr(module, name)]
    if any(map(is_users_hook, _torch.own_hooks(module))):
        raise UntraceableError(f"a hook on self.{path} must see each time step.")
