"""Follows which term each tensor holds, while the loop changes tensors in place."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from snncore import _torch
from snncore.compiler import functions, nodes
from snncore.compiler.effects import written_by
from snncore.compiler.loops.lifting.terms import FILL, GIVEN, Term, is_number
from snncore.compiler.loops.record import Unliftable
from snncore.compiler.nodes import first, function_of, value_of

CASTS = functions.named(
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "int", "long"),
    *("byte", "cuda", "cpu"),
)
_FILLS = {
    function: number
    for name, number in {"zeros": 0, "empty": 0, "ones": 1, "full": None}.items()
    for function in functions.named(name, f"{name}_like", f"new_{name}")
}
_SCALARS = functions.named("tensor", "as_tensor", "scalar_tensor")
_COPIES = CASTS | functions.named("clone", "detach")


def filling(node: Node) -> Any:
    """The number that the node fills a new tensor with, or None."""
    function = function_of(node)
    if node.kwargs.get("requires_grad") or node.kwargs.get("out") is not None:
        return None
    if function in _SCALARS:
        number = first(node)
        number = number[0] if isinstance(number, list) and len(number) == 1 else number
    elif function not in _FILLS:
        return None
    elif (number := _FILLS[function]) is None:
        number = node.kwargs.get("fill_value", node.args[-1] if node.args else None)
    return rounded(number, value_of(node).dtype)


def rounded(number: Any, dtype: torch.dtype) -> Any:
    """The value that a tensor of that dtype holds for it, or None if it is no plain number."""
    if not is_number(number) or number != number or dtype.is_complex:
        return None
    if not dtype.is_floating_point and abs(number) > 1 << 24:  # A kernel could not hold it.
        return None
    with _torch.no_dispatch_modes():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def storage_of(fake: Tensor) -> object:
    return fake.untyped_storage()


class Tensors:
    """A fake is the same object for as long as the plain model's tensor is."""

    def __init__(self, before: Iterable[Node]) -> None:
        self.changed: dict[int, Node] = {}  # The given tensors that the loop changes, by fake.
        self.changes: list[tuple[Tensor, Term, Node]] = []  # Each with the term ahead of it.
        self._terms: dict[int, Term] = {}
        self._stale: set[int] = set()
        self._aliases = collections.defaultdict[object, dict[int, Tensor]](dict)
        self._given = collections.defaultdict[object, list[Node]](list)
        self._written: set[object] = set()
        self._given_terms: dict[int, Term] = {}
        for node in before:
            self._written |= {
                storage_of(value_of(x)) for x in written_by(node) if nodes.is_tensor(x)
            }
            if nodes.is_tensor(node):
                self._given[storage_of(fake := value_of(node))].append(node)
                self._aliases[storage_of(fake)][id(fake)] = fake

    def is_readable(self, node: Node) -> bool:
        return id(value_of(node)) not in self._stale

    def has_met(self, node: Node) -> bool:
        return id(value_of(node)) in self._terms

    def term_of(self, node: Node) -> Term:
        fake = value_of(node)
        if id(fake) in self._stale:
            raise Unliftable(
                f"it reads {node.name} after changing it in place through another view. Write "
                "that change out of place"
            )
        if id(fake) not in self._terms:
            self.bind(fake, self.given(node))
        return self._terms[id(fake)]

    def given(self, node: Node) -> Term:
        """The value that a tensor from outside has when the loop starts."""
        if id(fake := value_of(node)) not in self._given_terms:
            # A call such as `contiguous` may have returned it inside the loop.
            node = next((x for x in self._given[storage_of(fake)] if value_of(x) is fake), node)
            if (number := self._filling(node)) is None:
                term = Term(GIVEN, (), {}, fake, node, needs_grad=fake.requires_grad)
            else:
                term = Term(FILL, (number,), {}, fake, node)
            self._given_terms[id(fake)] = term
        return self._given_terms[id(fake)]

    def _filling(self, node: Node) -> Any:
        if storage_of(value_of(node)) in self._written or node.op == "placeholder":
            return None
        if function_of(node) in _COPIES and nodes.is_tensor(first(node)):
            return rounded(self._filling(first(node)), value_of(node).dtype)
        return filling(node)

    def bind(self, fake: Tensor, term: Term) -> None:
        self._terms[id(fake)] = term
        self._aliases[storage_of(fake)][id(fake)] = fake

    def forget(self, fake: Tensor) -> None:
        self._stale.add(id(fake))

    def source_of(self, node: Node) -> Node | None:
        """The node from outside that has this very tensor, or None if the loop has made it."""
        fake = value_of(node)
        if not (given := self._given.get(storage_of(fake))):
            return None
        if found := [each for each in given if value_of(each) is fake]:
            return found[-1]
        raise Unliftable(
            f"at {nodes.place_of(node)} it changes a view of a tensor from outside. Write that "
            "out of place, or assign a whole row, as in `out[t] = y`"
        )

    def change(self, node: Node, term: Term) -> None:
        """The node's tensor holds that term from now on."""
        fake = value_of(node)
        self.changes.append((fake, self.term_of(node), node))
        if source := self.source_of(node):
            self.changed[id(fake)] = source
        self.outdate(fake, [fake])
        self.bind(fake, term)

    def outdate(self, fake: Tensor, but: Iterable[Tensor]) -> None:
        """Makes each other tensor in that memory unreadable."""
        self._stale |= self._aliases[storage_of(fake)].keys() - {*map(id, but)}

    def is_private(self, node: Node) -> bool:
        """Whether a given tensor is made in the graph, and had no view when the loop started."""
        fake = value_of(node)
        return all(
            value_of(each) is fake and each.op in ("call_function", "call_method")
            for each in self._given[storage_of(fake)]
        )

    def is_given(self, fake: Tensor) -> bool:
        return bool(self._given.get(storage_of(fake)))
