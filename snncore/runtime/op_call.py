"""A call as the arguments of the op `snncore::scan_forward`, and back.

Exported programs store these arguments, so their meaning never changes. `tensors` has the inputs,
and then the states and parameters that are tensors. `numbers` has the others. `kinds` has a letter
for each state and parameter: "t" if it is a tensor, and "n" if it is a number.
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
    """torch would pass an op's inputs without them, and take the result's for zero."""
    if _torch.forward_mode_level() >= 0 and not _torch.DIRECT_LAUNCH.missing:
        raise SnnError(
            "an exported, traced or compiled neuron has no forward-mode derivative. Differentiate "
            "the model itself."
        )


def kinds_of(states: Sequence[Any], params: Sequence[Any]) -> str:
    return "".join(["t" if isinstance(value, Tensor) else "n" for value in (*states, *params)])


def run_op(text: str, call: Call) -> Results[Tensor]:
    (inputs, lengths, states, params), options = call.operands, call.options
    states, params = with_tensors(states, inputs[0]), with_tensors(params, inputs[0])
    tensors, numbers = split(operands := Operands(inputs, None, states, params))
    kinds = kinds_of(states, params)
    # Export would tie T to the count of checkpoints. Backward then makes them itself.
    training = needs_gradient(tensors) and not is_stored()
    if training:
        tensors = copies(tensors) if needs_copies() else tensors
        tensors = for_compiler(tensors, operands)
    settings = (preference_in_code(options.backend), options.final_state, training, lengths)
    returned = torch.ops.snncore.scan_forward.default(text, tensors, kinds, numbers, *settings)
    # What the op saves for backward comes after these.
    wanted = Results("", call.step.record, call.step.names.states if options.final_state else ())
    return wanted.refill(returned)


def op_operands(
    step: StepGraph,
    tensors: Sequence[Tensor],
    kinds: str,
    numbers: Sequence[float],
    lengths: Tensor | None,
) -> Values:
    """A loaded program reaches the kernels through here alone, so nothing is taken on trust."""
    inputs, others = tensors[: step.input_count], tensors[step.input_count :]
    fits = len(inputs) == step.input_count and len(kinds) == len(step.states) + step.param_count
    if not fits or "".join(sorted(kinds)) != "n" * len(numbers) + "t" * len(others):
        raise ValueError("the op's call does not fit its program text. Export the model again.")
    sources: dict[str, Any] = {"t": iter(others), "n": map(float, numbers)}
    operands = step.operands.refill([*inputs, *(next(sources[kind]) for kind in kinds)])
    return operands._replace(lengths=lengths)
