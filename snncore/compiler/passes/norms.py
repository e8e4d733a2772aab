"""Fuses BatchNorm into the neuron after it, through views, max-pooling and a residual sum.

The views stay in the graph, and rearrange BatchNorm's input in the place of its output.
"""

import logging
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from snncore.backends.selection import Preference
from snncore.backends.task_launch import backend_for
from snncore.backends.tasks import Normalize
from snncore.compiler import findings, nodes, norm_calls
from snncore.compiler.effects import MEMORY, Effects, hoist, memory_of, running_statistics_of
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import pools, scans
from snncore.compiler.passes.biases import PRODUCTS
from snncore.compiler.passes.layout import CHANGED
from snncore.ops import biases, pooling, statistics, step_norm
from snncore.ops.batch_norm import RunningNorm
from snncore.ops.norm_kernel import ROUNDING
from snncore.runtime.copies import can_change

_log = logging.getLogger("snncore")
_NO_NEURON = (
    "no neuron takes its output in this graph. Between the two, have only views, max-pooling and "
    "one sum, and no graph break"
)
_RECURRENT = "a recurrent kernel would be slower with it inside, so it runs first. Leave it so"


class _Unfused(Exception):
    """The reason and the cure. The graph still computes what it did."""


class _Term(NamedTuple):
    """The way from a BatchNorm to the neuron's input, or to the sum ahead of that."""

    path: list[Node]
    axis: int  # Of the channels, in the neuron's input.
    is_by_step: bool  # Whether each time step has its own statistics.
    is_running: bool  # Whether the neuron's kernel reads the running statistics itself.


def rewrite(graph: Graph) -> int:
    """Reports each BatchNorm, and returns the number that it has fused."""
    effects, norms = Effects(graph), norm_calls.norms_of(graph)
    names, neurons = {norm: nodes.layer_of(norm) for norm in norms}, dict[Node, str]()
    refusals = dict.fromkeys(norms, _NO_NEURON)
    in_eval = {norm for norm in norms if not norm_calls.read(norm).call.training}
    updated = {memory for node in graph.nodes if node not in in_eval for memory in _running(node)}
    for node in [*filter(scans.scan_of, graph.nodes)]:
        tail = nodes.views_before(scans.tensors_of(node)[0])
        terms = []
        for path in [*filter(None, map(_path_to, nodes.added(tail[0]) or tail[:1]))]:
            try:
                terms.append(_term(path, tail, node, effects, updated))
            except _Unfused as reason:
                refusals[path[0]] = str(reason)
        try:
            if terms:
                _fuse(node, tail, terms, effects)
                neurons |= {term.path[0]: nodes.layer_of(node) for term in terms}
        except _Unfused as reason:
            refusals |= {term.path[0]: str(reason) for term in terms}
    recurrent = torch.ops.snncore.recurrent_forward.default
    for layer in graph.find_nodes(op="call_function", target=recurrent):
        if (norm := nodes.views_before(scans.tensors_of(layer)[0])[0]) in refusals.keys() - neurons:
            refusals[norm] = _RECURRENT
            run_on_own_kernels(norm)
    for norm, name in names.items():
        text = f"fused with the neuron {neurons[norm]!r}" if norm in neurons else refusals[norm]
        _log.info("BatchNorm %r is %s%s", name, "" if norm in neurons else "not fused: ", text)
        findings.note(findings.Finding("norm", name, norm in neurons, text))
    return len(neurons)


def run_on_own_kernels(norm: Node) -> bool:
    """A BatchNorm in training is a BatchNorm for each step, with just one step."""
    read = norm_calls.read(norm)
    if function_of(norm) is not functional.batch_norm or not read.has_fixed_settings:
        return False
    task = Normalize(value_of(norm).device, value_of(norm).dtype, 1, 1, 1, 1)
    is_usual = read.call.training and read.fakes.has_usual_arguments()
    if not (is_usual and backend_for(task, Preference.current())):
        return False
    nodes.retarget(norm, step_norm.batch_norm_each_step, *read.call, 1)
    norm.meta[CHANGED] = True
    return True


def _path_to(node: Node) -> list[Node] | None:
    """The nodes from a BatchNorm to this one, if only views and pools lie between."""
    start, *_ = path = nodes.views_before(node)
    if norm_calls.is_norm(start):
        return path
    earlier = _path_to(first(start)) if pools.window_of(start) else None
    return earlier and earlier + path


