"""Finds the nodes that treat each time step by itself, or carry a state from one to the next.

A tensor's time axis has the steps outermost. It may hold more, as after `flatten(0, 1)`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from snncore.compiler import functions, nodes
from snncore.compiler.nodes import first, function_of, unbound, value_of
from snncore.compiler.passes import hidden_work
from snncore.compiler.passes.stretches.carriers import carrier_of
from snncore.ops.numbers import with_number

Axes = dict[Node, int]  # The time axis of each of those tensors.
_ELEMENTWISE = functions.POINTWISE | functions.named("detach", "contiguous") | {with_number}
_ON_IMAGES = functions.named("group_norm", "interpolate").union(
    functions.POOLED_AXES,
    functions.named(*(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3))),
)
_BATCHED_PRODUCTS = functions.named("matmul", "bmm")
_WITH_A_MATRIX = functions.named("linear", "matmul", "mm")
_ON_LAST_AXES = functions.named("layer_norm", "rms_norm")
_ALONG_AN_AXIS = functions.named("softmax", "log_softmax")
_SPLITTING = functions.named("chunk", "split")
_JOINING = functions.named("cat", "concat", "concatenate")


def find_axes(seeds: Iterable[Node], steps: Any, may_join: Callable[[Node], bool]) -> Axes:
    """Spreads out from the `seeds`, which have time first, to their readers and their operands."""
    found, pending = Axes(), [(seed, 0) for seed in seeds]
    while pending:
        node, axis = pending.pop()
        if node in found or not may_join(node):
            continue
        operands = operand_axes(node, axis, steps)
        if operands is None or any(found.get(x, at) != at for x, at in operands.items()):
            continue
        found[node] = axis
        pending += operands.items()
        for user in node.users:
            axes = range(_result(user).dim()) if isinstance(_result(user), Tensor) else ()
            fitting = (at for at in axes if (operand_axes(user, at, steps) or {}).get(node) == axis)
            pending += [(user, at) for at in fitting][:1]
    return found


def _result(node: Node) -> Any:
    value = value_of(node)
    return value[0] if isinstance(value, list | tuple) and value else value


def operand_axes(node: Node, axis: int, steps: Any) -> Axes | None:
    """The operands that vary over time, if the node is causal and its result has time there."""
    function, x, y = function_of(node), first(node), _result(node)
    if not (function and isinstance(y, Tensor) and _holds(y.shape[axis], steps)):
        return None
    if carrier := carrier_of(node):
        is_whole = axis == 0 and nodes.are_equal(y.shape[0], steps)
        return _broadcast(carrier.inputs, y, axis) if is_whole else None
    if function is operator.getitem and not nodes.is_tensor(x):
        return {x: axis} if is_series(node) and operand_axes(x, axis, steps) else None
    if function in _JOINING and isinstance(x, list | tuple) and "out" not in node.kwargs:
        is_across = _argument(node, 1, 0) % y.dim() != axis
        return dict.fromkeys(x, axis) if is_across and all(value_of(e).numel() for e in x) else None
    if unbound(node) in _ELEMENTWISE or hidden_work.can_take_a_mask(node):
        return _elementwise(node, y, axis)
    if function is torch.einsum:
        return _einsum(node, axis)
    if not nodes.is_tensor(x):
        return None
    if function in _BATCHED_PRODUCTS and len(node.args) == 2 and axis < y.dim() - 2:
        is_batch = all(value_of(each).dim() > 1 for each in node.args)
        return _broadcast(node.all_input_nodes, y, axis) if is_batch else None
    own = _axis_of_first(node, value_of(x), y, axis, steps)
    others: list[Node] = []
    torch.fx.map_arg((node.args[1:], node.kwargs), others.append)
    return None if own is None or (x in others and not nodes.is_rearranging(node)) else {x: own}


def is_series(item: Node) -> bool:
    """Whether that one of a causal node's several results runs over time, as no state does."""
    place: Any = item.args[1]
    return (carrier := carrier_of(first(item))) is None or place < carrier.series


def _holds(size: Any, steps: Any) -> bool:
    return nodes.are_equal(size % steps, 0)


def _elementwise(node: Node, y: Tensor, axis: int) -> Axes | None:
    if function_of(node) in functions.CASTING:  # Any other tensor gives only its dtype.
        is_same = nodes.is_tensor(first(node)) and value_of(first(node)).device == y.device
        return {first(node): axis} if is_same else None
    return _broadcast(node.all_input_nodes, y, axis) if nodes.is_tensor(node) else None


def _einsum(node: Node, axis: int) -> Axes | None:
    equation, *given = node.args
    operands: Any = given[0] if isinstance(given[0], list | tuple) else given
    if not isinstance(equation, str) or "." in equation or "->" not in equation:
        return None
    terms, result = equation.replace(" ", "").split("->")
    pairs = [*zip(operands, terms.split(","), strict=True)]
    found = {x: term.index(result[axis]) for x, term in pairs if term.count(result[axis]) == 1}
    is_plain = len({*operands}) == len(pairs) and len(found) == terms.count(result[axis])
    sizes = [value_of(x).shape[at] for x, at in found.items()]
    return found if is_plain and not any(nodes.are_equal(size, 1) for size in sizes) else None


