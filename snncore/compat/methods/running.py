"""Runs a sequence through a traced module's kernel, and assigns the states that it ends in.

A network of small layers is bound by the host, so a call from rest makes few Python calls.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.compat.methods.assumptions import lookup
from snncore.compat.methods.compiled import run_compiled
from snncore.compat.methods.lazy_state import Replay, StatesUntilBackward, with_own_parameters
from snncore.compat.methods.module import ONLY_FLOATS, TracedModule
from snncore.compat.methods.operands import (
    as_real,
    assign_states,
    on_device_of,
    starts_of,
    widening_parameter,
)
from snncore.compat.methods.trace import Trace
from snncore.memory import saved
from snncore.nn.layer import run_layer
from snncore.program.fields import Operands, Results
from snncore.runtime.call import Call, Options, TracedStep
from snncore.runtime.call_cache import PLAIN_TYPES
from snncore.runtime.dispatch import run_program
from snncore.runtime.normalization import NotFused

_WITH_STATES, _WITHOUT_STATES = Options(final_state=True), Options(final_state=False)
_REPLAYABLE = PLAIN_TYPES | ONLY_FLOATS


def run_fused(
    module: TracedModule, x: Tensor, record: tuple[str, ...] = (), record_lazily: bool = False
) -> Results[Any] | None:
    """A trace may be a `LazyState` if `record_lazily`. None calls for a Python loop."""
    if is_compiling():
        return run_compiled(module, x, record)
    if _torch.in_functorch_transform():
        return None
    trace = module._current_trace()
    if trace.failure:
        module._warn_of_loop(trace.failure)
        return None
    if not isinstance(x, Tensor) or not x.is_floating_point():
        x = as_real(x)
    device_type = "cuda" if x.is_cuda else "cpu"
    starts: Any = tuple(map(module._memories.get, trace.states))
    if not ONLY_FLOATS.issuperset(map(type, starts)):
        starts = starts_of(module, trace.states, trace.read_states, x)
    params: Any
    step, params = trace.program(device_type, record)
    if trace.params:
        params = (*[on_device_of(x, lookup(module, path)) for path in trace.params], *params)
    unrecorded = trace.program(device_type, ())[0] if record_lazily else None
    call = Call(step, Operands((x,), None, starts, params), _WITH_STATES)
    return run_layer(module, call, functools.partial(_run, module, trace, unrecorded))


def _run(
    module: TracedModule, trace: Trace, unrecorded: TracedStep | None, call: Call
) -> Results[Any] | None:
    """With `unrecorded`, it runs that step, and leaves the call's traces until they are read."""
    step, operands, _, norm = call
    x, memories = operands.inputs[0], module._memories
    are_memories = memories.keys() >= trace.state_set
    if unrecorded and not _can_replay(call):
        unrecorded = None
    states_wait = norm is not None and are_memories and _states_can_wait(x)
    options = _WITHOUT_STATES if states_wait else _WITH_STATES
    results: Results[Any] | None = _run_if_it_fits(
        module, Call(unrecorded or step, operands, options, norm)
    )
    if results is None:
        return None

    if unrecorded:
        call = with_own_parameters(call) if trace.params or norm else call
        is_checked = (x.is_cpu or x.is_inference()) and not states_wait
        traces = Replay(call, results.states[-1] if is_checked else None).lazy_traces()
        results = Results(results.output, traces, results.states)
    finals = results.states
    if states_wait:
        bare = Call(unrecorded or step, *call[1:])
        finals = (
            Replay(bare) if unrecorded else StatesUntilBackward(bare, results.output)
        ).lazy_states()
    if are_memories and not trace.detached:
        memories.update(zip(trace.states, finals, strict=True))
    else:
        assign_states(module, dict(zip(trace.states, finals, strict=True)), trace.detached)
    return results


def _run_if_it_fits(module: TracedModule, call: Call) -> Results[Tensor] | None:
    # `run_program` would give a lone neuron an axis, where the module's own code would not.
    reason = widening_parameter(call) if call.operands.inputs[0].dim() == 1 else None
    try:
        if reason is None:
            return run_program(call)
    except ValueError:
        if (reason := widening_parameter(call)) is None:
            raise
    if call.norm is not None:
        raise NotFused
    module._warn_of_loop(reason)
    return None


def _can_replay(call: Call) -> bool:
    is_plain = _REPLAYABLE.issuperset(map(type, call.operands.flat()))
    return is_plain and not _torch.LAZY_STATES.is_off()


def _states_can_wait(x: Tensor) -> bool:
    """In a network the final states would add a third to the memory, and are mostly reset unread.

    They cost nothing while backward holds the input, from which they follow.
    """
    is_saved = x.requires_grad and torch.is_grad_enabled() and saved.foreign_hook() is None
    return is_saved and x.shape[0] > 1
