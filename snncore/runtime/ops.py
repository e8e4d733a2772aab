"""The two passes as opaque torch.library ops, for torch.compile and torch.export.

Exported programs store calls to these ops, so their schemas may only gain arguments with defaults.
`tensors`, `kinds` and `numbers` are as in `Call`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.backends.formats import Dtypes, carries_gradient, kept_dtype
from snncore.backends.layout import Layout
from snncore.backends.selection import Preference
from snncore.program.program import Program
from snncore.runtime.autograd import refuse_second_derivative, saved_tensors
from snncore.runtime.checks import check_input, check_operand
from snncore.runtime.launch_spec import Call, checkpoint_count
from snncore.runtime.passes import backward_pass, run_forward


def new_series(x: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty_strided(*Layout(x).series_geometry(steps), dtype=dtype)


def new_checkpoints(program: Program, x: Tensor) -> list[Tensor]:
    count = checkpoint_count(x.shape[0])
    return [new_series(x, count, arithmetic_dtype(x.dtype)) for _ in program.step.states]


def new_copies(program: Program, x: Tensor) -> list[Tensor]:
    """What backward gets in place of `x`, or nothing."""
    dtype = kept_dtype(program.step.formats, x)
    return [new_series(x, x.shape[0], dtype)] if dtype else []


def _call(
    text: str, backend: str | None, kinds: str, numbers: Sequence[float], dtype: torch.dtype
) -> Call:
    return Call(
        Program.load(text), Preference.resolve(backend), kinds, [*map(float, numbers)], dtype
    )


@torch.library.custom_op("snncore::scan_forward", mutates_args=())
def _forward(
    text: str,
    tensors: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    backend: str | None,
    final_state: bool,
    training: bool,
) -> list[Tensor]:
    """The results. If `training`, a checkpoint for each state follows, then any copy of `x`."""
    # A loaded program reaches the kernels through here alone, with whatever input it is given.
    x, *operands = tensors
    check_input(x)
    call = _call(text, backend, kinds, numbers, x.dtype)
    expected = "n" * len(numbers) + "t" * len(operands)
    if "".join(sorted(kinds)) != expected or len(kinds) != len(call.program.step.operands):
        raise ValueError("the op's call does not fit its program text. Export the model again.")
    for name, operand in zip(call.names("t"), operands, strict=True):
        check_operand(name, operand, x)
    results, checkpoints, kept = run_forward(
        call, tensors, final_state=final_state, training=training
    )
    # Empty ones for a short input, since the number of outputs must not depend on T.
    saved = [*(checkpoints or new_checkpoints(call.program, x)), *kept] if training else []
    return [*results, *saved]


@_forward.register_fake
def _fake_forward(
    text: str,
    tensors: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    backend: str | None,
    final_state: bool,
    training: bool,
) -> list[Tensor]:
    program, x = Program.load(text), tensors[0]
    dtypes = Dtypes.of(program.step.formats, x.dtype)
    stored = [dtypes.spikes] + [dtypes.traces] * len(program.step.traces)
    results = [new_series(x, x.shape[0], dtype) for dtype in stored]
    for _ in program.step.states if final_state else ():
        results.append(x.new_empty_strided(*Layout(x).step_geometry(), dtype=dtypes.arithmetic))
    return results + (new_checkpoints(program, x) + new_copies(program, x) if training else [])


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
) -> list[Tensor]:
    """The wanted gradients alone. `input_dtype` is given if `saved` starts with a copy of `x`."""
    call = _call(text, backend, kinds, numbers, input_dtype or saved[0].dtype)
    tensors, checkpoints = saved[: len(wanted)], saved[len(wanted) :]
    if not checkpoint_count(tensors[0].shape[0]):
        checkpoints = []
    elif not checkpoints and call.program.step.states:
        # It was exported for inference, and is now being trained.
        _, checkpoints, _ = run_forward(call, tensors, final_state=False, training=True)
    saved = [*tensors, *checkpoints]
    dx, *others = backward_pass(call, saved, incoming, wanted)((*saved, *incoming), call.numbers)
    return ([] if dx is None else [dx]) + [_apart(g) for g in others if g is not None]


def _apart(gradient: Tensor) -> Tensor:
    """An op's results may not share memory."""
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
) -> list[Tensor]:
    return [
        tensor.new_empty(tensor.shape)
        if index
        else new_series(tensor, tensor.shape[0], input_dtype or tensor.dtype)
        for index, tensor in enumerate(saved[: len(wanted)])
        if wanted[index]
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    text, (x, *operands), ctx.kinds, ctx.numbers, ctx.backend, _, training = inputs
    ctx.program, ctx.input_dtype = Program.load(text), None
    if training and kept_dtype(ctx.program.step.formats, x):
        ctx.input_dtype, (*output, x) = x.dtype, output
    ctx.result_count = len(output) - (len(ctx.program.step.states) if training else 0)
    results, checkpoints = output[: ctx.result_count], output[ctx.result_count :]
    ctx.save_for_backward(x, *operands, *checkpoints)
    inert = [result for result in results if not carries_gradient(result.dtype)]
    ctx.mark_non_differentiable(*inert, *checkpoints)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
    wanted = ctx.needs_input_grad[1]
    arguments = (ctx.kinds, ctx.numbers, ctx.backend, incoming[: ctx.result_count], wanted)
    computed = iter(_backward(ctx.program.text, saved_tensors(ctx), *arguments, ctx.input_dtype))
    gradients = [next(computed) if is_wanted else None for is_wanted in wanted]
    # torch takes an empty list for a list of tensors, and then wants one back.
    return None, gradients, None, None if ctx.numbers else [], None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative)

scan_forward = torch.ops.snncore.scan_forward.default
