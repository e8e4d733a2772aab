"""Finds the values outside a module that its methods may read, such as `args.decay`."""

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from snncore.frontend.captured import cell_contents, is_plain, names_in
from snncore.program.symbol import Symbol

_LIBRARIES = {"torch", "numpy", "snncore", "snntorch", "spikingjelly", *sys.stdlib_module_names}
_DEPTH = 3  # As in `config.neuron.tau.value`.
_MAX_ITEMS = 256  # A larger container is taken to hold data, not settings.


class Guards:
    """Watches the outside values that functions name in their code, which may be a few too many."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.watched: list[tuple[Callable[[], Any], Any]] = []
        self._lists: list[list[Any]] = []
        self._seen: set[tuple[int, ...]] = set()
        self.names: set[str] = set()  # Every name that the user's own code mentions.
        for function in functions:
            self._function(
                getattr(function, "__func__", function), getattr(function, "__self__", None)
            )

    def hold(self) -> bool:
        return all(read() is value for read, value in self.watched)

    def forget_what_changed(self) -> None:
        """Stops watching values that the step itself changed: a new trace would change them too."""
        self.watched = [(read, value) for read, value in self.watched if read() is value]

    def remove_symbols(self) -> None:
        for found in self._lists:
            if any(isinstance(item, Symbol) for item in found):
                found[:] = [item for item in found if not isinstance(item, Symbol)]

    def _is_new(self, *objects: object) -> bool:
        count = len(self._seen)
        self._seen.add(tuple(map(id, objects)))
        return len(self._seen) > count

    def _function(self, function: Any, owner: object = None) -> None:
        is_users = inspect.isfunction(function) and not _is_library(function.__module__)
        if is_users and self._is_new(function, owner):
            names, around = set(names_in(function.__code__)), function.__globals__
            self.names |= names
            reads = [functools.partial(around.get, name) for name in names if name in around]
            reads += (functools.partial(cell_contents, cell) for cell in function.__closure__ or ())
            if owner is not None:
                reads.append(functools.partial(operator.getitem, (owner,), 0))
            for read in reads:
                self._follow(read, names, _DEPTH)

    def _follow(self, read: Callable[[], Any], names: set[str], depth: int) -> None:
        value = read()
        if isinstance(value, types.MethodType):
            self._function(value.__func__, value.__self__)
        elif is_plain(value) or inspect.isfunction(value) or isinstance(value, tuple):
            self.watched.append((read, value))
            self._function(value)
        elif depth and isinstance(value, dict | list):
            self._lists += [value] if isinstance(value, list) else []
            keys = list(value if isinstance(value, dict) else range(len(value)))
            for key in keys if len(keys) <= _MAX_ITEMS else ():
                self._follow(functools.partial(_item, read, key), names, depth - 1)
        elif depth and not (inspect.ismodule(value) and _is_library(value.__name__)):
            if callable(value) and not inspect.isclass(value):  # Such as a surrogate.
                settings = (name for name in getattr(value, "__dict__", ()) if name[0] != "_")
                names = names | {"forward", "derivative", *settings}
                self._function(type(value).__call__, value)
            for name in names:
                if name[:2] != "__" and inspect.getattr_static(value, name, ...) is not ...:
                    self._follow(functools.partial(_attribute, read, name), names, depth - 1)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _item(read: Callable[[], Any], key: Any) -> Any:
    try:
        return read()[key]
    except (LookupError, TypeError):
        return None


def _attribute(read: Callable[[], Any], name: str) -> Any:
    """Reads an attribute without running a property, which might compute anything."""
    owner = read()
    value = inspect.getattr_static(owner, name, None)
    is_method = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
    return getattr(owner, name) if is_method else value
