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


class Tap(NamedTuple):
    """The places of some outputs of one group, and of all outputs that they are computed from."""

    outputs: list[int]
    sources: frozenset[int]


class Reach(NamedTuple):
    groups: list[Group]  # Of the differentiable outputs that are not seeded.
    taps: list[Tap]  # Each comes after the taps of its sources.
    sources: dict[int, frozenset[int]]  # For each output that is computed from others.
    inputs: frozenset[int]  # Those that any gradient reaches.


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
        if behind := edges.intersection(own_edges):
            sources[at] = frozenset(map(own_edges.__getitem__, behind))
    if len({reached[at] & computed for at in seeded}) > 1:
        raise NotReplayable("its outputs pass their gradients to different computed inputs")
    members: dict[frozenset[int], list[int]] = {}
    for at in sorted(reached.keys() - {*seeded}):
        members.setdefault(reached[at] & computed, []).append(at)
    groups = [
        Group(outputs, sorted({place for at in outputs for place in reached[at]}))
        for outputs in members.values()
    ]
    taps = [
        Tap([at for at in outputs if sources.get(at) == shared], shared)
        for outputs in (seeded, *members.values())
        for shared in dict.fromkeys(sources[at] for at in outputs if at in sources)
    ]
    taps.sort(key=lambda tap: len(tap.sources))
    return Reach(groups, taps, sources, frozenset().union(*reached.values()))
