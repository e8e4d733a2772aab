"""Computes with a number that changes from call to call on the device, where a replay sees it.

Dynamo passes such a number as a float64 tensor on the CPU, and reads it with `item`.
"""

import operator
from collections.abc import Callable, Container

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from snncore.compiler import nodes
from snncore.compiler.nodes import first, function_of, value_of
from snncore.ops.numbers import to_device, with_number

_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv, operator.neg}


def is_number(node: Node) -> bool:
    """Whether it is such an input."""
    value = value_of(node)
    is_scalar = isinstance(value, Tensor) and value.is_cpu and not value.dim()
    return node.op == "placeholder" and is_scalar and all(map(_is_reading, node.users))


def is_on_device(number: Node) -> bool:
    """Whether the graph takes that input on any device."""
    return all(user.target is to_device for user in number.users)


def _is_reading(node: Node) -> bool:
    return node.target is to_device or function_of(node) is Tensor.item


def divisor_check(graph: Graph) -> Callable[..., object] | None:
    """A function of the graph's inputs that raises where Python would divide a number by 0.

    Call it before `rewrite`, after which the device divides, and gives an infinity.
    """
    check, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or _is_on_the_host(node, copies):
            copies[node] = check.node_copy(node, copies.__getitem__)
    if not check.find_nodes(op="call_function", target=operator.truediv):
        return None
    check.output(None)
    return GraphModule({}, check).forward


def _is_on_the_host(node: Node, known: Container[Node]) -> bool:
    """Whether it computes a number from the `known` nodes, with no wait for the device."""
    if nodes.is_tensor(node) or not all(each in known for each in node.all_input_nodes):
        return False
    if function_of(node) is Tensor.item:
        return is_number(first(node))
    return function_of(node) in (*_ARITHMETIC, torch.sym_float)


def rewrite(graph: Graph) -> int:
    # All are moved or none, since arithmetic may join them.
    reads = [read for node in filter(is_number, graph.nodes) for read in node.users]
    reads = [read for read in reads if read.target is not to_device]
    floats, uses, on_host = {*reads}, [], set[Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or _is_on_the_host(node, on_host):
            on_host.add(node)
        if floats.isdisjoint(node.all_input_nodes):
            continue
        is_arithmetic = function_of(node) in _ARITHMETIC
        if is_arithmetic and nodes.is_tensor(node) and value_of(node).is_floating_point():
            uses.append(node)
        elif node in on_host:
            floats.add(node)
        else:
            return 0
    devices = {value_of(use).device for use in uses}
    if len(devices) != 1 or any(value_of(first(read)).dtype != torch.float64 for read in reads):
        return 0
    for node in floats:
        if node in reads:
            nodes.retarget(node, to_device, first(node), *devices)
        elif node.target is torch.sym_float:
            nodes.retarget(node, operator.pos, *node.args)
    for use in uses:
        nodes.retarget(use, nodes.bound(with_number, use.target, value_of(use).dtype), *use.args)
    return len(reads)
