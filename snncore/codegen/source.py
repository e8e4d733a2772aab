"""A kernel's source, line by line, in Python's syntax or in another."""

import abc
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from snncore.backends.contract import Argument, Job, Number


class Source(NamedTuple):
    """What a writer's `write` returns.

    Attributes:
        text: The whole source.
        name: That of the kernel in it.
        parameters: The kernel's names for the job's arguments, and then for the sizes.
        sizes: The integers that the kernel takes after the job's arguments.
        wide: Whether some offset needs 64 bits.

    Example:
        >>> source = snncore.plugin.Source("def f(x, n): ...", "f", ("x", "n"), (8,), False)
    """

    text: str
    name: str
    parameters: tuple[str, ...]
    sizes: tuple[int, ...]
    wide: bool


class SourceWriter(abc.ABC):
    """Writes Python. Another syntax overrides `loop`, `branch`, `define`, `quotient`, `closer`."""

    quotient = "//"
    closer = ""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.name = "backward" if job.plan.backward else "forward"
        self.sizes: dict[str, int] = {}
        self.wide = True
        self._lines: list[str] = []
        self._depth = 1

    @abc.abstractmethod
    def frame(self, body: str) -> str:
        """The whole source, around the kernel's indented body. `sizes` is complete by now."""

    @abc.abstractmethod
    def write_body(self) -> None:
        """Emit all that goes inside the frame."""

    def loop(self, variable: str, count: str, *, reverse: bool, unrolled: bool) -> str:
        """The header of a loop over `range(count)`."""
        return f"for {variable} in range({f'{count} - 1, -1, -1' if reverse else count}):"

    def branch(self, condition: str) -> str:
        """The header of a branch."""
        return f"if {condition}:"

    def define(self, name: str, integer: str) -> str:
        """The line that makes an integer variable."""
        return f"{name} = {integer}"

    @staticmethod
    def parameter(argument: Argument) -> str:
        """The kernel's name for that argument."""
        return f"{argument.name}_{'value' if isinstance(argument, Number) else 'ptr'}"

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of all that the kernel takes, in order."""
        return (*map(self.parameter, self.job.arguments), *self.sizes)

    def size(self, name: str, value: int) -> str:
        """Declare a size as a run-time parameter, so that one compiled kernel serves every size."""
        self.sizes[name] = value
        return name

    def emit(self, *lines: str) -> None:
        """Add lines at the current depth."""
        self._lines += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def under(self, header: str | None) -> Iterator[None]:
        """Indent what is emitted under a loop or a branch, if there is one."""
        if header is None:
            yield
            return
        self.emit(header)
        self._depth += 1
        before = len(self._lines)
        yield
        if len(self._lines) == before and not self.closer:
            self.emit("pass")
        self._depth -= 1
        self.emit(*filter(None, [self.closer]))

    def write(self) -> Source:
        """The whole kernel."""
        self.write_body()
        text = self.frame("\n".join(self._lines))
        return Source(text, self.name, self.parameters, tuple(self.sizes.values()), self.wide)
