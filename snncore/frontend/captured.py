"""Notices when a plain value around a step changes, since tracing made it a literal."""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

from snncore.program.trace import Step
from snncore.runtime.spike import Surrogate
from snncore.runtime.values import is_number


class CapturedValues:
    """Watches a step's plain globals and closure variables, without keeping the step alive."""

    def __init__(self, step: Step) -> None:
        self._globals: list[str] = []
        self._cells: list[int] = []
        if inspect.isfunction(step):
            around = step.__globals__
            names = dict.fromkeys(names_in(step.__code__))
            self._globals = [name for name in names if name in around and is_plain(around[name])]
            cells = enumerate(step.__closure__ or ())
            self._cells = [index for index, cell in cells if is_plain(cell_contents(cell))]
        self._seen = self.read(step)

    def have_changed(self, step: Step) -> bool:
        """Whether any captured value has changed since the last check."""
        if not self._seen:
            return False
        before, self._seen = self._seen, self.read(step)
        return before != self._seen

    def read(self, step: Any) -> tuple[object, ...]:
        values = [step.__globals__.get(name) for name in self._globals]
        values += [cell_contents(step.__closure__[index]) for index in self._cells]
        return tuple(map(_summary, values))


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def cell_contents(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):  # The variable is not assigned yet.
        return cell.cell_contents
    return None


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | str | Surrogate) or is_number(value)


def _summary(value: object) -> object:
    if isinstance(value, Surrogate):
        return type(value), *map(_summary, value._attributes().values())
    return value if is_plain(value) else id(value)
