"""`run_program`: the one way from a call to its results."""

import functools
from collections.abc import Sequence

from torch import Tensor

from snncore import _torch
from snncore.backends import selection
from snncore.backends.contract import Request
from snncore.backends.formats import effective_formats
from snncore.backends.reference import ReferenceBackend
from snncore.memory import origin
from snncore.program.fields import Operands, Results
from snncore.program.graph import Formats
from snncore.program.program import Program
from snncore.runtime.bound_kernel import BoundKernel, UntrackedKernel
from snncore.runtime.call import Call, Runner, split
from snncore.runtime.call_cache import PLAIN_TYPES, describe, remember
from snncore.runtime.checks import check_inputs, check_states_and_params
from snncore.runtime.emulation import emulated_step
from snncore.runtime.launch_spec import Variant
from snncore.runtime.lengths import with_kernel_lengths
from snncore.runtime.loop import scan_in_python
from snncore.runtime.normalization import NormKernel, NotFused, unfused_reason
from snncore.runtime.op_call import run_op


def run_program(call: Call) -> Results[Tensor]:
    """Checks the call, and runs it in a kernel, as an op, or as a Python loop."""
    program = call.step.program
    if program is None or (described := describe(call)) is None:
        return _run_bound(_bind(call), call)
    key, tensors, numbers = described
    runner: Runner = program.call_cache.get(key) or remember(program, key, _bind(call))
    return runner(call, tensors, numbers)


def _run_bound(runner: Runner, call: Call) -> Results[Tensor]:
    return runner(call, *split(call.operands))


def _bind(call: Call) -> Runner:
    """Checks the call, and chooses how calls like it run."""
    check_inputs(call)
    is_lone_neuron = call.operands.inputs[0].dim() == 1 and not call.options.inside_op
    if call.options.batch_first or is_lone_neuron:
        return functools.partial(_run_rearranged, _bind_time_first(_time_first(call)))
    return _bind_time_first(call)


def _bind_time_first(call: Call) -> Runner:
    check_states_and_params(call)
    step, operands, options, norm = call
    x = operands.inputs[0]
    formats = effective_formats(options.formats, x.dtype)
    if step.program is None:
        return functools.partial(_run_compiled, _text_with_formats(step.text, tuple(formats)))
    program = step.program.with_formats(formats).with_lengths(operands.lengths is not None)
    # The op's `backend` has what `use_backend` chose when the op was traced.
    find = selection.Preference.resolve if options.inside_op else selection.Preference.current
    variant = Variant(program, find(options.backend), x.dtype)
    backend = selection.choose(variant.preference, Request(x.device, x.dtype, program.operations))
    is_watched = not options.inside_op and _is_watched(call)
    if norm and (is_watched or unfused_reason(backend, x.dtype, options.formats is not None)):
        raise NotFused
    if type(backend) is ReferenceBackend and not options.inside_op:
        return functools.partial(_run_loop, program)
    if is_watched:
        return functools.partial(_run_watched, program)
    kind = UntrackedKernel if options.inside_op else NormKernel if norm else BoundKernel
    if operands.lengths is None:
        return kind(variant, call).run
    return functools.partial(_run_with_lengths, kind(variant, _with_lengths(call)).run)


def _is_watched(call: Call) -> bool:
    """Whether a tracer, a dispatch mode or a tensor subclass needs to see the call as an op."""
    is_traced = _torch.is_tracing() or _torch.dispatch_mode_count() > 0
    return is_traced or not PLAIN_TYPES.issuperset(map(type, split(call.operands)[0]))


@_torch.constant_under_compile
def _text_with_formats(text: str, formats: Sequence[str | None]) -> str:
    return Program.load(text).with_formats(Formats(*formats)).text


def _run_compiled(text: str, call: Call, *_: object) -> Results[Tensor]:
    return run_op(text, call)


def _run_watched(program: Program, call: Call, *_: object) -> Results[Tensor]:
    return _marked(program, run_op(program.text, call))


def _run_loop(program: Program, call: Call, *_: object) -> Results[Tensor]:
    step, formats = call.step.in_python, program.step.formats
    if step is None or formats.forward or formats.backward:
        step = emulated_step(program.step)
    operands = with_kernel_lengths(call.operands)
    return _marked(program, scan_in_python(step, operands, call.options.final_state, formats))


def _marked(program: Program, results: Results[Tensor]) -> Results[Tensor]:
    if program.is_binary and origin.tracking():
        origin.mark(results.output)
    return results


def _with_lengths(call: Call) -> Call:
    return Call(call.step, with_kernel_lengths(call.operands), call.options, call.norm)


def _run_with_lengths(runner: Runner, call: Call, *_: object) -> Results[Tensor]:
    return _run_bound(runner, _with_lengths(call))


def _time_first(call: Call) -> Call:
    """Its inputs as `[T, ...]`. A lone neuron gets an axis, so that a parameter of [1] fits it."""
    step, (inputs, lengths, states, params), options, norm = call
    inputs = [x.transpose(0, 1) if options.batch_first else x[:, None] for x in inputs]
    return Call(step, Operands(inputs, lengths, states, params), options, norm)


def _run_rearranged(runner: Runner, call: Call, *_: object) -> Results[Tensor]:
    results = _run_bound(runner, _time_first(call))
    if call.options.batch_first:
        traces = [trace.transpose(0, 1) for trace in results.traces]
        return Results(results.output.transpose(0, 1), traces, results.states)
    return results.refill([result[..., 0] for result in results.flat()])
