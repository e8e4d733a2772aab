"""What a step may assume of a function or a class whose code is not the user's."""

import enum
import sys
import types
from typing import Any

import torch


class Kind(enum.Enum):
    USER = enum.auto()  # Python code that can be read.
    PURE = enum.auto()  # Its results follow from its arguments.
    SILENT = enum.auto()  # It only reports, and gives a step nothing to compute with.
    UNKNOWN = enum.auto()  # It may read a setting.
    VOLATILE = enum.auto()  # It may answer differently at each time step.
    RANDOM = enum.auto()


# By dotted name. The longest that matches decides.
_KINDS = {
    name: kind
    for kind, names in {
        Kind.PURE: """
            abc argparse builtins cmath collections contextlib copy dataclasses enum fractions
            functools itertools math numbers operator statistics string types typing
            _abc _collections _functools _operator
            numpy scipy.special snncore snntorch spikingjelly torch.nn torch._C._nn
            torch._C.TensorBase torch.Size torch.Tensor torch.as_tensor torch.finfo torch.is_tensor
            torch.amp.autocast_mode.custom_bwd torch.amp.autocast_mode.custom_fwd
            torch.autograd.function torch._C._FunctionBase
        """,
        Kind.SILENT: "builtins.print logging warnings _warnings",
        Kind.UNKNOWN: """
            torch builtins.globals builtins.open numpy.fromfile numpy.load numpy.loadtxt
        """,
        Kind.VOLATILE: """
            ctypes datetime queue time _ctypes _queue
            builtins.__import__ builtins.eval builtins.exec builtins.input importlib
        """,
        Kind.RANDOM: """
            random secrets uuid _random numpy.random torch._C.Generator
            nt.urandom posix.getrandom posix.urandom
        """,
    }.items()
    for name in names.split()
}
_IMMUTABLE_TYPE = 1 << 8  # A flag that only a class written in C has.


def is_native(cls: type) -> bool:
    """Whether it is written in C, and so may keep values where `vars` does not show them."""
    constructor = vars(cls).get("__new__")
    is_own = isinstance(constructor, types.BuiltinFunctionType) and constructor.__self__ is cls
    return is_own or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def kind_of(value: Any) -> Kind:
    """Says what a step may assume of a function, a class or a module."""
    module, name, is_python = _describe(value)
    dotted = f"{module}.{name}"
    while dotted and dotted not in _KINDS:
        dotted = dotted.rpartition(".")[0]
    if dotted == "torch" and _is_tensor_operation(value):
        return Kind.PURE
    if dotted:
        return _KINDS[dotted]
    if module.partition(".")[0] in sys.stdlib_module_names:
        return Kind.UNKNOWN
    return Kind.USER if is_python else Kind.VOLATILE


def _describe(value: Any) -> tuple[str, str, bool]:
    """Returns a value's module, its name there, and whether it is written in Python."""
    if isinstance(value, types.ModuleType):
        return value.__name__, "", True
    if isinstance(value, types.FunctionType):  # `functools.wraps` may have changed `__module__`.
        return str(value.__globals__.get("__name__")), value.__code__.co_qualname, True
    if isinstance(value, type) and not is_native(value):
        # `make_dataclass` and its kin name their own module.
        found = getattr(sys.modules.get(value.__module__), "__dict__", {}).get(value.__name__)
        return value.__module__ if found is value else "", value.__name__, True
    owner = getattr(value, "__objclass__", value)
    module = getattr(owner, "__module__", None) or type(value).__module__
    return module, getattr(owner, "__name__", ""), False


def _is_tensor_operation(function: Any) -> bool:
    """Whether the function is an aten op that touches no setting. `Draws` catches random ones."""
    name = getattr(function, "__name__", "_")
    return not name.startswith(("_", "is_", "get_", "set_")) and hasattr(torch.ops.aten, name)
