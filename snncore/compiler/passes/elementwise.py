"""Makes the arithmetic just before and after a neuron part of its program.

An operand that varies over time, and is smaller than the input, is costly to differentiate in a
kernel, which would write its gradient at full size. Ahead of the neuron, the kernel then computes
just the value, and a region takes the gradient from there. That is how a norm fuses.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore import _torch
from snncore.backends.contract import DTYPES, arithmetic_dtype
from snncore.compiler import findings, functions, nodes
from snncore.compiler.effects import IS_RUNNING, MEMORY, Effects, memory_of
from snncore.compiler.emitter import Emitter, emitting_before
from snncore.compiler.nodes import VALUE, first, function_of, value_of
from snncore.compiler.passes import regions, scans
from snncore.compiler.passes.layout import CHANGED
from snncore.compiler.passes.other_norms import APPLIES_NORM
from snncore.ops.norm_kernel import ROUNDING
from snncore.ops.operands import spread, standing_for
from snncore.program import text
from snncore.program.graph import Formats
from snncore.program.joined import Operand, Operation, joined
from snncore.program.program import Program

_ARITHMETIC = {
    function: getattr(operator, name)
    for name, *others in (("add",), ("sub",), ("mul",), ("truediv", "div"))
    for function in functions.named(name, *others)
}
_Rearranging = Callable[[Tensor], Tensor]


class _Link(NamedTuple):
    """A node that combines `source` with at most one `operand`."""

    node: Node
    source: Node
    operand: Any = None  # A number or a node.
    axes: tuple[int, ...] = ()  # The neuron's axes along which the operand varies.
    is_deferred: bool = False  # Whether a region finds its gradients.

    @property
    def learned(self) -> bool:
        return _is_tracked(self.operand)

    @property
    def is_costly(self) -> bool:
        is_full = nodes.is_tensor(self.operand) and _is_full(self.operand, self.node)
        return self.learned and 0 in self.axes and not is_full

    @property
    def operation(self) -> Operation:
        dtype, operand = value_of(self.node).dtype, self.operand
        if isinstance(operand, Node):
            is_wider = value_of(operand).dtype.itemsize > dtype.itemsize
            operand = Operand(0 in self.axes, ROUNDING.get(dtype) if is_wider else None)
        combine = _ARITHMETIC.get(function_of(self.node))
        is_first = first(self.node) is self.source
        return Operation(combine, operand, is_first, ROUNDING.get(dtype), self.is_deferred)


def join_ahead_of_norms(graph: Graph) -> int:
    """Joins what lies between a BatchNorm and its neuron, so that those two can fuse."""
    return _join_inputs(graph, is_last=False)


def join_inputs(graph: Graph) -> int:
    return _join_inputs(graph, is_last=True)


def _join_inputs(graph: Graph, *, is_last: bool) -> int:
    count = 0
    for neuron in [*filter(scans.scan_of, graph.nodes)]:
        if neuron.kwargs:  # Its block has another use for its first input.
            continue
        effects = Effects(graph)
        links = [*_links_before(neuron, effects, may_defer=is_last)]
        while links and not (
            _can_start_from(links, neuron, effects, may_narrow=is_last)
            and _extend(neuron, before=links[::-1])
        ):
            links.pop()
        if links:
            _bypass(links, neuron)
        count += len(links)
    return count


def _links_before(neuron: Node, effects: Effects, *, may_defer: bool) -> Iterator[_Link]:
    """From the neuron back."""
    current, later, is_deferred = scans.tensors_of(neuron)[0], list[_Rearranging](), False
    if scans.tensors_of(neuron).count(current) > 1:
        return
    while True:
        node, *views = path = nodes.views_before(current)
        if is_deferred:  # Those nodes stay in the graph, for their region.
            is_free = all(regions.can_hold(each) for at in path for each in nodes.readers(at))
        else:
            is_free = all(len(nodes.readers(each)) == 1 for each in path)
        if not (is_free and effects.is_private(node) and effects.is_quiet(node, neuron)):
            return
        later = [*(_rearranging(view, backward=False) for view in views), *later]
        full = [each for each in node.all_input_nodes if _is_full(each, node) and _is_real(each)]
        # With a second full input, the kernels would move as many bytes, and keep more.
        if len(full) != 1 or not (link := _link(node, full[0], later)):
            return
        if link.is_costly and not is_deferred:
            if not may_defer or regions.refusal(node, effects):
                return
            is_deferred = True
        yield link._replace(is_deferred=is_deferred)
        current = link.source


def _can_start_from(
    links: list[_Link], neuron: Node, effects: Effects, *, may_narrow: bool
) -> bool:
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


def _bypass(links: list[_Link], neuron: Node) -> None:
    """Gives the neuron the last link's source."""
    source, wide = links[-1].source, value_of(scans.tensors_of(neuron)[0]).dtype
    for link in links:
        if name := link.node.meta.get(APPLIES_NORM):
            text = f"fused with the neuron {nodes.layer_of(neuron)!r}"
            findings.revise(findings.Finding("norm", name, True, text))
    if deferred := next((link.node for link in links if link.is_deferred), None):
        (reader,) = nodes.readers(deferred)
        with emitting_before(deferred.next) as emit:
            source = _rearranged(source, links, emit)
            fake = value_of(source).detach().requires_grad_()
            source = emit.add(standing_for, (source, deferred), {}, fake)
        source.meta[CHANGED] = True
        reader.replace_input_with(deferred, source)
    for link in (link for link in links if not link.is_deferred):
        nodes.replace(link.node, source if link.source is deferred else link.source)
    path = nodes.views_before(scans.tensors_of(neuron)[0], any_dtype=True)
    dtype = value_of(source).dtype
    for view in path[path.index(source) + 1 :]:
        view.meta |= {VALUE: value_of(view).to(dtype), MEMORY: memory_of(source), CHANGED: True}
    if dtype != wide:
        neuron.meta[VALUE] = [value_of(neuron)[0].to(dtype), *value_of(neuron)[1:]]
        for spikes in (each for at, each in scans.results_of(neuron) if at == 0):
            _narrow(spikes, dtype)


