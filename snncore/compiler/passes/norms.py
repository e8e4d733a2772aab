"""Fuses BatchNorm into the neuron after it, through views, max-pooling and a residual sum.

The views stay in the graph, and rearrange BatchNorm's input in the place of its output.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from snncore import _torch
from snncore.backends.selection import Preference
from snncore.compiler import nodes
from snncore.compiler.effects import MEMORY, Effects, hoist
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import pools, scans
from snncore.compiler.passes.layout import CHANGED
from snncore.compiler.synchronized import synchronized_batch_norm
from snncore.ops import pooling, statistics
from snncore.ops.batch_norm import BatchNormCall, Normalization
from snncore.ops.norm_kernel import ROUNDING

_NORMS = (functional.batch_norm, synchronized_batch_norm)


class _Unfused(Exception):
    """The reason. The graph still computes what it did."""


class _Term(NamedTuple):
    """The way from a BatchNorm to the neuron's input, or to the sum ahead of that."""

    path: list[Node]
    axis: int  # Of the channels, in the neuron's input.


def rewrite(graph: Graph, effects: Effects) -> Iterator[str]:
    """Yields a verdict on each BatchNorm."""
    norms = [node for node in graph.nodes if function_of(node) in _NORMS]
    verdicts = dict.fromkeys(norms, "is not fused: no neuron takes its output in this graph")
    names = {norm: nodes.layer_of(norm) for norm in norms}
    for node in [*filter(scans.scan_of, graph.nodes)]:
        tail = nodes.views_before(scans.tensors_of(node)[0])
        paths = [*filter(None, map(_path_to, nodes.added(tail[0]) or tail[:1]))]
        terms = []
        for path in paths:
            try:
                terms.append(_term(path, tail, node, effects))
            except _Unfused as reason:
                verdicts[path[0]] = f"is not fused: {reason}"
        verdict = f"is fused with the neuron {nodes.layer_of(node)}"
        try:
            if terms:
                _fuse(node, tail, terms, effects)
        except _Unfused as reason:
            verdict = f"is not fused: {reason}"
        verdicts |= {term.path[0]: verdict for term in terms}
    return (f"BatchNorm {names[norm]} {verdict}" for norm, verdict in verdicts.items())


def _path_to(node: Node) -> list[Node] | None:
    """The nodes from a BatchNorm to this one, if only views and pools lie between."""
    start, *_ = path = nodes.views_before(node)
    if function_of(start) in _NORMS:
        return path
    earlier = _path_to(first(start)) if pools.window_of(start) else None
    return earlier and earlier + path


def _fuse(node: Node, tail: list[Node], terms: list[_Term], effects: Effects) -> None:
    """`tail` leads to the neuron from the sum, or else from the last BatchNorm or pool."""
    scan, summed = scans.scan_of(node), nodes.added(tail[0])
    assert scan is not None
    addend = summed and next(each for each in summed if each is not terms[0].path[-1])
    if addend and len(terms) == 1 and not effects.is_private(addend):
        raise _Unfused("what is added to it is changed in place, or comes from or leaves the graph")
    others = sorted({user for each in tail for user in nodes.readers(each)} - {*tail, node})
    if any(each in tail for each in scans.tensors_of(node)[1:]):
        raise _Unfused("the neuron takes its output twice")
    if (addend or others) and node.args[2] is not None:
        raise _Unfused("the neuron has lengths, and a sum or a second reader comes before it")

    x, block = value_of(tail[-1]), scan.block._replace(returns_input=bool(others))
    if others:
        is_learned = any(value_of(each).requires_grad for each in scans.tensors_of(node)[1:])
        if is_learned and not _outputs_after(others) <= _outputs_after([node]):
            raise _Unfused(
                "a second reader alone would give the neuron's constants a gradient of 0"
            )
        if block.neuron.step.traces and x.dtype in ROUNDING:
            raise _Unfused("it has a second reader, and the neuron records traces in float32")
    if addend:
        block = block._replace(addend="normalized" if len(terms) > 1 else "plain")
    if reason_text := scan.refusal(block, x):
        raise _Unfused(reason_text)
    if others and others[0] < node and not hoist(node, others, effects):
        raise _Unfused("a second reader needs its output before the neuron can run")

    plain = {each: dict(each.meta) for each in tail}
    norms = [_defer(term, scan.options.backend, is_first=term is terms[0]) for term in terms]
    parts = dict(zip(("norm", "addend_norm"), norms, strict=False))
    if addend:
        with node.graph.inserting_before(node):
            parts["addend"] = _rearranged_like(addend, tail[1:])
        nodes.retarget(tail[0], nodes.itself, terms[0].path[-1])
    for each in tail:
        _stand_in(each)
    scans.extend(node, block, **parts)
    if others:
        _serve(others, node, len(block.program.step.traces), plain)


def _outputs_after(starts: Sequence[Node]) -> set[Node]:
    """The graph's outputs that pass a gradient back to one of those nodes."""
    reached = {*starts}
    for node in starts[0].graph.nodes:
        is_tracked = getattr(value_of(node), "requires_grad", not nodes.reads_metadata(node))
        if is_tracked and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached.intersection(starts[0].graph.output_node().all_input_nodes)


