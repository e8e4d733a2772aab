"""A loop's body as expressions, with no change in place."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from snncore.compiler import functions

BEFORE = -1  # The step of a term from ahead of the loop.
DETACHING, ADDING = functions.named("detach"), functions.named("add")
_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Special:
    """An operation that torch has no function for."""

    __name__: str


GIVEN = Special("given")  # A node from outside the loop, which is the term's `origin`.
FILL = Special("fill")  # (number): a tensor with that number everywhere.
PUT = Special("put")  # (tensor, axis, index, row): writes one row of a given tensor.
# Only a step that stands for many has these.
CARRY = Special("carry")  # A value that the step before has left.
ROWS = Special("rows")  # (tensor, axis, index): a row, whose index grows by one with each step.
EACH = Special("each")  # Another given tensor at each step, as in `self.bn[t].weight`.


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Any  # A fake of the plain model's result.
    origin: Node
    step: int = BEFORE
    is_row: bool = False  # Whether its index is the loop's counter.
    draws: bool = False
    has_effect: bool = False  # It must run even if nothing reads it.
    needs_grad: bool = False
    serial: int = dataclasses.field(default_factory=_serial_numbers.__next__, init=False)

    @functools.cached_property
    def inputs(self) -> list["Term"]:
        return [each for each in self.arguments if isinstance(each, Term)]

    @functools.cached_property
    def arguments(self) -> list[Any]:
        """The terms and literals in `args` and `kwargs`, at any depth."""
        found: list[Any] = []
        self.mapped(found.append)
        return found

    @functools.cached_property
    def form(self) -> Hashable:
        """The operation and the nesting of its arguments."""
        return self.op, str(self.mapped(lambda _: None))

    @property
    def name(self) -> str:
        return str(getattr(self.op, "__name__", self.op)).partition(".")[0]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor)

    @property
    def is_differentiable(self) -> bool:
        return not self.is_tensor or self.value.is_floating_point() or self.value.is_complex()

    @property
    def operand_dtype(self) -> Any:
        """What an elementwise term converts its operands to. A comparison's result hides that."""
        reals = [each.value for each in self.inputs if each.is_tensor and each.is_differentiable]
        if self.value.dtype != torch.bool or not reals:
            return self.value.dtype
        return torch.result_type(reals[0], reals[-1])

    def mapped(self, function: Callable[[Any], Any]) -> tuple[Any, Any]:
        """The arguments and the keywords, with each term and literal replaced."""
        args, kwargs = map_aggregate((self.args, self.kwargs), function)
        return args, dict(kwargs)

    def with_inputs(self, function: Callable[["Term"], Any]) -> tuple[Any, Any]:
        return self.mapped(lambda each: function(each) if isinstance(each, Term) else each)

    def changed(self, op: Any, *args: Any, **kwargs: Any) -> "Term":
        """A new term with the same kind of result."""
        return dataclasses.replace(self, op=op, args=args, kwargs=kwargs)

    def __repr__(self) -> str:
        return f"{self.name}@{self.serial}"


def in_order(terms: Iterable[Term]) -> list[Term]:
    """Each comes after its inputs."""
    return sorted(terms, key=lambda term: term.serial)


def cone(roots: Iterable[Term], inputs: Callable[[Term], Iterable[Term]]) -> list[Term]:
    """The roots and all that `inputs` leads to, in order."""
    found, pending = set[Term](), [*roots]
    while pending:
        if (term := pending.pop()) not in found:
            found.add(term)
            pending += inputs(term)
    return in_order(found)


def literal_key(value: Any) -> tuple[type, str]:
    """Comparing a symbolic size itself would add a guard."""
    return type(value), repr(value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)
