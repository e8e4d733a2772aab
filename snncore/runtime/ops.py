"""The two passes as opaque torch.library ops, for torch.compile and torch.export.

Exported programs store calls to these ops, so their schemas may only gain arguments with defaults.
`op_call.py` says what the arguments mean.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.backends.formats import Dtypes, carries_gradient, kept_dtype
from snncore.backends.layout import Layout
from snncore.backends.selection import Preference
from snncore.program.fields import Results
from snncore.program.program import Program
from snncore.runtime.autograd import (
    last_derivative,
    rederived_text,
    refuse_second_derivative,
    save_tensors,
    saved_tensors,
)
from snncore.runtime.call import Options, TracedStep, Values
from snncore.runtime.dispatch import run_once
from snncore.runtime.launch_spec import Variant, checkpoint_count, layout_of
from snncore.runtime.op_call import op_operands, op_program, refuse_tangents
from snncore.runtime.passes import run_backward, tensor_names
from snncore.runtime.snapshots import constants_of


def empty_results(program: Program, x: Tensor, options: Options) -> Results[Tensor]:
    """Tensors like those of an op's forward pass. The sizes may be symbolic."""
    step, steps = program.step, x.shape[0]
    layout, dtypes = layout_of(step, x, options.batch_first), Dtypes.of(step.formats, x.dtype)

    def new_series(length: int, dtype: torch.dtype) -> Tensor:
        return x.new_empty_strided(*layout.series_geometry(length), dtype=dtype)

    results = Results(
        new_series(steps, dtypes.spikes),
        [new_series(steps, dtypes.traces) for _ in step.traces],
        [
            x.new_empty_strided(*layout.step_geometry(), dtype=dtypes.arithmetic)
            for _ in (step.states if options.final_state else ())
        ],
    )
    if not options.training:
        return results
    saved = program.kept if step.into else step.checkpointed
    length = steps if step.into else checkpoint_count(steps)
    return results._replace(
        input_copy=new_series(steps, kept) if (kept := kept_dtype(step.formats, x)) else None,
        checkpoints=[new_series(length, dtypes.arithmetic) for _ in saved],
    )


