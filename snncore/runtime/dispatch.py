"""`run_program`: the one way from a call to its results."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.backends import selection
from snncore.backends.contract import Request
from snncore.backends.formats import effective_formats
from snncore.backends.reference import ReferenceBackend
from snncore.errors import TraceError
from snncore.memory import origin
from snncore.program import noise
from snncore.program.fields import Operands, Results
from snncore.program.graph import Formats
from snncore.program.program import Program
from snncore.runtime import feedback, mapped
from snncore.runtime.autograd import call_before_backward, follow_late_reads
from snncore.runtime.bound_kernel import BoundKernel
from snncore.runtime.call import Call, Options, PythonStep, TracedStep, Values, split
from snncore.runtime.call_cache import PLAIN_TYPES, CallTemplate, as_template, call_key
from snncore.runtime.checks import check_inputs, check_states_and_params
from snncore.runtime.emulation import emulated_step
from snncore.runtime.feedback_kernel import FeedbackKernel
from snncore.runtime.filtering import filtered_by
from snncore.runtime.launch_spec import Variant
from snncore.runtime.lengths import kernel_lengths, with_kernel_lengths
from snncore.runtime.loop import scan_in_python
from snncore.runtime.onnx import (
    is_exporting_onnx,
    scan_in_onnx,
    warn_of_fixed_length,
    without_gradients,
)
from snncore.runtime.op_call import run_op
from snncore.runtime.seeding import seeded, seeded_text, with_noise_inputs

# Runs any call with the same key in the call cache, given the arguments of `run_program`.
Runner = Callable[[CallTemplate, Sequence[Tensor]], Results[Tensor]]
_MakeKernel = Callable[[Variant, Call], BoundKernel]


@_torch.never_compiled  # Where its caller ran as Python, Dynamo would trace on into the launch.
def run_program(template: CallTemplate, tensors: Sequence[Tensor]) -> Results[Tensor]:
    """Checks the call, and runs it in a kernel, as an op, or as a Python loop."""
    cache = template.cache
    if cache is None or (key := call_key(template, tensors)) is None:
        return bind(template.fill(tensors))(template, tensors)
    runner: Runner = cache.get(key) or cache.add(key, bind(template.fill(tensors)))
    return runner(template, tensors)


def run_once(step: TracedStep, operands: Values, options: Options) -> Results[Tensor]:
    """`run_program`, for a caller that keeps no template."""
    return run_program(*as_template(step, operands, options))


def filtered(
    x: Tensor,
    taps: Tensor,
    history: Tensor | None = None,
    lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Runs a filter over time, as `filtered_by` describes."""
    return filtered_by(run_once, x, taps, history, lengths, backend)


def bind(call: Call, kernel: _MakeKernel = BoundKernel) -> Runner:
    """Checks the call, and chooses how calls like it run.

    Another `kernel` may take more tensors after the call's own. The runner passes those on.
    """
    check_inputs(call)
    operands, options = call.operands, call.options
    if not call.step.loop_reason and seeded_text(call.step.text):
        return _run_seeded
    x = operands.inputs[0]
    kernel = _FeedbackKernel if options.into else kernel
    if options.inside_op:
        return _bind_time_first(call, kernel)
    if options.batch_first or x.dim() == 1:
        inputs = _time_first(operands.inputs, options.batch_first)
        operands = Operands(inputs, operands.lengths, operands.states, operands.params)
        runner = _bind_time_first(Call(call.step, operands, options), kernel)
        runner = functools.partial(_run_rearranged, runner)
    else:
        runner = _bind_time_first(call, kernel)
    is_exact = call.step.program is not None and call.step.program.is_binary
    is_narrow = x.dtype in (torch.float16, torch.bfloat16)
    if options.into and options.final_state and is_narrow and not is_exact:
        return functools.partial(_run_rounding_feedback, runner)
    return runner


