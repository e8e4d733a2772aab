"""Keeps what a function adds to a list that is its default, as in a hook's `seen=seen`."""

from collections.abc import Callable
from typing import Any

from snncore import _torch
from snncore.compiler.idioms import wrapping


def install() -> None:
    if not _torch.is_at_least("2.13"):
        wrapping.around_method("variables.functions", "bind_args_cached", _bind)


def _bind(dynamos: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.13, Dynamo takes an empty list there for a constant, and changes a copy."""
    if not any(isinstance(each, list | set) for each in function.__defaults__ or ()):
        return dynamos(function, *args, **kwargs)
    with _torch.dynamo("config").patch(skip_guards_on_constant_func_defaults=False):
        return dynamos(function, *args, **kwargs)
