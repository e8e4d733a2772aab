"""The forward and backward pass of a program, outside autograd."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from snncore.backends.contract import Request
from snncore.backends.script import Script
from snncore.runtime.call import Values
from snncore.runtime.gradients import write_gradients
from snncore.runtime.launch import Launch, Written, write_launch
from snncore.runtime.launch_spec import (
    LaunchSpec,
    Variant,
    backward_spec,
    by_name,
    forward_spec,
    gradient_groups,
)


def forward_pass(variant: Variant, operands: Values, written: Sequence[str]) -> Launch:
    """Its launch takes the operands, and returns a tensor for each variable in `written`."""
    spec = forward_spec(variant, operands, operands.inputs[0].device, written)
    script, tensors = _write(variant, spec)
    pairs = zip(spec.outputs, tensors, strict=True)
    found = {output.names[0]: tensor.variable for output, tensor in pairs}
    return script.returning(found[name] for name in written)


def backward_pass(
    variant: Variant,
    operands: Values,
    checkpoints: Sequence[Tensor],
    incoming: Mapping[str, Tensor | None],
    wanted: Collection[str],
) -> Launch:
    """Its launch takes the operands, with the checkpoints and `incoming` as more tensors.

    It returns a gradient for each operand that is a tensor, or None if that is not `wanted`.
    """
    device = operands.inputs[0].device
    spec = backward_spec(variant, operands, checkpoints, incoming, wanted, device)
    script, tensors = _write(variant, spec)
    groups = gradient_groups(variant, operands, wanted)
    gradients = write_gradients(script, groups, tensors, spec, variant.vectors)
    return script.returning(gradients.get(name, "None") for name in tensor_names(variant, operands))


def tensor_names(variant: Variant, operands: Values) -> list[str]:
    """The variables of the operands that are tensors."""
    named = by_name(variant.program, operands)
    return [name for name in named if isinstance(named[name], Tensor)]


def _write(variant: Variant, spec: LaunchSpec) -> tuple[Script, list[Written]]:
    request = Request(spec.job.device, variant.dtype, variant.program.operations)
    return write_launch(spec, variant.preference, request)
