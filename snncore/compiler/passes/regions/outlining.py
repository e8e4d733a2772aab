"""Puts one node in the place of a region's, unless autograd's graph would then differ."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from snncore.compiler import functions, nodes
from snncore.compiler.effects import Effects
from snncore.compiler.nodes import first, unbound, value_of
from snncore.compiler.passes import scans
from snncore.compiler.passes.layout import IS_FREE
from snncore.compiler.passes.regions.members import (
    FAR_SMALLER,
    LAYING_OUT,
    OURS,
    extent_of,
    is_item,
    is_view,
    size_of,
    tensors_of,
)
from snncore.compiler.passes.regions.region import FOLLOWS_LAYOUT, Region, Roles
from snncore.compiler.passes.regions.spellings import SPELLINGS
from snncore.ops import layouts, norm_statistics
from snncore.ops.operands import standing_for

# Equal layers share a region, and so are compiled once.
_known = weakref.WeakValueDictionary[str, Region]()


class _Cut(NamedTuple):
    """A region's border."""

    inner: list[Node]
    outer: list[Node]  # The views that others read. They stay in the graph too.
    given: list[Node]
    read: list[Node]  # The results that others read.
    seeded: list[Node]  # Those of them that may get a gradient.


def outline(region: list[Node], effects: Effects) -> bool:
    inner, outer, given, read, seeded = cut = _cut_out(region)
    tracked = [x for x in given if nodes.is_tracked(x)]
    if not (_has_plain_border(cut) and _can_share_a_node(tracked, seeded, effects)):
        return False
    # An input with later readers passes through, so that its gradients are added in the region.
    later = {x: [user for user in nodes.readers(x) if user > region[-1]] for x in tracked}
    large = [x for x in tracked if later[x] and size_of(x) == max(map(extent_of, inner))]
    passed = [
        x
        for x in large
        if seeded and effects.is_private(x) and _can_share_a_node(tracked, [*seeded, x], effects)
    ]
    results = [*read, *(node for node in inner if node not in read and _is_statistic(node))]
    roles = Roles(
        exposed={at for at, x in enumerate(given) if effects.may_change(x, after=region[-1])},
        keepable={at for at, y in enumerate(results) if effects.is_private(y) and not _is_alias(y)},
        seeded={at for at, y in enumerate((*results, *passed)) if y in (*seeded, *passed)},
    )
    target, results = _region(given, inner, results, passed, roles), [*results, *passed]

    graph, after = region[0].graph, region[-1].next
    with graph.inserting_before(after):
        call = nodes.add(graph, target, *given, value=[*map(value_of, results)])
        items = {x: nodes.item(call, results.index(x)) for x in (*read, *passed)}
    for node in outer:
        after.prepend(node)
    for node, item in items.items():
        item.meta = dict(node.meta)
        for user in later[node] if node in passed else [*node.users]:
            user.replace_input_with(node, item)
    for node in reversed(region):
        if node not in outer:
            graph.erase_node(node)
    return True


def _cut_out(region: list[Node]) -> _Cut:
    inside, outside = set[Node](), set[Node]()

    def outer_users(node: Node) -> list[Node]:
        return [user for user in node.users if user in outside or user not in region]

    for node in reversed(region):
        if not is_view(node) or not inside.isdisjoint(node.users):
            inside.add(node)
        if is_view(node) and outer_users(node):
            outside.add(node)
    inner = sorted(inside)
    given = [*{x: None for node in inner for x in node.all_input_nodes if x not in inside}]
    read = [node for node in inner if not is_view(node) and outer_users(node)]
    seeded = [
        node
        for node in read
        if nodes.is_tracked(node)
        and any(unbound(user) is not torch.Tensor.detach for user in outer_users(node))
    ]
    return _Cut(inner, sorted(outside), given, read, seeded)


def _has_plain_border(cut: _Cut) -> bool:
    takes = all(isinstance(value_of(x), torch.Tensor | torch.SymInt | int) for x in cut.given)
    return takes and bool(cut.read) and all(map(nodes.is_tensor, cut.read))


def _can_share_a_node(inputs: list[Node], results: list[Node], effects: Effects) -> bool:
    """Whether no user could tell if one autograd node joined them all."""
    if not all(effects.has_gradient_of(x, y) for x in inputs for y in results):
        return False
    # A node's saved tensors serve one backward pass. Behind a layer, that is so in any case.
    is_one_pass = all(effects.has_gradient_of(y, z) for y in results for z in results)
    return is_one_pass or any(map(_is_behind_a_layer, inputs))


def _is_behind_a_layer(node: Node) -> bool:
    """Whether its gradient passes a product or a neuron."""
    return any(
        scans.scan_of(each) or unbound(each) in (*functions.PRODUCTS, layouts.convolve)
        for each in nodes.gradient_path(node)
    )


def _source_of(node: Node) -> Node:
    source: Node = first(node) if is_item(node) else node
    return source


def _is_statistic(node: Node) -> bool:
    """Whether it is a small result of a large tensor, which backward had better not read again."""
    if not nodes.is_tensor(node) or is_view(node) or _is_alias(node):
        return False
    is_small = size_of(node) * FAR_SMALLER <= extent_of(_source_of(node))
    return is_small or unbound(_source_of(node)) is norm_statistics.measure


def _is_alias(node: Node) -> bool:
    return unbound(_source_of(node)) in (norm_statistics.tracked, standing_for)


def _region(
    given: Sequence[Node],
    inner: Sequence[Node],
    results: Sequence[Node],
    passed: Sequence[Node],
    roles: Roles,
) -> Region:
    graph = Graph()
    copies = {node: graph.placeholder(f"x{at}") for at, node in enumerate(given)}
    for at, node in enumerate(inner):
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"y{at}")
        if node.meta.get(IS_FREE) and (spelling := SPELLINGS.get(unbound(node))):
            nodes.retarget(copies[node], spelling, *args, **kwargs)
        is_new = not is_view(node) and unbound(node) not in (*LAYING_OUT, *OURS)
        copies[node].meta[FOLLOWS_LAYOUT] = is_new and node.meta.get(IS_FREE, False)
    aliases = [graph.call_function(nodes.itself, (copies[node],)) for node in passed]
    graph.output([*map(copies.__getitem__, results), *aliases])
    device = tensors_of(inner[0])[0].device
    calls: Any = [(node.target, node.args, node.kwargs, node.meta) for node in graph.nodes]
    key = repr((calls, [value_of(x) for x in given], roles, device))
    if (region := _known.get(key)) is None:
        region = _known[key] = Region(graph, roles, device)
    return region
