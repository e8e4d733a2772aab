"""Writes `detach_()` and `requires_grad = True` out of place, as cells use them on their states.

Dynamo's variable for the tensor then stands for the new node, so each name for it sees the change.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore import _torch
from snncore.compiler import nodes
from snncore.compiler.effects import Effects, label_memory, memory_of
from snncore.compiler.idioms import wrapping
from snncore.compiler.idioms.aliases import aliases_of
from snncore.compiler.nodes import first, value_of

_PLACE = "snncore_in_place"  # A key of a node's meta, for the instruction that it comes from.
_Run = Callable[..., Any]


def new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def install() -> None:
    wrapping.around_instructions(["STORE_ATTR"], _store)
    wrapping.around_method(wrapping.TENSOR, "call_method", _call)
    wrapping.around_method(wrapping.TENSOR, wrapping.GET_ATTRIBUTE, _attribute)


def _store(dynamos: Callable[..., None], frame: Any, instruction: Any) -> None:
    if instruction.argval == "requires_grad" and _require(frame, *frame.stack[:-3:-1]):
        frame.popn(2)
    else:
        dynamos(frame, instruction)


def _attribute(dynamos: Callable[..., Any], tensor: Any, frame: Any, name: str) -> Any:
    """Dynamo would refuse this method of an input before it is called."""
    if name == "detach_" and wrapping.node_of(tensor):
        raise NotImplementedError  # Dynamo takes that to mean a method.
    return dynamos(tensor, frame, name)


def _call(dynamos: _Run, tensor: Any, frame: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "requires_grad_" and len(given := [*args, *kwargs.values()]) < 2:
        if _require(frame, tensor, *given or [wrapping.variable_of(frame, True)]):
            return tensor
    elif name == "detach_" and not (args or kwargs):
        if _detach(frame, tensor):
            return tensor
        if tensor.source is not None:
            wrapping.break_graph("detach_ on an input that is a view, or that changes again")
    return dynamos(tensor, frame, name, args, kwargs)


def _require(frame: Any, tensor: Any, flag: Any) -> bool:
    """Sets `requires_grad`. Returns false to leave that to Dynamo."""
    if (node := wrapping.node_of(tensor)) is None or not flag.is_python_constant():
        return False
    value, wanted = value_of(node), flag.as_python_constant()
    if not value.is_leaf or not value.is_floating_point():
        return False
    if wanted is value.requires_grad:
        return True
    return wanted is True and not _given(node) and _replace(frame, tensor, new_leaf)


def _detach(frame: Any, tensor: Any) -> bool:
    node = wrapping.node_of(tensor)
    if node is None or _torch.view_base(value_of(node)) is not None:  # torch refuses a view.
        return False
    return not value_of(node).requires_grad or _replace(frame, tensor, torch.detach)


def _replace(frame: Any, tensor: Any, function: Callable[[Tensor], Tensor]) -> bool:
    if wrapping.is_declined(frame) or not wrapping.is_outermost(frame):
        return False
    tensor.proxy = wrapping.emit(frame, function, tensor).as_proxy()
    tensor.proxy.node.meta[_PLACE] = wrapping.place_of(frame)
    tensor.synchronize_attributes(frame)
    return True


def _given(node: Node) -> list[Node]:
    """The inputs of the graph that are this very tensor."""
    inputs = node.graph.find_nodes(op="placeholder")
    return [each for each in inputs if value_of(each) is value_of(node)]


def _changes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if _PLACE in node.meta]


def unsound(graph: Graph) -> list[Hashable]:
    """The place of each change after which code could tell the new tensor from the old one."""
    if not (changes := _changes(graph)):
        return []
    label_memory(graph)
    returned = Effects(graph).returned
    return [node.meta[_PLACE] for node in changes if _can_be_told(node, returned)]


def _can_be_told(node: Node, returned: set[object]) -> bool:
    old = value_of(first(node))
    for alias in aliases_of(first(node)):
        value = value_of(alias)
        is_old = value is old or (nodes.is_tensor(alias) and _torch.view_base(value) is old)
        if is_old and any(user > node for user in alias.users):
            return True
    if node.target is new_leaf:  # Someone may ask for its gradient, which a replay would not give.
        return memory_of(node) in returned
    # The caller's tensor would miss a history that a later change in place has given it.
    return bool(_given(first(node)) and value_of(node).requires_grad)


def detaching_inputs(graph: Graph) -> Callable[[_Run], _Run]:
    """Returns a decorator for the compiled graph. It detaches the caller's tensors after a run."""
    inputs = graph.find_nodes(op="placeholder")
    places = [inputs.index(each) for node in _changes(graph) for each in _given(first(node))]

    def run_and_detach(run: _Run, *given: Any) -> Any:
        outputs = run(*given)
        for place in places:
            given[place].detach_()
        return outputs

    return lambda run: functools.partial(run_and_detach, run) if places else run
