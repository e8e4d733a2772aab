"""Joins the arithmetic ahead of a neuron to it.

An operand that varies over time, and is smaller than the input, is costly to differentiate in a
kernel, which would write its gradient at full size. From there back, the links are deferred: the
kernel computes just their values, and a region finds their gradients. That is how a norm fuses.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.compiler import findings, nodes
from snncore.compiler.effects import MEMORY, Effects, memory_of
from snncore.compiler.emitter import emitting_before
from snncore.compiler.nodes import VALUE, first, is_tracked, value_of
from snncore.compiler.passes import scans
from snncore.compiler.passes.joining.links import (
    Link,
    Rearranging,
    extend,
    is_full,
    is_real,
    link_of,
    rearranging,
)
from snncore.compiler.passes.layout import CHANGED
from snncore.compiler.passes.other_norms import APPLIES_NORM
from snncore.compiler.passes.regions import members
from snncore.ops.operands import standing_for


def rewrite_ahead_of_norms(graph: Graph) -> int:
    """Joins what lies between a BatchNorm and its neuron, so that those two can fuse."""
    return _join(graph, is_last=False)


def rewrite(graph: Graph) -> int:
    return _join(graph, is_last=True)


def _join(graph: Graph, *, is_last: bool) -> int:
    count, effects = 0, Effects(graph)
    for neuron in [*filter(scans.scan_of, graph.nodes)]:
        if neuron.kwargs:  # Its block has another use for its first input.
            continue
        links = [*_links_before(neuron, effects, may_defer=is_last)]
        while links and not (
            _can_start_from(links, neuron, effects, may_narrow=is_last)
            and extend(neuron, before=links[::-1])
        ):
            links.pop()
        if links:
            _bypass(links, neuron)
            effects = Effects(graph)
        count += len(links)
    return count


def _links_before(neuron: Node, effects: Effects, *, may_defer: bool) -> Iterator[Link]:
    """From the neuron back."""
    current, later, is_deferred = scans.tensors_of(neuron)[0], list[Rearranging](), False
    if scans.tensors_of(neuron).count(current) > 1:
        return
    while True:
        node, *views = path = nodes.views_before(current)
        later = [*(rearranging(view, backward=False) for view in views), *later]
        full = [each for each in node.all_input_nodes if is_full(each, node) and is_real(each)]
        # With a second full input, the kernels would move as many bytes, and keep more.
        link = link_of(node, full[0], later) if len(full) == 1 else None
        if not link or not effects.is_private(node):
            return
        is_alone = all(len(nodes.readers(each)) == 1 for each in path)
        if is_deferred or link.is_costly or not (is_alone and effects.is_quiet(node, neuron)):
            if not (may_defer and _can_defer(path, neuron, effects)):
                return
            is_deferred = True
        yield link._replace(is_deferred=is_deferred)
        current = link.source


def _can_defer(path: list[Node], neuron: Node, effects: Effects) -> bool:
    """Whether one region can have the node and all its readers, and so need not store it."""
    readers = {reader for each in path for reader in nodes.readers(each)} - {neuron}
    is_held = all(reader < neuron and members.can_hold(reader) for reader in readers)
    return is_held and not members.refusal(path[0], effects)


def _can_start_from(links: list[Link], neuron: Node, effects: Effects, *, may_narrow: bool) -> bool:
    """Whether the neuron can take the last link's source as its input."""
    source, x = links[-1].source, value_of(scans.tensors_of(neuron)[0])
    if x.requires_grad and effects.may_change(source, after=links[-1].node):
        return False
    if value_of(source).dtype == x.dtype:
        return True
    # Its output has its input's dtype, and only spikes lose nothing in a narrower one.
    scan = scans.scan_of(neuron)
    assert scan is not None
    is_exact = scan.block.program.is_binary and not scan.block.counts_spikes
    is_private = all(effects.is_private(each) for at, each in scans.results_of(neuron) if at == 0)
    return may_narrow and is_exact and is_private and x.dtype == torch.float32


def _bypass(links: list[Link], neuron: Node) -> None:
    """Gives the neuron the last link's source."""
    source, wide = links[-1].source, value_of(scans.tensors_of(neuron)[0]).dtype
    for link in links:
        if name := link.node.meta.get(APPLIES_NORM):
            text = f"fused with the neuron {nodes.layer_of(neuron)!r}"
            findings.revise(findings.Finding("norm", name, True, text))
    joined = [link for link in links if not link.is_deferred]
    if deferred := links[len(joined) :]:
        reader, value = joined[-1][:2] if joined else (neuron, scans.tensors_of(neuron)[0])
        source = _stand_in(deferred, reader, value)
    for link in joined:
        nodes.replace(
            link.node, next(x for x in link.node.all_input_nodes if x is not link.operand)
        )
    path = nodes.views_before(scans.tensors_of(neuron)[0], any_dtype=True)
    dtype = value_of(source).dtype
    for view in path[path.index(source) + 1 :]:
        view.meta |= {VALUE: value_of(view).to(dtype), MEMORY: memory_of(source), CHANGED: True}
    if dtype != wide:
        neuron.meta[VALUE] = [value_of(neuron)[0].to(dtype), *value_of(neuron)[1:]]
        for spikes in (each for at, each in scans.results_of(neuron) if at == 0):
            _narrow(spikes, dtype)


def _stand_in(deferred: list[Link], reader: Node, value: Node) -> Node:
    """Gives `reader` the last link's source in the place of `value`, which the links compute."""
    source, ends = deferred[-1].source, [value, *(link.source for link in deferred[:-1])]
    with emitting_before(value.next) as emit:
        for view in (view for end in reversed(ends) for view in nodes.views_before(end)[1:]):
            if nodes.is_permuting(view):
                source = emit(Tensor.permute, source, nodes.permutation(view))
            else:
                source = emit(Tensor.reshape, source, tuple(value_of(view).shape))
            source.meta[CHANGED] = True
        fake = value_of(source).detach().requires_grad_(is_tracked(value))
        source = emit.add(standing_for, (source, value), {}, fake)
    source.meta[CHANGED] = True
    reader.replace_input_with(value, source)
    return source


def _narrow(node: Node, dtype: torch.dtype) -> None:
    """The node now has that dtype. Readers that need the old one get a cast."""
    plain, readers = dict(node.meta), nodes.readers(node)
    views = [each for each in readers if nodes.is_rearranging(each) and first(each) is node]
    node.meta |= {VALUE: value_of(node).to(dtype), MEMORY: None, CHANGED: True}
    with emitting_before(node.next) as emit:
        wide = emit.cast(node, plain[VALUE].dtype)
    wide.meta = {**plain, CHANGED: True}
    for reader in readers:
        if reader in views:
            _narrow(reader, dtype)
        elif (
            nodes.is_cast(reader) and value_of(reader).dtype == dtype and memory_of(reader) is None
        ):
            nodes.replace(reader, node)
        else:
            reader.replace_input_with(node, wide)
    if not wide.users:
        node.graph.erase_node(wide)