def _bind_time_first(call: Call, kernel: _MakeKernel) -> Runner:
    check_states_and_params(call)
    step, operands, options = call
    x = operands.inputs[0]
    formats = effective_formats(options.formats, x.dtype)
    if step.loop_reason:
        return _bind_loop(call, formats)
    if not options.inside_op and is_exporting_onnx():
        return functools.partial(_run_graph, formats)
    if not options.inside_op and _torch.is_transformed():
        run = _run_graph if step.program is None or any(formats) else _run_transformed
        return functools.partial(run, formats)
    if step.program is None or (is_compiling() and not options.inside_op):
        return functools.partial(_run_compiled, _text_with_formats(step.text, tuple(formats)))
    neuron = step.program.with_formats(formats)
    program = neuron.with_feedback(options.into, options.has_taps)
    program = program.with_lengths(operands.lengths is not None)
    # The op's `backend` has what `use_backend` chose when the op was traced.
    find = selection.Preference.resolve if options.inside_op else selection.Preference.current
    variant = Variant(program, find(options.backend), x.dtype, batch_first=options.batch_first)
    backend = selection.choose(variant.preference, Request(x.device, x.dtype, program.operations))
    if type(backend) is ReferenceBackend and not options.inside_op:
        return functools.partial(_run_loop, neuron)
    if not options.inside_op and _is_watched(call):
        runner: Runner = functools.partial(_run_watched, neuron)
    else:
        runner = _bind_kernel(variant, call, kernel)
    return functools.partial(_run_checking_backward, runner) if step.before_backward else runner


def _bind_kernel(variant: Variant, call: Call, make: _MakeKernel) -> Runner:
    kernel = make(variant, call._replace(operands=with_kernel_lengths(call.operands)))
    run = kernel.run_untracked if call.options.inside_op else kernel.run
    return run if call.operands.lengths is None else functools.partial(_run_with_lengths, run)


def _bind_loop(call: Call, formats: Formats) -> Runner:
    """Binds a step that no program can stand for."""
    if formats.forward or formats.backward:
        raise TraceError(
            "a Precision with forward or backward needs a step that can be traced, but "
            f"{call.step.loop_reason}"
        )
    return functools.partial(_run_uncompiled if is_compiling() else _run_own_loop, formats)


def _run_seeded(template: CallTemplate, tensors: Sequence[Tensor]) -> Results[Tensor]:
    with_seed, tensors = as_template(*seeded(template.fill(tensors)))
    with_seed.owner = template.owner
    return run_program(with_seed, tensors)


