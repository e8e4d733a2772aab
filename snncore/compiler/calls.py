"""The torch functions that an optimized model treats specially, and how to read their arguments."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snncore.ops.pooling import Window


def spellings(*names: str) -> frozenset[Callable[..., Any]]:
    owners = (torch, Tensor, functional, operator)
    return frozenset(getattr(o, name) for o in owners for name in names if hasattr(o, name))


# Functions that only rearrange a tensor, and keep every element exactly once.
REARRANGING = spellings(
    *("view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("transpose", "permute", "movedim", "swapaxes"),
)
# Views that fail on some layouts, each with the function that copies instead.
STRICT_VIEWS: dict[Callable[..., Any], Callable[..., Any]] = {
    Tensor.view: Tensor.reshape,
    Tensor.view_as: Tensor.reshape_as,
}
PERMUTING = spellings("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims").union(
    getattr(Tensor, name).__get__ for name in ("T", "mT")
)
# Functions whose result shares memory with the input on some layouts, and not on others.
MAY_COPY = spellings("reshape", "reshape_as", "flatten", "ravel", "contiguous").union(STRICT_VIEWS)
# Functions that draw a number for each element, in the order of memory.
RANDOM = spellings(
    *("dropout", "alpha_dropout", "rrelu", "bernoulli", "poisson", "normal", "gumbel_softmax"),
    *("rand_like", "randn_like", "randint_like", "dropout_", "bernoulli_", "normal_", "uniform_"),
    *("random_", "exponential_", "cauchy_", "geometric_", "log_normal_"),
)
# Functions that return a new tensor, whose values do not depend on the layout of the inputs.
LAYOUT_BLIND = spellings(
    *("add", "sub", "mul", "mean", "sum", "matmul", "linear"),
    *("avg_pool2d", "adaptive_avg_pool2d"),
)
ADDING = spellings("add")
# Functions that read only a tensor's metadata.
HARMLESS = spellings("dim", "size", "is_floating_point").union(
    getattr(Tensor, name).__get__ for name in ("shape", "is_cuda", "is_cpu")
)
RAW_ACCESS = spellings("as_strided", "as_strided_", "data_ptr")
_KEEPING_VALUES = ("requires_grad_", "detach_")
_WRITING_OPERATORS = frozenset(
    ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
)
POOLED_AXES = {pool: axes for axes in (1, 2, 3) for pool in spellings(f"max_pool{axes}d")}


def read_window(
    axes: int,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Window | None:
    """The window of a max-pooling, or None to leave it to torch. A 1-d one gains a first axis."""
    settings = []
    for given, neutral in (
        (kernel_size, 1),
        (stride or kernel_size, 1),
        (padding, 0),
        (dilation, 1),
    ):
        values = tuple(given) if isinstance(given, tuple | list) else (given,)
        values = values * axes if len(values) == 1 else values
        if len(values) != axes or any(type(value) is not int for value in values):
            return None
        settings.append((neutral, *values) if axes == 1 else values)
    kernel, stride, padding, dilation = settings
    return None if return_indices else Window(kernel, stride, padding, dilation, bool(ceil_mode))


def is_refused_for_its_layout(func: Callable[..., Any], error: RuntimeError) -> bool:
    return func in STRICT_VIEWS and "view size is not compatible" in str(error)


def written_in_place(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The argument that the call changes in place, or None."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_marked = name.endswith("_") and not name.endswith("__")
    if args and (
        (is_marked and name not in _KEEPING_VALUES)
        or name.strip("_") in _WRITING_OPERATORS
        or kwargs.get("inplace")
    ):
        return args[0]
    return kwargs.get("out")