def _rearranged(source: Node, links: list[_Link], emit: Emitter) -> Node:
    """The source, after the views that lie between the deferred links."""
    deferred = [link for link in links if link.is_deferred][:-1]
    for view in (
        view for link in reversed(deferred) for view in nodes.views_before(link.source)[1:]
    ):
        if nodes.is_permuting(view):
            source = emit(Tensor.permute, source, nodes.permutation(view))
        else:
            source = emit(Tensor.reshape, source, tuple(value_of(view).shape))
        source.meta[CHANGED] = True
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


def join_outputs(graph: Graph) -> int:
    count = 0
    for neuron in [*filter(scans.scan_of, graph.nodes)]:
        scan, effects = scans.scan_of(neuron), Effects(graph)
        # A kernel writes 0 past a sample's length, whatever its program is.
        if scan is None or scan.block.counts_spikes or neuron.args[2] is not None:
            continue
        links, dtype = [*_links_after(neuron, effects)], value_of(neuron)[0].dtype
        while links and not (
            value_of(links[-1].node).dtype == dtype
            and _sink(neuron, links, effects)
            and _extend(neuron, after=links)
        ):
            links.pop()
        for link in links:
            nodes.retarget(link.node, nodes.itself, link.source)
            link.node.meta[CHANGED] = True
        if any(link.learned for link in links):
            for node in (*_path_to(links[-1].node, neuron), neuron):
                _torch.tree_map_only(Tensor, Tensor.requires_grad_, value_of(node))
        count += len(links)
    return count


def _only_reader(node: Node, effects: Effects) -> Node | None:
    readers = nodes.readers(node)
    return readers[0] if len(readers) == 1 and effects.is_private(node) else None


def _links_after(neuron: Node, effects: Effects) -> Iterator[_Link]:
    outputs = [each for at, each in scans.results_of(neuron) if at == 0]
    current, earlier = outputs[0] if len(outputs) == 1 else None, list[_Rearranging]()
    while current and (node := _only_reader(current, effects)):
        if nodes.is_rearranging(node) and first(node) is current:
            earlier = [_rearranging(node, backward=True), *earlier]
        else:
            link = _link(node, current, earlier) if _is_full(current, node) else None
            if not link or link.is_costly:
                return
            others = [each for at, each in scans.results_of(neuron) if at]
            if link.learned and not all(map(_is_tracked, others)):
                return  # Its state or its traces would gain a gradient.
            is_sum = nodes.added(node) is not None  # The pass for shortcuts does that better.
            if is_sum or (link.learned and not effects.has_gradient_of(link.operand, neuron)):
                return
            yield link
        current = node


def _path_to(node: Node, neuron: Node) -> list[Node]:
    """The nodes from the neuron's output to that one, which each have one reader."""
    path = [next(each for at, each in scans.results_of(neuron) if at == 0)]
    while path[-1] is not node:
        path += nodes.readers(path[-1])
    return path


def _sink(neuron: Node, links: list[_Link], effects: Effects) -> bool:
    """Moves the neuron behind the links' operands, unless something needs it sooner."""
    last = links[-1].node
    moved = {neuron, *neuron.users, *_path_to(last, neuron)} - {last}
    moved = {each for each in moved if each < last}
    is_needed = any(user < last and user not in moved for each in moved for user in each.users)
    is_needed = is_needed or any(link.operand in moved for link in links)
    if is_needed or not effects.is_quiet(neuron, last):
        return False
    for each in sorted(moved):
        last.prepend(each)
    return True


