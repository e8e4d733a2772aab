"""Runs convolutions channels-last, and gives the plain model's layout to whatever could tell.

This pass follows the fusions, since they change layouts too, and mark such nodes as `CHANGED`.
"""

from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from snncore import _torch
from snncore.backends.layout import memory_order
from snncore.compiler import functions, nodes
from snncore.compiler.effects import Effects, memory_of, written_by
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import scans
from snncore.ops import layouts

CHANGED = "snncore_changed_layout"
# Also on the nodes whose gradients may come back in another layout than the plain model's.
CHANGED_GRADIENT = "snncore_changed_gradient_layout"
_CONVOLUTIONS = {functional.conv1d: 3, functional.conv2d: 4}
_REDUCING = functions.named("sum", "mean")
# Their values do not depend on the layout of their arguments.
_BLIND = functions.named(
    *("add", "sub", "mul", "mean", "sum", "matmul", "linear"),
    *("avg_pool2d", "adaptive_avg_pool2d"),
    *("div", "truediv", "neg", "abs", "pow", "square", "clamp", "exp", "sigmoid", "tanh"),
    *("relu", "gelu", "silu", "cat", "stack", "chunk", "split", "unbind", "expand", "repeat"),
    *("conv1d", "conv2d", "conv3d", "batch_norm", "clone", "detach", "float", "double"),
    *("to", "type_as", "half", "bfloat16"),
    *("avg_pool1d", "adaptive_avg_pool1d", "getitem", "ge", "gt", "le", "lt"),
).union(functions.POOLED_AXES)


def rewrite(graph: Graph) -> int:
    """Returns the number of convolutions that run channels-last."""
    effects = Effects(graph)
    found = [
        n for n in graph.nodes if _pays_channels_last(n) and not effects.changes_arguments_of(n)
    ]
    for node in found:
        convolve = nodes.bound(layouts.convolve, function_of(node))
        nodes.retarget(node, convolve, *node.args, **node.kwargs)
        node.meta[CHANGED] = node.meta[CHANGED_GRADIENT] = True
    restore(graph)
    return len(found)


def restore(graph: Graph) -> int:
    """Follows each changed layout, and puts the plain one back where code could tell."""
    effects = Effects(graph)
    seen = effects.written | effects.returned
    seen |= {
        memory_of(given)
        for node in graph.nodes
        if not _is_blind(node)
        for given in node.all_input_nodes
    } - {None}
    changed: set[Node] = set()
    for node in list(graph.nodes):
        is_view = nodes.is_rearranging(node)
        given = [first(node)] if is_view else node.all_input_nodes
        is_changed = node.meta.get(CHANGED) or scans.scan_of(node) or changed.intersection(given)
        if not is_changed or nodes.reads_metadata(node):
            continue
        if is_view:
            _accept_any_layout(node)
        if is_reduction := _is_reduction(node):
            nodes.retarget(
                node, nodes.bound(layouts.reduce, function_of(node)), *node.args, **node.kwargs
            )
        if memory_of(node) in seen:
            _restore(node, must_copy=is_view or is_reduction)
        else:
            changed.add(node)
    return 0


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
    """Whether it is a sum or a mean over some axes, with arguments that `layouts.reduce` takes."""
    if function_of(node) not in _REDUCING or node.all_input_nodes != [first(node)]:
        return False
    axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    is_usual = {*node.kwargs} <= {"dim", "keepdim"} and value_of(first(node)).dim() > 2
    return is_usual and axes not in (None, (), [])


def _accept_any_layout(view: Node) -> None:
    function = function_of(view)
    if function is Tensor.contiguous:
        nodes.retarget(view, nodes.itself, first(view))
    elif function in functions.STRICT_VIEWS or (function in functions.MAY_COPY and not view.kwargs):
        reshape = nodes.bound(layouts.reshape, functions.STRICT_VIEWS.get(function, function))
        nodes.retarget(view, reshape, *view.args, *view.kwargs.values())


def plain_order(node: Node) -> tuple[int, ...]:
    """The order of the axes in the plain model's memory. An expanded tensor is contiguous."""
    strides = [*map(_torch.size_hint, value_of(node).stride())]
    return tuple(range(len(strides))) if 0 in strides else memory_order(strides)


def _restore(node: Node, *, must_copy: bool) -> None:
    """`must_copy` is for a tensor that is new in the plain model, and may be a view here."""
    users = list(node.users)
    with node.graph.inserting_after(node):
        restored = node.graph.call_function(layouts.in_order, (node, plain_order(node), must_copy))
    restored.meta = {**node.meta, CHANGED: False}
    for user in users:
        user.replace_input_with(node, restored)
