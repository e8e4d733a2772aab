"""Max-pools with one byte for each output, and keeps neither the input nor int64 indices."""

import math

from torch.fx import Graph, Node

from snncore.backends.contract import DTYPES
from snncore.compiler import functions, nodes
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes.layout import CHANGED
from snncore.ops import pooling


def window_of(node: Node) -> pooling.Window | None:
    """The window, if it is a max-pooling that our kernels take in every call."""
    axes = functions.POOLED_AXES.get(function_of(node))
    if axes is None or not nodes.is_tensor(node) or node.all_input_nodes != [first(node)]:
        return None
    x, window = value_of(first(node)), functions.read_window(axes, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
    is_plain = x.dim() == axes + 2 and x.dtype == value_of(node).dtype and x.dtype in DTYPES
    if not (window and is_plain) or any(nodes.are_equal(size, 0) for size in x.shape):
        return None
    is_small = math.prod(window.kernel) <= pooling.MAX_TAPS and max(window.dilation) == 1
    return window if is_small else None


def rewrite(graph: Graph) -> int:
    found = [(node, window) for node in graph.nodes if (window := window_of(node))]
    for node, window in found:
        nodes.retarget(node, pooling.max_pool_any, first(node), tuple(window))
        node.meta[CHANGED] = True
    return len(found)
