"""Lets Dynamo use an autograd.Function's class as a value, and read data from it."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.autograd import Function

from snncore import _torch
from snncore.compiler.idioms import wrapping


def install() -> None:
    wrapping.around_method(wrapping.FUNCTION, wrapping.GET_ATTRIBUTE, _attribute)
    if not _torch.is_at_least("2.13"):
        wrapping.around_method("variables.functions:UserMethodVariable", "call_function", _call)


def _call(dynamos: Callable[..., Any], method: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Before torch 2.13, Dynamo takes an `apply` that a module keeps for an ordinary method."""
    if method.fn is inspect.getattr_static(Function, "apply").__func__ and wrapping.is_a(
        method.obj, wrapping.FUNCTION
    ):
        return method.obj.call_method(frame, "apply", [*args], kwargs)
    return dynamos(method, frame, args, kwargs)


def _attribute(dynamos: Callable[..., Any], function: Any, frame: Any, name: str) -> Any:
    # The default is a function, so that a missing attribute is left to Dynamo, as a method is.
    value = inspect.getattr_static(function.fn_cls, name, _attribute)
    if function.source is None or hasattr(type(value), "__get__") or name.startswith("__"):
        return dynamos(function, frame, name)
    source = _torch.dynamo("source:AttrSource")(function.source, name)
    return wrapping.variable_of(frame, value, source)
