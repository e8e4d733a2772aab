"""Sums, constants, thresholds and BatchNorm: what acts on each element alone."""

import dataclasses
from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor

from snncore.exchange.exporting.values import Place, Value


def _constant(place: Place, output: Tensor, x: Value, given: Any) -> Any:
    """Returns the constant as float64, in NIR's shape."""
    if isinstance(given, Value):
        raise place.refusal("multiplies or compares two signals", "NIR's branches can only add.")
    given = torch.as_tensor(given, dtype=torch.float64).detach().cpu()
    sizes = [1 if isinstance(a, str) else n for a, n in zip(x.axes, x.meta.shape, strict=True)]
    if output.shape != x.meta.shape or torch.broadcast_shapes(given.shape, sizes) != tuple(sizes):
        raise place.refusal(
            f"has a constant of the shape {list(given.shape)}, for {list(x.meta.shape)}",
            "A constant must be the same for every time step and sample.",
        )
    positions = [x.axes.index(position) for position in range(len(x.shape))]
    moved = given.expand(sizes).movedim(positions, [*range(len(positions))])
    return moved.reshape(x.shape).numpy()


def _like(array: Any, output: Tensor) -> Any:
    return np.array(array, np.float64 if output.dtype == torch.float64 else np.float32)


def times(place: Place, output: Tensor, a: Any, b: Any) -> Value:
    x, factor = (a, b) if isinstance(a, Value) else (b, a)
    scale = nir.Scale(_like(_constant(place, output, x, factor), output))
    return place.through(scale, x, output, "scale")


def over(place: Place, output: Tensor, a: Any, b: Any) -> Value:
    if isinstance(b, Value):
        raise place.refusal("divides by a signal", "NIR can only scale by a constant.")
    return times(place, output, a, 1 / torch.as_tensor(b, dtype=torch.float64))


def negative(place: Place, output: Tensor, x: Value) -> Value:
    return times(place, output, x, -1)


def plus(place: Place, output: Tensor, a: Any, b: Any, *, alpha: float = 1) -> Value:
    if output.dtype == torch.bool:
        raise place.refusal("adds bools, which is a logical or", "Convert them with .float().")
    if alpha != 1:
        b = times(place, b.meta.to(output.dtype), b, alpha) if isinstance(b, Value) else b * alpha
    x, other = (a, b) if isinstance(a, Value) else (b, a)
    if not isinstance(other, Value):
        shift = _constant(place, output, x, other)
        return _affine(place, output, x, np.ones_like(shift), shift, "add") if shift.any() else x
    if (x.axes, x.meta.shape) != (other.axes, other.meta.shape):
        raise place.refusal(
            f"adds signals whose axes differ, {list(x.meta.shape)} and {list(other.meta.shape)}",
            "NIR's branches add only in one shape.",
        )
    return Value((*x.sources, *other.sources), output, x.axes)


def minus(place: Place, output: Tensor, a: Any, b: Any, *, alpha: float = 1) -> Value:
    return plus(place, output, a, b, alpha=-alpha)


def above(place: Place, output: Tensor, x: Any, threshold: Any) -> Value:
    if not isinstance(x, Value):
        raise place.refusal("tests for less than a constant", "NIR's Threshold is x > constant.")
    node = nir.Threshold(_like(_constant(place, output, x, threshold), x.meta))
    return place.through(node, x, output, "threshold")


def batch_norm(
    place: Place, output: Tensor, input: Value, running_mean: Any, running_var: Any,
    weight: Any = None, bias: Any = None, training: bool = False, momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:  # fmt: skip
    if training or input.axes[1] != 0:
        raise place.refusal(
            "normalizes by each batch's own statistics, or along time",
            "Use a BatchNorm over the channels, with track_running_stats=True.",
        )

    def per_channel(values: Any) -> Any:
        view = [-1, *[1] * (input.meta.dim() - 2)]
        return _constant(place, output, input, torch.as_tensor(values).view(view))

    scale = per_channel(1 if weight is None else weight) / np.sqrt(per_channel(running_var) + eps)
    shift = per_channel(0 if bias is None else bias) - scale * per_channel(running_mean)
    return _affine(place, output, input, scale, shift, "norm")


def _affine(place: Place, output: Tensor, x: Value, scale: Any, shift: Any, role: str) -> Value:
    """Folds `scale * x + shift` into the layer before it, or else into an identity layer."""
    axes = len(x.shape)
    rows = [each.reshape(*x.shape[:1], -1) for each in (scale, shift)]
    if not 1 <= axes <= 3 or any((row != row[:, :1]).any() for row in rows):
        raise place.refusal(
            "adds a constant that NIR has no bias for", "Give each channel one, in a layer's bias."
        )
    scale, shift = (row[:, 0] for row in rows)
    node = x.sources[0]
    weighted = (nir.Affine, nir.Linear) if axes == 1 else (nir.Conv1d, nir.Conv2d)
    if len(x.sources) > 1 or not isinstance(node.content, weighted):
        node = place.node(_identity(x), x, x.shape, role)
    layer = node.content
    weight = _like(layer.weight * scale.reshape(-1, *[1] * axes), output)
    bias = _like(getattr(layer, "bias", 0) * scale + shift, output)
    folded = (
        nir.Affine(weight, bias)
        if axes == 1
        else dataclasses.replace(layer, weight=weight, bias=bias)
    )
    # A copy, since the layer's own output may have another reader.
    copy = dataclasses.replace(node, content=folded, sources=[*node.sources])
    return Value((copy,), output, x.axes)


def _identity(x: Value) -> Any:
    channels, *extent = x.shape
    weight, bias = (
        np.eye(channels).reshape(channels, channels, *[1] * len(extent)),
        np.zeros(channels),
    )
    if not extent:
        return nir.Affine(weight, bias)
    cls, size = (nir.Conv1d, extent[0]) if len(extent) == 1 else (nir.Conv2d, tuple(extent))
    return cls(size, weight, 1, 0, 1, 1, bias)
