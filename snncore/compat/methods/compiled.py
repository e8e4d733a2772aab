"""Runs a traced module under `torch.compile` and `torch.export`, as one op."""

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.operands import (
    as_real,
    assign_states,
    on_device_of,
    starts_of,
    widening_parameter,
)
from snncore.program.fields import Operands, Results
from snncore.runtime.call import Call, Options, TracedStep
from snncore.runtime.changing_numbers import is_changing, with_tensors
from snncore.runtime.onnx import refuse_carried_states


def run_compiled(
    module: TracedModule,
    x: Tensor,
    record: tuple[str, ...],
    lengths: Tensor | None,
    run: Callable[..., Results[Tensor]],
) -> Results[Tensor] | None:
    """Runs the module as one op, or returns None to let the compiler follow its own methods."""
    refuse_carried_states(module._owner, module._usual_states)
    x = as_real(x)
    asked = (x.device.type, record, is_dynamo_compiling())
    if (found := module._describe_to_compiler(*asked)) is None:
        return None
    # Dynamo traces a lookup slowly, so each setting is read once.
    held = {path: module._lookup(path) for path, _ in found[-1]}
    if changing := tuple([path for path in held if is_changing(held[path])]):
        found = module._describe_to_compiler(*asked, changing) or found
    text, states, read_states, paths, param_names, detached, literals, is_own, settings = found
    if is_own:
        id(module)  # It makes Dynamo guard on the instance.
    # Comparing makes the compiler guard each setting. The compiled code may also have changed one.
    for path, value in settings:
        current = held[path] if path in held else module._lookup(path)
        if isinstance(current, Tensor) or current != value:
            return None
    tensors = with_tensors([module._lookup(path) for path in paths], x)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return None
    params = [*[on_device_of(x, tensor) for tensor in tensors], *literals]
    step = TracedStep(text, None, Operands(("x",), None, states, param_names), record)
    operands = Operands((x,), lengths, starts_of(module, states, read_states, x), params)
    call = Call(step, operands, Options(final_state=True))
    if widening_parameter(call):
        return None
    results = run(step, operands, call.options)
    assign_states(module, dict(zip(states, results.states[: len(states)], strict=True)), detached)
    return results
