"""The jobs of a call, worked out with no data, and which path a recurrent one takes."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from snncore.backends.contract import Job, RecurrentJob, Request
from snncore.backends.formats import carries_gradient
from snncore.backends.selection import Choice, Preference
from snncore.program.program import Program
from snncore.runtime.call import Call
from snncore.runtime.checks import check_inputs, check_states_and_params
from snncore.runtime.feedback_kernel import with_summed_inputs
from snncore.runtime.feedback_paths import find_persistent
from snncore.runtime.launch_spec import Variant, backward_spec, by_name, forward_spec, result_names
from snncore.runtime.ops import empty_results
from snncore.runtime.seeding import seeded


class RecurrentChoice(NamedTuple):
    """What `explain` says of a recurrent layer. The first two fields are those of any layer."""

    backend: str | None
    refused: dict[str, list[str]]
    path: str | None  # "persistent", "general" or "loop". The reason says if backward's differs.
    reason: str


def training_jobs(neuron: Program, call: Call, device: torch.device) -> tuple[Job, Job]:
    """The forward and backward job on `device`, for a call of that program with no lengths."""
    call = _checked(call)
    if neuron.step.needs_seed:
        operands = call.operands.refill(map(_on_meta, call.operands.flat()))
        neuron, call = neuron.with_seed(), seeded(call._replace(operands=operands))
    operands, options = call.operands, call.options
    program, x = neuron.with_feedback(options.into, options.has_taps), operands.inputs[0]
    wanted = [
        name
        for name, value in by_name(program, operands).items()
        if isinstance(value, Tensor)
        and (value.is_floating_point() if name in program.step.inputs else value.requires_grad)
    ]
    operands = operands.refill(map(_on_meta, operands.flat()))
    variant = Variant(program, Preference("", "backend"), x.dtype, batch_first=options.batch_first)
    names = result_names(program, x, final_state=options.final_state, training=True)
    forward = forward_spec(variant, operands, device, names.flat())

    results = empty_results(program, operands.inputs[0], options._replace(training=True))
    inputs, count = operands.inputs, len(operands.inputs)
    saved = results.checkpoints if names.checkpoints else ()
    if options.into:
        tensors = with_summed_inputs(inputs, options.into, saved)
        inputs, saved = tensors[:count], [*tensors[count:], results.output]
    elif results.input_copy is not None:
        inputs = [results.input_copy, *inputs[1:]]
    incoming = {names.output: results.output if carries_gradient(results.output.dtype) else None}
    operands = operands._replace(inputs=inputs)
    return forward.job, backward_spec(variant, operands, saved, incoming, wanted, device).job


def _checked(call: Call) -> Call:
    """Checks the call, and returns it with time first."""
    check_inputs(call)
    if call.options.batch_first:
        inputs = [series.transpose(0, 1) for series in call.operands.inputs]
        call = call._replace(operands=call.operands._replace(inputs=inputs))
    check_states_and_params(call)
    return call


def _on_meta(value: Any) -> Any:
    return value.detach().to("meta") if isinstance(value, Tensor) else value


def explain_call(choice: Choice, call: Call) -> RecurrentChoice:
    """Explains a call with feedback. `choice` is what the neuron would get alone."""
    step, x = call.step, _checked(call).operands.inputs[0]
    if choice.backend is None:
        return RecurrentChoice(*choice, None, "no backend that was asked for accepts the call")
    if choice.backend == "reference":
        reason = step.loop_reason or "the reference backend calls the step itself"
        return RecurrentChoice(*choice, "loop", reason)
    assert step.program is not None
    request = Request(x.device, x.dtype, step.program.with_feedback(call.options.into).operations)
    preference = Preference.current(call.options.backend)
    (forward, why_not), (backward, why_not_back) = (
        find_persistent(cast("RecurrentJob", job), preference, request)
        for job in training_jobs(step.program, call, x.device)
    )
    reason = f"one kernel of {forward.name} runs all steps" if forward else _listed(why_not)
    if forward and not backward:
        reason += f", but backward takes the general path: {_listed(why_not_back)}"
    elif backward and not forward:
        reason += f". Backward is one kernel of {backward.name}"
    if forward:
        return RecurrentChoice(forward.name.lower(), choice.refused, "persistent", reason)
    return RecurrentChoice(*choice, "general", reason)


def _listed(refused: dict[str, list[str]]) -> str:
    named = (name for name in refused if name != "reference")
    return "; ".join(f"{name}: {why}" for name in named for why in refused[name])
