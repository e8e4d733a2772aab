"""Reads the BatchNorms of a graph, and follows their channels through views."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from snncore.compiler import nodes
from snncore.compiler.nodes import first, function_of, value_of
from snncore.ops.batch_norm import BatchNormCall
from snncore.ops.statistics import synchronized_after_bias, synchronized_batch_norm
from snncore.ops.step_norm import StepNormCall, batch_norm_each_step
from snncore.runtime import copies

_SYNCHRONIZED = (synchronized_batch_norm, synchronized_after_bias)
_NORMS = (functional.batch_norm, batch_norm_each_step, *_SYNCHRONIZED)


class NormCall(NamedTuple):
    """The arguments of a BatchNorm's node."""

    call: Any  # A `BatchNormCall` or a `StepNormCall`, with nodes for tensors.
    group: str | None = None  # The name of the process group that shares its statistics.
    shift: Node | None = None  # With a group, a bias that its input lacks.

    @property
    def fakes(self) -> Any:
        return self.call._make(map_arg([*self.call], value_of))

    @property
    def is_by_step(self) -> bool:
        return isinstance(self.call, StepNormCall)

    @property
    def has_fixed_settings(self) -> bool:
        return not any(isinstance(setting, Node) for setting in self.call[5:8])


def is_norm(node: Node) -> bool:
    return function_of(node) in _NORMS


def norms_of(graph: Graph) -> list[Node]:
    return [*filter(is_norm, graph.nodes)]


def read(norm: Node) -> NormCall:
    arguments: Any = norm.args
    keywords: Any = norm.kwargs
    if function_of(norm) in _SYNCHRONIZED:
        count = len(BatchNormCall._fields)
        return NormCall(BatchNormCall(*arguments[:count]), *arguments[count:])
    kind = StepNormCall if function_of(norm) is batch_norm_each_step else BatchNormCall
    return NormCall(kind(*arguments, **keywords))


def may_stop_early() -> bool:
    """Whether the graph may not reach its end, so that no update can wait until then.

    A checkpoint around it runs it again, but only up to the last tensor that it saves.
    """
    return copies.runs_under_hooks()


def channel_axis(path: Sequence[Node], start: int = 1) -> int | None:
    """Where the axis `start` of the first node is in the last. Only views may move it from axis 1.

    It follows the channels by the number of elements between two of them, which a reshape keeps.
    """
    shape = value_of(path[0]).shape
    channels, inner = shape[start], math.prod(shape[start + 1 :])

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