def _fuse(node: Node, tail: list[Node], terms: list[_Term], effects: Effects) -> None:
    """`tail` leads to the neuron from the sum, or else from the last BatchNorm or pool."""
    scan, summed = scans.scan_of(node), nodes.added(tail[0])
    assert scan is not None
    addend = summed and next(each for each in summed if each is not terms[0].path[-1])
    others = sorted({user for each in tail for user in nodes.readers(each)} - {*tail, node})
    if any(each in tail for each in scans.tensors_of(node)[1:]):
        raise _Unfused("the neuron takes its output twice. Give it a clone() as its later input")
    if (addend or others) and node.args[2] is not None:
        raise _Unfused(
            "the neuron has lengths, and a sum or a second reader comes before it. Mask its "
            "output instead"
        )

    x = value_of(tail[-1])
    block = scan.block._replace(returns_input=bool(others), is_by_step=terms[0].is_by_step)
    if others:
        is_learned = any(value_of(each).requires_grad for each in scans.tensors_of(node)[1:])
        if is_learned and not _outputs_after(others) <= _outputs_after([node]):
            raise _Unfused(
                "a second reader alone would give the neuron's constants a gradient of 0. Let "
                "the spikes reach every output that it does"
            )
        if block.neuron.step.traces and x.dtype in ROUNDING:
            raise _Unfused(
                "it has a second reader, and the neuron records traces in float32. Record none"
            )
    if len(terms) > 1 and not terms[1].is_running:
        block = block._replace(addend="by step" if terms[1].is_by_step else "normalized")
    elif addend:
        block = block._replace(addend="plain")
    if reason_text := scan.refusal(block, x):
        raise _Unfused(reason_text)
    if others and others[0] < node and not hoist(node, others, effects):
        raise _Unfused(
            "a second reader needs its output before the neuron can run. Call the neuron first"
        )

    for term in terms:
        _skip_copies_before(term.path[0], effects)
    plain = {each: dict(each.meta) for each in tail}
    is_copied = addend and len(terms) == 1 and _needs_copy(addend, terms[0].path[0], node, effects)
    norms = [
        _leave_running(term)
        if term.is_running
        else _defer(term, scan.options.backend, is_first=term is terms[0])
        for term in terms
    ]
    parts = dict(zip(("norm", "addend_norm"), norms, strict=False))
    if addend:
        with node.graph.inserting_before(node):
            kept = _rearranged_like(addend, tail[1:])
            parts["addend"] = (
                nodes.add(node.graph, torch.clone, kept, value=x) if is_copied else kept
            )
        nodes.retarget(tail[0], nodes.itself, terms[0].path[-1])
    for each in tail:
        _stand_in(each)
    scans.extend(node, block, **parts)
    if others:
        _serve(others, node, len(block.program.step.traces), plain)


def _skip_copies_before(norm: Node, effects: Effects) -> None:
    """Our kernels take any dense layout, so the layout pass may drop a `contiguous()`."""
    path = nodes.views_before(norm_calls.read(norm).call.input)
    if all(map(effects.is_private, path)):
        for node in path[1:]:
            is_copy = memory_of(node) is not memory_of(first(node))
            if is_copy and function_of(node) is torch.Tensor.contiguous:
                node.meta[CHANGED] = True


def _needs_copy(addend: Node, norm: Node, neuron: Node, effects: Effects) -> bool:
    """The kernel keeps the addend for backward, and the plain sum does not. So it may change."""
    is_tracked = any(each.requires_grad for each in value_of(neuron))
    if not (is_tracked and effects.may_change(addend, neuron) and can_change(value_of(addend))):
        return False
    if memory_of(addend) in effects.written:
        return True
    # Other code must leave it alone if a product on the way to the BatchNorm keeps it too.
    products = [node for node in nodes.gradient_path(norm) if function_of(node) in PRODUCTS]
    return not any(len(node.args) > 1 and _keeps(node, addend) for node in products)


def _keeps(product: Node, tensor: Node) -> bool:
    """Whether it saves the tensor's memory for backward. It may save a cast or a reshaped copy."""
    x, weight = map(value_of, product.args[:2])
    is_same = memory_of(first(product)) is memory_of(tensor) and x.dtype == value_of(product).dtype
    is_direct = function_of(product) is not functional.linear or x.is_contiguous()
    return bool(is_same and is_direct and weight.requires_grad)


def _outputs_after(starts: Sequence[Node]) -> set[Node]:
    """The graph's outputs that pass a gradient back to one of those nodes."""
    reached = {*starts}
    for node in starts[0].graph.nodes:
        is_tracked = getattr(value_of(node), "requires_grad", not nodes.reads_metadata(node))
        if is_tracked and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached.intersection(starts[0].graph.output_node().all_input_nodes)


