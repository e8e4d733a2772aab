"""Sorts a graph's outputs into autograd nodes, by the inputs that their gradients reach.

Autograd follows each edge of a node, also where it has no gradient to pass on. It would then run
what computed that input, and give its parameters zeros where the plain model gives None.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from torch import Tensor

from snncore import _torch
from snncore.compiler.cuda_graphs.plan import NotReplayable
from snncore.runtime.autograd import nodes_behind


class Group(NamedTuple):
    """The places of the outputs that share a node, and of what it has edges to."""

    outputs: list[int]
    sources: frozenset[int]  # All outputs that they are computed from.
    inputs: list[int] | None  # None for seeded outputs, whose gradients go on to the recording.


class Reach(NamedTuple):
    # Of the outputs that have sources or are not seeded. Each comes after those of its sources.
    groups: list[Group]
    sources: dict[int, frozenset[int]]  # For each differentiable output.
    inputs: frozenset[int]  # Those that any gradient reaches.
    views: frozenset[int]  # The differentiable outputs that are views.


def find_reach(
    results: Sequence[Tensor],
    seeded: Sequence[int],
    leaves: Mapping[int, Tensor],
    computed: Set[int],
) -> Reach:
    """Follows each result's gradient. The `seeded` results must fit one node.

    `leaves` stand for the inputs at their places. Those in `computed` have a history.
    """
    tracked = {at: each for at, each in enumerate(results) if each.requires_grad}
    own_edges = {(y.grad_fn, y.output_nr): at for at, y in tracked.items() if y.grad_fn}
    reached, sources = {}, {}
    for at, result in tracked.items():
        edges = {edge for node in nodes_behind([result]) for edge in node.next_functions}
        found = {id(getattr(node, "variable", None)) for node, _ in edges}
        reached[at] = frozenset(place for place, leaf in leaves.items() if id(leaf) in found)
        sources[at] = frozenset(map(own_edges.__getitem__, edges.intersection(own_edges)))
    if len({reached[at] & computed for at in seeded}) > 1:
        raise NotReplayable("its outputs pass their gradients to different computed inputs")
    members: dict[tuple[frozenset[int], bool, frozenset[int]], list[int]] = {}
    for at in sorted(tracked, key=lambda at: len(sources[at])):
        if sources[at] or at not in seeded:
            members.setdefault((sources[at], at in seeded, reached[at] & computed), []).append(at)

    def reached_by(outputs: Iterable[int]) -> frozenset[int]:
        return frozenset().union(*map(reached.__getitem__, outputs))

    groups = [
        Group(outputs, shared, None if is_seeded else sorted(reached_by(outputs)))
        for (shared, is_seeded, _), outputs in members.items()
    ]
    views = frozenset(at for at, result in tracked.items() if _torch.view_base(result) is not None)
    return Reach(groups, sources, reached_by(tracked), views)
