"""A recurrent call as opaque torch.library ops, for torch.compile and torch.export.

Exported programs store calls to these ops, so their schemas may only gain arguments with defaults.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.backends.selection import Preference
from snncore.program.fields import Results
from snncore.program.program import Program
from snncore.runtime.autograd import (
    rederived_text,
    refuse_second_derivative,
    save_tensors,
    saved_tensors,
)
from snncore.runtime.batched import for_each_member, is_batched
from snncore.runtime.call import Options, TracedStep, Values
from snncore.runtime.checks import check_input
from snncore.runtime.dispatch import run_once
from snncore.runtime.feedback import check_formats, check_weight, feedback_taps
from snncore.runtime.feedback_kernel import Gradients, with_summed_inputs
from snncore.runtime.launch_spec import Variant, unsummed_gradients
from snncore.runtime.op_call import misfit, op_operands, op_program, refuse_tangents
from snncore.runtime.ops import empty_results
from snncore.runtime.passes import run_backward
from snncore.runtime.sample_layout import SampleLayout
from snncore.runtime.snapshots import constants_of

_SETTINGS = (
    "str text, str kinds, float[] numbers, int[] into, str? backend, bool batch_first, "
    "bool final_state, bool training, bool has_taps=False"
)


class _Settings(NamedTuple):
    """The arguments of both ops that are no tensors. `op_call.py` explains the first three.

    The last state is the last output. If that is a number, it is 0.
    """

    text: str
    kinds: str
    numbers: Sequence[float]
    into: Sequence[int]
    backend: str | None
    batch_first: bool  # Tensors still have time first, but new ones lie batch first in memory.
    final_state: bool
    training: bool
    has_taps: bool = False

    @property
    def program(self) -> Program:
        return op_program(self.text).with_feedback(tuple(self.into), self.has_taps)

    @property
    def options(self) -> Options:
        options = Options(self.final_state, self.backend, self.batch_first, inside_op=True)
        into = tuple(self.into)
        return options._replace(training=self.training, into=into, has_taps=self.has_taps)

    @property
    def kept(self) -> slice:
        """Where forward's results have what only backward needs."""
        first = 1 + len(self.program.step.traces)
        return slice(first, first + len(self.program.kept) * self.training)

    @property
    def tensor_names(self) -> list[str]:
        """The variables of the call's tensors, with the weight last."""
        step = self.program.step
        others = zip((*step.initial_states, *step.params[:-1]), self.kinds, strict=True)
        return [*step.inputs, *(name for name, kind in others if kind == "t"), step.params[-1]]

    def operands(self, tensors: Sequence[Tensor], weight: Tensor, lengths: Tensor | None) -> Values:
        given = ([*tensors, weight], f"{self.kinds}t", self.numbers, lengths)
        return op_operands(self.program.step, *given)


def _as_returned(results: Results[Tensor]) -> list[Tensor]:
    return [results.output, *results.traces, *results.checkpoints, *results.states]


@torch.library.custom_op(
    "snncore::recurrent_forward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, Tensor weight, Tensor? lengths, {_SETTINGS}) -> Tensor[]",
)
def _forward(
    tensors: Sequence[Tensor], weight: Tensor, lengths: Tensor | None, *given: Any
) -> list[Tensor]:
    """The output, the traces, `Program.kept` if `training`, and any final states."""
    refuse_tangents()
    settings = _Settings(*given)
    # The call may come from a file, so nothing is taken on trust.
    neuron, into, x = op_program(settings.text), settings.into, tensors[0]
    if not into or len(set(into).intersection(range(neuron.step.input_count))) != len(into):
        raise misfit()
    check_input(x)
    check_weight(weight, x, len(into), batch_first=False)
    check_formats(neuron.step.formats, x, weight)
    if arithmetic_dtype(weight.dtype) != arithmetic_dtype(x.dtype):
        raise TypeError(f"x is {x.dtype}, and the model was exported for {weight.dtype}")
    step = TracedStep(neuron.text, neuron, settings.program.step.operands, neuron.step.trace_names)
    operands = settings.operands(tensors, weight, lengths)
    if settings.has_taps:
        taps: Any = operands.params[-2]
        is_silent = not isinstance(operands.states[-1], Tensor)
        if (
            not is_silent
            or (like := feedback_taps(taps, x, False)).dtype != taps.dtype
            or like.shape != taps.shape
        ):
            raise misfit()
    return _as_returned(run_once(step, operands, settings.options))


