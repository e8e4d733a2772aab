"""Runs a sequence through a traced module's kernel, and assigns the states that it ends in."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from snncore.autograd import Route, needs_gradient
from snncore.backends.passes import PLAIN_TYPES
from snncore.backends.selection import Preference
from snncore.compat.methods.compiled import run_compiled
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.operands import Misfit, as_real, beside, checked, starts_of
from snncore.compat.methods.replay import Replay
from snncore.compat.methods.tracing import Trace
from snncore.functional import run_program
from snncore.host import current_host
from snncore.memory import saved
from snncore.normalization import Normalization, NotFused
from snncore.shortcut import MAX_ROUTES, key_reader
from snncore.values import Value

_has_mode = torch._C._is_torch_function_mode_enabled
# The spikes, and a tensor or a `Late` for each recorded state. None calls for a Python loop.
_Outcome = Sequence[Any] | None


def run_fused(
    module: TracedModule, x: Tensor, record: tuple[str, ...] = (), *, record_late: bool = False
) -> _Outcome:
    if is_compiling():
        return run_compiled(module, x, record)
    trace, params = module._current_trace()
    if trace.failure:
        module._warn_of_loop(trace.failure)
        return None
    run = functools.partial(_run, module, trace, params, record, record_late)
    if _has_mode() and (host := current_host()):
        return host.call_neuron(module, run, x)
    return run(x, None)


class _Call(NamedTuple):
    trace: Trace
    x: Tensor
    starts: list[Value]
    params: list[Tensor]
    norm: Normalization | None

    @property
    def tensors(self) -> list[Tensor]:
        given = [start for start in self.starts if not isinstance(start, float)]
        return [self.x, *given, *self.params, *(self.norm.vectors if self.norm else ())]

    def run(
        self, record: tuple[str, ...], final_state: bool, backend: str | None = None
    ) -> tuple[Sequence[Tensor], Route | None]:
        """A repeated call goes straight to its kernel, as in `snncore.shortcut`."""
        trace, x, starts, params, norm = self
        tensors, routes = self.tensors, trace.routes
        described = key_reader(len(tensors))(tensors)
        numbers = [start if isinstance(start, float) else None for start in starts]
        key = (described, record, final_state, backend, norm and norm.key, *numbers)
        if route := routes.get(key):
            return route.run(tensors), route
        program, literals = trace.program(x.device.type, record)
        operands = checked(trace.states, trace.params, x, starts, params, literals)
        made: list[Route] = []
        results = run_program(
            program, operands, backend, final_state, on_route=made.append, norm=norm
        )
        if made and described and all(tensor.device == x.device for tensor in tensors):
            if len(routes) >= MAX_ROUTES:
                routes.clear()
            routes[key] = made[0]
        return results, made[0] if made else None

    def replay(self, record: tuple[str, ...], cure: str) -> Replay:
        backend = Preference.current().text
        return Replay(lambda: self.run(record, True, backend)[0][1:], self.tensors, cure)

    def with_own_parameters(self) -> "_Call":
        """For a replay that may come after the optimizer's step."""
        norm = self.norm
        norm = norm and norm._replace(weight=norm.weight.clone(), bias=norm.bias.clone())
        return self._replace(params=[param.clone() for param in self.params], norm=norm)


def _run(
    module: TracedModule,
    trace: Trace,
    params: list[Tensor],
    record: tuple[str, ...],
    record_late: bool,
    x: Tensor,
    norm: Normalization | None,
) -> _Outcome:
    x = as_real(x)
    starts = starts_of(module, trace.states, trace.read_states, x)
    call = _Call(trace, x, starts, [beside(x, param) for param in params], norm)
    record_late = record_late and PLAIN_TYPES.issuperset(map(type, call.tensors))
    is_late = norm is not None and _states_can_wait(module, call)
    try:
        results, route = call.run(() if record_late else record, final_state=not is_late)
    except Misfit as misfit:
        if norm is not None:
            raise NotFused from None
        module._warn_of_loop(str(misfit))
        return None
    count = len(trace.states)
    outcome: list[Any] = list(results if is_late else results[:-count])
    finals: Sequence[Any] = results[-count:]
    if record_late:
        call = call.with_own_parameters()
        replay = call.replay(record, "Set store_v_seq = True on the neuron.")
        outcome += map(replay.late, range(len(record)))
        if x.is_inference():
            replay.ends_with(finals[-1])
    if is_late:
        replay = call.replay((), "Read it before that change, or reset the neuron.")
        finals = [replay.late(index) for index in range(count)]
        if route and not record_late:
            replay.settle_in_backward(results[0], route)
    for name, final in zip(trace.states, finals, strict=True):
        setattr(module, name, final)
    return outcome


def _states_can_wait(module: TracedModule, call: _Call) -> bool:
    """In a network the final states are a third of the memory, and mostly reset unread.

    They cost nothing while backward holds the input, from which they follow.
    """
    return (
        call.x.shape[0] > 1
        and needs_gradient(call.tensors)
        and saved.foreign_hook() is None
        and all(map(module._can_wait, call.trace.states))
    )
