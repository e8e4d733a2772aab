"""Reads `.item()` of a constant at capture, as in a backward that gets `torch.tensor([width])`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from snncore.compiler import nodes
from snncore.compiler.idioms import wrapping
from snncore.compiler.idioms.aliases import is_unchanged

_MAKING = ("tensor", "as_tensor")
_COPYING = ("getitem", "clone", "detach", "to", "float", "double", "cpu", "cuda")
_MAX_DEPTH = 8


class _NotConstantError(Exception):
    pass


def install() -> None:
    wrapping.around_method(wrapping.TENSOR, "call_method", _item)


def _item(
    dynamos: Callable[..., Any], tensor: Any, frame: Any, name: str, args: Any, kwargs: Any
) -> Any:
    node = None if name != "item" or args or kwargs else wrapping.node_of(tensor)
    if node is not None and nodes.value_of(node).numel() == 1:
        try:
            return wrapping.variable_of(frame, _constant(node, frame, _MAX_DEPTH).item())
        except _NotConstantError:
            pass
    return dynamos(tensor, frame, name, args, kwargs)


def _constant(node: Node, frame: Any, depth: int) -> Any:
    """Computes the node's real value. A number that Dynamo has left open gets a guard."""
    from torch.fx.experimental import symbolic_shapes  # It takes a second.

    value, function = nodes.value_of(node), nodes.function_of(node)
    if isinstance(value, torch.SymInt | torch.SymFloat) and value.node.has_hint():
        return symbolic_shapes.guard_scalar(value)
    if not (depth and isinstance(value, torch.Tensor) and not value.is_meta and is_unchanged(node)):
        raise _NotConstantError
    if outer := _outer_node(node, frame.output.current_tracer):
        return _constant(outer, frame, depth - 1)
    if not nodes.is_known(node) or getattr(function, "__name__", "") not in _MAKING + _COPYING:
        raise _NotConstantError
    args, kwargs = torch.fx.map_arg(
        (node.args, node.kwargs), lambda each: _constant(each, frame, depth - 1)
    )
    return function(*args, **kwargs)


def _outer_node(node: Node, tracer: Any) -> Node | None:
    """For an input of a Function's forward or backward, the node that it stands for."""
    while tracer is not None:
        for outer, inner in tracer.lifted_freevars.items():
            if inner.node is node:
                found: Node = outer.node
                return found
        tracer = tracer.parent
    return None
