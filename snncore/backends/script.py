"""Generates straight-line Python for the code that runs on every call.

Loops, unpacking and layers of calls around a launch take longer than the launch, above all on
autograd's thread, which wakes with cold caches.
"""

from collections.abc import Callable, Iterable
from typing import Any


class Script:
    """Builds a function line by line. Its text holds only names that snncore chose, not values."""

    def __init__(self, parameters: Iterable[str]) -> None:
        self._lines = [f"def script({', '.join(parameters)}):"]
        self._names: dict[str, Any] = {}

    def name(self, value: object) -> str:
        """A name by which the function can use this value."""
        name = f"c{len(self._names)}"
        self._names[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.name(function)}({', '.join(arguments)})"

    def add(self, *lines: str) -> None:
        self._lines += (f"    {line}" for line in lines)

    def assign(self, expression: str) -> str:
        """Assigns the expression to a new variable, and returns the variable's name."""
        variable = f"v{len(self._lines)}"
        self.add(f"{variable} = {expression}")
        return variable

    def unpack(self, expression: str, count: int) -> list[str]:
        variables = [f"v{len(self._lines)}_{index}" for index in range(count)]
        self.add(f"[{', '.join(variables)}] = {expression}")
        return variables

    @staticmethod
    def as_tuple(expressions: Iterable[str]) -> str:
        return f"({''.join(f'{expression}, ' for expression in expressions)})"

    def returning(self, expressions: Iterable[str]) -> Callable[..., Any]:
        """Compiles the finished function, which returns `expressions` as a tuple."""
        self.add(f"return {self.as_tuple(expressions)}")
        exec(compile("\n".join(self._lines), "<snncore script>", "exec"), self._names)
        function: Callable[..., Any] = self._names["script"]
        return function
