"""The jobs that a layer would give a backend, worked out with no device and no data."""

import torch
from torch import Tensor

from snncore.backends.contract import Job
from snncore.frontend import binding
from snncore.frontend.precision import formats_of
from snncore.nn.neuron import Neuron, program_of
from snncore.nn.recurrent import Recurrent
from snncore.program.fields import Operands
from snncore.runtime import explanation
from snncore.runtime.call import Call, Options
from snncore.runtime.checks import check_input
from snncore.runtime.feedback import with_feedback


def training_jobs(
    layer: Neuron | Recurrent, x: Tensor | tuple[Tensor, ...], device: torch.device
) -> tuple[Job, Job]:
    """Describe the two kernels that training a layer needs, with no need for the device.

    Args:
        layer: A neuron or a recurrent layer.
        x: Its input `[T, batch, ...]`, on the meta device. For several inputs, give a tuple, or
            one tensor that each is like.
        device: The device that the jobs are for.

    Returns:
        The forward job and the backward job.

    Example:
        >>> x, gpu = torch.empty(4, 2, 8, device="meta"), torch.device("cuda", 0)
        >>> forward, backward = snncore.testing.training_jobs(snncore.LIF(), x, gpu)
        >>> forward.steps, forward.neurons
        (4, 16)
    """
    neuron = layer.neuron if isinstance(layer, Recurrent) else layer
    inputs = x if isinstance(x, tuple) else (x,) * neuron._input_count
    check_input(inputs[0], time_axis=int(neuron.batch_first))
    step, values, _ = binding.bind(neuron._step, neuron._input_count, neuron.params, ())
    states, params = (
        [value.to("meta") if isinstance(value, Tensor) else value for value in group]
        for group in (neuron._initial_state().values(), values)
    )
    options = Options(neuron.stateful, None, neuron.batch_first, formats_of(neuron._precision))
    call = Call(step, Operands(inputs, None, states, params), options)
    if isinstance(layer, Recurrent):
        call = with_feedback(call, layer._feedback(inputs[0], layer.weight.to("meta")), 0.0)
    return explanation.training_jobs(program_of(neuron, inputs[0].dtype), call, device)
