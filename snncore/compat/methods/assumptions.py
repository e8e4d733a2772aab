"""What a trace has taken as fixed, and a quick test of whether that still holds."""

from collections.abc import Callable, Collection, Sized
from typing import Any

from snncore.backends.script import Script
from snncore.captured import CapturedValues

ABSENT = object()
# Where a module keeps what its slow `__getattr__` finds.
STORES = ("_memories", "_parameters", "_buffers", "_modules")


def lookup(root: object, path: str) -> Any:
    """The attribute at a dotted path, or `ABSENT`."""
    for name in path.split("."):
        root = getattr(root, name, ABSENT)
    return root


class Assumptions:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # By their paths.
        self.hooks: list[Sized] = []
        self.functions: set[Callable[..., Any]] = set()

    def include(self, earlier: "Assumptions", unless: Collection[str]) -> bool:
        """Adds the values of an earlier run, but none of those names. Says if any were new."""
        count = len(self.values.keys() - unless)
        known = earlier.values | self.values
        self.values = {path: value for path, value in known.items() if path not in unless}
        return len(self.values) > count

    def test_for(self, module: object) -> Callable[[Any], tuple[bool]]:
        """It follows paths, so it serves the module's replicas too, and raises where one is gone.

        It compares by identity, since `==` on a tensor would wait for the GPU.
        """
        script, owners = Script(["module"]), {"": "module"}
        tests = [
            f"{_write_lookup(script, module, path, owners)} is {script.name(value)}"
            for path, value in self.values.items()
        ]
        tests += (f"len({script.name(hooks)}) == {len(hooks)}" for hooks in self.hooks)
        for function in self.functions:
            if (captured := CapturedValues(function)).exist():
                seen = script.name(captured.read(function))
                tests.append(f"{script.call(captured.read, script.name(function))} == {seen}")
        return script.returning([" and ".join(tests) or "True"])


def _write_lookup(script: Script, module: object, path: str, owners: dict[str, str]) -> str:
    """`owners` has a variable for each path that leads to others."""
    above, _, name = path.rpartition(".")
    if above not in owners:
        owners[above] = script.assign(_write_lookup(script, module, above, owners))
    attributes = getattr(lookup(module, above) if above else module, "__dict__", {})
    for store in STORES:
        if name in attributes.get(store, ()):
            return f"{owners[above]}.{store}[{script.name(name)}]"
    return f"getattr({owners[above]}, {script.name(name)}, {script.name(ABSENT)})"
