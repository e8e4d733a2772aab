"""The two passes of a recurrent call, and the one autograd node that joins them.

An eager call and the ops in `ops.py` share all of this.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends.selection import Preference
from snncore.memory import origin
from snncore.program.program import Program
from snncore.program.recurrent import RecurrentProgram
from snncore.runtime.autograd import last_derivative, rederived_text, save_tensors, saved_tensors
from snncore.runtime.call import Values
from snncore.runtime.lengths import with_kernel_lengths
from snncore.runtime.op_call import op_operands
from snncore.runtime.recurrent import passes
from snncore.runtime.recurrent.paths import launch
from snncore.runtime.snapshots import constants_of


class Settings(NamedTuple):
    """The arguments of both ops that are no tensors. `op_call.py` explains the first three.

    The last state is the feedback. If that is a number, it is 0.
    """

    text: str
    kinds: str
    numbers: Sequence[float]
    into: Sequence[int]
    backend: str | None
    batch_first: bool  # Tensors still have time first, but new ones lie batch first in memory.
    final_state: bool
    training: bool

    def program(self, lengths: Tensor | None) -> RecurrentProgram:
        program = Program.load(self.text).with_lengths(lengths is not None)
        return RecurrentProgram.of(program, tuple(self.into))

    def operands(self, tensors: Sequence[Tensor], lengths: Tensor | None) -> Values:
        return op_operands(self.program(None).step, tensors, self.kinds, self.numbers, lengths)

    def wanted_names(self, wanted: Sequence[bool]) -> list[str]:
        """`wanted` has a flag for each operand that is a tensor."""
        step = self.program(None).step
        others = zip((*step.initial_states, *step.params), self.kinds, strict=True)
        names = [*step.inputs, *(name for name, kind in others if kind == "t")]
        return list(itertools.compress(names, wanted))


def run_forward(
    tensors: Sequence[Tensor], weight: Tensor, lengths: Tensor | None, settings: Settings
) -> list[Tensor]:
    """The output, the traces, what backward needs if `training`, and any final states."""
    program, x = settings.program(lengths), tensors[0]
    operands = with_kernel_lengths(settings.operands(tensors, lengths))
    flags = (settings.batch_first, settings.final_state, settings.training)
    results = passes.empty_results(program, x, *flags)
    work = passes.forward_pass(program, operands, weight, results, x.device)
    launch(program, Preference.resolve(settings.backend), x.dtype, work)
    return results.flat()


def run_backward(
    saved: Sequence[Tensor],
    weight: Tensor,
    output: Tensor,
    lengths: Tensor | None,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
    settings: Settings,
) -> list[Tensor]:
    """`Gradients`, flat. `saved` has the operands, with summed inputs, and then the kept states."""
    program, names = settings.program(lengths), settings.wanted_names(wanted)
    operands = with_kernel_lengths(settings.operands(saved[: len(wanted)], lengths))
    gradients = passes.empty_gradients(program, output, weight, settings.batch_first, names)
    given = (saved[len(wanted) :], weight, output, incoming, names, gradients, output.device)
    work = passes.backward_pass(program, operands, *given)
    launch(program, Preference.resolve(settings.backend), output.dtype, work)
    return [*gradients.inputs, gradients.others]


def kept_range(settings: Settings) -> slice:
    """Where forward's results have what only backward needs."""
    program = settings.program(None)
    return slice(1 + len(program.step.traces), 1 + len(program.trace_names(settings.training)))


def without_kept(results: Sequence[Any], settings: Settings) -> list[Any]:
    kept = kept_range(settings)
    return [*results[: kept.start], *results[kept.stop :]]


def for_backward(
    tensors: Sequence[Tensor], results: Sequence[Tensor], settings: Settings
) -> list[Tensor]:
    """The argument `saved` of `run_backward`."""
    kept = list(results[kept_range(settings)])
    summed = dict(zip(settings.into, kept, strict=False))
    return [summed.get(place, each) for place, each in enumerate(tensors)] + kept[len(summed) :]


