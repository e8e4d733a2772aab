"""Sorts a graph's outputs into autograd nodes, by the inputs that their gradients reach.

Autograd follows each edge of a node, also where it has no gradient to pass on. It would then run
what computed that input, and give its parameters zeros where the plain model gives None.
"""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from torch import Tensor

from snncore.compiler.cuda_graphs.plan import NotReplayable
from snncore.runtime.autograd import nodes_behind


class Group(NamedTuple):
    """The places of some outputs, and of the inputs that they reach."""

    outputs: list[int]
    inputs: list[int]


def group_outputs(
    results: Sequence[Tensor],
    seeded: Sequence[int],
    leaves: Mapping[int, Tensor],
    computed: Set[int],
) -> list[Group]:
    """Groups the differentiable results that are not `seeded`. The seeded ones must fit one node.

    `leaves` stand for the inputs at their places. Those in `computed` have a history.
    """
    reached = {at: _reached(each, leaves) for at, each in enumerate(results) if each.requires_grad}
    if len({reached[at] & computed for at in seeded}) > 1:
        raise NotReplayable("its outputs pass their gradients to different computed inputs")
    groups: dict[frozenset[int], list[int]] = {}
    for at in sorted(reached.keys() - {*seeded}):
        groups.setdefault(reached[at] & computed, []).append(at)
    return [
        Group(outputs, sorted({place for at in outputs for place in reached[at]}))
        for outputs in groups.values()
    ]


def _reached(result: Tensor, leaves: Mapping[int, Tensor]) -> frozenset[int]:
    found = {id(getattr(node, "variable", None)) for node in nodes_behind([result])}
    return frozenset(place for place, leaf in leaves.items() if id(leaf) in found)