def _term(
    path: list[Node], tail: list[Node], neuron: Node, effects: Effects, updated: set[object]
) -> _Term:
    """`updated` has the memory of the running statistics that the graph may change."""
    norm = path[0]
    read = norm_calls.read(norm)
    fakes = read.fakes
    if not read.has_fixed_settings:
        raise _Unfused("its momentum or eps changes between calls. Give it a fixed one")
    if not fakes.has_usual_arguments():
        raise _Unfused(
            "its input is empty, or its vectors have unusual dtypes or strides. Give them one dtype"
        )
    if any(len(nodes.readers(each)) > 1 for each in path if each not in tail):
        raise _Unfused(
            "its output has a second reader ahead of a pool or a sum. Let that read "
            "the neuron's input"
        )
    if not all(map(effects.is_private, (*path, *tail))):
        raise _Unfused(
            "its output is changed in place, kept, hooked, returned or read after a graph break. "
            "Let only the neuron have it"
        )
    if not effects.is_quiet(norm, neuron):
        raise _Unfused("a tensor or a mode changes between it and the neuron. Move that change")
    if effects.changes_arguments_of(norm):
        raise _Unfused(
            "its input or one of its vectors is changed in place later. Write that out of place"
        )
    axis = norm_calls.channel_axis([*path, *tail[1:]])
    if not axis:
        raise _Unfused("the neuron does not get its channels as one axis. Flatten after the neuron")
    if read.is_by_step and not _keeps_steps([*path, *tail[1:]], fakes.steps):
        raise _Unfused("the neuron does not get its steps as time. Keep them on the first axis")
    is_inferring = not (fakes.training or read.is_by_step or value_of(norm).requires_grad)
    is_running = is_inferring and all(map(nodes.is_rearranging, path[1:]))
    return _Term(path, axis, read.is_by_step, is_running and updated.isdisjoint(_running(norm)))


def _running(node: Node) -> set[object]:
    """The memory of its running statistics."""
    found = running_statistics_of(node)
    if norm_calls.is_norm(node):
        map_arg(norm_calls.read(node).call[1:3], found.append)
    return {memory_of(_unshifted(each)[0]) for each in found}


def _unshifted(mean: Node) -> tuple[Any, Any]:
    """The layer's own running mean, and the bias that `biases` has taken from it, if any."""
    return (mean.args[0], mean.args[1]) if mean.target is biases.shifted_mean else (mean, None)


def _leave_running(term: _Term) -> Node:
    """Leaves the path unnormalised. Returns the `RunningNorm` that is still to apply."""
    start, graph = term.path[0], term.path[0].graph
    x, given, *others, _, _, eps = norm_calls.read(start).call
    mean, shift = _unshifted(given)
    with graph.inserting_before(start):
        running = nodes.add(graph, RunningNorm, mean, *others, eps, shift, term.axis, value=())
    nodes.retarget(start, nodes.itself, x)
    if shift is not None:
        graph.erase_node(given)
    for node in term.path:
        _stand_in(node)
    return running


def _keeps_steps(path: Sequence[Node], steps: Any) -> bool:
    """Whether the steps are outermost at each pool, and are the first axis at the end.

    It follows them by the product of the sizes ahead of them, which a reshape keeps.
    """
    samples, outer = value_of(path[0]).shape[0], 1
    for node in path[1:]:
        if nodes.is_rearranging(node) and not nodes.is_permuting(node):
            continue
        shape = value_of(first(node)).shape
        axes = [
            axis
            for axis, size in enumerate(shape)
            if nodes.are_equal(math.prod(shape[:axis]), outer)
            and (nodes.are_equal(size, samples) or nodes.are_equal(size % steps, 0))
        ]
        if not axes or not (nodes.is_permuting(node) or axes[0] == 0):
            return False
        if nodes.is_permuting(node):
            outer = math.prod(value_of(node).shape[: nodes.permutation(node).index(axes[0])])
    return nodes.are_equal(outer, 1) and nodes.are_equal(value_of(path[-1]).shape[0], steps)


def _defer(term: _Term, backend: str | None, *, is_first: bool) -> Node:
    """Leaves the path unnormalised. Returns the normalisation that is still to apply."""
    start, graph = term.path[0], term.path[0].graph
    call, group, shift = norm_calls.read(start)
    # The fake normalisation is empty. No pass reads it, and its vectors are not the model's.
    with graph.inserting_before(start):
        measure = step_norm.measure if term.is_by_step else statistics.measure
        arguments = (tuple(call), backend, *(() if term.is_by_step else (group, is_first, shift)))
        pair = nodes.add(graph, measure, *arguments, value=(value_of(start), ()))
    last_computed = nodes.views_before(term.path[-1])[0]
    for node in term.path:
        if node is not start and (window := pools.window_of(node)):
            with graph.inserting_before(node):
                given = (first(node), nodes.item(pair, 1), tuple(window))
                value = (value_of(node), ())
                pair = nodes.add(graph, pooling.max_pool_normalized, *given, value=value)
        if term.is_by_step and node is last_computed:
            with graph.inserting_before(node):
                pair = nodes.add(graph, step_norm.defer, pair, backend, value=value_of(pair))
        if not nodes.is_rearranging(node):
            nodes.retarget(node, operator.getitem, pair, 0)
        _stand_in(node)
    with graph.inserting_before(pair.next):
        return nodes.add(graph, statistics.on_axis, nodes.item(pair, 1), term.axis, value=())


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