def save(
    ctx: Any,
    tensors: Sequence[Tensor],
    weight: Tensor,
    lengths: Tensor | None,
    results: Sequence[Tensor],
    settings: Settings,
) -> None:
    ctx.settings, ctx.formats = settings, [(tensor.shape, tensor.dtype) for tensor in tensors]
    tensors, _ = constants_of(settings.operands(tensors, None)).replaced(tensors)
    kept = for_backward(tensors, results, settings)
    save_tensors(ctx, weight, results[0], lengths, *kept, is_exported=not settings.training)
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any,
    unpacked: Sequence[Any],
    backward: Callable[..., Sequence[Tensor]],
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
    wants_weight: bool,
) -> tuple[list[Tensor | None], Tensor | None]:
    """The gradients of the operands, and that of the weight.

    `unpacked` has the node's saved tensors, and `backward` is as `run_backward`.
    """
    settings: Settings = ctx.settings._replace(text=rederived_text(ctx, ctx.settings.text))
    weight, output, lengths, *saved = unpacked
    *series, others = backward(saved, weight, output, lengths, incoming, wanted, settings)
    program, names = settings.program(None), settings.wanted_names(wanted)
    step, formats = program.step, list(itertools.compress(ctx.formats, wanted))
    by_name = dict(zip(passes.differentiated_inputs(program, names), series, strict=True))
    currents = [by_name[step.inputs[place]].to(weight.dtype) for place in program.into]

    found = [by_name[name] for name in names if name in by_name]
    if step.initial_states[-1] in names:
        first = torch.cat([current[0] for current in currents], 1) @ weight
        others[names.index(step.initial_states[-1]) - len(found)].add_(first)
    found += _summed(others, [shape for shape, _ in formats[len(found) :]])
    pairs = zip(found, formats, strict=True)
    shaped = (gradient.sum_to_size(shape).to(dtype) for gradient, (shape, dtype) in pairs)
    gradients = [next(shaped) if is_wanted else None for is_wanted in wanted]
    if not wants_weight:
        return gradients, None
    feedback = settings.operands(saved[: len(wanted)], None).states[-1]
    sent = output.to(weight.dtype)
    parts = [_weight_gradient(current, sent, feedback) for current in currents]
    return gradients, torch.cat(parts) if len(parts) > 1 else parts[0]


def _summed(stack: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Sums each entry to its shape, with one sum for neighbours that have the same."""
    sums: list[Tensor] = []
    for shape, same in itertools.groupby(shapes):
        count = len(list(same))
        total = stack[len(sums) : len(sums) + count].sum_to_size(count, *(1, 1, *shape)[-2:])
        # Unlike unbind, this gives each part a version of its own.
        sums += [part.view(shape) for part in total.unsafe_split(1)]
    return sums


def _weight_gradient(current: Tensor, sent: Tensor, feedback: Tensor | float) -> Tensor:
    """One product over all steps and samples. `current` has the gradient of a recurrent current."""
    total = current[1:].flatten(0, 1).t() @ sent[:-1].flatten(0, 1)
    if isinstance(feedback, Tensor):
        return total.addmm(current[0].t(), feedback.to(sent.dtype).expand(sent.shape[1:]))
    return total


class Scan(torch.autograd.Function):
    """An eager call. Its inputs are those of `run_forward`, with the tensors last."""

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, marks: bool, lengths: Any, weight: Tensor, *tensors: Tensor
    ) -> Any:
        results = run_forward(tensors, weight, lengths, settings)
        if marks:  # Before the output is saved, so that `packed_spikes` can pack it.
            origin.mark(results[0])
        save(ctx, tensors, weight, lengths, results, settings)
        return tuple(without_kept(results, settings))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        (wants_weight, *wanted), unpacked = ctx.needs_input_grad[3:], saved_tensors(ctx)

        def run(given: Sequence[Any], _: object) -> Any:
            arguments = (unpacked, run_backward, given[: len(incoming)], wanted, wants_weight)
            gradients, dweight = differentiate(ctx, *arguments)
            return dweight, *gradients

        # The saved output leads to every input, so a second derivative by any of them raises.
        return None, None, None, *last_derivative(run, [*incoming, *unpacked])