def _term(path: list[Node], tail: list[Node], neuron: Node, effects: Effects) -> _Term:
    norm = path[0]
    call = BatchNormCall(*_batch_norm_arguments(norm)[0])
    fakes = BatchNormCall(*map(value_of, call))
    if any(isinstance(setting, Node) for setting in call[5:]):
        raise _Unfused("its momentum or eps changes between calls")
    if not fakes.has_usual_arguments():
        raise _Unfused("its input is empty, or its vectors have unusual dtypes or strides")
    if any(len(nodes.readers(each)) > 1 for each in path if each not in tail):
        raise _Unfused("its output has a second reader ahead of a pool or a sum")
    if not all(map(effects.is_private, (*path, *tail))):
        raise _Unfused("its output is changed in place, kept, returned or read after a graph break")
    if not effects.is_quiet(norm, neuron):
        raise _Unfused("a tensor or a mode changes between it and the neuron")
    if effects.changes_arguments_of(norm):
        raise _Unfused("its input or one of its vectors is changed in place later")
    axis = _channel_axis([*path, *tail[1:]])
    if not axis:
        raise _Unfused("the neuron does not get its channels as one axis")
    return _Term(path, axis)


def _batch_norm_arguments(norm: Node) -> tuple[BatchNormCall, str | None]:
    """With the name of the process group that shares its statistics, if one does."""
    arguments: Any = norm.args
    if function_of(norm) is synchronized_batch_norm:
        return BatchNormCall(*arguments[:-1]), arguments[-1]
    return BatchNormCall(*arguments, **norm.kwargs), None  # type: ignore[arg-type]


def _channel_axis(path: Sequence[Node]) -> int | None:
    """Follows the channels by the number of elements between two of them, which a reshape keeps."""
    shape = value_of(path[0]).shape
    channels, inner = shape[1], math.prod(shape[2:])

    def axis_in(node: Node) -> int | None:
        shape = value_of(node).shape
        for axis in reversed(range(len(shape))):
            is_placed = nodes.are_equal(math.prod(shape[axis + 1 :]), inner)
            if is_placed and nodes.are_equal(shape[axis], channels):
                return axis
        return None

    for node in path[1:]:
        if nodes.is_rearranging(node) and not nodes.is_permuting(node):
            continue
        axis = axis_in(first(node))
        if axis is None or not (nodes.is_permuting(node) or axis == 1):
            return None
        axis = nodes.permutation(node).index(axis) if nodes.is_permuting(node) else axis
        inner = math.prod(value_of(node).shape[axis + 1 :])
    return axis_in(path[-1])


def _defer(term: _Term, backend: str | None, *, is_first: bool) -> Node:
    """Leaves the path unnormalised. It returns the normalisation that is still to apply."""
    start, graph = term.path[0], term.path[0].graph
    call, group = _batch_norm_arguments(start)
    with graph.inserting_before(start):
        pair = graph.call_function(_measure, (tuple(call), backend, group, is_first))
    for node in term.path:
        if node is not start and (window := pools.window_of(node)):
            with graph.inserting_before(node):
                pair = graph.call_function(_pool, (first(node), nodes.item(pair, 1), tuple(window)))
        if not nodes.is_rearranging(node):
            nodes.retarget(node, _first_of, pair)
        _stand_in(node)
    with graph.inserting_after(pair):
        return graph.call_function(_on_axis, (pair, term.axis))


def _stand_in(node: Node) -> None:
    node.meta[MEMORY], node.meta[CHANGED] = None, True


def _rearranged_like(node: Node, views: Sequence[Node]) -> Node:
    for view in views:
        if nodes.is_permuting(view):
            node = node.graph.call_method("permute", (node, nodes.permutation(view)))
        else:
            node = node.graph.call_method("reshape_as", (node, view))
        node.meta[nodes.VALUE] = value_of(view)
    return node


def _serve(others: list[Node], neuron: Node, place: int, plain: dict[Node, dict[str, Any]]) -> None:
    """Gives the second readers what the kernel records at `place`, in the shapes that they took."""
    graph, tail = neuron.graph, list(plain)
    for at, result in scans.results_of(neuron):
        result.update_arg(1, at + (at >= place))
    with graph.inserting_before(neuron.next):
        recorded = nodes.item(neuron, place)
        for node in reversed(tail):
            recorded.meta = {**plain[node], CHANGED: True}
            for other in others:
                other.replace_input_with(node, recorded)
            if not any(other in each.users for other in others for each in tail):
                break
            if nodes.is_permuting(node):
                order = nodes.permutation(node)
                inverse = [order.index(axis) for axis in range(len(order))]
                recorded = graph.call_method("permute", (recorded, inverse))
            else:
                recorded = graph.call_method("reshape_as", (recorded, first(node)))


# What the rewritten graph calls.


def _measure(
    arguments: Sequence[Any], backend: str | None, group: str | None, is_first: bool
) -> tuple[Tensor, Normalization]:
    """The neuron's kernel adds the gradient through the statistics to its first input alone."""
    call, preference = BatchNormCall(*arguments).with_dense_input(), Preference.resolve(backend)
    if group is not None:
        return statistics.shared(call, preference, _torch.process_group(group))
    measure = call.measurer(preference)
    assert measure is not None
    x, norm = call.input, measure(call)
    return (x, norm) if is_first else statistics.with_own_node(x, norm, preference)


def _pool(x: Tensor, norm: Normalization, window: Sequence[Any]) -> tuple[Tensor, Normalization]:
    images, pool = pools.prepare(x, pooling.Window(*window))
    pooled, norm = pooling.max_pool_normalized(pool, images, norm)
    return pooled if images.dim() == x.dim() else torch.squeeze(pooled, 2), norm


def _first_of(pair: tuple[Tensor, Normalization]) -> Tensor:
    return pair[0]


def _on_axis(pair: tuple[Tensor, Normalization], axis: int) -> Normalization:
    return pair[1]._replace(axis=axis)
