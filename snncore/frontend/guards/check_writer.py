"""Reads values outward from some roots, and writes a check for each read."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from snncore.frontend.guards import readers
from snncore.frontend.guards.checks import ABSENT, Check, Guards, Reader, is_constant


class Place(NamedTuple):
    """A value, the position of the check that reads it, and how the user would write it."""

    position: int
    value: Any
    label: str


class CheckWriter:
    def __init__(self, *roots: object) -> None:
        self.guards = Guards()
        self.roots = list(roots)  # A root that is not given here is appended.
        self._places = [Place(0, self.roots, "")]
        self._known: dict[tuple[object, ...], Place] = {}

    def _root(self, value: object, label: str) -> Place:
        index = next((at for at, root in enumerate(self.roots) if root is value), len(self.roots))
        self.roots[index : index + 1] = [value]
        return self._read(self._places[0], operator.getitem, index, label)

    def _fixed(self, value: object, label: str) -> Place:
        """Starts from a value that the guards hold themselves, and so keep alive."""
        return self._read(self._places[0], readers.given, value, label)

    def labels(self) -> list[str]:
        """What the user calls each value, by the position of its check."""
        return [place.label for place in self._places]

    def _read(self, source: Place, read: Reader, key: Any, label: str) -> Place:
        """Reads a value, and adds the check that it stays."""
        if (place := self._known.get(known_by := (source.position, read, key))) is None:
            value = read(source.value, key)
            is_bound = readers.is_bound(value)
            is_kept = is_constant(value) or (isinstance(value, readers.BUILT_INS) and not is_bound)
            # Each read of a method makes a new object. Its parts get checks of their own.
            identity = None if is_bound else id(value)
            check = Check(source.position, read, key, identity, value if is_kept else ABSENT)
            self.guards.checks.append(check)
            place = self._known[known_by] = Place(len(self._places), value, label)
            self._places.append(place)
        return place

    def _attribute(self, owner: Place, name: str) -> Place:
        label = owner.label if name.startswith("__") else f"{owner.label}.{name}"
        return self._read(owner, readers.attribute, name, label)

    def _apply(self, function: Callable[[Any], Any], place: Place) -> Place:
        return self._read(place, readers.applied, function, place.label)

    def _item(self, place: Place, key: Any) -> Place:
        return self._read(place, readers.item, key, f"{place.label}[{key!r}]")

    def _cell(self, function: Place, index: int, name: str) -> Place:
        cell = self._read(function, readers.cell, index, name)
        return self._read(cell, readers.cell_contents, "cell_contents", name)