@_forward.register_fake
def _fake_forward(
    tensors: Sequence[Tensor], weight: Tensor, lengths: Tensor | None, *given: Any
) -> list[Tensor]:
    settings = _Settings(*given)
    return _as_returned(empty_results(settings.program, tensors[0], settings.options))


@torch.library.custom_op(
    "snncore::recurrent_backward",
    mutates_args=(),
    schema="(Tensor[] saved, Tensor weight, Tensor output, Tensor? lengths, Tensor?[] incoming, "
    f"bool[] wanted, {_SETTINGS}) -> Tensor[]",
)
def _backward(*given: Any) -> list[Tensor]:
    """`unsummed_gradients`. Those of the states and parameters are one `[count, batch, size]`.

    `saved` is from `with_summed_inputs`, and `wanted` has a flag for each of the call's tensors.
    """
    (saved, weight, output, lengths, incoming, wanted), settings = given[:6], _Settings(*given[6:])
    program, preference = settings.program, Preference.resolve(settings.backend)
    variant = Variant(program, preference, output.dtype, batch_first=settings.batch_first)
    operands = settings.operands(saved[: len(wanted)], weight, lengths)
    names = tuple(itertools.compress(settings.tensor_names, wanted))
    written = run_backward(variant, operands, [*saved[len(wanted) :], output], incoming, names)
    _, others = unsummed_gradients(program.step, output.dtype, weight, names)
    if not others:
        return [*written, _new_stack(output, 0)]
    return [*written[:-1], written[-1].view(len(others), *output.shape[1:]).contiguous()]


@_backward.register_fake
def _fake_backward(*given: Any) -> list[Tensor]:
    (_, weight, output, _, _, wanted), settings = given[:6], _Settings(*given[6:])
    names = tuple(itertools.compress(settings.tensor_names, wanted))
    inputs, others = unsummed_gradients(settings.program.step, output.dtype, weight, names)
    geometry = SampleLayout(output, settings.batch_first).series_geometry(output.shape[0])
    series = [output.new_empty_strided(*geometry, dtype=dtype) for dtype in inputs.values()]
    return [*series, _new_stack(output, len(others))]


def _new_stack(output: Tensor, count: int) -> Tensor:
    return output.new_empty((count, *output.shape[1:]), dtype=arithmetic_dtype(output.dtype))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    (tensors, weight, lengths), settings = inputs[:3], _Settings(*inputs[3:])
    ctx.settings, ctx.forms = settings, [(each.shape, each.dtype) for each in (*tensors, weight)]
    constants, kept = constants_of(settings.operands(tensors, weight, None)), output[settings.kept]
    tensors, _ = constants._replace(params=constants.params[:-1]).replaced(tensors)
    saved = with_summed_inputs(tensors, settings.into, kept)
    save_tensors(ctx, weight, output[0], lengths, *saved, is_exported=not settings.training)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
    (wanted, wants_weight, *_), (weight, output, lengths, *saved) = (
        ctx.needs_input_grad,
        saved_tensors(ctx),
    )
    settings = ctx.settings._replace(text=rederived_text(ctx, ctx.settings.text), training=True)
    arriving = [*incoming[: ctx.settings.kept.start], *incoming[ctx.settings.kept.stop :]]
    last = settings.operands(saved[: len(wanted)], weight, None).states[-1]
    if not ctx.settings.training:  # It was exported for inference, and is now being trained.
        with torch.no_grad():
            kept = _forward(saved, weight, lengths, *settings)[settings.kept]
        saved = with_summed_inputs(saved, settings.into, kept)
    names = settings.tensor_names
    forms = itertools.compress(zip(names, ctx.forms, strict=True), [*wanted, wants_weight])
    finish = Gradients(
        settings.program.step, dict(forms), output.dtype, weight, run_once, settings.backend
    )
    taps = saved[len(wanted) - 1] if settings.has_taps else None

    def run(given: Sequence[Tensor | None]) -> Any:
        written = _backward(saved, weight, output, lengths, given, wanted, *settings)
        return tuple(map(finish(written, weight, output, last, taps).get, names))

    *gradients, dweight = for_each_member(run, arriving) if is_batched(arriving) else run(arriving)
    # torch takes an empty list for a list of tensors, and then wants one back.
    others: Any = [[] if value == [] else None for value in settings]
    # The dispatcher drops an argument that has its default.
    return (gradients, dweight, None, *others)[: len(ctx.needs_input_grad)]


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative)
