"""Products with weights, and pools."""

from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor

from snncore.exchange.exporting import arithmetic, shapes
from snncore.exchange.exporting.builder import array_of
from snncore.exchange.exporting.values import Place, Value


def dense(weight: Tensor, bias: Tensor | None) -> Any:
    if bias is None:
        return nir.Linear(array_of(weight))
    return nir.Affine(array_of(weight), array_of(bias.expand(weight.shape[:-1])))


def _check_constants(place: Place, x: object, *constants: object) -> None:
    if not isinstance(x, Value) or any(isinstance(each, Value) for each in constants):
        raise place.refusal("has a signal for a weight", "NIR's weights are constants.")


def linear(place: Place, output: Tensor, input: Value, weight: Any, bias: Any = None) -> Value:
    _check_constants(place, input, weight, bias)
    if weight.dim() != 2:
        raise place.refusal("has a weight that is no matrix", "Use an nn.Linear.")
    place.expect(input, 1, "features")
    return place.through(dense(weight, bias), input, output, "linear")


def matmul(place: Place, output: Tensor, input: Value, other: Any) -> Value:
    _check_constants(place, input, other)
    return linear(place, output, input, other.transpose(0, -1))


def _pair(value: Any, count: int = 2) -> tuple[int, ...]:
    return tuple(map(int, np.broadcast_to(value, count)))


def _expect_images(place: Place, x: Value, count: int) -> None:
    place.expect(x, 1 + count, "channels, H, W" if count == 2 else "channels, length")


def convolution(
    place: Place, output: Tensor, input: Value, weight: Any, bias: Any = None, stride: Any = 1,
    padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Value:  # fmt: skip
    _check_constants(place, input, weight, bias)
    count = weight.dim() - 2
    _expect_images(place, input, count)
    if padding == "valid":
        padding = 0
    elif padding == "same":  # Not every reader knows that word.
        both_sides = np.multiply(dilation, np.subtract(weight.shape[2:], 1))
        padding = padding if (both_sides % 2).any() else both_sides // 2

    def setting(value: Any) -> Any:
        if isinstance(value, str):
            return value
        return _pair(value) if count == 2 else _pair(value, 1)[0]

    node = (nir.Conv2d if count == 2 else nir.Conv1d)(
        input_shape=setting(input.shape[1:]),
        weight=array_of(weight),
        bias=array_of(weight.new_zeros(len(weight)) if bias is None else bias),
        stride=setting(stride),
        padding=setting(padding),
        dilation=setting(dilation),
        groups=groups,
    )
    return place.through(node, input, output, "conv")


def average_pool(
    place: Place, output: Tensor, input: Value, kernel_size: Any, stride: Any = None,
    padding: Any = 0, ceil_mode: bool = False, count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:  # fmt: skip
    _expect_images(place, input, 2)
    size, step, pad = (np.array(_pair(v)) for v in (kernel_size, stride or kernel_size, padding))
    has_part_windows = tuple((input.shape[1:] + 2 * pad - size) // step + 1) != output.shape[-2:]
    if has_part_windows or (pad.any() and not count_include_pad and not divisor_override):
        raise place.refusal(
            "averages smaller windows at the border",
            "Set ceil_mode=False and count_include_pad=True.",
        )
    cls = nir.SumPool2d if divisor_override else nir.AvgPool2d
    pooled = place.through(cls(size, step, pad), input, output, "pool")
    if divisor_override in (None, 1):
        return pooled
    return arithmetic.over(place, output, pooled, divisor_override)


def adaptive_pool(place: Place, output: Tensor, input: Value, output_size: Any) -> Value:
    _expect_images(place, input, 2)
    size, rest = np.divmod(input.shape[1:], output.shape[-2:])
    if rest.any():
        raise place.refusal(
            "averages windows of different sizes",
            f"Use an AvgPool2d, or an output size that divides {list(input.shape[1:])}.",
        )
    return average_pool(place, output, input, tuple(size))


def mean(
    place: Place, output: Tensor, input: Value, dim: Any = (), keepdim: bool = False,
    divisor: int | None = None,
) -> Value:  # fmt: skip
    """Translates a mean over H and W as a pool. With a divisor of 1 it is a sum."""
    dims = np.ravel(() if dim is None else dim).astype(int)
    if len(input.shape) != 3 or {input.axes[axis] for axis in dims} != {1, 2}:
        raise place.refusal("sums or averages over time, samples or features", OVER_AN_AXIS)
    kept = torch.sum(input.meta, tuple(dims), keepdim=True)
    pooled = average_pool(place, kept, input, input.shape[1:], divisor_override=divisor)
    return shapes.reshaped(place, output, pooled)


OVER_TIME = (
    "A NIR graph maps each time step to the next. Export the part of the model that takes and "
    "returns whole sequences, and do the rest outside it."
)
OVER_AN_AXIS = f"{OVER_TIME} To pick or combine features, use a Linear with fixed weights."
