"""The list of idioms, and the checks that they make once a graph is whole."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from snncore import _torch
from snncore.compiler.idioms import (
    branches,
    copies,
    function_classes,
    histories,
    list_defaults,
    masks,
    new_globals,
    none_tests,
    scalars,
    wrapping,
)

_IDIOMS = (
    branches,
    copies,
    function_classes,
    histories,
    list_defaults,
    masks,
    new_globals,
    none_tests,
    scalars,
)


def install() -> None:
    """Wraps some of Dynamo's methods. For any other backend they do what they did."""
    if _torch.is_at_least("2.11"):
        for module in _IDIOMS:
            module.install()
        wrapping.around_method("output_graph:OutputGraph", "call_user_compiler", _compile)


def _compile(dynamos: Callable[..., Any], output: Any, captured: GraphModule, *args: Any) -> Any:
    """Captures again, with the break, where the rest of the graph has shown that one is needed."""
    wrapping.decline(histories.unsound(captured.graph))
    detach_inputs = histories.detaching_inputs(captured.graph)
    return detach_inputs(dynamos(output, captured, *args))