def _run_own_loop(
    formats: Formats, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    step, operands = template.step.in_python, with_kernel_lengths(template.fill(tensors).operands)
    assert step is not None
    if is_exporting_onnx():
        warn_of_fixed_length(f"the step runs as a Python loop: {template.step.loop_reason}")
    return _scan(scan_in_python, step, operands, template.options, formats)


def _scan(
    scan: Callable[..., Results[Tensor]],
    step: PythonStep,
    operands: Values,
    options: Options,
    formats: Formats,
) -> Results[Tensor]:
    """Calls `scan_in_python` or `scan_in_onnx`, with any feedback."""
    if not options.into:
        return scan(step, operands, options.final_state, formats)
    step, longer, mix = feedback.for_loop(step, operands, options)
    results = scan(step, longer, options.final_state, formats, mix)
    return results._replace(states=results.states[: len(operands.states)])


@_torch.outside_graphs
def _run_graph(
    formats: Formats, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    """Follows the graph, for a tool that must see each operation, as in an autograd.Function."""
    step = Program.load(template.step.text).with_formats(formats).step
    operands = with_kernel_lengths(template.fill(tensors).operands)
    (step, operands), settings = with_noise_inputs(step, operands), (template.options, formats)
    if is_exporting_onnx():
        return _scan(scan_in_onnx, *without_gradients(step, operands), *settings)
    results = _scan(scan_in_python, emulated_step(step), operands, *settings)
    call_before_backward(template.step.before_backward, results.flat())
    return results


@_torch.outside_graphs
def _run_transformed(
    formats: Formats, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    """Runs under `torch.func` or in forward mode: on kernels if they can follow, else as a loop."""
    (step, operands, options), x = template.fill(tensors), tensors[0]
    neuron, operands = Program.load(step.text), with_kernel_lengths(operands)
    if neuron.step.draws:  # Each member then gets the numbers that vmap's `randomness` asks for.
        operands = with_noise_inputs(neuron.step, operands)[1]
        neuron = neuron.derived(noise.with_draws_as_inputs)
    program = neuron.with_feedback(options.into, options.has_taps)
    program = program.with_lengths(operands.lengths is not None)
    variant = Variant(program, selection.Preference.current(options.backend), x.dtype)
    request = Request(x.device, x.dtype, program.operations)
    backend = selection.first_accepting(variant.preference, request)
    if type(backend) in (ReferenceBackend, type(None)) or not mapped.kernels_can_follow():
        return _run_graph(formats, template, tensors)
    own = CallTemplate(step._replace(text=neuron.text, program=neuron), operands, options)
    own.owner, kernel = template.owner, _FeedbackKernel if options.into else BoundKernel
    loop = functools.partial(_scan, scan_in_python, emulated_step(neuron.step))
    loop = functools.partial(loop, options=options, formats=formats)
    results = mapped.Scan(own, variant, kernel, loop).run(operands)
    call_before_backward(step.before_backward, results.flat())
    return results


_FeedbackKernel = functools.partial(FeedbackKernel, run_once)
_run_uncompiled = _torch.outside_graphs(_run_own_loop)


def _is_watched(call: Call) -> bool:
    """Whether a tracer, a dispatch mode or a tensor subclass needs to see the call as an op."""
    is_traced = _torch.is_tracing() or _torch.dispatch_mode_count() > 0
    return is_traced or not PLAIN_TYPES.issuperset(map(type, split(call.operands)[0]))


@_torch.constant_under_compile
def _text_with_formats(text: str, formats: Sequence[str | None]) -> str:
    return Program.load(text).with_formats(Formats(*formats)).text


def _run_compiled(text: str, template: CallTemplate, tensors: Sequence[Tensor]) -> Results[Tensor]:
    return run_op(text, template.fill(tensors))


def _run_watched(
    program: Program, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    return _marked(program, run_op(program.text, template.fill(tensors)))


def _run_loop(
    program: Program, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    step, formats = template.step.in_python, program.step.formats
    check, operands = None, with_kernel_lengths(template.fill(tensors).operands)
    if step is None or formats.forward or formats.backward:
        graph, operands = with_noise_inputs(program.step, operands)
        step, check = emulated_step(graph), template.step.before_backward
    results = _scan(scan_in_python, step, operands, template.options, formats)
    call_before_backward(check, results.flat())
    return _marked(program, results)


def _run_checking_backward(
    runner: Runner, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    results = runner(template, tensors)
    follow_late_reads(template.step, results.flat())
    return results


def _marked(program: Program, results: Results[Tensor]) -> Results[Tensor]:
    if program.is_binary and origin.tracking():
        origin.mark(results.output)
    return results


def _run_with_lengths(
    runner: Runner, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    place = len(template.step.names.inputs)
    lengths = kernel_lengths(tensors[place], tensors[0])
    return runner(template, [*tensors[:place], lengths, *tensors[place + 1 :]])


def _run_rounding_feedback(
    runner: Runner, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    results, lengths = runner(template, tensors), template.fill(tensors).operands.lengths
    last = feedback.as_stored(results.states[-1], tensors[0], lengths)
    return Results(results.output, results.traces, [*results.states[:-1], last])


def _time_first(inputs: Sequence[Tensor], batch_first: bool) -> list[Tensor]:
    """As `[T, ...]`. A lone neuron gets an axis, so that a parameter of the shape [1] fits it."""
    return [x.transpose(0, 1) if batch_first else x[:, None] for x in inputs]


def _run_rearranged(
    runner: Runner, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Tensor]:
    count, batch_first = len(template.step.names.inputs), template.options.batch_first
    results = runner(template, [*_time_first(tensors[:count], batch_first), *tensors[count:]])
    if batch_first:
        traces = [trace.transpose(0, 1) for trace in results.traces]
        return Results(results.output.transpose(0, 1), traces, results.states)
    return results.refill([result[..., 0] for result in results.flat()])
