"""Which tensors of a graph share memory, and which of those change or leave it.

A pass may move a computation, or lay a tensor out anew, only where nothing could tell.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from snncore import _torch
from snncore.compiler import functions, nodes, synchronized
from snncore.compiler.nodes import function_of, is_tensor, value_of
from snncore.ops.step_norm import batch_norm_each_step

MEMORY = "snncore_memory"  # A key of a node's meta. Its values are equal for shared memory.
IS_RUNNING = "snncore_is_running"  # On a running statistic and its views, which change unseen.
KEEPING_STATISTICS = (
    functional.batch_norm,
    functional.instance_norm,
    synchronized.OP,
    batch_norm_each_step,
)
_ON_NUMBERS = functions.named(
    "getitem", "ones", "pos", "neg", "add", "sub", "mul", "floordiv", "truediv"
)
# These see a tensor's own gradient, so it must stay one tensor with all its readers.
_WATCHING_GRADIENTS = ("register_hook", "retain_grad", "grad")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def label_memory(graph: Graph) -> None:
    for node in filter(is_tensor, graph.nodes):
        if _torch.has_storage(value_of(node)):
            node.meta[MEMORY] = value_of(node).untyped_storage()
    running = _memories(each for node in graph.nodes for each in running_statistics_of(node))
    for node in graph.nodes:
        node.meta[IS_RUNNING] = memory_of(node) in running


def memory_of(node: Node) -> object:
    """The memory that it shares in the plain model, or None for a tensor that a pass has added."""
    return node.meta.get(MEMORY)


def written_by(node: Node) -> list[Node]:
    """The arguments that it may change in place, BatchNorm's running statistics aside."""
    if (function := function_of(node)) is None or nodes.is_rearranging(node):
        return []
    found: list[Node] = []
    torch.fx.map_arg(functions.written_in_place(function, node.args, node.kwargs), found.append)
    # Other code shows only by the version that its fake run has left, or by returning its argument.
    is_known = nodes.is_known(node)
    return found + [
        given
        for given in filter(is_tensor, node.all_input_nodes)
        if _torch.known_version(value_of(given))
        and (not is_known or value_of(given) is value_of(node))
        and given not in found
    ]


def running_statistics_of(node: Node) -> list[Node]:
    """The running statistics of a call in `KEEPING_STATISTICS`. It leaves no version behind."""
    found: list[Node] = []
    if function_of(node) in KEEPING_STATISTICS:
        named = map(node.kwargs.get, ("running_mean", "running_var"))
        torch.fx.map_arg((*node.args[1:3], *named), found.append)
    return found


def last_writes(
    graph: Graph, changed_by: Callable[[Node], Iterable[Node]] = written_by
) -> dict[object, Node]:
    """The last node that changes each memory in place."""
    pairs = ((memory_of(each), node) for node in graph.nodes for each in changed_by(node))
    return {memory: node for memory, node in pairs if memory is not None}


def is_barrier(node: Node) -> bool:
    """Whether it may change a real tensor, or a mode such as autocast."""
    if node.op in ("placeholder", "get_attr", "output") or nodes.reads_metadata(node):
        return False
    if not nodes.is_known(node) or not isinstance(value_of(node), (Tensor, list, tuple, *_NUMBERS)):
        return True
    written = [value_of(each) for each in written_by(node) if is_tensor(each)]
    return any(x.is_floating_point() or x.dtype == torch.bool for x in written)


class Effects:
    """What changes and what leaves a graph, as it is now. Each pass that asks makes its own."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._barriers = [*filter(is_barrier, graph.nodes)]
        self._last_writes = last_writes(graph)
        self.written = {*self._last_writes}
        self.given = _memories(graph.find_nodes(op="placeholder"))
        exits = [graph.output_node(), *filter(_watches_a_gradient, graph.nodes)]
        self.exits = {given for node in exits for given in node.all_input_nodes}
        self.returned = _memories(self.exits)

    def is_private(self, node: Node) -> bool:
        """Whether the graph's own readers are all that ever see it, and it never changes."""
        memory = memory_of(node)
        return not any(memory in group for group in (self.written, self.given, self.returned))

    def is_watched(self, node: Node) -> bool:
        """Whether users can see its gradient."""
        return memory_of(node) in self.returned and nodes.is_tracked(node)

    def has_gradient_of(self, node: Node, other: Node) -> bool:
        """Whether each output that passes a gradient to `other` also passes one to the node.

        If not, one autograd node for both would give zeros where the plain model gives None.
        """
        return self._reaching_outputs[other] <= self._reaching_outputs[node]

    @functools.cached_property
    def _reaching_outputs(self) -> dict[Node, frozenset[Node]]:
        found: dict[Node, frozenset[Node]] = {}
        for node in reversed(self._graph.nodes):
            is_tracked = getattr(value_of(node), "requires_grad", not nodes.reads_metadata(node))
            sets = [{node} if user.op == "output" else found[user] for user in node.users]
            found[node] = frozenset().union(*sets) if is_tracked else frozenset()
        return found

    def changes_arguments_of(self, node: Node) -> bool:
        """Whether one changes later. Through `.data`, the plain backward pass would see that."""
        memories = _memories(node.all_input_nodes)
        return any(self._last_writes.get(memory, node) > node for memory in memories)

    def may_change(self, tensor: Node, after: Node) -> bool:
        """Whether the graph changes it later, or other code could."""
        memory = memory_of(tensor)
        is_shared = memory in self.given or memory in self.returned
        return is_shared or (memory in self.written and self._last_writes[memory] > after)

    def is_quiet(self, start: Node, end: Node) -> bool:
        """Whether a computation gives the same result anywhere between the two."""
        return not any(start < barrier < end for barrier in self._barriers)


def _watches_a_gradient(node: Node) -> bool:
    return getattr(function_of(node), "__name__", None) in _WATCHING_GRADIENTS


def _memories(group: Iterable[Node]) -> set[object]:
    return {*map(memory_of, group)} - {None}


def hoist(node: Node, readers: Sequence[Node], effects: Effects) -> bool:
    """Moves it ahead of `readers`, unless it needs one of them or anything costly or random."""
    before = min(readers)
    moved, pending = {node}, [node]
    while pending:
        for needed in pending.pop().all_input_nodes:
            if needed >= before and needed not in moved:
                if needed in readers or not _is_free(needed):
                    return False
                moved.add(needed)
                pending.append(needed)
    if not effects.is_quiet(before, node):
        return False
    for each in sorted(moved):
        before.prepend(each)
    return True


def _is_free(node: Node) -> bool:
    """Whether it is a view, a size, or arithmetic on numbers."""
    value = value_of(node)
    is_scalar = isinstance(value, _NUMBERS) or (isinstance(value, Tensor) and not value.dim())
    is_arithmetic = nodes.is_ours(node) or function_of(node) in _ON_NUMBERS
    return nodes.is_rearranging(node) or nodes.reads_metadata(node) or (is_scalar and is_arithmetic)
