"""Convolves an image once, where the model repeats it over time and convolves each copy."""

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from snncore.compiler import functions, nodes
from snncore.compiler.effects import Effects, memory_of
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes.layout import CHANGED
from snncore.ops import layouts

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_REPEATING = functions.named("repeat", "expand", "tile", "broadcast_to")


def rewrite(graph: Graph) -> int:
    count, effects = 0, Effects(graph)
    for node in [node for node in graph.nodes if function_of(node) in _CONVOLUTIONS and node.args]:
        path = nodes.views_before(first(node))
        if (image := _repeated_image(path, node, effects)) is None:
            continue
        (steps, batch, *_), x, result = value_of(path[0]).shape, value_of(path[-1]), value_of(node)
        with graph.inserting_before(node):
            value = nodes.fake_like(x, (batch, *x.shape[1:]))
            images = nodes.add(graph, layouts.as_batch, image, x.dim(), value=value)
            once = graph.node_copy(node)
            once.update_arg(0, images)
            once.meta = {nodes.VALUE: nodes.fake_like(result, (batch, *result.shape[1:]))}
            size = graph.call_method("size", (path[0], 0))
            size.meta[nodes.VALUE] = steps
        nodes.retarget(node, layouts.repeat, once, size)
        node.meta[CHANGED] = images.meta[CHANGED] = True
        _remove_unread_views(path)
        count += 1
    return count


def _repeated_image(path: list[Node], convolution: Node, effects: Effects) -> Node | None:
    """What `path` repeats along a first axis, if it then only merges that axis with the batch."""
    repeated, image = path[0], first(path[0])
    if function_of(repeated) is torch.stack and not repeated.kwargs and len(repeated.args) == 1:
        image = image[0] if len({*image}) == 1 else None
    elif function_of(repeated) not in _REPEATING:
        return None
    if not nodes.is_tensor(image) or any(map(nodes.is_permuting, path)):
        return None
    shape, merged = value_of(repeated).shape, value_of(path[-1]).shape
    given = (1,) * (len(shape) - value_of(image).dim()) + tuple(value_of(image).shape)
    is_batched = len(merged) == 3 + _CONVOLUTIONS.index(function_of(convolution))
    is_repeated = nodes.are_all_equal(given, (1, *shape[1:])) and nodes.are_all_equal(
        shape[2:], merged[1:]
    )
    is_unseen = {*map(memory_of, (image, *path))}.isdisjoint(effects.written | effects.returned)
    is_safe = is_unseen and effects.is_quiet(repeated, convolution)
    return image if is_batched and is_repeated and is_safe else None


def _remove_unread_views(path: list[Node]) -> None:
    """Merging time with the batch may copy, and the convolution may have been its only reader."""
    for node in reversed(path[1:]):
        if not node.users:
            node.graph.erase_node(node)
