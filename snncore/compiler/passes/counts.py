"""Adds to all counts that the graph never reads at its end, as to each `num_batches_tracked`."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.compiler import nodes, norm_calls
from snncore.compiler.effects import memory_of
from snncore.compiler.nodes import function_of, value_of
from snncore.ops.batch_norm import add_to_counts


def rewrite(graph: Graph) -> int:
    """Returns the number of counts."""
    given = [*filter(nodes.is_tensor, graph.find_nodes(op="placeholder"))]
    memories = [*map(memory_of, given)]
    counts = [each for each in given if _is_count(each) and memories.count(memory_of(each)) == 1]
    if len(counts) < 2 or norm_calls.may_stop_early():
        return 0
    amounts = [(count, [add.args[1] for add in count.users]) for count in counts]
    for add in [add for count in counts for add in count.users]:
        graph.erase_node(add)
    with graph.inserting_before(graph.output_node()):
        nodes.add(graph, add_to_counts, *amounts, value=[])
    return len(counts)


def _is_count(given: Node) -> bool:
    def adds(user: Node) -> bool:
        is_add = function_of(user) is Tensor.add_ and len(user.args) == 2 and not user.kwargs
        return is_add and not user.users and not nodes.is_tensor(user.args[1])

    value = value_of(given)
    is_integer = value.dtype == torch.int64 and not value.dim()
    return is_integer and bool(given.users) and all(map(adds, given.users))
