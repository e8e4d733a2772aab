"""Calls a recurrent layer's neuron once for each time step, so that its hooks see each."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.memory.watching import is_users_hook
from snncore.nn.derived import DERIVING_HOOKS
from snncore.program.fields import Operands, Results
from snncore.runtime.call import Call
from snncore.runtime.checks import check_inputs
from snncore.runtime.lengths import kernel_lengths

HOOKED = "a hook on its neuron must see each step"
# The neuron that is being stepped on this thread, and what its `forward` runs meanwhile.
_stepped = contextvars.ContextVar[tuple[Any, Callable[..., Tensor]] | None]("step", default=None)


def has_hooks(neuron: Any) -> bool:
    """Whether the neuron has a hook that must run. Pruning's and the weight norms' need no call."""
    hooks = _torch.own_hooks(neuron)
    return any(is_users_hook(hook) and not isinstance(hook, DERIVING_HOOKS) for hook in hooks)


def running_step(neuron: Any) -> Callable[..., Tensor] | None:
    found = _stepped.get()
    return found[1] if found and found[0] is neuron else None


def through_hooks(neuron: Any, call: Call) -> Call:
    """The call as a Python loop, whose step calls the neuron on a sequence of one step."""
    step, (inputs, lengths, states, params), options = call
    if lengths is not None:  # A NaN in the padding would reach the parameters' gradients.
        check_inputs(call)
        first = inputs[0].transpose(0, time_axis := int(options.batch_first))
        times = torch.arange(len(first), device=first.device).view(-1, 1, 1)
        is_valid = (times < kernel_lengths(lengths, first)).transpose(0, time_axis)
        inputs = [torch.where(is_valid, x, x.new_zeros(())) for x in inputs]
    in_python = functools.partial(_step, neuron, step.record)
    step = step._replace(in_python=in_python, loop_reason=HOOKED)
    return Call(step, Operands(inputs, lengths, states, params), options)


def _step(
    neuron: Any, record: tuple[str, ...], inputs: Sequence[Tensor], states: Sequence[Tensor], _: Any
) -> Results[Tensor]:
    axis, ran = int(neuron.batch_first), []

    def forward(*given: Tensor) -> Any:
        starts = dict(zip(neuron._initial, states, strict=True))
        ran.append(neuron._run_call(*neuron._prepare_call(given, None, starts, record, True)))
        return ran[-1].output

    vars(neuron)["_may_be_stepped"] = True
    token = _stepped.set((neuron, forward))
    try:
        output = neuron(*[x.unsqueeze(axis) for x in inputs])
    finally:
        _stepped.reset(token)
    return Results(output.squeeze(axis), [t.squeeze(axis) for t in ran[-1].traces], ran[-1].states)
