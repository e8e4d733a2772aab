"""Finds what a function's code reads from outside it, such as `config.neuron["decay"]`.

An instruction that is not recognised only shortens a path. The whole value at the end of that path
then counts as read, so a new version of Python can cost speed, but hides no read.
"""

import dis
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

# "self" is the first argument, which a method's owner fills.
Scope = Literal["global", "closure", "self", "super", "import"]
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_IGNORED = ("EXTENDED_ARG", "MAKE_CELL", "LOAD_CLOSURE", "PRECALL", "PUSH_NULL")


class Access(NamedTuple):
    is_item: bool  # `value[key]`, and not an attribute.
    key: Any


class Read(NamedTuple):
    scope: Scope
    name: str
    path: tuple[Access, ...] = ()


CLASS = Access(False, "__class__")


_known: weakref.WeakKeyDictionary[types.CodeType, tuple[Read, ...]] = weakref.WeakKeyDictionary()


def reads_of(code: types.CodeType) -> tuple[Read, ...]:
    if (known := _known.get(code)) is not None:
        return known
    scopes: dict[str, Scope] = dict.fromkeys(code.co_freevars, "closure")
    scopes.pop("__class__", None)  # Only `super()` reads it.
    if code.co_argcount:
        scopes[code.co_varnames[0]] = "self"
    return _known.setdefault(code, tuple(dict.fromkeys(_reads(code, scopes))))


def _reads(code: types.CodeType, scopes: Mapping[str, Scope]) -> Iterator[Read]:
    rest = [each for each in dis.get_instructions(code) if each.opname not in _IGNORED]
    while rest:
        first = rest.pop(0)
        if first.opname == "IMPORT_NAME":
            yield Read("import", first.argval)
        elif first.opname == "LOAD_GLOBAL" and first.argval == "super":
            yield from _super(rest, scopes)
        elif first.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            yield Read("global", first.argval, _path(rest))
        elif first.opcode in dis.haslocal or first.opcode in dis.hasfree:
            *others, last = _variables(first)
            yield from (Read(scopes[name], name) for name in others if name in scopes)
            if last in scopes:
                yield Read(scopes[last], last, _path(rest))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _reads(inner, {n: scopes[n] for n in inner.co_freevars if n in scopes})


def _variables(instruction: dis.Instruction) -> tuple[Any, ...]:
    """The variables that an instruction names. From Python 3.13, there may be two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _path(rest: list[dis.Instruction]) -> tuple[Access, ...]:
    """Takes the attributes and constant subscripts that come next."""
    path: list[Access] = []
    while True:
        names = [each.opname for each in rest[:2]]
        is_item = names == ["LOAD_CONST", "BINARY_SUBSCR"]
        if not is_item and not (names and names[0] in _ATTRIBUTE_LOADS):
            return tuple(path)
        path.append(Access(is_item, rest[0].argval))
        del rest[: 1 + is_item]


def _super(rest: list[dis.Instruction], scopes: Mapping[str, Scope]) -> Sequence[Read]:
    """Takes the rest of `super().name` or `super(Class, self).name`."""
    has_arguments = len(rest) > 2 and scopes.get(_variables(rest[1])[-1]) == "self"
    end = 2 * (has_arguments and rest[0].opname in ("LOAD_GLOBAL", "LOAD_DEREF"))
    end += rest[end].opname == "CALL"
    if not end or rest[end].opname not in _ATTRIBUTE_LOADS:
        return Read("self", "self"), Read("self", "self", (CLASS,))
    name = rest[end].argval
    del rest[: end + 1]
    return (Read("super", name),)
