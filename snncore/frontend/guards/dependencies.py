"""Follows what a step can read from outside its arguments, and writes the guards on it.

The step runs on symbols, so its branches depend on those values alone. If all are watched, and one
run changes none of them and draws no random number, then every time step does what the trace did.
Whatever is not recognised here counts as unwatched.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from snncore import _torch
from snncore.frontend.guards import readers
from snncore.frontend.guards.bytecode import CLASS, Access, Read, reads_of
from snncore.frontend.guards.check_writer import CheckWriter, Place
from snncore.frontend.guards.checks import ABSENT, changeable, is_constant
from snncore.frontend.guards.libraries import Kind, is_native, kind_of
from snncore.frontend.guards.randomness import Draws
from snncore.program.recorder import Derivative
from snncore.program.symbol import Symbol

_MAX_CHECKS = 2048
# The attributes of each kind of wrapper that decide what it does.
_WRAPPERS: Mapping[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
}
_CODE = (types.FunctionType, *_WRAPPERS)
_CALLED = ("__call__", "forward", "backward", "setup_context", "derivative")
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_NEVER_CALLED = ("__repr__", "__getstate__", "__setstate__", "__deepcopy__", "__annotate_func__")
_ADVICE = "Add the noise to its input, or pass it as one more input."
_TOO_MUCH = (
    "it can reach too many objects to rule out random numbers. Pass what it needs as parameters."
)


class _Owner(NamedTuple):
    """What fills a method's first argument."""

    place: Place
    is_stand_in: bool = False  # If so, `place` has the class. The stand-in notes its own reads.


