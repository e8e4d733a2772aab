"""Computes sizes from the graph's inputs, so that no tensor must exist just for its shape."""

import torch
from torch.fx import Graph, Node, map_arg

from snncore.compiler import nodes
from snncore.compiler.emitter import Emitter
from snncore.compiler.nodes import first, value_of


def rewrite(graph: Graph) -> int:
    reads = [node for node in graph.nodes if _reads_sizes(node)]
    emit, count = Emitter(graph), 0
    top = next(node for node in graph.nodes if node.op != "placeholder")
    for node in reads:
        is_shape = isinstance(value := value_of(node), tuple)
        with graph.inserting_before(top):
            sizes = [
                emit.from_inputs(size) if isinstance(size, torch.SymInt) else size
                for size in (value if is_shape else [value])
            ]
            if None in sizes:
                continue
            found = emit.add(torch.Size, [sizes], {}, value) if is_shape else sizes[0]
        for user in [*node.users]:
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs),
                lambda x, old=node, new=found: new if x is old else x,  # type: ignore[misc]
            )
        graph.erase_node(node)
        count += 1
    return count


def _reads_sizes(node: Node) -> bool:
    is_sizes = isinstance(value_of(node), torch.Size | torch.SymInt)
    return is_sizes and nodes.reads_metadata(node) and first(node).op != "placeholder"
