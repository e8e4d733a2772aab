"""A call as the arguments of the ops `snncore::scan_forward` and `recurrent_forward`, and back.

Exported programs store these arguments, so their meaning never changes. `tensors` has the inputs,
and then the states and parameters that are tensors. `numbers` has the others. `kinds` has a letter
for each state and parameter: "t" if it is a tensor, and "n" if it is a number. A recurrent
weight is not among them, but is an argument of its own. Its taps are the last parameter.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import preference_in_code
from snncore.errors import SnnError
from snncore.program.fields import Operands, Results
from snncore.program.graph import StepGraph
from snncore.program.program import Program
from snncore.runtime.autograd import needs_gradient
from snncore.runtime.call import Call, Values, split
from snncore.runtime.changing_numbers import with_tensors
from snncore.runtime.copies import copies, needs_copies
from snncore.runtime.snapshots import for_compiler


def is_exporting() -> bool:
    # Inside torch.compile, torch 2.11 always claims to be exporting.
    return not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()


def is_stored() -> bool:
    """Whether the call goes into a program that will run in any grad mode, with any T."""
    return not torch.compiler.is_dynamo_compiling() and (is_exporting() or _torch.is_tracing())


def refuse_tangents() -> None:
    """Raises in forward mode, where torch would take the tangent of an op's result for zero."""
    if _torch.forward_mode_level() >= 0 and not _torch.DIRECT_LAUNCH.missing:
        raise SnnError(
            "an exported, traced or compiled neuron has no forward-mode derivative. Differentiate "
            "the model itself."
        )


def run_op(text: str, call: Call) -> Results[Tensor]:
    (inputs, lengths, states, params), options = call.operands, call.options
    weights: Any = []
    if options.into:
        params, weights = params[:-1], [params[-1]]
    states, params = with_tensors(states, inputs[0]), with_tensors(params, inputs[0])
    tensors, numbers = split(operands := Operands(inputs, None, states, params))
    kinds = "".join(["t" if isinstance(value, Tensor) else "n" for value in (*states, *params)])
    # Export would tie T to the count of checkpoints. Backward then makes them itself.
    training = needs_gradient([*tensors, *weights]) and not is_stored()
    if is_copied := training and needs_copies():
        tensors, weights = copies(tensors), copies(weights)
    tensors = for_compiler(tensors, operands) if training else tensors
    backend, flags = preference_in_code(options.backend), (options.final_state, training)
    wanted = Results("", call.step.record, call.step.names.states if options.final_state else ())
    if not options.into:
        op = torch.ops.snncore.scan_forward.default
        # What this op saves for backward comes last.
        return wanted.refill(op(text, tensors, kinds, numbers, backend, *flags, lengths))
    settings = (text, kinds, numbers, list(options.into), backend, options.batch_first, *flags)
    op = torch.ops.snncore.recurrent_forward.default
    output, *others = op(tensors, weights[0], lengths, *settings, options.has_taps)
    # What this op saves lies between the traces and the states. It saves its output too.
    traces, finals = others[: len(wanted.traces)], others[len(others) - len(wanted.states) :]
    return Results(copies([output])[0] if is_copied else output, traces, finals)


def misfit() -> ValueError:
    return ValueError("the op's call does not fit its program text. Export the model again.")


def op_program(text: str) -> Program:
    """The program of an op's call, whose other arguments alone may add lengths or feedback."""
    program = Program.load(text)
    step = program.step
    if step.has_lengths or step.has_count or step.into or step.needs_seed:
        raise misfit()
    return program


def op_operands(
    step: StepGraph,
    tensors: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    lengths: Tensor | None,
) -> Values:
    """The operands of an op's call. That may come from a file, so nothing is taken on trust."""
    inputs, others = tensors[: step.input_count], tensors[step.input_count :]
    fits = len(inputs) == step.input_count and len(kinds) == len(step.states) + step.param_count
    if not fits or "".join(sorted(kinds)) != "n" * len(numbers) + "t" * len(others):
        raise misfit()
    sources: dict[str, Any] = {"t": iter(others), "n": map(float, numbers)}
    operands = step.operands.refill([*inputs, *(next(sources[kind]) for kind in kinds)])
    return operands._replace(lengths=lengths)
