"""`run_recurrent`: checks a recurrent call, and runs it in kernels, as an op, or as a loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.backends import selection
from snncore.backends.contract import Request, arithmetic_dtype
from snncore.backends.reference import ReferenceBackend
from snncore.memory import origin
from snncore.program.fields import Operands, Results
from snncore.program.program import Program
from snncore.runtime.autograd import call_before_backward, follow_late_reads, needs_gradient
from snncore.runtime.call import Call, Options, PythonStep, TracedStep, Values, split
from snncore.runtime.call_cache import PLAIN_TYPES
from snncore.runtime.changing_numbers import with_tensors
from snncore.runtime.checks import check_carried, check_inputs, check_states_and_params
from snncore.runtime.copies import copies, needs_copies
from snncore.runtime.emulation import emulated_step
from snncore.runtime.onnx import (
    is_exporting_onnx,
    scan_in_onnx,
    warn_of_fixed_length,
    without_gradients,
)
from snncore.runtime.op_call import is_stored, kinds_of
from snncore.runtime.recurrent import autograd
from snncore.runtime.recurrent.autograd import Settings
from snncore.runtime.recurrent.checks import FEEDBACK, check_formats, check_weight
from snncore.runtime.recurrent.loop import scan_with_feedback
from snncore.runtime.snapshots import for_compiler
from snncore.runtime.values import Value


def product_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """As in nn.Linear. Where that would refuse two dtypes, it is the one that holds both."""
    real, device = arithmetic_dtype(x.dtype), x.device.type
    if real == torch.float32 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype if weight.dtype == x.dtype else real


def checked(
    call: Call, weight: Tensor, into: Sequence[int], feedback: Value, is_carried: bool = False
) -> tuple[Call, Tensor]:
    """The call with time first and the feedback as its last state, and the product's weight."""
    step, (inputs, lengths, states, params), options = call
    check_inputs(call)
    x = inputs[0]
    check_weight(weight, x, len(into), options.batch_first)
    check_formats(options.formats, x, weight)
    if is_carried and isinstance(feedback, Tensor):
        check_carried(feedback, x, int(options.batch_first))
    if not isinstance(feedback, Tensor) and feedback != 0:
        feedback = torch.full((), feedback, dtype=arithmetic_dtype(x.dtype), device=x.device)
    inputs = [series.transpose(0, 1) for series in inputs] if options.batch_first else inputs
    names = Operands(step.names.inputs, None, (*step.names.states, FEEDBACK), step.names.params)
    step = step.changed(step.text, step.program, names, step.record)
    call = Call(step, Operands(inputs, lengths, [*states, feedback], params), options)
    check_states_and_params(call)
    return call, weight.to(product_dtype(x, weight))


def run_recurrent(call: Call, weight: Tensor, into: Sequence[int]) -> Results[Tensor]:
    """For a call and a weight that `checked` has returned."""
    step, operands, options = call
    x = operands.inputs[0]
    is_followed = _torch.is_transformed() or is_exporting_onnx()
    is_loop = step.loop_reason or is_followed or _gets_the_reference(step, x, options)
    # A user's autograd.Function would not let a tool follow each operation.
    own = step.in_python if step.loop_reason or (is_loop and not is_followed) else None
    if is_loop:
        loop = _loop_uncompiled if is_followed or is_compiling() else _loop
        results = loop(step, own, operands, options.final_state, weight, into)
    else:
        results = _run_kernels(step, operands, options, weight, into)
    if not is_loop:
        follow_late_reads(step, results.flat())
    elif not own:
        call_before_backward(step.before_backward, results.flat())
    if step.program and step.program.is_binary and not step.loop_reason and origin.tracking():
        origin.mark(results.output)
    output, traces, states = results.output, results.traces, results.states
    if states and x.dtype != states[-1].dtype:
        states = [*states[:-1], _as_stored(states[-1], x, operands.lengths)]
    if options.batch_first:
        return Results(output.transpose(0, 1), [trace.transpose(0, 1) for trace in traces], states)
    return Results(output, traces, states)


def _as_stored(feedback: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
    """The last output in the input's dtype. A sample that took no step keeps what it was given."""
    rounded = feedback.to(x.dtype).to(feedback.dtype)
    if lengths is None:
        return rounded
    steps = lengths.to(feedback, non_blocking=x.is_cuda)
    return torch.where(steps[:, None] > 0, rounded, feedback)


def _loop(
    step: TracedStep, own: PythonStep | None, operands: Values, *settings: Any
) -> Results[Tensor]:
    """`own` is the user's function. Without it, the loop follows the program."""
    graph = Program.load(step.text).step
    if is_exporting_onnx():
        if own is None:
            return scan_with_feedback(
                *without_gradients(graph, operands), *settings, scan=scan_in_onnx
            )  # type: ignore[misc]
        warn_of_fixed_length(f"the step runs as a Python loop: {step.loop_reason}")
    return scan_with_feedback(own or emulated_step(graph), operands, *settings)


_loop_uncompiled = _torch.outside_graphs(_loop)


def _gets_the_reference(step: TracedStep, x: Tensor, options: Options) -> bool:
    if step.program is None or is_compiling():
        return False
    request = Request(x.device, x.dtype, step.program.operations)
    backend = selection.choose(selection.Preference.current(options.backend), request)
    return type(backend) is ReferenceBackend


def _run_kernels(
    step: TracedStep, operands: Values, options: Options, weight: Tensor, into: Sequence[int]
) -> Results[Tensor]:
    inputs, lengths, states, params = operands
    params = with_tensors(params, inputs[0])
    tensors, numbers = split(operands := Operands(inputs, None, states, params))
    # An exported model is mostly for inference. Its backward pass makes what it needs.
    training = needs_gradient([*tensors, weight]) and not is_stored()
    backend, kinds = selection.preference_in_code(options.backend), kinds_of(states, params)
    flags = (options.batch_first, options.final_state, training)
    given = (step.text, kinds, numbers, list(into), backend, *flags)
    op = torch.ops.snncore.recurrent_forward.default
    tensors = for_compiler(tensors, operands) if training else tensors
    if training and needs_copies():
        *tensors, weight = copies([*tensors, weight])
        output, *others = op(tensors, weight, lengths, *given)
        returned = copies([output]) + others
    elif step.program is None or is_compiling() or _is_watched([*tensors, weight], lengths):
        returned = op(tensors, weight, lengths, *given)
    elif training:
        marks = step.program.is_binary and origin.tracking() is not None
        returned = autograd.Scan.apply(Settings(*given), marks, lengths, weight, *tensors)
    else:
        returned = autograd.run_forward(tensors, weight, lengths, Settings(*given))
    finals = returned[len(returned) - len(states) :] if options.final_state else ()
    return Results(returned[0], returned[1 : 1 + len(step.record)], finals)


def _is_watched(tensors: Sequence[Tensor], lengths: Tensor | None) -> bool:
    """Whether a tracer, a dispatch mode or a tensor subclass needs to see the call as an op."""
    kinds = map(type, tensors if lengths is None else [*tensors, lengths])
    is_traced = _torch.is_tracing() or _torch.dispatch_mode_count() > 0
    return is_traced or not PLAIN_TYPES.issuperset(kinds)
