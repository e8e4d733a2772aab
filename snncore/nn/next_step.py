"""The quick way of `forward_step`, for a step that goes on from the one before.

A step is so little work that a layer's usual checks would be most of its time. Each function here
returns None for anything unusual, and the layer then takes its usual way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from snncore import _torch
from snncore.program.recurrent import for_one_step
from snncore.runtime.call_cache import CallTemplate
from snncore.runtime.dispatch import run_program
from snncore.runtime.feedback import FEEDBACK

_WITH_FEEDBACK = "one step with feedback"  # Among a neuron's templates.


def only_runs(layer: Any, forward: Callable[..., Any]) -> bool:
    """Whether a call of the layer would run just that function, with nothing watching."""
    return not (
        is_compiling()
        or type(layer).forward is not forward
        or type(layer).__call__ is not nn.Module.__call__
        or "forward" in layer.__dict__
        or layer._snncore_probe is not None
        or _torch.may_be_watched(layer)
    )


def _carried(neuron: Any) -> dict[str, Tensor] | None:
    """The states of the last step, if the next can start from them as they are."""
    carried: dict[str, Tensor] = neuron._carried
    is_usual = neuron._pending_reset is neuron._ended_in_replica is None and neuron.stateful
    for state in carried.values() if is_usual and not neuron._keeps_a_copy else ():
        return None if state.is_inference() and torch.is_grad_enabled() else carried
    return None


def neuron_step(neuron: Any, x: Tensor) -> Tensor | None:
    if (carried := _carried(neuron)) is None or x.dim() == 0:
        return None
    known, axis = neuron._templates.get(neuron._key_after(carried)), int(neuron.batch_first)
    if known is None or not known.gather(neuron, carried, tensors := [x.unsqueeze(axis)]):
        return None
    results = run_program(known.call, tensors)
    neuron.__dict__["_carried"] = dict(zip(neuron._initial, results.states, strict=True))
    return results.output.squeeze(axis)


def recurrent_step(layer: Any, neuron: Any, x: Tensor) -> Tensor | None:
    """torch multiplies by the weight, and the neuron's own kernel adds that product."""
    weight, carried = _torch.own_parameters(layer).get("weight"), _carried(neuron)
    if carried is None or weight is None or (last := carried.get(FEEDBACK)) is None:
        return None
    is_plain = layer.into is layer.delay is None and neuron._input_count == 1
    if not (is_plain and weight.dtype == last.dtype and weight.get_device() == last.get_device()):
        return None
    current = functional.linear(last, layer._connected(weight))
    if current.dtype != x.dtype or current.shape != x.shape or x.dtype != last.dtype:
        return None  # The usual way rounds as autocast does, or says what is wrong.
    tensors = [x.unsqueeze(axis := int(neuron.batch_first))]
    known, template = neuron._templates.get(_WITH_FEEDBACK) or _bind_feedback(neuron, *tensors)
    if template is None or not known.gather(neuron, carried, tensors):
        neuron._templates.pop(_WITH_FEEDBACK, None)
        return None
    tensors.insert(len(carried), current)
    results = run_program(template, tensors)
    names = (*neuron._initial, FEEDBACK)
    neuron.__dict__["_carried"] = dict(zip(names, results.states, strict=True))
    return results.output.squeeze(axis)


def _bind_feedback(neuron: Any, x: Tensor) -> tuple[Any, CallTemplate | None]:
    """Returns the neuron's own `LayerTemplate`, and the call that `for_one_step` makes of it."""
    own, tensors = neuron._prepare_call((x,), None, {}, (), True)
    step, operands, options = own.fill(tensors)
    known = neuron._templates.get(neuron._key_after(neuron._carried))
    if known is None or step.loop_reason or step.before_backward or neuron._precision:
        return None, None
    program = step.program.derived(for_one_step)
    names = step.names._replace(states=(*step.names.states, FEEDBACK))
    step = step._replace(text=program.text, program=program, names=names, in_python=None)
    template = CallTemplate(step, operands._replace(states=[*operands.states, x]), options)
    template.owner = known.call.owner
    neuron._templates[_WITH_FEEDBACK] = known, template
    return known, template
