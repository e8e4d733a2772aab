"""Gives a converted neuron its own class back, for `revert` or if that class is patched.

Our methods come before the library's, and would hide a patch.
"""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from snncore import _torch
from snncore.compat.libraries import package_of
from snncore.errors import SnnError
from snncore.frontend.libraries import Kind, kind_of
from snncore.nn.subclassing import class_of, set_class
from snncore.runtime.fx import as_leaf, has_proxy

_ENTRIES = ("forward", "multi_step_forward", "scan", "reset")
_OF_ANY_MODULE = {*dir(nn.Module)} - {"forward"}


def _methods(theirs: type) -> Iterator[tuple[str, Any]]:
    for name in dir(theirs):
        member = inspect.getattr_static(theirs, name)
        member = getattr(member, "__func__", member)
        if name not in _OF_ANY_MODULE and (callable(member) or isinstance(member, property)):
            yield name, member


def patched_method(theirs: type) -> str | None:
    """The name of a method of the library's class that has been replaced with the user's code."""
    package = package_of(theirs.__module__)

    def is_patch(member: Any) -> bool:
        if not inspect.isfunction(member) or kind_of(member) is not Kind.USER:
            return False
        return package is None or package_of(member.__globals__["__name__"]) != package

    return next((name for name, member in _methods(theirs) if is_patch(member)), None)


def method_reader(theirs: type) -> Callable[[type], tuple[Any, ...]]:
    """Reads all of the library's methods from a class."""
    return operator.attrgetter(*[name for name, _ in _methods(theirs)])


class Converted:
    """The first base of each converted class."""

    _plain_converted: Any  # The class that it had.
    _read_methods: Any
    _methods_when_converted: tuple[Any, ...]

    @_torch.constant_under_compile
    def _is_patched(self, needs_guard: bool) -> bool:
        holds = functools.partial(_is_as_converted, type(self))
        if needs_guard and holds():
            _torch.guard_compiled_code(holds)
        return not holds()


def undo_convert(module: Any) -> bool:
    """Whether it was converted."""
    if is_converted := "_plain_converted" in vars(class_of(module)):
        _put_back(module, module._plain_converted)
    return is_converted


def _put_back(module: Any, plain: type) -> None:
    """Gives it its class, and its attributes as the library keeps them."""
    for name in module._memories:
        getattr(module, name)  # This computes a lazy state.
    if "_backend" in vars(module) and not hasattr(plain, "backend"):
        vars(module)["backend"] = vars(module).pop("_backend")
    module._drop_trace()
    set_class(module, plain)


def _is_as_converted(cls: Any) -> bool:
    try:
        return bool(cls._read_methods(cls._plain_converted) == cls._methods_when_converted)
    except AttributeError:
        return False


def checked_entries(ours: tuple[type, ...]) -> dict[str, Callable[..., Any]]:
    """The methods by which a call reaches our code, each with a look for patches first."""
    found = {name: [getattr(c, name) for c in ours if hasattr(c, name)] for name in _ENTRIES}
    return {name: _checked(name, methods[0]) for name, methods in found.items() if methods}


def _checked(name: str, like: Any) -> Callable[..., Any]:
    @functools.wraps(like)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_proxy(args):
            return as_leaf(method, self, args[0])(*args[1:], **kwargs)
        if self._is_patched(True) if is_dynamo_compiling() else not _is_as_converted(type(self)):
            return _take_the_plain_way(self, name)(*args, **kwargs)
        return getattr(super(Converted, self), name)(*args, **kwargs)

    method.__name__ = name  # A `forward` that is nn.Module's own has another.
    return method


@_torch.outside_graphs
def _take_the_plain_way(module: Any, name: str) -> Any:
    plain = module._plain_converted
    cause = f"a method of {plain.__name__} was replaced after snncore.convert"
    if not hasattr(plain, name):
        raise SnnError(f"{cause}, and {name} would ignore that. Call the neuron once a step.")
    _put_back(module, plain)
    warnings.warn(f"{cause}, so this neuron runs its own code again.", RuntimeWarning, stacklevel=2)
    return getattr(module, name)
