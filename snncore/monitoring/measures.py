"""Measures one call of a layer. Each result holds only tensors, so a CUDA graph can replay it.

A shape travels as an empty tensor, whose first size is 0. An empty vector stands for None.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.backends.layout import memory_order
from snncore.memory.packing import pack
from snncore.monitoring.columns import Columns, count_columns, count_each_step

FOLD_AT = 16  # Calls whose results are added up together, which takes a few kernels for them all.


class Form(enum.StrEnum):
    """Where a layer's output has its time axis."""

    TIME_FIRST = enum.auto()
    BATCH_FIRST = enum.auto()
    ONE_STEP = enum.auto()

    def time_first(self, x: Tensor) -> Tensor:
        if self is Form.TIME_FIRST:
            return x
        return x[None] if self is Form.ONE_STEP else x.transpose(0, 1)


class Settings(NamedTuple):
    """All that a measurement depends on, apart from its tensors."""

    records: bool = False
    axes: int = 0  # The number of axes of a convolution's kernel.
    groups: int = 1
    is_transposed: bool = False
    form: Form = Form.TIME_FIRST
    is_binary: bool = False  # Whether the output is known to hold only 0 and 1.


class Firing(NamedTuple):
    total: Tensor  # The differentiable sum of the output.
    activity: Tensor  # A number for each neuron, which is 0 if the neuron was silent.
    shape: Tensor  # The output's shape and dtype.
    valid_steps: Tensor  # Summed over the samples, if the call had lengths.
    recorded: Tensor  # The bits of a binary output, or a copy of another.


class Inputs(NamedTuple):
    """The counts of the inputs that a weight was applied to."""

    active: Tensor  # As in `Columns`, with one row for a call, or one for each step of feedback.
    graded: Tensor  # For each of those rows, whether a value was not -1, 0 or 1.
    shape: Tensor  # The number of vectors or images, and then the sizes of a convolution's result.
    valid_steps: Tensor


class Weight(NamedTuple):
    fan_out: Tensor  # For each input channel and tap, the number of weights that are not 0.
    shape: Tensor


def shape_of(x: Tensor) -> Tensor:
    """Returns the shape as a tensor. This reads no values, so it prevents no fusion."""
    return torch.empty((0, *x.shape), dtype=x.dtype, device=x.device)


def measure_firing(settings: Settings, output: Tensor, lengths: Tensor | None) -> Firing:
    series = settings.form.time_first(output)
    summed = min(2, max(1, series.dim() - 1))  # Time, and the batch if there is one.
    per_neuron = _Sum.apply(series, summed)
    activity = per_neuron.detach() if settings.is_binary else series.any([*range(summed)]).float()
    valid_steps = _none(output) if lengths is None else _valid_steps(lengths, series)
    recorded = _none(output)
    if settings.records:
        recorded = pack(output, check=False).bits if settings.is_binary else output.detach().clone()
    return Firing(per_neuron.sum(), activity, shape_of(output), valid_steps, recorded)


def firing_from_counts(counts: Tensor, x: Tensor) -> Firing:
    """Measures a kernel that has summed its own spikes over time. `x` is the kernel's input.

    The result's `total` still has one sum for each neuron, and `totals` adds those up.
    """
    per_neuron = _Sum.apply(counts[None], min(2, max(1, counts.dim())))
    return Firing(per_neuron, per_neuron.detach(), shape_of(x), _none(x), _none(x))


def totals(*per_neuron: Tensor) -> list[Tensor]:
    rows = [each.permute(memory_order(each.stride())).reshape(-1) for each in per_neuron]
    return _in_stacks(lambda stack: _in_parts(stack, 1, 256).sum(2).sum(1), rows)


