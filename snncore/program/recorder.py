"""The graph that a user's code is traced into."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from snncore.program.graph import Graph, Node
from snncore.program.refusals import UntraceableError
from snncore.program.variables import SEEDS

Check = Callable[[Node, int], None]


class Derivative(NamedTuple):
    """Code that torch would run during backward: `getattr(cls, name)(owner, ...)`."""

    cls: type
    name: str
    owner: object
    # `derive(owner, operands)` traces it again, and pairs each old result's node with the new.
    operands: tuple[Any, ...] = ()
    derive: Callable[[Any, Any], list[tuple[int, int]]] = lambda owner, operands: []
    draws_before: int = 0  # So that it draws the same numbers when it is traced again.

    def __str__(self) -> str:
        return f"{self.cls.__name__}.{self.name}"


class StepRecorder(Graph):
    """A graph that code is traced into, in the caller's grad mode, since a step may ask for it."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        super().__init__(nodes)
        self.functions: set[type] = set()  # Each autograd.Function that has been traced into it.
        self.derivatives: list[Derivative] = []
        self.unused_dtypes: set[object] = set()  # Each `x.dtype` that nothing was converted to.
        self.draw_count = 0
        self._grad_mode = torch.is_grad_enabled()
        self._check: Check | None = None

    @property
    def is_in_function(self) -> bool:
        return self._check is not None

    def draw(self, op: str) -> int:
        """A new random number. `op` is one of `DRAWS`."""
        self.draw_count += 1
        return self.apply(op, *map(self.input, SEEDS), self.constant(self.draw_count))

    @contextlib.contextmanager
    def in_function(self, check: Check | None = None) -> Iterator[None]:
        """Records a pass of an autograd.Function. `check` sees each node, and may refuse it."""
        outer = self._check
        self._check = check or outer or (lambda node, position: None)
        try:
            with torch.no_grad():
                yield
        finally:
            self._check = outer

    def intern(self, node: Node) -> int:
        position = super().intern(node)
        if self._check:
            self._check(node, position)
        elif torch.is_grad_enabled() != self._grad_mode:
            raise UntraceableError(
                "it uses torch.no_grad(), and kernels would miss that. To stop a gradient, write "
                ".detach()."
            )
        return position
