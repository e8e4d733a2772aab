"""Splits a step at its cycles, and gathers the elementwise work around each into one part."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch.nn import functional

from snncore.compiler import nodes
from snncore.compiler.loops.lifting import terms
from snncore.compiler.loops.lifting.elementwise import is_elementwise
from snncore.compiler.loops.lifting.terms import CARRY, Term

Inputs = Callable[[Term], Iterable[Term]]


class Way(enum.Enum):
    BATCHED = enum.auto()  # One term, in no cycle.
    KERNEL = enum.auto()  # Elementwise terms of one shape, with at most one recurrent product.
    SUM = enum.auto()  # A sum over time, of which only the total is read.
    STEPWISE = enum.auto()


@dataclasses.dataclass(eq=False)
class Part:
    way: Way
    terms: list[Term]
    is_cyclic: bool = False
    product: Term | None = None


def strongly_connected(members: Collection[Term], inputs: Inputs) -> list[list[Term]]:
    """Each component comes after those that it reads."""
    import networkx  # It takes a while, and comes with torch.

    graph = networkx.DiGraph()
    graph.add_nodes_from(members)
    graph.add_edges_from((x, term) for term in members for x in inputs(term) if x in members)
    parts = networkx.condensation(graph)
    found = {at: terms.in_order(parts.nodes[at]["members"]) for at in parts}
    order = networkx.lexicographical_topological_sort(parts, lambda at: found[at][-1].serial)
    return [found[at] for at in order]


def fits_a_kernel(term: Term) -> bool:
    if term.op is CARRY:
        return bool(term.value.is_floating_point() or term.value.dtype == torch.bool)
    return is_elementwise(term)


def is_residual_sum(term: Term) -> bool:
    """The pass for BatchNorm fuses such a sum, and must see it."""
    is_sum = term.op in terms.ADDING and len(term.inputs) == len(term.arguments) == 2
    return is_sum and any(each.op is functional.batch_norm for each in term.inputs)


def merged(parts: Sequence[Part], inputs: Inputs) -> list[Part]:
    """Joins the kernels that read one another, unless other work must come between them."""
    owner = {term: part for part in parts for term in part.terms}
    depth, leader = dict[Part, int](), {part: part for part in parts}

    def can_join(a: Part, b: Part) -> bool:
        x, y = a.terms[0].value, b.terms[0].value
        is_kernel = a.way is b.way is Way.KERNEL
        return is_kernel and x.device == y.device and nodes.are_all_equal(x.shape, y.shape)

    def leader_of(part: Part) -> Part:
        while leader[part] is not part:
            part = leader[part]
        return part

    for part in parts:
        read = [owner[x] for term in part.terms for x in inputs(term) if x in owner]
        read = [each for each in read if each is not part]
        depth[part] = max((depth[each] + (not can_join(each, part)) for each in read), default=0)
        for each in read:
            if depth[each] == depth[part]:
                leader[leader_of(each)] = leader_of(part)
    groups = collections.defaultdict(list)
    for part in sorted(parts, key=depth.__getitem__):
        groups[leader_of(part)].append(part)
    return [part for group in groups.values() for part in _joined(group)]


def _joined(group: list[Part]) -> list[Part]:
    products = [part.product for part in group if part.product]
    if len(group) == 1 or len(products) > 1:
        return group
    members = terms.in_order(term for part in group for term in part.terms)
    is_cyclic = any(part.is_cyclic for part in group)
    return [Part(Way.KERNEL, members, is_cyclic, next(iter(products), None))]
