"""Runs a traced module on the recurrent kernels, which add `output[t - 1] @ weight.T` to `x[t]`."""

import functools

from torch import Tensor
from torch.compiler import is_compiling

from snncore._torch import constant_under_compile
from snncore.backends.selection import Choice
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.operands import on_device_of
from snncore.compat.methods.running import Run, call_of, run_padded, run_with
from snncore.nn.layer import explain_loop
from snncore.program.fields import Operands, Results
from snncore.program.program import Program
from snncore.program.shortcuts import with_factor
from snncore.runtime.call import Call, Options, TracedStep, Values
from snncore.runtime.checks import check_input
from snncore.runtime.copies import own_copy
from snncore.runtime.dispatch import run_once
from snncore.runtime.explanation import RecurrentChoice, explain_call
from snncore.runtime.feedback import Feedback, product_dtype, product_weight, with_feedback
from snncore.runtime.values import Value

_NOT_A_BATCH = "the recurrent kernels take an input of the shape [T, batch, size]."


def run(module: TracedModule, x: Tensor, weight: Tensor, last: Value) -> Results[Tensor] | None:
    """Runs `x` with feedback, or returns None if the caller must loop in Python.

    `last` is the output before `x`. The last of the final states is the output to go on from.
    """
    return _run_module(module, x, (), functools.partial(_run, weight, last))


def run_graded(
    module: TracedModule,
    x: Tensor,
    weight: Tensor,
    factor: Tensor,
    record: tuple[str, ...],
    lengths: Tensor | None,
) -> Results[Tensor] | None:
    """Runs `x` with feedback and no earlier output, with the step's spikes scaled by `factor`."""
    return _run_module(module, x, record, functools.partial(_run_scaled, factor, weight), lengths)


def _run_module(
    module: TracedModule,
    x: Tensor,
    record: tuple[str, ...],
    run: Run,
    lengths: Tensor | None = None,
) -> Results[Tensor] | None:
    if x.dim() != 3:
        module._warn_of_loop(_NOT_A_BATCH)
        return None
    if lengths is None:
        results = run_with(module, x, record, None, run)
    else:
        results = run_padded(module, x, record, lengths, run)
    if results and module._keeps_a_copy and not is_compiling():
        return results._replace(output=own_copy(results.output))
    return results


def _run(
    weight: Tensor, last: Value, step: TracedStep, operands: Values, options: Options
) -> Results[Tensor]:
    return run_once(*_with_weight(Call(step, operands, options), weight, last))


def _with_weight(call: Call, weight: Tensor, last: Value) -> Call:
    check_input(x := call.operands.inputs[0])
    return with_feedback(call, Feedback(product_weight(weight, x, 1, False), (0,)), last)


def _run_scaled(
    factor: Tensor, weight: Tensor, step: TracedStep, operands: Values, options: Options
) -> Results[Tensor]:
    """Runs a step whose spikes are scaled by `factor`.

    A 16-bit product takes the scaled spikes. A wider one takes bits much faster, so its weight gets
    the factor, and the scaled spikes are one more trace.
    """
    (x,), lengths, starts, params = operands
    factor, is_wide = on_device_of(x, factor), product_dtype(x, weight).itemsize > 2
    text = _text_with_factor(step.text, is_wide)
    names = Operands(step.names.inputs, None, step.names.states, (*step.names.params, "factor"))
    record = (*step.record, "scaled") if is_wide else step.record
    step = step.changed(text, step.program and Program.load(text), names, record)
    operands = Operands((x,), lengths, starts, [*params, factor])
    if not is_wide:
        return _run(weight, 0.0, step, operands, options)
    results = _run(weight * factor, 0.0, step, operands, options)
    *traces, scaled = results.traces
    return Results(scaled.to(x.dtype), traces, results.states)


@constant_under_compile
def _text_with_factor(text: str, as_trace: bool) -> str:
    return Program.load(text).derived(with_factor, as_trace=as_trace).text


def explain(module: TracedModule, x: Tensor, weight: Tensor, choice: Choice) -> RecurrentChoice:
    """Explains a module that can be traced. `choice` is what it gets with no feedback."""
    if x.dim() != 3:
        return RecurrentChoice(*explain_loop(_NOT_A_BATCH), "loop", _NOT_A_BATCH)
    call = call_of(module, module._current_trace(), x, (), None)
    call = call._replace(operands=call.operands._replace(states=[0.0] * len(call.operands.states)))
    return explain_call(choice, _with_weight(call, weight, 0.0))
