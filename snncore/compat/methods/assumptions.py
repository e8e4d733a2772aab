"""What a trace has taken as fixed, and a quick test of whether that still holds."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from snncore.captured import CapturedValues

ABSENT = object()


def lookup(root: object, path: str) -> Any:
    """The attribute at a dotted path, or `ABSENT`."""
    for name in filter(None, path.split(".")):
        root = getattr(root, name, ABSENT)
    return root


def _is_absent(path: str, module: object) -> bool:
    return lookup(module, path) is ABSENT


class Assumptions:
    """It finds attributes by their paths, so it serves a module's replicas too."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._owners: dict[str, str] = {}
        self._others: list[Callable[[object], bool]] = []

    def is_(self, owner: str, name: str, value: Any) -> None:
        path = f"{owner}.{name}".lstrip(".")
        self.values[path], self._owners[path] = value, owner

    def include(self, earlier: "Assumptions", unless: Collection[str]) -> bool:
        """Adds the values of an earlier run, but none of those names. Says if any were new."""
        count = len(self.values.keys() - unless)
        known = earlier.values | self.values
        self.values = {path: value for path, value in known.items() if path not in unless}
        self._owners |= earlier._owners
        return len(self.values) > count

    def keeps_its_size(self, hooks: Mapping[int, Any]) -> None:
        size = len(hooks)
        self._others.append(lambda _: len(hooks) == size)

    def keeps_its_surroundings(self, function: Callable[..., Any]) -> None:
        if (captured := CapturedValues(function)).exist():
            seen = captured.read(function)
            self._others.append(lambda _: captured.read(function) == seen)

    @functools.cached_property
    def _readers(self) -> list[tuple[Any, Any, tuple[Any, ...]]]:
        by_owner: dict[str, dict[str, Any]] = defaultdict(dict)
        for path, value in self.values.items():
            if value is ABSENT:
                self._others.append(functools.partial(_is_absent, path))
            else:
                owner = self._owners[path]
                by_owner[owner][path.removeprefix(owner).lstrip(".")] = value
        # With a last name that nothing is compared to, attrgetter always gives a tuple.
        return [
            (
                owner and operator.attrgetter(owner),
                operator.attrgetter(*values, "__class__"),
                tuple(values.values()),
            )
            for owner, values in by_owner.items()
        ]

    def hold_for(self, module: object) -> bool:
        """It compares by identity, since `==` on a tensor would wait for the GPU."""
        try:
            for find, read, values in self._readers:
                if not all(map(operator.is_, read(find(module) if find else module), values)):
                    return False
        except AttributeError:
            return False
        return all(holds(module) for holds in self._others)
