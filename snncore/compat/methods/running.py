"""Runs a sequence through a traced module's kernel, and assigns the states that it ends in.

A network of small layers is bound by the host, so a call from rest makes few Python calls.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.compat.methods.assumptions import lookup
from snncore.compat.methods.call import Call
from snncore.compat.methods.compiled import run_compiled
from snncore.compat.methods.lazy_state import LazyState, Replay, StatesUntilBackward
from snncore.compat.methods.module import ONLY_FLOATS, TracedModule
from snncore.compat.methods.operands import Misfit, as_real, assign_states, beside, starts_of
from snncore.compat.methods.tracing import Trace
from snncore.memory import saved
from snncore.nn.layer import current_interceptor
from snncore.runtime.normalization import Normalization, NotFused
from snncore.runtime.passes import PLAIN_TYPES

_has_mode = _torch.has_function_mode
_is_transformed = _torch.in_functorch_transform
# The spikes, and a tensor or a `LazyState` for each recorded state. None calls for a Python loop.
_Outcome = Sequence[Any] | None


def run_fused(
    module: TracedModule, x: Tensor, record: tuple[str, ...] = (), record_lazily: bool = False
) -> _Outcome:
    if is_compiling():
        return run_compiled(module, x, record)
    if _is_transformed():
        return None
    trace = module._current_trace()
    if trace.failure:
        module._warn_of_loop(trace.failure)
        return None
    if _has_mode() and (host := current_interceptor()):
        run = functools.partial(_run, module, trace, record, record_lazily)
        return host.call_neuron(module, run, x)
    return _run(module, trace, record, record_lazily, x, None)


def _run(
    module: TracedModule,
    trace: Trace,
    record: tuple[str, ...],
    record_lazily: bool,
    x: Tensor,
    norm: Normalization | None,
) -> _Outcome:
    if type(x) is not Tensor or not x.is_floating_point():
        x = as_real(x)
    states, memories = trace.states, module._memories
    numbers, tensors = tuple(map(memories.get, states)), [x]
    are_memories = ONLY_FLOATS.issuperset(map(type, numbers))
    if not are_memories:
        starts = starts_of(module, states, trace.read_states, x)
        numbers = tuple(start if isinstance(start, float) else None for start in starts)
        tensors += (start for start in starts if not isinstance(start, float))
        are_memories = memories.keys() >= set(states)
    if params := trace.params:
        tensors += (beside(x, lookup(module, path)) for path in params)
    call = Call(trace, numbers, tensors, norm)
    record_lazily = (
        record_lazily
        and PLAIN_TYPES.issuperset(map(type, tensors))
        and not _torch.LAZY_STATES.is_off()
    )
    is_lazy = norm is not None and are_memories and _states_can_wait(x)
    try:
        results: list[Any] = [*call.run(() if record_lazily else record, not is_lazy)]
    except Misfit as misfit:
        if norm is not None:
            raise NotFused from None
        module._warn_of_loop(str(misfit))
        return None

    if record_lazily:
        call = call.with_own_parameters() if params or norm else call
        is_checked = (x.is_cpu or x.is_inference()) and not is_lazy
        replay = Replay(call, record, results[-1] if is_checked else None)
        results[1:1] = map(LazyState, [replay] * len(record), range(len(record)))
    if is_lazy:
        replay = Replay(call, ()) if record_lazily else StatesUntilBackward(call, results[0])
        results += map(LazyState, [replay] * len(states), range(len(states)))
    finals = zip(states, results[-len(states) :], strict=False)
    if are_memories and not trace.aside:
        memories.update(finals)
    else:
        assign_states(module, dict(finals), trace.aside)
    return results[: -len(states)]


def _states_can_wait(x: Tensor) -> bool:
    """In a network the final states would add a third to the memory, and are mostly reset unread.

    They cost nothing while backward holds the input, from which they follow.
    """
    is_saved = x.requires_grad and torch.is_grad_enabled() and saved.foreign_hook() is None
    return is_saved and x.shape[0] > 1
