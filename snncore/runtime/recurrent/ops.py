"""A recurrent call as opaque torch.library ops, for torch.compile and torch.export.

Exported programs store calls to these ops, so their schemas may only gain arguments with defaults.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.program.program import Program
from snncore.runtime.autograd import refuse_second_derivative, saved_tensors
from snncore.runtime.batched import for_each_member, is_batched
from snncore.runtime.call import Call, Options, TracedStep
from snncore.runtime.checks import check_inputs, check_states_and_params
from snncore.runtime.op_call import refuse_tangents
from snncore.runtime.recurrent import autograd, passes
from snncore.runtime.recurrent.autograd import Settings
from snncore.runtime.recurrent.checks import check_formats, check_weight

_SETTINGS = (
    "str text, str kinds, float[] numbers, int[] into, str? backend, bool batch_first, "
    "bool final_state, bool training"
)


def _check(
    tensors: Sequence[Tensor], weight: Tensor, lengths: Tensor | None, settings: Settings
) -> None:
    """A loaded program reaches the kernels through the op, so nothing is taken on trust."""
    into, count = settings.into, Program.load(settings.text).step.input_count
    if not into or len(set(into).intersection(range(count))) != len(into):
        raise ValueError("the op's call does not fit its program text. Export the model again.")
    step, x = settings.program(None).step, tensors[0]
    traced = TracedStep(settings.text, None, step.operands, step.trace_names)
    call = Call(traced, settings.operands(tensors, lengths), Options(settings.final_state))
    check_inputs(call)
    check_weight(weight, x, len(into), batch_first=False)
    check_formats(step.formats, x, weight)
    check_states_and_params(call)
    if arithmetic_dtype(weight.dtype) != arithmetic_dtype(x.dtype):
        raise TypeError(f"x is {x.dtype}, and the model was exported for {weight.dtype}")


@torch.library.custom_op(
    "snncore::recurrent_forward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, Tensor weight, Tensor? lengths, {_SETTINGS}) -> Tensor[]",
)
def _forward(
    tensors: Sequence[Tensor], weight: Tensor, lengths: Tensor | None, *given: Any
) -> list[Tensor]:
    refuse_tangents()
    _check(tensors, weight, lengths, settings := Settings(*given))
    return autograd.run_forward(tensors, weight, lengths, settings)


@_forward.register_fake
def _fake_forward(
    tensors: Sequence[Tensor], weight: Tensor, lengths: Tensor | None, *given: Any
) -> list[Tensor]:
    settings = Settings(*given)
    flags = (settings.batch_first, settings.final_state, settings.training)
    return passes.empty_results(settings.program(None), tensors[0], *flags).flat()


@torch.library.custom_op(
    "snncore::recurrent_backward",
    mutates_args=(),
    schema="(Tensor[] saved, Tensor weight, Tensor output, Tensor? lengths, Tensor?[] incoming, "
    f"bool[] wanted, {_SETTINGS}) -> Tensor[]",
)
def _backward(*given: Any) -> list[Tensor]:
    return autograd.run_backward(*given[:6], Settings(*given[6:]))  # type: ignore[call-arg]


@_backward.register_fake
def _fake_backward(*given: Any) -> list[Tensor]:
    (_, weight, output, _, _, wanted), settings = given[:6], Settings(*given[6:])
    program, names = settings.program(None), settings.wanted_names(wanted)
    gradients = passes.empty_gradients(program, output, weight, settings.batch_first, names)
    return [*gradients.inputs, gradients.others]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    (tensors, weight, lengths), settings = inputs[:3], Settings(*inputs[3:])
    autograd.save(ctx, tensors, weight, lengths, output, settings)
    ctx.mark_non_differentiable(*output[autograd.kept_range(settings)])


def _call_backward(saved: Sequence[Tensor], weight: Tensor, *given: Any) -> Sequence[Tensor]:
    output, lengths, incoming, wanted, settings = given
    if not settings.training:  # It was exported for inference, and is now being trained.
        settings = settings._replace(training=True)
        with torch.no_grad():
            results = _forward(saved, weight, lengths, *settings)
        saved = autograd.for_backward(saved, results, settings)
    gradients: Sequence[Tensor] = _backward(
        saved, weight, output, lengths, incoming, wanted, *settings
    )
    return gradients


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
    settings, (wanted, wants_weight, *_) = ctx.settings, ctx.needs_input_grad
    arriving = autograd.without_kept(incoming, settings)
    unpacked = saved_tensors(ctx)

    def run(given: Sequence[Tensor | None]) -> Any:
        return autograd.differentiate(ctx, unpacked, _call_backward, given, wanted, wants_weight)

    gradients = for_each_member(run, arriving) if is_batched(arriving) else run(arriving)
    # torch takes an empty list for a list of tensors, and then wants one back.
    return *gradients, None, *([] if value == [] else None for value in settings)


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative)
