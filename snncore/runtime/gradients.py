"""Takes a backward kernel's outputs to the shapes and dtypes of the tensors that they belong to."""

import math
from collections.abc import Sequence

from snncore.backends import small_tensors
from snncore.backends.devices import allocator
from snncore.backends.script import Script
from snncore.backends.task_launch import task_kernel
from snncore.backends.tasks import ColumnSums
from snncore.runtime.launch import LaunchSpec, Written
from snncore.runtime.launch_spec import Group, Variant


def write_gradients(
    script: Script,
    groups: Sequence[Group],
    written: Sequence[Written],
    spec: LaunchSpec,
    variant: Variant,
) -> dict[str, str]:
    """The expression for each operand's gradient."""
    gradients: dict[str, str] = {}
    device, vectors = spec.job.device, variant.vectors
    for group, (variable, size, pitch), output in zip(groups, written, spec.outputs, strict=True):
        if group.is_summed and group.is_input:
            variable += f".sum_to_size({script.name(group.shape)})"
        elif group.is_summed and output.is_folded:
            if set(group.names).issubset(vectors):  # Its sum has one axis already.
                group = group._replace(shape=(math.prod(group.shape),))
            assert output.geometry is not None
            rows, length, repeat = output.geometry[0]
            if repeat == 1 and length == math.prod(group.shape):
                task = ColumnSums(device, output.dtype, len(group.names), pitch, rows, length)
                variable = _sum_columns(script, variable, group, task, variant)
            else:
                variable = _sum_folded(script, variable, group)
        elif not output.geometry and small_tensors.can_sum(device, output.dtype, size):
            shape = group.stack + group.shape
            variable = small_tensors.write_sums(script, variable, device, size, pitch, shape)
        elif group.is_summed:
            each = output.geometry[0] if output.geometry else None
            variable = _sum(script, variable, each, group)
        if group.dtype != output.dtype:
            variable += f".to({script.name(group.dtype)})"
        parts = _split(script, variable, group) if len(group.names) > 1 else [variable]
        for name, part in zip(group.names, parts, strict=True):
            is_flattened = name in vectors and len(group.shape) > 1
            gradients[name] = f"{part}.view(-1)" if is_flattened else part
    return gradients


def _sum(script: Script, variable: str, each: tuple[int, ...] | None, group: Group) -> str:
    """Sums gradients of the shape `each`, or partial sums if that is None, to the group's shape.

    torch's sums use no atomics, so the same run gives the same bits.
    """
    sizes = (-1,) if each is None else each  # Their count is the kernel's choice.
    kept = ((1,) * len(sizes) + group.shape)[-len(sizes) :]
    leading = max(len(sizes) - len(group.shape), 0)
    axes = [i for i, size in enumerate(sizes) if size != kept[i] or i < leading]
    keeps_axes = len(axes) > leading
    summed = kept if keeps_axes else kept[leading:]
    text = f"{variable}.sum({script.name(tuple(len(group.stack) + i for i in axes))}, {keeps_axes})"
    return (
        text if summed == group.shape else f"{text}.view({script.name(group.stack + group.shape)})"
    )


def _sum_columns(
    script: Script, variable: str, group: Group, task: ColumnSums, variant: Variant
) -> str:
    shape = group.stack + group.shape
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    form = map(script.name, (shape, strides, task.dtype))
    totals = script.assign(script.call(allocator(task.device), *form))
    script.add(script.call(task_kernel(task, variant.preference), variable, totals))
    return totals


def _sum_folded(script: Script, variable: str, group: Group) -> str:
    size = math.prod(group.shape)
    text = f"{variable}.sum({script.name((-3, -2, -1) if size == 1 else (-3, -1))})"
    is_vector = size > 1 and len(group.shape) == 1
    return text if is_vector else f"{text}.view({script.name(group.stack + group.shape)})"


def _split(script: Script, stack: str, group: Group) -> list[str]:
    """Unlike unbind, it gives each part its own version, so editing one does not mark the rest."""
    count = len(group.names)
    sizes = script.name([group.shape[0] if group.shape else 1] * count)
    joined = f"{stack}.flatten(0, 1)" if group.shape else stack
    parts = script.unpack(f"{joined}.unsafe_split_with_sizes({sizes})", count)
    return parts if group.shape else [f"{part}.view(())" for part in parts]