def store_narrower(graph: Graph) -> int:
    """Makes a kernel write its output in the 16-bit dtype that its only reader casts it to."""
    count, effects = 0, Effects(graph)
    for cast in [*filter(nodes.is_cast, graph.nodes)]:
        path, dtype = nodes.views_before(first(cast), through=nodes.itself), value_of(cast).dtype
        scan = scans.scan_of(neuron := first(path[0]))
        if not scan or path[0].args[1] != 0 or dtype not in ROUNDING:
            continue
        if any(scan.block.program.step.formats) or scan.block.has_shortcut:
            continue
        if _is_tracked(first(cast)) and not _is_tracked(cast):  # Gradients are off here.
            continue
        if not all(_only_reader(each, effects) for each in path):
            continue
        if scan.block.dtype in ROUNDING and not scan.block.program.is_binary:
            continue  # The plain model rounds twice.
        if scan.refusal(scan.block._replace(dtype=dtype), value_of(cast)):
            continue
        options = scan.options._replace(formats=Formats(spikes=ROUNDING[dtype]))
        neuron.target = dataclasses.replace(scan, options=options)
        nodes.retarget(cast, nodes.itself, first(cast))
        cast.meta[CHANGED] = True
        count += 1
    return count


def _is_tracked(node: Any) -> bool:
    return bool(getattr(value_of(node), "requires_grad", False))


def _is_full(operand: Node, node: Node) -> bool:
    are_tensors = nodes.is_tensor(operand) and nodes.is_tensor(node)
    return are_tensors and nodes.are_all_equal(value_of(operand).shape, value_of(node).shape)


def _is_real(node: Node) -> bool:
    return value_of(node).dtype in DTYPES


def _link(node: Node, source: Node, to_neuron: Sequence[_Rearranging]) -> _Link | None:
    """`to_neuron` takes a tensor of the node's shape to the neuron's."""
    if not (_is_real(node) and _is_real(source)):
        return None
    result, x = value_of(node), value_of(source)
    if arithmetic_dtype(result.dtype) != arithmetic_dtype(x.dtype):
        return None
    if x.requires_grad and not result.requires_grad:  # Gradients are off here.
        return None
    if nodes.is_cast(node):
        return _Link(node, source)
    if function_of(node) not in _ARITHMETIC or node.kwargs or len(node.args) != 2:
        return None
    operand = node.args[node.args[0] is source]
    if type(operand) in (int, float):
        return _Link(node, source, operand) if operand == operand else None
    if operand is source or not nodes.is_tensor(operand):
        return None
    if operand.meta.get(IS_RUNNING):
        return None
    fake = value_of(operand)
    if fake.device != x.device or fake.dtype not in (*DTYPES, torch.bool):
        return None
    probe = fake.new_empty(fake.shape).expand(result.shape)
    try:
        for rearrange in to_neuron:
            probe = rearrange(probe)
    except (RuntimeError, ValueError):  # A view has merged axes along which it does not vary.
        return None
    strides = [*map(_torch.size_hint, probe.stride())]
    varying = [
        at for at, size in enumerate(probe.shape) if strides[at] and not nodes.are_equal(size, 1)
    ]
    return _Link(node, source, operand, tuple(sorted(varying, key=lambda axis: -strides[axis])))


def _rearranging(view: Node, *, backward: bool) -> _Rearranging:
    """What the view does to a tensor of its argument's shape, or else what undoes that."""
    if not nodes.is_permuting(view):
        return operator.methodcaller("view", value_of(first(view) if backward else view).shape)
    order = nodes.permutation(view)
    return operator.methodcaller(
        "permute", [*map(order.index, sorted(order))] if backward else order
    )


def _extend(neuron: Node, before: Sequence[_Link] = (), after: Sequence[_Link] = ()) -> bool:
    """Adds the links to the neuron's program and call, if its backend can run that."""
    scan, tensors = scans.scan_of(neuron), scans.tensors_of(neuron)
    assert scan is not None
    step, x = scan.block.neuron.step, tensors[0]
    if value_of(x).dim() < 2:
        return False
    changed = joined(step, *([link.operation for link in links] for links in (before, after)))
    dtype = value_of(before[0].source if before else x).dtype
    block = scan.block._replace(neuron=Program.load(text.dump(changed)), dtype=dtype)
    if scan.refusal(scan.block, value_of(x)) or scan.refusal(block, value_of(x)):
        return False
    inputs, params = list[Node](), list[Node]()
    with emitting_before(neuron) as emit:
        for link in (link for link in (*before, *after) if isinstance(link.operand, Node)):
            operand = emit(Tensor.detach, link.operand) if link.is_deferred else link.operand
            sizes = [value_of(x).shape[axis] for axis in link.axes]
            shaped = emit(spread, operand, sizes, link.axes, value_of(x).dim())
            shaped.meta[MEMORY] = link.operand.meta.get(MEMORY) if 0 in link.axes else None
            (inputs if 0 in link.axes else params).append(shaped)
    tensors[step.input_count : step.input_count] = inputs
    neuron.update_arg(0, [*tensors, *params])
    neuron.target = dataclasses.replace(scan, block=block, kinds=scan.kinds + "t" * len(params))
    return True