class Dependencies(CheckWriter):
    """Writes a trace's guards. `watch` each root, and then run the code inside `observing`."""

    def __init__(self, *roots: object) -> None:
        super().__init__(*roots)
        self._draws = Draws()
        self._visited: set[tuple[object, ...]] = set()
        # Code that a step names comes first. The other methods of its objects may never run.
        self._named: collections.deque[Callable[[], None]] = collections.deque()
        self._possible: collections.deque[Callable[[], None]] = collections.deque()
        self._queue = self._named

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        try:
            with self._draws:
                yield
        finally:
            self._judge()

    def _judge(self) -> None:
        guards = self.guards
        if self._draws.undo():
            guards.impure = f"it draws random numbers. {_ADVICE}"
        for _, found, label in self._places:
            if type(found) is list and any(isinstance(item, Symbol) for item in found):
                found[:] = [item for item in found if not isinstance(item, Symbol)]
                guards.impure = guards.impure or f"it keeps values in {label}. Record them instead."
        if position := guards.first_change(self.roots):
            label = self._places[position].label
            guards.impure = guards.impure or f"it changes {label}. Make that a state."
            guards.watch_only_code()

    def watch(self, value: object, label: str) -> None:
        """Watches all of `value`, since the step may do anything with it."""
        if not is_constant(value) and not _is_closed_library_code(value):
            self._finish(functools.partial(self._value, self._root(value, label)))

    def watch_step(self, step: Any) -> None:
        """Watches a step, but not its keyword-only defaults: those arguments are always given."""
        if _is_closed_library_code(step):
            return
        place = self._root(step, "the step")
        while type(place.value) is functools.partial:
            self._later(self._attribute(place, "args"))
            place = self._attribute(place, "func")
        self._finish(functools.partial(self._callable, place, is_step=True))

    def watch_signature(self, step: Any) -> None:
        """Watches a step's code, and the identity of each default."""
        place = self._root(step, "the step")
        while not _is_closed_library_code(value := place.value):
            if type(value) is functools.partial:
                self._entries(self._attribute(place, "keywords"))
                place = self._attribute(place, "func")
            elif isinstance(value, types.FunctionType | types.MethodType):
                self._attribute(place, "__code__")
                if isinstance((defaults := self._attribute(place, "__kwdefaults__")).value, dict):
                    self._entries(defaults)
                return
            elif isinstance(getattr(type(value), "__call__", None), types.FunctionType):  # noqa: B004
                place = self._attribute(place, "__call__")
            else:
                return

    def watch_method(self, function: Any, cls: type) -> None:
        """Watches a function whose first argument is a stand-in for an instance of `cls`."""
        if not isinstance(function, types.FunctionType):
            self.watch(function, cls.__name__)
        elif not _is_closed_library_code(function):
            owner = _Owner(self._root(cls, cls.__name__), is_stand_in=True)
            self._finish(functools.partial(self._function, self._root(function, ""), owner))

    def watch_property(self, cls: type, name: str) -> None:
        """Watches a property that runs on a stand-in, as in `watch_method`."""
        index, base = next(pair for pair in enumerate(cls.__mro__) if name in vars(pair[1]))
        if kind_of(base) is not Kind.PURE:
            root = self._root(cls, cls.__name__)
            found = self._read(root, readers.member, (index, name), f"self.{name}")
            self._finish(functools.partial(self._member, found, _Owner(root, is_stand_in=True)))

    def watch_instances(self, cls: type) -> None:
        """Watches the class of an instance whose own attributes are already accounted for."""
        if kind_of(cls) is not Kind.PURE:
            self._finish(functools.partial(self._class, self._root(cls, cls.__name__), None, False))

    def watch_passes(self, functions: Iterable[type]) -> None:
        """Watches the passes of a library's autograd.Functions, which a user may patch."""
        for function in functions:
            if kind_of(function) is Kind.PURE:
                for name in ("forward", "backward"):
                    method = self._attribute(self._fixed(function, function.__name__), name)
                    self._attribute(method, "__code__")
                    if not _is_closed_library_code(method.value):
                        self._finish(functools.partial(self._value, method))

    def watch_derivative(self, derivative: Derivative) -> None:
        cls, name, owner = derivative[:3]
        function = self._attribute(self._fixed(cls, cls.__name__), name)
        first = self._root(owner, "self" if isinstance(owner, cls) else "ctx")
        self._finish(functools.partial(self._method, function, _Owner(first)))

    def watch_result(self, function: Callable[[type], Any], cls: type) -> Any:
        """Returns `function(cls)`, and adds the check that it stays the same."""
        return self._apply(function, self._fixed(cls, cls.__name__)).value

    # Bookkeeping.

    def _finish(self, task: Callable[[], None]) -> None:
        self._named.append(task)
        while self._named or self._possible:
            self._queue = self._named or self._possible
            if len(self._places) > _MAX_CHECKS:
                self.guards.impure = self.guards.impure or _TOO_MUCH
                self._draws.watch_shared_generators()
                self._queue.clear()
            else:
                self._queue.popleft()()
        self._queue = self._named

    def _later(self, place: Place) -> None:
        if not is_constant(place.value):
            self._queue.append(functools.partial(self._value, place))

    def _is_new(self, *key: object) -> bool:
        count = len(self._visited)
        self._visited.add((self._queue is self._named, *key))
        return len(self._visited) > count

    def _unwatched(self, what: str) -> None:
        self.guards.unwatched = self.guards.unwatched or what
        self._draws.watch_shared_generators()

    def _trust(self, kind: Kind, label: str) -> None:
        if kind is Kind.RANDOM or (kind is Kind.VOLATILE and self._queue is self._named):
            reason = f"it uses {label}, which may draw random numbers or change at each step."
            self.guards.impure = self.guards.impure or f"{reason} {_ADVICE}"
        elif kind not in (Kind.PURE, Kind.SILENT):
            self._unwatched(label)

    # Values that the step may do anything with.

    def _value(self, place: Place) -> None:
        value = place.value
        if is_constant(value) or not self._is_new(id(value)):
            return
        if value is torch.is_grad_enabled:
            self.guards.grad_mode = torch.is_grad_enabled()
        elif isinstance(value, types.ModuleType):
            self._module(place)
        elif isinstance(value, type):
            self._class(place, None, constructs=True)
        elif type(value) in _WRAPPERS:
            for name in _WRAPPERS[type(value)]:
                self._later(self._attribute(place, name))
        else:
            self._callable(place)

    def _callable(self, place: Place, is_step: bool = False) -> None:
        value = place.value
        if isinstance(value, types.FunctionType):
            self._function(place, None, is_step)
        elif isinstance(value, types.MethodType):
            owner = _Owner(self._attribute(place, "__self__"))
            self._method(self._attribute(place, "__func__"), owner, is_step)
        elif readers.is_bound(value):
            name = self._attribute(place, "__name__").value
            target = self._attribute(place, "__self__")
            if (type(target.value), name) != (list, "append"):  # Appending reads nothing.
                self._later(target)
        elif callable(value) and is_native(type(value)) and not hasattr(value, "cache_clear"):
            self._trust(kind_of(value), place.label)
        else:
            self._instance(place)

    def _module(self, place: Place) -> None:
        kind = kind_of(place.value)
        if kind is Kind.USER:
            self._unwatched(place.label)
            self._search(place)
        elif place.value.__name__ in ("random", "numpy", "numpy.random"):
            self._unwatched(place.label)
        else:
            self._trust(kind, place.label)

    def _search(self, place: Place) -> None:
        """Looks for generators among the attributes of something that is not watched."""
        for name in [*getattr(place.value, "__dict__", ())]:
            if name == "__wrapped__" or not name.startswith("__"):
                self._possible.append(functools.partial(self._value, self._attribute(place, name)))

    def _instance(self, place: Place) -> None:
        value, cls = place.value, type(place.value)
        if self._draws.watch(value) or kind_of(cls) is Kind.SILENT:
            return
        if isinstance(value, torch.Tensor):
            self._apply(_torch.known_version, place)  # A step that changes it must loop.
            self._unwatched(f"the tensor {place.label}")
        elif readers.is_small_array(value):
            self._apply(readers.array_contents, place)
        elif isinstance(value, Iterator):
            self._trust(Kind.VOLATILE, place.label)
        elif closed := readers.closed_base(cls):
            kind = kind_of(closed)
            self._trust(Kind.UNKNOWN if kind is Kind.PURE else kind, place.label)
            self._search(place)
        else:
            for item in self._contents(place):
                self._later(item)
        if kind_of(cls) is Kind.USER:
            self._class(self._apply(type, place), _Owner(place), constructs=False)

    def _contents(self, place: Place) -> Iterator[Place]:
        value = place.value
        self._apply(type, place)
        if isinstance(value, (dict, *readers.SEQUENCES, *readers.SETS)):
            yield from self._entries(place)
        for name in self._apply(readers.attribute_names, place).value:
            yield self._read(place, readers.own_attribute, name, f"{place.label}.{name}")

    def _entries(self, place: Place) -> list[Place]:
        if len(place.value) > readers.MAX_ITEMS:
            self._apply(len, place)
        elif is_constant(keys := readers.keys(place.value)):
            self._apply(readers.keys, place)
            is_set = isinstance(place.value, readers.SETS)
            return [] if is_set else [self._item(place, key) for key in keys]
        self._unwatched(place.label)
        values = place.value.values() if isinstance(place.value, dict) else ()
        for item in [*changeable(place.value), *changeable(values)][:_MAX_CHECKS]:
            self._possible.append(functools.partial(self._search_item, item, place.label))
        return []

    def _search_item(self, item: object, label: str) -> None:
        """Looks for generators in an item of a container that is not watched."""
        self._value(self._root(item, label))

    def _class(self, place: Place, owner: _Owner | None, constructs: bool) -> None:
        """Watches each member of a class, since the step may use any."""
        for index, cls in enumerate(place.value.__mro__):
            if (kind := kind_of(cls)) is not Kind.USER:
                if constructs:
                    self._trust(kind, place.label)
                continue
            self._read(place, readers.member_count, index, place.label)
            for name, member in list(vars(cls).items()):
                if _may_be_used(name, member, constructs):
                    found = self._read(
                        place, readers.member, (index, name), f"{place.label}.{name}"
                    )
                    is_called = name in _CALLED or not isinstance(member, _CODE)
                    queue = self._queue if is_called else self._possible
                    queue.append(functools.partial(self._member, found, owner))

    def _member(self, place: Place, owner: _Owner | None) -> None:
        if isinstance(place.value, types.FunctionType):
            self._function(place, owner)
        elif type(place.value) in (property, functools.cached_property):
            self._method(self._attribute(place, _WRAPPERS[type(place.value)][0]), owner)
        else:
            self._value(place)

    # Code.

    def _method(self, function: Place, owner: _Owner | None, is_step: bool = False) -> None:
        if owner and self._draws.watch(owner.place.value):
            return
        if isinstance(function.value, types.FunctionType):
            self._function(function, owner, is_step)
        else:
            self._later(function)
            self._follow_self(owner, ())

    def _function(self, place: Place, owner: _Owner | None, is_step: bool = False) -> None:
        function = place.value
        if not self._is_new(id(function), owner and id(owner.place.value), is_step):
            return
        code = self._attribute(place, "__code__").value
        if (kind := kind_of(function)) is not Kind.USER:
            self._trust(kind, place.label or function.__name__)
            for index, name in enumerate(code.co_freevars):  # A decorator's function is in one.
                if name != "__class__":
                    self._later(self._cell(place, index, name))
            self._follow_self(owner, ())
            return
        if not is_step:
            self._later(self._attribute(place, "__defaults__"))
            self._later(self._attribute(place, "__kwdefaults__"))
        if not code.co_argcount:  # The method gets `self` through `*args`.
            self._follow_self(owner, ())
        for read in reads_of(code):
            self._queue.append(functools.partial(self._follow_read, place, owner, read))

    def _follow_read(self, function: Place, owner: _Owner | None, read: Read) -> None:
        scope, name, path = read
        if scope == "self":
            self._follow_self(owner, path)
        elif scope == "super":
            self._follow_super(function, owner, name)
        elif scope == "closure":
            index = function.value.__code__.co_freevars.index(name)
            self._follow(self._cell(function, index, name), path)
        elif scope == "global":
            self._follow(self._read(function, readers.global_name, name, name), path)
        elif readers.imported(None, name) is ABSENT:
            self._unwatched(f"a late import of {name}")
        else:
            self._later(self._read(function, readers.imported, name, name))

    def _follow_self(self, owner: _Owner | None, path: tuple[Access, ...]) -> None:
        if owner and not owner.is_stand_in:
            self._follow(owner.place, path)
        elif owner and path[:1] == (CLASS,):
            self._follow(owner.place, path[1:])

    def _follow_super(self, function: Place, owner: _Owner | None, name: str) -> None:
        cells = function.value.__code__.co_freevars
        if owner is not None:
            is_class = isinstance(owner.place.value, type)
            place = owner.place if is_class else self._apply(type, owner.place)
        elif "__class__" in cells:
            place = self._cell(function, cells.index("__class__"), "super()")
        else:
            return
        for index, cls in enumerate(place.value.__mro__):
            if name in vars(cls) or kind_of(cls) is Kind.USER:
                self._member(self._read(place, readers.member, (index, name), name), owner)

    def _follow(self, place: Place, path: tuple[Access, ...]) -> None:
        """Watches only what lies on the path, as far as each of its steps is a plain lookup."""
        for is_item, key in path:
            value = place.value
            if is_constant(value):
                return
            if is_item:
                if type(value) not in (dict, list, tuple) or not is_constant(key):
                    break
                place = self._item(place, key)
            elif readers.is_plain_lookup(value, key):
                place = self._attribute(place, key)
            elif (kind := readers.property_kind(value, key)) is None:
                break
            else:
                found = self._read(place, readers.inherited_member, key, f"{place.label}.{key}")
                self._member(found, _Owner(place))
                if kind is functools.cached_property:  # Its first use will store a value.
                    self._unwatched(found.label)
                return  # What it returns is made of values that are now watched.
        self._later(place)


def _is_closed_library_code(value: Any) -> bool:
    """Whether it is a library's function that can reach nothing of the user's."""
    if isinstance(value, types.MethodType) and isinstance(value.__self__, type):
        return kind_of(value.__self__) is Kind.PURE and _is_closed_library_code(value.__func__)
    if not isinstance(value, types.FunctionType):
        return False
    return kind_of(value) is Kind.PURE and set(value.__code__.co_freevars) <= {"__class__"}


def _may_be_used(name: str, member: object, constructs: bool) -> bool:
    if name in _CONSTRUCTORS:
        return constructs
    if name.startswith("__"):
        return name not in _NEVER_CALLED and isinstance(member, _CODE)
    return name != "_abc_impl" and not isinstance(member, readers.FIELDS)
