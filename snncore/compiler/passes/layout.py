"""Runs convolutions channels-last, and gives the plain model's layout to whatever could tell.

It follows the fusions, since they change layouts too. They mark those nodes as `CHANGED`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from snncore import _torch
from snncore.backends.layout import memory_order
from snncore.compiler import calls, nodes
from snncore.compiler.effects import Effects, memory_of, written_by
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import scans
from snncore.memory import origin
from snncore.ops import layouts

CHANGED = "snncore_changed_layout"
_CONVOLUTIONS = {functional.conv1d: 3, functional.conv2d: 4}
_REDUCING = calls.spellings("sum", "mean")
# Their values do not depend on the layout of their arguments.
_BLIND = calls.LAYOUT_BLIND.union(
    calls.spellings(
        *("div", "truediv", "neg", "abs", "pow", "square", "clamp", "exp", "sigmoid", "tanh"),
        *("relu", "gelu", "silu", "cat", "stack", "chunk", "split", "unbind", "expand", "repeat"),
        *("conv1d", "conv2d", "conv3d", "batch_norm", "clone", "detach", "float", "double"),
        *("to", "type_as", "half", "bfloat16"),
        *("avg_pool1d", "adaptive_avg_pool1d", "getitem", "ge", "gt", "le", "lt"),
    ),
    calls.POOLED_AXES,
)


def rewrite(graph: Graph, effects: Effects) -> int:
    """Returns the number of convolutions that run channels-last."""
    seen = effects.written | effects.returned
    seen |= {
        memory_of(given)
        for node in graph.nodes
        if not _is_blind(node)
        for given in node.all_input_nodes
    } - {None}
    changed: set[Node] = set()
    count = 0
    for node in list(graph.nodes):
        if _pays_channels_last(node) and not effects.changes_arguments_of(node):
            nodes.retarget(
                node, nodes.bound(layouts.convolve, function_of(node)), *node.args, **node.kwargs
            )
            node.meta[CHANGED] = True
            count += 1
        is_view = nodes.is_rearranging(node)
        given = [first(node)] if is_view else node.all_input_nodes
        is_changed = node.meta.get(CHANGED) or scans.scan_of(node) or changed.intersection(given)
        if not is_changed or nodes.reads_metadata(node):
            continue
        if is_view:
            _accept_any_layout(node)
        if is_reduction := _is_reduction(node):
            nodes.retarget(node, nodes.bound(_reduce, function_of(node)), *node.args, **node.kwargs)
        if memory_of(node) in seen:
            _restore(node, must_copy=is_view or is_reduction)
        else:
            changed.add(node)
    return count


def _is_blind(node: Node) -> bool:
    is_listed = (
        function_of(node) in _BLIND and not written_by(node) and "memory_format" not in node.kwargs
    )
    return (
        nodes.is_ours(node) or is_listed or nodes.is_rearranging(node) or nodes.reads_metadata(node)
    )


def _pays_channels_last(node: Node) -> bool:
    axes = _CONVOLUTIONS.get(function_of(node))
    if axes is None or not node.args or value_of(node).dim() != axes:
        return False
    return layouts.channels_last_pays(value_of(node))


def _is_reduction(node: Node) -> bool:
    """Whether it is a sum or a mean over some axes, with arguments that `_reduce` takes."""
    if function_of(node) not in _REDUCING or node.all_input_nodes != [first(node)]:
        return False
    axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    is_usual = {*node.kwargs} <= {"dim", "keepdim"} and value_of(first(node)).dim() > 2
    return is_usual and axes not in (None, (), [])


def _accept_any_layout(view: Node) -> None:
    function = function_of(view)
    if function is Tensor.contiguous:
        nodes.retarget(view, nodes.itself, first(view))
    elif function in calls.STRICT_VIEWS or (function in calls.MAY_COPY and not view.kwargs):
        reshape = nodes.bound(_reshape, calls.STRICT_VIEWS.get(function, function))
        nodes.retarget(view, reshape, *view.args, *view.kwargs.values())


def plain_order(node: Node) -> tuple[int, ...]:
    """Its axes in the plain model's memory. An expanded tensor counts as contiguous."""
    strides = [*map(_torch.size_hint, value_of(node).stride())]
    return tuple(range(len(strides))) if 0 in strides else memory_order(strides)


def _restore(node: Node, *, must_copy: bool) -> None:
    """`must_copy` is for a tensor that is new in the plain model, and may be a view here."""
    users = list(node.users)
    with node.graph.inserting_after(node):
        restored = node.graph.call_function(in_order, (node, plain_order(node), must_copy))
    restored.meta = {**node.meta, CHANGED: False}
    for user in users:
        user.replace_input_with(node, restored)


# What the rewritten graph calls. Each marks a copy of spikes, so that it is saved as bits too.


def _reshape(function: Any, x: Tensor, *args: Any) -> Tensor:
    result: Tensor = function(x, *args)
    return result if _torch.share_memory(x, result) else origin.pass_on(x, result)


def _reduce(function: Any, x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    """Its gradient is laid out as `x`. torch's is contiguous, and would be copied further on."""
    order, axes = memory_order(x.stride()), [dim] if isinstance(dim, int) else dim
    total = function(x.permute(order), [order.index(axis % x.dim()) for axis in axes], True)
    places = tuple(range(x.dim()))
    total = with_gradient_in_order(total, places).movedim(places, order)
    return total if keepdim else total.squeeze(axes)


def in_order(x: Tensor, order: tuple[int, ...], must_copy: bool = False) -> Tensor:
    """`x`, dense, with its axes in that order in memory."""
    if not must_copy and x.permute(order).is_contiguous():
        return x
    empty = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
    return origin.pass_on(x, empty.copy_(x))


def with_gradient_in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    if x.grad_fn is not None:
        x.register_hook(lambda gradient: None if gradient is None else in_order(gradient, order))
    return x