def _broadcast(operands: Sequence[Node], y: Tensor, axis: int) -> Axes | None:
    found = Axes()
    for operand in filter(nodes.is_tensor, operands):
        shape = value_of(operand).shape
        if (own := axis - y.dim() + len(shape)) >= 0 and not nodes.are_equal(shape[own], 1):
            found[operand] = own
    return found or None


def _argument(node: Node, place: int, default: Any = None) -> Any:
    """The call's `dim`."""
    named = node.kwargs.get("dim", node.kwargs.get("axis", default))
    return node.args[place] if len(node.args) > place else named


def _axis_of_first(node: Node, x: Tensor, y: Tensor, axis: int, steps: Any) -> int | None:
    """The time axis of the first argument, for a call whose others do not vary over time."""
    function = function_of(node)
    if nodes.is_permuting(node):
        return nodes.permutation(node)[axis]
    if nodes.is_rearranging(node):
        outer = math.prod(y.shape[:axis])
        axes = (at for at, size in enumerate(x.shape) if _holds(size, steps))
        return next((at for at in axes if nodes.are_equal(math.prod(x.shape[:at]), outer)), None)
    if function is operator.getitem:
        kept = indexed_axes(node.args[1], x.dim())
        return kept[axis] if kept else None
    if (reduced := summed_axes(node)) is not None:
        kept_axes = [at for at in range(x.dim()) if at not in reduced]
        return axis if x.dim() == y.dim() else kept_axes[axis]
    return axis if x.dim() == y.dim() and axis in _batch_axes(node, x.dim()) else None


def _batch_axes(node: Node, rank: int) -> Sequence[int]:
    """The axes of its first argument along which a layer treats each entry by itself."""
    function = function_of(node)
    given: Any = node.args
    if function in _WITH_A_MATRIX and len(given) > 1:
        others = [*given[2:], *node.kwargs.values()]  # A bias may have any axes.
        has_a_vector = all(not nodes.is_tensor(x) or value_of(x).dim() < 2 for x in others)
        return range(rank - 1) if value_of(given[1]).dim() == 2 and has_a_vector else ()
    if function in functions.CONVOLUTIONS and len(given) > 1:
        return [0] if value_of(given[1]).dim() == rank else ()
    if function in _ON_IMAGES:
        return [0] if nodes.is_tensor(node) else ()
    if function is functional.batch_norm and len(given) > 5 and given[5] is False:
        return [at for at in range(rank) if at != 1]
    if function in _ON_LAST_AXES and len(given) > 1 and isinstance(given[1], list | tuple):
        return range(rank - len(given[1]))
    along = _argument(node, 2, 0) if function in _SPLITTING else _argument(node, 1)
    if function in _SPLITTING | _ALONG_AN_AXIS and isinstance(along, int):
        return [at for at in range(rank) if at != along % rank]
    return ()


def summed_axes(node: Node) -> set[int] | None:
    """The axes that it reduces, if it is a sum or a mean of real numbers."""
    x = first(node)
    if function_of(node) not in functions.SUMMING or node.all_input_nodes != [x]:
        return None
    if not ({*node.kwargs} <= {"dim", "keepdim", "dtype"} and value_of(x).is_floating_point()):
        return None
    axes, rank = _argument(node, 1), value_of(x).dim()
    axes = [axes] if isinstance(axes, int) else axes or range(rank)
    return {axis % rank for axis in axes} if rank and value_of(node).is_floating_point() else None


def indexed_axes(index: Any, rank: int) -> list[int | None] | None:
    """For each axis of `x[index]`, the axis of `x` that it is the whole of. None if it copies."""
    parts = expanded_index(index, rank)
    if parts is None:
        return None
    axes, found = iter(range(rank)), list[int | None]()
    for part in parts:
        axis = None if part is None else next(axes)
        found += [] if type(part) is int else [axis if part == slice(None) else None]
    return found


def expanded_index(index: Any, rank: int) -> list[Any] | None:
    """An index of integers, slices and None, with an entry for each axis."""
    parts = [*index] if isinstance(index, tuple) else [index]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return None
    parts += [...] * (... not in parts)
    place, named = parts.index(...), sum(type(part) in (int, slice) for part in parts)
    return [*parts[:place], *[slice(None)] * (rank - named), *parts[place + 1 :]]


def ends_time(node: Node, axis: int, steps: Any) -> bool:
    """Whether it sums over that time axis of its first argument, or takes the last step."""
    x = first(node)
    if function_of(node) is operator.getitem and nodes.is_tensor(x) and node.all_input_nodes == [x]:
        parts = [p for p in expanded_index(node.args[1], value_of(x).dim()) or () if p is not None]
        return bool(parts) and parts[axis] == -1 and nodes.are_equal(value_of(x).shape[axis], steps)
    return axis in (summed_axes(node) or ())
