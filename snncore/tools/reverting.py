"""`revert`: undoes `convert`, `optimize` and `compile`."""

from typing import TypeVar

from torch import nn

from snncore.compat.companion import undo_convert
from snncore.compiler.compile import undo_compile
from snncore.compiler.optimize import undo_optimize
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)


def revert(model: _M) -> _M:
    """Undo `convert`, `optimize` and `compile`, at any depth.

    Args:
        model: Any module. It changes in place. Its parameters, hooks and running states stay.

    Returns:
        The same model.

    Example:
        >>> model = snncore.compile(nn.Sequential(nn.Linear(8, 3), snncore.LIF()))
        >>> snncore.revert(model) is model
        True
    """
    check_module("model", model)
    for module in model.modules():
        undo_compile(module)
        while undo_optimize(module) or undo_convert(module):  # One module may have had both.
            pass
    return model
