"""The forward and backward pass of a program, outside autograd."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import Backend, Job, Kernel, RecurrentJob, Request
from snncore.backends.layout import geometry
from snncore.backends.selection import choose
from snncore.runtime.call import Values, split
from snncore.runtime.call_cache import CallCache
from snncore.runtime.feedback_paths import build_recurrent
from snncore.runtime.gradients import write_gradients
from snncore.runtime.launch import Launch, LaunchSpec, build_kernel, write_launch
from snncore.runtime.launch_spec import (
    Variant,
    backward_spec,
    by_name,
    currents_from,
    forward_spec,
    gradient_groups,
)
from snncore.runtime.lengths import with_kernel_lengths


def chosen_backend(variant: Variant, device: torch.device) -> Backend:
    return choose(variant.preference, Request(device, variant.dtype, variant.program.operations))


def _with_abilities(variant: Variant, device: torch.device) -> Variant:
    """A recurrent job uses none of them."""
    if variant.program.step.into:
        return variant
    return variant._replace(abilities=chosen_backend(variant, device).operations)


def forward_pass(
    variant: Variant,
    operands: Values,
    written: Sequence[str],
    wrap: Callable[[Job, Kernel], Kernel] = lambda _, kernel: kernel,
) -> Launch:
    """Builds a launch that takes the operands, and returns each variable in `written`."""
    device = operands.inputs[0].device
    spec = forward_spec(_with_abilities(variant, device), operands, device, written)
    script, tensors = write_launch(spec, wrap(spec.job, _build(variant, spec)))
    pairs = zip(spec.outputs, tensors, strict=True)
    found = {output.names[0]: tensor.variable for output, tensor in pairs}
    launch = script.returning(found[name] for name in written)
    return _with_first_currents(launch, variant, operands) if spec.feedback else launch


def _with_first_currents(launch: Launch, variant: Variant, operands: Values) -> Launch:
    """Makes a recurrent launch pass the currents of the first step, after its other values."""
    step = variant.program.step
    if not isinstance(operands.states[-1], Tensor):
        zeros = (0.0,) * len(step.into)
        return lambda tensors, numbers: launch(tensors, (*numbers, *zeros))
    last = tensor_names(variant, operands).index(step.initial_states[-1])

    def with_currents(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
        return launch((*tensors, *currents_from(tensors[last], tensors[-1], tensors[0])), numbers)

    return with_currents


def backward_pass(
    variant: Variant,
    operands: Values,
    checkpoints: Sequence[Tensor],
    incoming: Mapping[str, Tensor | None],
    wanted: Collection[str],
) -> Launch:
    """Builds a launch that takes the operands, with `checkpoints` and `incoming` as more tensors.

    The launch returns a gradient for each operand that is a tensor, or None if that is not
    `wanted`. With feedback, it returns `unsummed_gradients`, and the checkpoints are the kept
    states and the output.
    """
    device = operands.inputs[0].device
    variant = _with_abilities(variant, device)
    spec = backward_spec(variant, operands, checkpoints, incoming, wanted, device)
    if (kernel := _build(variant, spec)).at_once and spec.job.period:
        variant = variant._replace(at_once=kernel.at_once)
        spec = backward_spec(variant, operands, checkpoints, incoming, wanted, device)
        kernel = _build(variant, spec)
    script, tensors = write_launch(spec, kernel)
    if spec.feedback:
        return script.returning(tensor.variable for tensor in tensors)
    groups = gradient_groups(variant, operands, wanted)
    gradients = write_gradients(script, groups, tensors, spec, variant)
    return script.returning(gradients.get(name, "None") for name in tensor_names(variant, operands))


def run_backward(
    variant: Variant,
    operands: Values,
    checkpoints: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    wanted: tuple[str, ...],
) -> Sequence[Tensor]:
    """Runs the launch of `backward_pass`, which is built once for each kind of call."""
    program = variant.program.with_lengths(operands.lengths is not None)
    variant, operands = variant._replace(program=program), with_kernel_lengths(operands)
    names, (tensors, numbers) = tensor_names(variant, operands), split(operands)
    given = (*tensors, *checkpoints, *incoming)
    cache = CallCache.of(program, ("backward", *variant[1:], wanted, *names))
    key = (tensors[0].device, len(checkpoints), *map(geometry, given))
    if (launch := cache.get(key)) is None:
        results = (*program.step.series, *program.step.final_states)
        arriving = dict(zip(results, incoming, strict=False))
        launch = cache.add(key, backward_pass(variant, operands, checkpoints, arriving, wanted))
    gradients: Sequence[Tensor] = launch(given, numbers)
    return gradients


def tensor_names(variant: Variant, operands: Values) -> list[str]:
    """The variables of the operands that are tensors."""
    named = by_name(variant.program, operands)
    return [name for name in named if isinstance(named[name], Tensor)]


def _build(variant: Variant, spec: LaunchSpec) -> Kernel:
    request = Request(spec.job.device, variant.dtype, variant.program.operations)
    if isinstance(spec.job, RecurrentJob):
        return build_recurrent(spec.job, variant.preference, request)
    return build_kernel(spec.job, variant.preference, request)
