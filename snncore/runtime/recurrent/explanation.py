"""The jobs of a recurrent call, worked out with no data, and which path they take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import RecurrentJob
from snncore.backends.selection import Choice, Preference
from snncore.program.recurrent import RecurrentProgram
from snncore.runtime.call import Call
from snncore.runtime.recurrent import passes
from snncore.runtime.recurrent.paths import find_persistent, request_for


class RecurrentChoice(NamedTuple):
    """What `explain` says of a recurrent layer. The first two fields are those of any layer."""

    backend: str | None
    refused: dict[str, list[str]]
    path: str | None  # "persistent", "general" or "loop". The reason says if backward's differs.
    reason: str


def training_jobs(
    call: Call, weight: Tensor, into: Sequence[int], device: torch.device
) -> tuple[RecurrentJob, RecurrentJob]:
    """The forward and backward job on `device`, for a call that `checked` has returned."""
    assert call.step.program is not None
    program, options = RecurrentProgram.of(call.step.program, tuple(into)), call.options

    def on_meta(value: Any) -> Any:
        return value.detach().to("meta") if isinstance(value, Tensor) else value

    named = zip(program.step.operands.flat(), call.operands.flat(), strict=True)
    wanted = [
        name
        for name, value in named
        if isinstance(value, Tensor)
        and (value.is_floating_point() if name in program.step.inputs else value.requires_grad)
    ]
    operands, weight = call.operands.refill(map(on_meta, call.operands.flat())), on_meta(weight)
    flags = (options.batch_first, options.final_state, True)
    results = passes.empty_results(program, operands.inputs[0], *flags)
    forward = passes.forward_pass(program, operands, weight, results, device)

    output, summed = results.output, dict(zip(into, results.traces, strict=False))
    inputs = [summed.get(place, series) for place, series in enumerate(operands.inputs)]
    gradients = passes.empty_gradients(program, output, weight, options.batch_first, wanted)
    given = (results.traces[len(into) :], weight, output, [output], wanted, gradients, device)
    return forward.job, passes.backward_pass(program, operands._replace(inputs=inputs), *given).job


def explain_call(
    choice: Choice, call: Call, weight: Tensor, into: Sequence[int]
) -> RecurrentChoice:
    """`choice` is what the neuron would get alone."""
    step, x = call.step, call.operands.inputs[0]
    if choice.backend is None:
        return RecurrentChoice(*choice, None, "no backend that was asked for accepts the call")
    if choice.backend == "reference":
        reason = step.loop_reason or "the reference backend calls the step itself"
        return RecurrentChoice(*choice, "loop", reason)
    assert step.program is not None
    request = request_for(RecurrentProgram.of(step.program, tuple(into)), x.device, x.dtype)
    preference = Preference.current(call.options.backend)
    (forward, why_not), (backward, why_not_back) = (
        find_persistent(job, preference, request)
        for job in training_jobs(call, weight, into, x.device)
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
