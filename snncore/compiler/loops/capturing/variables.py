"""Makes and reads Dynamo's variables, which stand for Python values while it traces."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from snncore import _torch
from snncore._torch import kind_of
from snncore.compiler import nodes


def is_tensor(variable: Any) -> bool:
    return kind_of(variable) == "Tensor"


def fake_of(variable: Any) -> Any:
    return nodes.value_of(variable.as_proxy().node)


def integer_of(variable: Any) -> Any:
    """Its int or symbolic int, or None if it holds something else."""
    kind = kind_of(variable := variable.realize())
    value = variable.value if kind == "Constant" else kind == "SymNode" and variable.sym_num
    return value if type(value) in (int, torch.SymInt) else None


def constant(value: Any) -> Any:
    return _torch.dynamo("variables.constant:ConstantVariable").create(value)


def traced_call(frame: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Has Dynamo trace the call, and returns its variable for the result."""
    variable = _torch.dynamo("variables.base:VariableTracker")
    given = [each if isinstance(each, variable) else variable.build(frame, each) for each in args]
    return variable.build(frame, function).call_function(frame, given, {})


class Deferred:
    """A value that is made only if Dynamo looks at it. Code that we follow ourselves never does."""

    kind: ClassVar[type] = object  # Dynamo may ask for its type without making it.

    def make(self) -> Any:
        """Returns Dynamo's own variable for the value."""
        raise NotImplementedError

    def peek(self) -> Any:
        """Returns the Python value, which Dynamo may ask for without making the variable."""
        return self.make().as_python_constant()

    def as_variable(self) -> Any:
        return _torch.lazy_variable(self)


def deferred_of(variable: Any) -> Deferred | None:
    found: Deferred | None = _torch.maker_of(variable)
    return found
