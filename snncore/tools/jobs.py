"""The jobs that a layer would give a backend, worked out with no device and no data."""

import copy

import torch
from torch import Tensor

from snncore.backends.contract import Job
from snncore.backends.formats import carries_gradient
from snncore.backends.selection import Preference
from snncore.frontend import binding
from snncore.nn.neuron import Neuron, program_of
from snncore.nn.recurrent import Recurrent
from snncore.program.fields import Operands
from snncore.runtime.call import Call, Options
from snncore.runtime.checks import check_inputs, check_states_and_params
from snncore.runtime.launch_spec import (
    Variant,
    backward_spec,
    by_name,
    forward_spec,
    result_names,
)
from snncore.runtime.ops import empty_results
from snncore.runtime.recurrent import explanation


def training_jobs(
    layer: Neuron | Recurrent, x: Tensor | tuple[Tensor, ...], device: torch.device
) -> tuple[Job, Job]:
    """The forward and backward job of `layer(x)` on `device`. `x` is on the meta device.

    For a layer with several inputs it is a tuple of them, or one tensor that each is like.
    """
    neuron = layer.neuron if isinstance(layer, Recurrent) else layer
    inputs = x if isinstance(x, tuple) else (x,) * neuron._input_count
    if isinstance(layer, Recurrent):
        bound = copy.deepcopy(layer).to("meta")._bind(inputs, None, {}, (), layer.stateful)
        return explanation.training_jobs(*bound, device)
    step, values, _ = binding.bind(layer._step, layer._input_count, layer.params, ())
    states, params = (
        [value.to("meta") if isinstance(value, Tensor) else value for value in group]
        for group in (layer._initial_state().values(), values)
    )
    operands = Operands(inputs, None, states, params)
    call = Call(step, operands, Options(layer.stateful, batch_first=layer.batch_first))
    check_inputs(call)
    if layer.batch_first:
        operands = operands._replace(inputs=[series.transpose(0, 1) for series in inputs])
    check_states_and_params(call._replace(operands=operands))

    first, *later = operands.inputs
    program = program_of(layer, first.dtype)
    variant = Variant(program, Preference("", "backend"), first.dtype)
    names = result_names(program, first, final_state=layer.stateful, training=True)
    forward = forward_spec(variant, operands, device, names.flat())

    results = empty_results(program, first, final_state=False, training=True)
    wanted = [
        name
        for name, value in by_name(program, operands).items()
        if isinstance(value, Tensor)
        and (value.is_floating_point() if name in program.step.inputs else value.requires_grad)
    ]
    if results.input_copy is not None:
        operands = operands._replace(inputs=[results.input_copy, *later])
    incoming = {names.output: results.output if carries_gradient(results.output.dtype) else None}
    checkpoints = results.checkpoints if names.checkpoints else ()
    return forward.job, backward_spec(variant, operands, checkpoints, incoming, wanted, device).job
