"""Translates a call of one of torch's functions or methods, or names the nearest that NIR has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.errors import NirError
from snncore.exchange.exporting import arithmetic, shapes, weights
from snncore.exchange.exporting.values import Place, Value


def _dropout(
    place: Place, output: Tensor, input: Value, p: float = 0.5, training: bool = True, **_: Any
) -> Value:
    if training and p:
        raise place.refusal("drops values in eval mode", "Pass training=self.training.")
    return input


RESHAPES = (
    *("view", "view_as", "reshape", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze"),
)
CASTS = ("to", "float", "double", "half", "bfloat16", "type_as")
_PERMUTATIONS = ("permute", "transpose", "swapaxes", "movedim")
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_SLICES = ("getitem", "select", "unbind")
_DRAWS = ("rand_like", "randn_like", "randint_like", "bernoulli", "normal", "uniform", "poisson")
NOISE = (
    "draws random numbers, and NIR has no noise",
    "Export the model with the same neurons and weights, but without the noise.",
)
# Their results may share memory with their first argument.
VIEWS = {*RESHAPES, *CASTS, *_PERMUTATIONS, *DROPOUTS, "contiguous", "detach", *_SLICES}
_TRANSLATIONS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(RESHAPES, shapes.reshaped),
    **dict.fromkeys((*CASTS, "contiguous", "detach", "clone"), shapes.unchanged),
    **dict.fromkeys(DROPOUTS, _dropout),
    "add": arithmetic.plus,
    "sub": arithmetic.minus,
    "mul": arithmetic.times,
    "div": arithmetic.over,
    "truediv": arithmetic.over,
    "neg": arithmetic.negative,
    "gt": arithmetic.above,
    "batch_norm": arithmetic.batch_norm,
    "linear": weights.linear,
    "matmul": weights.matmul,
    "conv1d": weights.convolution,
    "conv2d": weights.convolution,
    "avg_pool2d": weights.average_pool,
    "adaptive_avg_pool2d": weights.adaptive_pool,
    "mean": weights.mean,
    "sum": functools.partial(weights.mean, divisor=1),
}
# By a part of the name of a function or a class, in lower case and without underscores.
_ALTERNATIVES = {
    "maxpool": "Use AvgPool2d, or a convolution with a stride, and train with that.",
    "pool": "NIR's pools are AvgPool2d and a sum. Use that, or a convolution with a stride.",
    "norm": "Use a BatchNorm, which is folded into the layer before it.",
    "conv": "NIR has Conv1d and Conv2d.",
    "pad": "Use a convolution's own padding, with padding_mode='zeros'.",
    "relu": "Use a neuron, such as snncore.IF.",
    "cat": "Give each branch a layer of its own, and add their outputs.",
    "einsum": "Use a Linear or a convolution.",
    **dict.fromkeys(("getitem", "unbind", "stack", "repeat", "expand"), weights.OVER_AN_AXIS),
    **dict.fromkeys(("lstm", "gru", "rnn"), "Use snncore.Recurrent."),
}


def unknown(place: Place, name: str, fault: str) -> NirError:
    words = name.lower().replace("_", "")
    known = "NIR has Linear, convolutions, average pools, Flatten, sums, scales and x > constant."
    cure = next((cure for part, cure in _ALTERNATIVES.items() if part in words), known)
    return place.refusal(fault, cure)


def translate(place: Place, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Translates one call, whose arguments hold a `Value` for each signal."""
    if name in _DRAWS:
        raise place.refusal(*NOISE)
    if name not in _TRANSLATIONS and name not in _PERMUTATIONS:
        raise unknown(place, name, f"calls {name}")
    output = output_of(name, function, args, kwargs)
    if name in _PERMUTATIONS:
        return shapes.permuted(lambda probe: function(probe, *args[1:], **kwargs), output, args[0])
    return _TRANSLATIONS[name](place, output, *args, **kwargs)


def output_of(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
    """A meta tensor with the shape and dtype of the call's result."""
    metas, named = _torch.tree_map_only((Value, Tensor), on_meta, (args, kwargs))
    return on_meta((_cast if name == "to" else function)(*metas, **named))


def on_meta(value: Value | Tensor) -> Tensor:
    tensor = value.meta if isinstance(value, Value) else value
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _cast(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Applies only the dtype of a call of `to`, since a meta tensor cannot move to a device."""
    given = [getattr(each, "dtype", each) for each in (*args, *kwargs.values())]
    return x.to(next((each for each in given if isinstance(each, torch.dtype)), x.dtype))