def _new_series(x: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty_strided(*Layout(x).series_geometry(steps), dtype=dtype)


def _as_returned(results: Results[Tensor]) -> list[Tensor]:
    copies = [] if results.input_copy is None else [results.input_copy]
    return [results.output, *results.traces, *results.states, *results.checkpoints, *copies]


def _from_returned(
    program: Program, returned: Sequence[Any], final_state: bool, training: bool
) -> Results[Any]:
    step, rest = program.step, iter(returned)
    output, traces = next(rest), [next(rest) for _ in step.traces]
    states = [next(rest) for _ in step.states] if final_state else []
    checkpoints = [next(rest) for _ in step.checkpointed] if training else []
    return Results(output, traces, states, next(rest, None), checkpoints=checkpoints)


def _run(
    program: Program, operands: Values, backend: str | None, final_state: bool, training: bool
) -> Results[Tensor]:
    step = TracedStep(program.text, program, program.step.operands, program.step.trace_names)
    options = Options(final_state, backend, inside_op=True, training=training)
    return run_once(step, operands, options)


@torch.library.custom_op("snncore::scan_forward", mutates_args=())
def _forward(
    text: str,
    tensors: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    backend: str | None,
    final_state: bool,
    training: bool,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    """The output, traces and final states. If `training`, the checkpoints and any copy follow."""
    refuse_tangents()
    program = op_program(text)
    operands = op_operands(program.step, tensors, kinds, numbers, lengths)
    results = _run(program, operands, backend, final_state, training)
    if training and not results.checkpoints:  # The number of outputs must not depend on T.
        real = arithmetic_dtype(tensors[0].dtype)
        empty = [_new_series(tensors[0], 0, real) for _ in program.step.checkpointed]
        results = results._replace(checkpoints=empty)
    return _as_returned(results)


@_forward.register_fake
def _fake_forward(
    text: str,
    tensors: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    backend: str | None,
    final_state: bool,
    training: bool,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    options = Options(final_state, training=training)
    return _as_returned(empty_results(op_program(text), tensors[0], options))


@torch.library.custom_op("snncore::scan_backward", mutates_args=())
def _backward(
    text: str,
    saved: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    backend: str | None,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
    input_dtype: torch.dtype | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    """The wanted gradients alone. `saved` has forward's tensors, and then any checkpoints.

    `input_dtype` is given if the first of them is a narrower copy of the input.
    """
    program, x = op_program(text), saved[0]
    operands = op_operands(program.step, saved[: len(wanted)], kinds, numbers, lengths)
    checkpoints = saved[len(wanted) :] if checkpoint_count(len(x)) else []
    if checkpoint_count(len(x)) and not checkpoints and program.step.checkpointed:
        # It was exported for inference, and is now being trained.
        checkpoints = _run(program, operands, backend, False, True).checkpoints
    variant = Variant(program, Preference.resolve(backend), input_dtype or x.dtype)
    names = tensor_names(variant, operands._replace(lengths=None))
    wanted_names = tuple(itertools.compress(names, wanted))
    gradients = [*run_backward(variant, operands, checkpoints, incoming, wanted_names)]
    if lengths is not None:
        del gradients[program.step.input_count]
    return [
        gradient if _is_series(program, name, gradient, x) else _apart(gradient)
        for name, gradient in zip(names, gradients, strict=True)
        if name in wanted_names
    ]


def _is_series(program: Program, name: str, tensor: Tensor, x: Tensor) -> bool:
    """Whether that operand's gradient is laid out as the output is. Any other is contiguous."""
    return name in program.step.inputs and tensor.shape == x.shape


def _apart(gradient: Tensor) -> Tensor:
    """Gives the gradient memory of its own, since an op's results may not share any."""
    if gradient.untyped_storage().nbytes() == gradient.nbytes:
        return gradient.contiguous()
    return gradient.clone(memory_format=torch.contiguous_format)


@_backward.register_fake
def _fake_backward(
    text: str,
    saved: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    backend: str | None,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
    input_dtype: torch.dtype | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    program, x = Program.load(text), saved[0]
    dtypes = [input_dtype or x.dtype, *(tensor.dtype for tensor in saved[1:])]
    names = itertools.chain(program.step.inputs, itertools.repeat(""))
    return [
        _new_series(x, x.shape[0], dtype)
        if _is_series(program, name, tensor, x)
        else tensor.new_empty(tensor.shape)
        for name, tensor, dtype in itertools.compress(
            zip(names, saved, dtypes, strict=False), wanted
        )
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.text, tensors, ctx.kinds, ctx.numbers, ctx.backend, *settings, lengths = inputs
    program = Program.load(ctx.text)
    operands = op_operands(program.step, tensors, ctx.kinds, ctx.numbers, None)
    (x, *others), ctx.originals = constants_of(operands).replaced(tensors)
    results = _from_returned(program, output, *settings)
    ctx.input_dtype = None if results.input_copy is None else x.dtype
    kept = x if results.input_copy is None else results.input_copy
    save_tensors(ctx, lengths, kept, *others, *results.checkpoints, is_exported=not settings[1])
    visible = [results.output, *results.traces, *results.states]
    inert = [result for result in visible if not carries_gradient(result.dtype)]
    ctx.mark_non_differentiable(*inert, *results.checkpoints)
    ctx.visible_count = len(visible)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
    _, wanted, _, _, *settings = ctx.needs_input_grad  # The dispatcher drops a `lengths` of None.
    lengths, *saved = saved_tensors(ctx)
    text, incoming = rederived_text(ctx, ctx.text), incoming[: ctx.visible_count]

    def run(given: Sequence[Any], _: object) -> tuple[Tensor, ...]:
        arguments = (ctx.kinds, ctx.numbers, ctx.backend, given[: len(incoming)], wanted)
        return tuple(_backward(text, saved, *arguments, ctx.input_dtype, lengths))

    computed = iter(last_derivative(run, [*incoming, *saved, *ctx.originals]))
    gradients = [next(computed) if is_wanted else None for is_wanted in wanted]
    # torch takes an empty list for a list of tensors, and then wants one back.
    return None, gradients, None, None if ctx.numbers else [], *(None for _ in settings)


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative)
