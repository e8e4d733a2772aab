"""Classes made at run time, for `optimize` and `convert` to give a module in place."""

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations


class _Blank:
    """Unpickles as an instance of the class with no state yet."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg._reconstructor, (self.cls, object, None)  # type: ignore[attr-defined]


def unwrapped(module: Any) -> Any:
    """copy.copy does not rebuild its arguments, and hands a remaker the wrapper itself."""
    return object.__new__(module.cls) if isinstance(module, _Blank) else module


def class_of(module: nn.Module) -> Any:
    """The module's class, less the one that `register_parametrization` puts on top."""
    return type_before_parametrizations(module)


def set_class(module: nn.Module, cls: type) -> None:
    """A parametrized module's own class stays on top, where torch looks for it."""
    if (top := type(module)) is not class_of(module):
        cls = type(top.__name__, (cls,), dict(vars(top)))
    object.__setattr__(module, "__class__", cls)


def subclass(
    plain: Any, bases: tuple[type, ...], remake: Callable[[Any], Any], **members: Any
) -> Any:
    """A class named like `plain`. A pickle calls `remake` on a `plain` with no state yet."""

    def reduce(self: Any, protocol: int) -> Any:
        reduced: Any = plain.__reduce_ex__(self, max(protocol, 2))
        is_default = reduced[0] is copyreg.__newobj__  # type: ignore[attr-defined]
        return (remake, (_Blank(plain),), *reduced[2:]) if is_default else reduced

    named = {"__module__": plain.__module__, "__doc__": plain.__doc__, "__reduce_ex__": reduce}
    if bases[0] is plain and asks_for_its_own_class(plain):
        # `super(type(self), self)` would find `plain` again. It finds a class that skips it.
        names = [name for name, member in vars(plain).items() if inspect.isfunction(member)]
        skipping = type(plain.__name__, bases, {n: _from_after(plain, plain, n) for n in names})
        bases, named = (skipping,), {n: _from_after(skipping, plain, n) for n in names} | named
    return type(plain.__name__, bases, named | members)


def asks_for_its_own_class(cls: type) -> bool:
    """Whether a method may have `super(type(self), self)` or `super(self.__class__, self)`."""
    functions = (inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each))
    mentioned = (
        {*function.__code__.co_names} for function in filter(inspect.isfunction, functions)
    )
    return any("super" in names and names & {"type", "__class__"} for names in mentioned)


def _from_after(start: Any, plain: type, name: str) -> Callable[..., Any]:
    """A method like `plain`'s, that calls its namesake in the classes after `start`."""

    @functools.wraps(vars(plain)[name])
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(start, self), name)(*args, **kwargs)

    return method
