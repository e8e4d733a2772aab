"""Runs a sequence through a traced module's kernel, and assigns the states that it ends in.

Python's overhead limits a network of small layers, so a call after a reset makes few Python calls.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.compat.methods.assumptions import lookup
from snncore.compat.methods.compiled import run_compiled
from snncore.compat.methods.lazy_state import LazyState, Replay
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
from snncore.errors import SnnError
from snncore.memory.watching import current_mode
from snncore.program.fields import Operands, Results
from snncore.runtime.call import Call, Options, TracedStep, Values
from snncore.runtime.call_cache import PLAIN_TYPES, CallTemplate
from snncore.runtime.checks import check_input
from snncore.runtime.copies import own_copy
from snncore.runtime.dispatch import run_once, run_program
from snncore.runtime.lengths import check_lengths
from snncore.runtime.onnx import refuse_carried_states
from snncore.runtime.values import Value

Run = Callable[[TracedStep, Values, Options], Results[Tensor]]


def run_fused(
    module: TracedModule, x: Tensor, record: tuple[str, ...] = (), record_lazily: bool = False
) -> Results[Any] | None:
    """Runs `x` through the module's kernel, or returns None if the caller must loop in Python.

    With `record_lazily`, the one trace that it records may be a `LazyState`.
    """
    if is_compiling():
        return run_compiled(module, x, record, None, run_once)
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
        return mode.run_unseen(_run, *settings, tensors)
    return _run(*settings, tensors)


def run_padded(
    module: TracedModule, x: Tensor, record: tuple[str, ...], lengths: Tensor, run: Run = run_once
) -> Results[Tensor]:
    """Runs a padded batch. After its length, a sample's output is 0 and its states stay."""
    check_input(x)
    check_lengths(lengths, x, time_axis=0)
    x = own_copy(x) if module._keeps_a_copy and not is_compiling() else x
    results = run_with(module, x, record, lengths, run)
    if results is None and is_compiling():  # The module's own methods know no lengths.
        results = _run_uncompiled(module, x, record, lengths, run)
    if results is None:
        raise no_lengths(module)
    return results


def no_lengths(module: TracedModule) -> SnnError:
    return SnnError(
        f"this {type(module).__name__} runs as a Python loop, which takes no lengths. Call it on "
        "each sample by itself, or remove the cause that snncore.explain gives."
    )


def run_with(
    module: TracedModule, x: Tensor, record: tuple[str, ...], lengths: Tensor | None, run: Run
) -> Results[Tensor] | None:
    """Hands the module's call to `run`, or returns None if the caller must loop in Python."""
    if is_compiling():
        return run_compiled(module, x, record, lengths, run)
    if (trace := usable_trace(module)) is None:
        return None
    call = call_of(module, trace, as_real(x), record, lengths)
    if reason := widening_parameter(call):
        module._warn_of_loop(reason)
        return None
    results = run(*call)
    finals = dict(zip(trace.states, results.states, strict=False))  # A feedback may follow them.
    assign_states(module, finals, trace.detached)
    return results


_run_uncompiled: Callable[..., Results[Tensor] | None] = _torch.outside_graphs(run_with)


def call_of(
    module: TracedModule, trace: Trace, x: Tensor, record: tuple[str, ...], lengths: Tensor | None
) -> Call:
    step, numbers = trace.program(x.device.type, record)
    tensors = [on_device_of(x, lookup(module, path)) for path in trace.params]
    params: list[Value] = [*tensors, *numbers]
    starts = starts_of(module, trace.states, trace.read_states, x)
    return Call(step, Operands((x,), lengths, starts, params), Options(final_state=True))


def usable_trace(module: TracedModule) -> Trace | None:
    """Returns the trace for an eager call, or None if the caller must loop in Python."""
    if _torch.is_tracing():
        refuse_carried_states(module._owner, module._usual_states)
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
) -> Results[Any] | None:
    memories, is_cuda = module._memories, tensors[0].is_cuda
    are_memories = memories.keys() >= trace.state_set
    traces_wait = record_lazily and _can_replay(tensors)
    template = trace.template(is_cuda, starts, () if traces_wait else record)
    if (results := _run_if_it_fits(module, template, tensors)) is None:
        return None

    finals = results.states
    if traces_wait:
        first = len(tensors) - len(trace.params)  # The replay may come after the optimizer's step.
        tensors = [*tensors[:first], *map(Tensor.clone, tensors[first:])]
        replay = Replay(trace.template(is_cuda, starts, record), tensors, finals[-1])
        results = Results(results.output, [LazyState(replay)])
    if are_memories and not trace.detached:
        memories.update(zip(trace.states, finals, strict=True))
    else:
        assign_states(module, dict(zip(trace.states, finals, strict=True)), trace.detached)
    return results


def _run_if_it_fits(
    module: TracedModule, template: CallTemplate, tensors: Sequence[Tensor]
) -> Results[Any] | None:
    # `run_program` would give a lone neuron an axis, where the module's own code would not.
    reason = widening_parameter(template.fill(tensors)) if tensors[0].ndim == 1 else None
    try:
        if reason is None:
            return run_program(template, tensors)
    except ValueError:
        if (reason := widening_parameter(template.fill(tensors))) is None:
            raise
    module._warn_of_loop(reason)
    return None


def _can_replay(tensors: Sequence[Tensor]) -> bool:
    is_plain = PLAIN_TYPES.issuperset(map(type, tensors)) and not _torch.is_transformed()
    return is_plain and not _torch.LAZY_STATES.is_off()
