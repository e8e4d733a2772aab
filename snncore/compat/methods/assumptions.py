"""What a trace has taken as fixed, and a quick test of whether that still holds."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from snncore import _torch
from snncore.backends.script import Script
from snncore.frontend.guards.checks import ABSENT, Guards
from snncore.runtime.values import is_number

# The dictionaries that a module's slow `__getattr__` looks in.
STORES = ("_memories", *_torch.MODULE_STORES)


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | str) or is_number(value)


def lookup(root: object, path: str) -> Any:
    """The attribute at a dotted path, or `ABSENT`."""
    for name in path.split("."):
        root = getattr(root, name, ABSENT)
    return root


class Assumptions:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # The attributes that were read, by dotted path.
        self.tensors: Collection[str] = ()  # The paths that must lead to a tensor.
        self.has_own_object = False  # An object that was read, such as a function, is per instance.
        self.keys: dict[str, list[Any]] = {}  # Those of each dictionary, such as of hooks.
        self.guards = Guards()  # On what the methods read from outside the module.
        self.roots: Sequence[object] = ()

    def drop(self, states: Collection[str]) -> None:
        self.values = {path: value for path, value in self.values.items() if path not in states}

    def settings(self, needs_guards: bool) -> tuple[tuple[str, Any], ...] | None:
        """The plain values that the trace read, by path.

        None if it also read something outside the module that cannot be guarded.
        """
        roots = self.roots
        if needs_guards and not self.guards.guard_compiled_code(lambda: roots):
            return None
        return tuple((path, value) for path, value in self.values.items() if is_plain(value))

    def guard_own_objects(self, module: object) -> bool:
        """Makes the code that Dynamo is tracing run only while this module keeps those objects."""
        owner = weakref.ref(module)  # A guard must not keep the model alive.
        objects = {path: value for path, value in self.values.items() if not is_plain(value)}
        names = {name for path in objects for name in path.split(".")}
        return _torch.guard_compiled_code(
            lambda: all(lookup(owner(), path) is value for path, value in objects.items()), names
        )

    def test_for(self, module: object) -> Callable[[Any], tuple[bool]]:
        """Builds a function that tests whether the assumptions still hold for a module.

        The test follows paths, so it serves replicas too, and raises where a path is gone. It
        compares by identity, since `==` on a tensor would wait for the GPU.
        """
        script, owners = Script(["module"]), {"": "module"}
        tests = [
            f"{_write_lookup(script, module, path, owners)} is {script.name(value)}"
            for path, value in self.values.items()
        ]
        tests += (
            script.call(
                isinstance, script.call(lookup, "module", script.name(path)), script.name(Tensor)
            )
            for path in self.tensors
        )
        tests += (
            f"[*{_write_lookup(script, module, path, owners)}] == {script.name(keys)}"
            if keys
            else f"not {_write_lookup(script, module, path, owners)}"
            for path, keys in self.keys.items()
        )
        if self.guards.unwatched:
            tests = ["False"]
        elif self.guards.checks:
            tests.append(script.call(self.guards.hold, script.name(self.roots)))
        return script.returning([" and ".join(tests) or "True"])


def _write_lookup(script: Script, module: object, path: str, owners: dict[str, str]) -> str:
    """Writes code that reads the attribute at `path`. `owners` has a variable for each parent."""
    above, _, name = path.rpartition(".")
    if above not in owners:
        owners[above] = script.assign(_write_lookup(script, module, above, owners))
    attributes = getattr(lookup(module, above) if above else module, "__dict__", {})
    for store in STORES:
        if name in attributes.get(store, ()):
            return f"{owners[above]}.{store}[{script.name(name)}]"
    return f"getattr({owners[above]}, {script.name(name)}, {script.name(ABSENT)})"
