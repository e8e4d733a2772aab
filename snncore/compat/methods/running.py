"""Runs a sequence through a traced module's kernel, and assigns the states that it ends in.

A network of small layers is bound by the host, so a call from rest makes few Python calls.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from snncore.backends.passes import PLAIN_TYPES
from snncore.compat.methods.call import Call
from snncore.compat.methods.compiled import run_compiled
from snncore.compat.methods.late import Late, Replay, StatesUntilBackward
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.operands import Misfit, as_real, beside, starts_of
from snncore.compat.methods.tracing import Trace
from snncore.host import current_host
from snncore.memory import saved
from snncore.normalization import Normalization, NotFused

_has_mode = torch._C._is_torch_function_mode_enabled
_ONLY_FLOATS = frozenset((float,))
# The spikes, and a tensor or a `Late` for each recorded state. None calls for a Python loop.
_Outcome = Sequence[Any] | None


def run_fused(
    module: TracedModule, x: Tensor, record: tuple[str, ...] = (), record_late: bool = False
) -> _Outcome:
    if is_compiling():
        return run_compiled(module, x, record)
    trace, params = module._current_trace()
    if trace.failure:
        module._warn_of_loop(trace.failure)
        return None
    if _has_mode() and (host := current_host()):
        run = functools.partial(_run, module, trace, params, record, record_late)
        return host.call_neuron(module, run, x)
    return _run(module, trace, params, record, record_late, x, None)


def _run(
    module: TracedModule,
    trace: Trace,
    params: list[Tensor],
    record: tuple[str, ...],
    record_late: bool,
    x: Tensor,
    norm: Normalization | None,
) -> _Outcome:
    if type(x) is not Tensor or not x.is_floating_point():
        x = as_real(x)
    states, memories = trace.states, module._memories
    numbers, tensors = tuple(map(memories.get, states)), [x]
    are_memories = _ONLY_FLOATS.issuperset(map(type, numbers))
    if not are_memories:
        starts = starts_of(module, states, trace.read_states, x)
        numbers = tuple(start if isinstance(start, float) else None for start in starts)
        tensors += (start for start in starts if not isinstance(start, float))
        are_memories = memories.keys() >= set(states)
    if params:
        tensors += (beside(x, param) for param in params)
    call = Call(trace, numbers, tensors, norm)
    record_late = record_late and PLAIN_TYPES.issuperset(map(type, tensors))
    is_late = norm is not None and are_memories and _states_can_wait(x)
    try:
        results: list[Any] = [*call.run(() if record_late else record, not is_late)]
    except Misfit as misfit:
        if norm is not None:
            raise NotFused from None
        module._warn_of_loop(str(misfit))
        return None

    if record_late:
        call = call.with_own_parameters() if params or norm else call
        replay = Replay(call, record, results[-1] if x.is_inference() else None)
        results[1:1] = map(Late, [replay] * len(record), range(len(record)))
    if is_late:
        replay = Replay(call, ()) if record_late else StatesUntilBackward(call, results[0])
        results += map(Late, [replay] * len(states), range(len(states)))
    finals = zip(states, results[-len(states) :], strict=False)
    if are_memories:
        memories.update(finals)
    else:
        for name, final in finals:
            setattr(module, name, final)
    return results[: -len(states)]


def _states_can_wait(x: Tensor) -> bool:
    """In a network the final states would add a third to the memory, and are mostly reset unread.

    They cost nothing while backward holds the input, from which they follow.
    """
    is_saved = x.requires_grad and torch.is_grad_enabled() and saved.foreign_hook() is None
    return is_saved and x.shape[0] > 1
