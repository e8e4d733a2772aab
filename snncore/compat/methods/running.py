"""Runs a sequence through a traced module's kernel, and assigns the states that it ends in.

Python's overhead limits a network of small layers, so a call after a reset makes few Python calls.
"""

import functools
from collections.abc import Callable, Sequence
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
from snncore.compat.methods.recomputation import current_region
from snncore.compat.methods.trace import Trace
from snncore.memory import saved
from snncore.memory.watching import current_mode
from snncore.ops.norm_kernel import NotFused
from snncore.program.fields import Operands, Results
from snncore.runtime.call import Call, Normalization, Options, TracedStep, Values
from snncore.runtime.call_cache import PLAIN_TYPES, CallTemplate
from snncore.runtime.copies import own_copy
from snncore.runtime.dispatch import run_program
from snncore.runtime.onnx import refuse_carried_states
from snncore.runtime.values import Value

Run = Callable[[TracedStep, Values, Options], Results[Tensor]]


def run_fused(
    module: TracedModule, x: Tensor, record: tuple[str, ...] = (), record_lazily: bool = False
) -> Results[Any] | None:
    """Runs `x` through the module's kernel, or returns None if the caller must loop in Python.

    With `record_lazily`, each of the results' `traces` may be a `LazyState`.
    """
    if is_compiling():
        return run_compiled(module, x, record)
    if (trace := usable_trace(module)) is None:
        return None
    if not isinstance(x, Tensor) or not x.is_floating_point():
        x = as_real(x)
    starts: Any = tuple(map(module._memories.get, trace.states))
    tensors = [own_copy(x) if module._keeps_a_copy else x]
    if not ONLY_FLOATS.issuperset(map(type, starts)):
        values = starts_of(module, trace.states, trace.read_states, x)
        tensors += [value for value in values if not isinstance(value, float)]
        starts = tuple([value if isinstance(value, float) else None for value in values])
    for path in trace.params:
        tensors.append(on_device_of(x, lookup(module, path)))
    settings = (module, trace, starts, record, record_lazily)
    if _torch.has_function_mode() and (mode := current_mode()):
        return mode.run_layer(module, functools.partial(_run, *settings), tensors)
    return _run(*settings, tensors, None)


def run_with(
    module: TracedModule, x: Tensor, record: tuple[str, ...], run: Run
) -> Results[Tensor] | None:
    """As `run_fused`, with `run` in the place of `run_once`."""
    if is_compiling():
        return run_compiled(module, x, record, run)
    if (trace := usable_trace(module)) is None:
        return None
    call = call_of(module, trace, as_real(x), record)
    if reason := widening_parameter(call):
        module._warn_of_loop(reason)
        return None
    results = run(*call[:3])
    finals = dict(zip(trace.states, results.states, strict=False))  # A feedback may follow them.
    assign_states(module, finals, trace.detached)
    return results


def call_of(module: TracedModule, trace: Trace, x: Tensor, record: tuple[str, ...]) -> Call:
    step, numbers = trace.program(x.device.type, record)
    tensors = [on_device_of(x, lookup(module, path)) for path in trace.params]
    params: list[Value] = [*tensors, *numbers]
    starts = starts_of(module, trace.states, trace.read_states, x)
    return Call(step, Operands((x,), None, starts, params), Options(final_state=True))


def usable_trace(module: TracedModule) -> Trace | None:
    """The trace for an eager call, or None if the caller must loop in Python."""
    if _torch.is_tracing():
        refuse_carried_states(module, module._usual_states)
    trace = module._current_trace()
    if not _torch.is_plain_forward() and (region := current_region()) is not None:
        module._check_recomputation(trace, region)
    if trace.failure:
        module._warn_of_loop(trace.failure)
        return None
    return trace


def _run(
    module: TracedModule,
    trace: Trace,
    starts: tuple[float | None, ...],
    record: tuple[str, ...],
    record_lazily: bool,
    tensors: Sequence[Tensor],
    norm: Normalization | None,
) -> Results[Any] | None:
    x, memories = tensors[0], module._memories
    are_memories, is_cuda = memories.keys() >= trace.state_set, x.is_cuda
    traces_wait = record_lazily and _can_replay(tensors)
    states_wait = norm is not None and are_memories and _states_can_wait(tensors, trace)
    template = trace.template(is_cuda, starts, () if traces_wait else record, not states_wait)
    if (results := _run_if_it_fits(module, template, tensors, norm)) is None:
        return None

    finals: Sequence[Any] = results.states
    if (traces_wait or states_wait) and (trace.params or norm):
        tensors, norm = with_own_parameters(tensors, len(trace.params), norm)
    if traces_wait:
        last = None if states_wait else finals[-1]
        replay = Replay(trace.template(is_cuda, starts, record, True), tensors, norm, last)
        results = Results(results.output, replay.lazy("traces", len(record)))
    if states_wait:
        again = (trace.template(is_cuda, starts, (), True), tensors, norm)
        replay = Replay(*again) if traces_wait else StatesUntilBackward(*again, results.output)
        finals = replay.lazy("states", len(starts))
    if are_memories and not trace.detached:
        memories.update(zip(trace.states, finals, strict=True))
    else:
        assign_states(module, dict(zip(trace.states, finals, strict=True)), trace.detached)
    return results


def _run_if_it_fits(
    module: TracedModule,
    template: CallTemplate,
    tensors: Sequence[Tensor],
    norm: Normalization | None,
) -> Results[Any] | None:
    # `run_program` would give a lone neuron an axis, where the module's own code would not.
    reason = widening_parameter(template.fill(tensors)) if tensors[0].ndim == 1 else None
    try:
        if reason is None:
            return run_program(template, tensors, norm)
    except ValueError:
        if (reason := widening_parameter(template.fill(tensors))) is None:
            raise
    if norm is not None:
        raise NotFused
    module._warn_of_loop(reason)
    return None


def _can_replay(tensors: Sequence[Tensor]) -> bool:
    is_plain = PLAIN_TYPES.issuperset(map(type, tensors)) and not _torch.is_transformed()
    return is_plain and not _torch.LAZY_STATES.is_off()


def _states_can_wait(tensors: Sequence[Tensor], trace: Trace) -> bool:
    """Whether the final states can be computed later, from the input that backward holds anyway.

    In a network, storing them would add a third to the memory, and most are reset unread. A
    leaf or a carried state is the user's, who may change it through `.data`.
    """
    x, base = tensors[0], _torch.view_base(tensors[0])
    if (x if base is None else base).is_leaf or len(tensors) > 1 + len(trace.params):
        return False
    is_saved = x.requires_grad and torch.is_grad_enabled() and saved.foreign_hook() is None
    return is_saved and x.shape[0] > 1