def _in_parts(x: Tensor, axis: int, size: int) -> Tensor:
    """Splits an axis, for a sum in two stages. torch gives a long one too few GPU threads."""
    size = math.gcd(x.shape[axis], size)
    parts: Tensor = x.unflatten(axis, (x.shape[axis] // size, size))
    return parts


def _in_stacks(reduce: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Reduces the tensors of one shape together, since a small reduction leaves a GPU idle."""
    groups = defaultdict(list)
    for place, tensor in enumerate(tensors):
        groups[tuple(tensor.shape), tensor.dtype, tensor.device].append(place)
    results: dict[int, Tensor] = {}
    for places in groups.values():
        alike = [tensors[place] for place in places]
        stack = torch.stack(alike) if len(alike) > 1 else alike[0][None]
        results.update(zip(places, reduce(stack).unbind(), strict=True))
    return [results[place] for place in range(len(tensors))]


def measure_inputs(
    settings: Settings, x: Tensor, result: Tensor, count: Callable[..., Columns] = count_columns
) -> Inputs:
    """Counts the input `x` of a weight. `result` has the shape of the layer's output."""
    x = x.detach() if x.layout == torch.strided else x.detach().to_dense()
    active, graded = count(x, 1 + settings.axes)
    rows = math.prod(x.shape[: x.dim() - 1 - settings.axes])
    shape = active.new_empty(0, rows, *result.shape[result.dim() - settings.axes :])
    return Inputs(active[None], graded, shape, _none(x))


def measure_feedback(settings: Settings, sent: Tensor, lengths: Tensor | None) -> Inputs:
    """Counts the `[T, batch, size]` that a recurrent weight got, with each step as one call."""
    valid_steps = _none(sent)
    if lengths is not None:
        steps = torch.arange(len(sent), device=sent.device)
        sent = sent.where(
            (steps[:, None] < lengths.to(steps, non_blocking=sent.is_cuda))[..., None], 0
        )
        valid_steps = _valid_steps(lengths, sent)
    active, graded = count_each_step(sent.detach())
    return Inputs(active, graded, active.new_empty(0, math.prod(sent.shape[:2])), valid_steps)


def measure_weight(settings: Settings, weight: Tensor) -> Weight:
    return measure_weights(settings, weight)[0]


def measure_weights(settings: Settings, *weights: Tensor) -> list[Weight]:
    def fan_outs(stack: Tensor) -> Tensor:
        by_group = stack if settings.is_transposed else stack.unflatten(1, (settings.groups, -1))
        parts, dtype = _in_parts(by_group, 2, 16), arithmetic_dtype(stack.dtype)
        counts: Tensor = torch.linalg.vector_norm(parts, 0, 3, dtype=dtype).sum(2)
        return counts if settings.is_transposed else counts.flatten(1, 2)

    counts = _in_stacks(fan_outs, [weight.detach() for weight in weights])
    return [*map(Weight, counts, map(shape_of, weights))]


MEASURES: dict[str, Callable[..., Any]] = {
    "firing": measure_firing,
    "inputs": measure_inputs,
    "feedback": measure_feedback,
    "weight": measure_weight,
}


def wide(tensor: Tensor) -> Tensor:
    """Converts to float64, on the CPU for Apple's GPUs, which lack it."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def _none(like: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=like.device)


def _valid_steps(lengths: Tensor, series: Tensor) -> Tensor:
    total = lengths.long().clamp(0, len(series)).sum()[None]
    return total.to(series.device, non_blocking=series.is_cuda)


class _Sum(torch.autograd.Function):
    """Sums the first axes in float32 at least. Unlike torch's, its gradient takes no memory."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, count: int) -> Tensor:
        order = memory_order(x.stride())  # The sums are laid out as the neurons are.
        summed = [order.index(axis) for axis in range(count)]
        total = x.permute(order).sum(summed, True, dtype=arithmetic_dtype(x.dtype))
        return total.movedim(tuple(range(x.dim())), order).squeeze([*range(count)]).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.shape, ctx.dtype, ctx.count = inputs[0].shape, inputs[0].dtype, inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.dtype).expand(ctx.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _Sum.forward(tangent, ctx.count)
