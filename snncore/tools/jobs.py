"""The jobs that a layer would give a backend, worked out with no device and no data."""

import torch
from torch import Tensor

from snncore.backends.contract import Job
from snncore.backends.formats import Dtypes, carries_gradient
from snncore.backends.selection import Preference
from snncore.frontend import binding
from snncore.functional import sort_operands
from snncore.nn.neuron import Neuron, program_of
from snncore.runtime.checks import check_input
from snncore.runtime.launch_spec import Call, backward_spec, checkpoint_count, forward_spec
from snncore.runtime.ops import new_checkpoints, new_copies, new_series


def training_jobs(layer: Neuron, x: Tensor, device: torch.device) -> tuple[Job, Job]:
    """The forward and backward job of `layer(x)` on `device`. `x` is on the meta device."""
    check_input(x, time_axis=int(layer.batch_first))
    x = x.transpose(0, 1) if layer.batch_first else x
    state = layer._initial_state()
    operands = list(state.values())
    structure = binding.split(layer.params, operands)
    operands = [value.to("meta") if isinstance(value, Tensor) else value for value in operands]
    names = binding.operand_names(state, structure)
    tensors, kinds, numbers, _ = sort_operands(x, operands, lambda: names)
    program = program_of(layer, x.dtype)
    call = Call(program, Preference("", "backend"), kinds, numbers, x.dtype)

    saved = [*(new_copies(program, x) or [x]), *tensors[1:]]
    saved += new_checkpoints(program, x) if checkpoint_count(len(x)) else []
    wanted = [True, *(tensor.requires_grad for tensor in tensors[1:])]
    spikes = Dtypes.of(program.step.formats, x.dtype).spikes
    incoming = [new_series(x, len(x), spikes) if carries_gradient(spikes) else None]
    forward = forward_spec(call, tensors, device, layer.stateful, training=True)
    return forward.job, backward_spec(call, saved, device, incoming, wanted).job
