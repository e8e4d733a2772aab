"""The ways in which a guard reads one value from another. None runs the user's code."""

import collections
import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import torch

from snncore.frontend.guards.checks import ABSENT, inlined
from snncore.frontend.guards.libraries import Kind, is_native, kind_of
from snncore.runtime.spike import Surrogate

MAX_ITEMS = 256  # Checking a larger container would cost as much as tracing.
SEQUENCES, SETS = (tuple, list, collections.deque), (set, frozenset)
BUILT_INS = (types.BuiltinFunctionType, types.MethodWrapperType)
# Classes written in C, all of whose contents can be read.
_OPEN = (
    *(object, int, float, str, dict, collections.OrderedDict, collections.defaultdict),
    *(*SEQUENCES, *SETS, types.SimpleNamespace, typing.Generic, torch.Size),
)
# The descriptors of slots and of a named tuple's fields.
FIELDS = (types.MemberDescriptorType, type(vars(inspect.ArgInfo)["args"]))
# Descriptors that only fetch or bind.
_PLAIN_DESCRIPTORS = (
    *(*FIELDS, types.FunctionType, staticmethod, classmethod, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)


@inlined("getattr({}, {})")
def attribute(owner: object, name: str) -> Any:
    return getattr(owner, name, ABSENT)


def own_attribute(owner: object, name: str) -> Any:
    return object.__getattribute__(owner, name)


def item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, ABSENT)
    with contextlib.suppress(IndexError, TypeError):
        return container[key]
    return ABSENT


@inlined("{0}.__globals__[{1}] if {1} in {0}.__globals__ else {0}.__builtins__[{1}]")
def global_name(function: Any, name: str) -> Any:
    found = function.__globals__.get(name, ABSENT)
    return function.__builtins__.get(name, ABSENT) if found is ABSENT else found


@inlined("{}.__closure__[{}]")
def cell(function: Any, index: int) -> Any:
    return function.__closure__[index]


@inlined("{}.cell_contents")
def cell_contents(cell: types.CellType, _: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return ABSENT


def imported(_: object, name: str) -> Any:
    return sys.modules.get(name, ABSENT)


def member(cls: type, key: tuple[int, str]) -> Any:
    """What one of the class's bases itself defines under a name."""
    return cls.__mro__[key[0]].__dict__.get(key[1], ABSENT)


def member_count(cls: type, index: int) -> int:
    return len(cls.__mro__[index].__dict__)


def inherited_member(owner: object, name: str) -> Any:
    found = (vars(cls)[name] for cls in type(owner).__mro__ if name in vars(cls))
    return next(found, ABSENT)


@inlined("{1}({0})")
def applied(value: object, function: Callable[[Any], Any]) -> Any:
    return function(value)


def given(_: object, value: Any) -> Any:
    return value


def keys(container: Any) -> tuple[Any, ...]:
    return tuple(range(len(container)) if isinstance(container, SEQUENCES) else container)


def attribute_names(value: object) -> tuple[str, ...]:
    if isinstance(value, Surrogate):  # Its other attributes are bookkeeping.
        return tuple(value._attributes())
    state: Any = object.__getstate__(value) or {}  # With slots, it is a pair of dictionaries.
    return tuple(
        name for part in (state if type(state) is tuple else [state]) for name in part or ()
    )


def array_contents(array: Any) -> tuple[object, ...]:
    return array.dtype.str, array.shape, array.tobytes()


def is_small_array(value: Any) -> bool:
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and value.size <= MAX_ITEMS and not value.dtype.hasobject


def is_bound(value: object) -> bool:
    is_built_in = isinstance(value, BUILT_INS) and getattr(value, "__module__", None) is None
    return isinstance(value, types.MethodType) or is_built_in


def closed_base(cls: type) -> type | None:
    """A base whose instances may behave in ways that their attributes do not show."""
    for base in cls.__mro__:
        if base not in _OPEN and (is_native(base) or kind_of(base) not in (Kind.USER, Kind.PURE)):
            return base
    return None


def is_plain_lookup(owner: object, name: str) -> bool:
    """Whether `owner.name` is stored somewhere, and not computed."""
    if isinstance(owner, types.ModuleType):
        return True
    cls = type(owner)
    if not isinstance(owner, type | types.FunctionType) and closed_base(cls):
        return False
    found = inspect.getattr_static(owner, name, ABSENT)
    hooks = ["__getattribute__", *["__getattr__"] * (found is ABSENT)]
    if any(
        inspect.isfunction(f := getattr(cls, h, None)) and kind_of(f) is Kind.USER for h in hooks
    ):
        return False
    return isinstance(found, _PLAIN_DESCRIPTORS) or not hasattr(type(found), "__get__")


def property_kind(owner: object, name: str) -> type | None:
    """The class of the property that computes `owner.name`, if it is one of Python's own."""
    kind = type(None if isinstance(owner, type) else inspect.getattr_static(owner, name, None))
    return kind if kind in (property, functools.cached_property) else None
