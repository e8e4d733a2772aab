"""Lets `copy.deepcopy` of a number stay in the graph, as in SpikingJelly's `reset`."""

from collections.abc import Callable
from typing import Any

from snncore import _torch
from snncore.compiler.idioms import wrapping

_BUILTINS = "variables.builtin:BuiltinVariable"


def install() -> None:
    if hasattr(_torch.dynamo(_BUILTINS), "call_deepcopy"):  # Newer versions trace it.
        wrapping.around_method(_BUILTINS, "call_deepcopy", _copy)


def _copy(dynamos: Callable[..., Any], builtin: Any, frame: Any, value: Any) -> Any:
    is_constant = wrapping.is_a(value, "variables.constant:ConstantVariable")
    is_number = is_constant and isinstance(value.as_python_constant(), int | float | None)
    return value if is_number else dynamos(builtin, frame, value)
