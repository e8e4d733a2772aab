"""`revert`: undoes `convert`, `optimize` and `compile`."""

from typing import TypeVar

from torch import nn

from snncore.compat.patches import undo_convert
from snncore.compiler.compile import undo_compile
from snncore.compiler.optimize import undo_optimize
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)


def revert(model: _M) -> _M:
    """Undo `convert`, `optimize` and `compile` in place, at any depth, and return the model.

    Each module gets its own class back, for tools that look layers up by exact class. Parameters,
    hooks and running states stay.
    """
    check_module("model", model)
    for module in model.modules():
        undo_compile(module)
        while undo_optimize(module) or undo_convert(module):  # One module may have had both.
            pass
    return model
