"""Describes an operation that can join a neuron, and adds such operations to its program."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from snncore import _torch
from snncore.backends.contract import DTYPES, arithmetic_dtype
from snncore.compiler import functions, nodes
from snncore.compiler.effects import IS_RUNNING, MEMORY
from snncore.compiler.emitter import emitting_before
from snncore.compiler.nodes import first, function_of, is_tracked, value_of
from snncore.compiler.passes import scans
from snncore.ops.norm_kernel import ROUNDING
from snncore.ops.operands import spread
from snncore.program import text
from snncore.program.joined import Operand, Operation, joined
from snncore.program.program import Program

_ARITHMETIC = {
    function: getattr(operator, name)
    for name, *others in (("add",), ("sub",), ("mul",), ("truediv", "div"))
    for function in functions.named(name, *others)
}
Rearranging = Callable[[Tensor], Tensor]


class Link(NamedTuple):
    """A node that combines `source` with at most one `operand`."""

    node: Node
    source: Node
    operand: Any = None  # A number or a node.
    axes: tuple[int, ...] = ()  # The neuron's axes along which the operand varies.
    is_deferred: bool = False  # Whether a region finds its gradients.

    @property
    def is_learned(self) -> bool:
        return is_tracked(self.operand)

    @property
    def is_costly(self) -> bool:
        return self.is_learned and 0 in self.axes and not is_full(self.operand, self.node)

    @property
    def operation(self) -> Operation:
        dtype, operand = value_of(self.node).dtype, self.operand
        if isinstance(operand, Node):
            is_wider = value_of(operand).dtype.itemsize > dtype.itemsize
            operand = Operand(0 in self.axes, ROUNDING.get(dtype) if is_wider else None)
        combine = _ARITHMETIC.get(function_of(self.node))
        is_first = first(self.node) is self.source
        return Operation(combine, operand, is_first, ROUNDING.get(dtype), self.is_deferred)


def is_full(operand: Node, node: Node) -> bool:
    are_tensors = nodes.is_tensor(operand) and nodes.is_tensor(node)
    return are_tensors and nodes.are_all_equal(value_of(operand).shape, value_of(node).shape)


def is_real(node: Node) -> bool:
    return value_of(node).dtype in DTYPES


def link_of(node: Node, source: Node, to_neuron: Sequence[Rearranging]) -> Link | None:
    """`to_neuron` takes a tensor of the node's shape to the neuron's."""
    if not (is_real(node) and is_real(source)):
        return None
    result, x = value_of(node), value_of(source)
    if arithmetic_dtype(result.dtype) != arithmetic_dtype(x.dtype):
        return None
    if x.requires_grad and not result.requires_grad:  # Gradients are off here.
        return None
    if nodes.is_cast(node):
        return Link(node, source)
    if function_of(node) not in _ARITHMETIC or node.kwargs or len(node.args) != 2:
        return None
    operand: Any = node.args[node.args[0] is source]
    if type(operand) in (int, float):
        return Link(node, source, operand) if operand == operand else None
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
    return Link(node, source, operand, tuple(sorted(varying, key=lambda axis: -strides[axis])))


def rearranging(view: Node, *, backward: bool) -> Rearranging:
    """What the view does to a tensor of its argument's shape, or else what undoes that."""
    if not nodes.is_permuting(view):
        return operator.methodcaller("view", value_of(first(view) if backward else view).shape)
    order = nodes.permutation(view)
    return operator.methodcaller(
        "permute", [*map(order.index, sorted(order))] if backward else order
    )


def extend(neuron: Node, before: Sequence[Link] = (), after: Sequence[Link] = ()) -> bool:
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
    if scans.keeps_too_much(changed, neuron):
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
