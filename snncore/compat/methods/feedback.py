"""Runs a traced module on the recurrent kernels, which add `output[t - 1] @ weight.T` to `x[t]`."""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_compiling

from snncore._torch import constant_under_compile
from snncore.backends.selection import Choice
from snncore.compat.methods.assumptions import lookup
from snncore.compat.methods.compiled import run_compiled
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.operands import (
    assign_states,
    on_device_of,
    starts_of,
    widening_parameter,
)
from snncore.compat.methods.running import usable_trace
from snncore.compat.methods.trace import Trace
from snncore.nn.layer import explain_loop
from snncore.program.fields import Operands, Results
from snncore.program.program import Program
from snncore.program.shortcuts import with_factor
from snncore.program.text import dump
from snncore.runtime.call import Call, Options, TracedStep, Values
from snncore.runtime.copies import own_copy
from snncore.runtime.recurrent.dispatch import checked, product_dtype, run_recurrent
from snncore.runtime.recurrent.explanation import RecurrentChoice, explain_call
from snncore.runtime.values import Value

_INTO = (0,)
_NOT_A_BATCH = "the recurrent kernels take an input of the shape [T, batch, size]."


def run(module: TracedModule, x: Tensor, weight: Tensor, last: Value) -> Results[Tensor] | None:
    """As `run_fused`. `last` is the output before `x`, and the last of the states is the next."""
    return _run_module(module, x, (), functools.partial(_run, weight, last))


def run_graded(
    module: TracedModule, x: Tensor, weight: Tensor, factor: Tensor, record: tuple[str, ...]
) -> Results[Tensor] | None:
    """As `run` with no last output, for spikes that are the step's times `factor`."""
    return _run_module(module, x, record, functools.partial(_run_scaled, factor, weight))


def _run_module(
    module: TracedModule, x: Tensor, record: tuple[str, ...], run: Callable[..., Results[Tensor]]
) -> Results[Tensor] | None:
    if x.dim() != 3:
        module._warn_of_loop(_NOT_A_BATCH)
        return None
    if is_compiling():
        return run_compiled(module, x, record, run)
    if (trace := usable_trace(module)) is None:
        return None
    call = _call(module, trace, x, record)
    if reason := widening_parameter(call):
        module._warn_of_loop(reason)
        return None
    results = run(*call[:3])
    finals = dict(zip(trace.states, results.states[:-1], strict=True))
    assign_states(module, finals, trace.detached)
    return results._replace(output=own_copy(results.output)) if module._keeps_a_copy else results


def _call(module: TracedModule, trace: Trace, x: Tensor, record: tuple[str, ...]) -> Call:
    step, numbers = trace.program(x.device.type, record)
    tensors = [on_device_of(x, lookup(module, path)) for path in trace.params]
    params: list[Value] = [*tensors, *numbers]
    starts = starts_of(module, trace.states, trace.read_states, x)
    return Call(step, Operands((x,), None, starts, params), Options(final_state=True))


def _run(
    weight: Tensor, last: Value, step: TracedStep, operands: Values, options: Options
) -> Results[Tensor]:
    return run_recurrent(*checked(Call(step, operands, options), weight, _INTO, last), _INTO)


def _run_scaled(
    factor: Tensor, weight: Tensor, step: TracedStep, operands: Values, options: Options
) -> Results[Tensor]:
    """A 16-bit product takes the scaled spikes.

    A wider one takes bits much faster. So its weight gets the factor, and the scaled spikes are
    one more trace.
    """
    (x,), _, starts, params = operands
    factor, is_wide = on_device_of(x, factor), product_dtype(x, weight).itemsize > 2
    text = _text_with_factor(step.text, is_wide)
    names = Operands(step.names.inputs, None, step.names.states, (*step.names.params, "factor"))
    record = (*step.record, "scaled") if is_wide else step.record
    step = step.changed(text, step.program and Program.load(text), names, record)
    operands = Operands((x,), None, starts, [*params, factor])
    if not is_wide:
        return _run(weight, 0.0, step, operands, options)
    _, (*traces, scaled), states = _run(weight * factor, 0.0, step, operands, options)[:3]
    return Results(scaled.to(x.dtype), traces, states)


@constant_under_compile
def _text_with_factor(text: str, as_trace: bool) -> str:
    """Apart from the cache, since Dynamo would trace the function inside that."""
    return _dump_with_factor(text, as_trace)


@functools.lru_cache(maxsize=64)
def _dump_with_factor(text: str, as_trace: bool) -> str:
    return dump(with_factor(Program.load(text).step, as_trace=as_trace))


def explain(module: TracedModule, x: Tensor, weight: Tensor, choice: Choice) -> RecurrentChoice:
    """For a module that can be traced. `choice` is what it gets with no feedback."""
    if x.dim() != 3:
        return RecurrentChoice(*explain_loop(_NOT_A_BATCH), "loop", _NOT_A_BATCH)
    call = _call(module, module._current_trace(), x, ())
    call = call._replace(operands=call.operands._replace(states=[0.0] * len(call.operands.states)))
    return explain_call(choice, *checked(call, weight, _INTO, 0.0), _INTO)
