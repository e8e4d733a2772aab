"""Traces a module's step. The attributes that it assigns are its states.

Each `module` here is a `TracedModule`.
"""

import gc
import weakref
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from snncore.compat.methods.graphs import gradient_sources, lift_literals, value_sources
from snncore.compat.methods.stand_in import StandIn, SymbolicRun, real_object
from snncore.compat.methods.trace import Trace
from snncore.frontend.guards.dependencies import Dependencies
from snncore.frontend.late_reads import watch_late_reads
from snncore.program import text
from snncore.program.graph import Graph, StepGraph
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Symbol
from snncore.program.trace import symbolic_run
from snncore.program.variables import FIRST_INPUT, state_names

_ATTEMPTS = 4


def fill(trace: Trace, module: Any, dependencies: Dependencies) -> None:
    """Traces the step into `trace`, first with the usual states and again if it assigns others."""
    trace.states = module._usual_states
    for _ in range(_ATTEMPTS):
        states = trace.states
        step, trace.params, trace.states = _read(trace, module, dependencies, states)
        if trace.states == states:
            break
    if trace.states != states or not states:
        raise UntraceableError("it does not assign the same states on each step.")
    trace.step = step
    names = dict(
        zip((FIRST_INPUT, *step.states, *step.params), ("", *states, *trace.params), strict=True)
    )
    read = step.graph.inputs_of(step.roots)
    trace.read_states = tuple(names[symbol] for symbol in step.states if symbol in read)
    sources = zip(states, value_sources(step), gradient_sources(step), strict=True)
    for state, values, gradients in sources:
        if FIRST_INPUT not in values:
            raise UntraceableError(f"it assigns self.{state}, which the input never reaches.")
        if FIRST_INPUT not in gradients:
            trace.detached += ((state, tuple(names[name] for name in sorted(gradients))),)


def first_step(
    trace: Trace, module: Any, dependencies: Dependencies, tensors: Collection[str]
) -> Hashable:
    """Traces with only the states in `tensors` as symbols, since code often treats numbers apart.

    Returns a key for that trace. A number that later steps also have appears as its index there.
    """
    step, params, assigned = _read(trace, module, dependencies, tensors)
    if extra := [name for name in (*params, *assigned) if name not in trace.params + trace.states]:
        raise UntraceableError(f"it uses self.{extra[0]} only on its first step.")
    step, numbers = lift_literals(step, "cpu")
    later = trace.program("cpu", ())[1]
    return text.dump(step), *(str(later.index(n)) if n in later else n for n in numbers)


def _read(
    trace: Trace, module: Any, dependencies: Dependencies, symbolic: Collection[str]
) -> tuple[StepGraph, tuple[str, ...], tuple[str, ...]]:
    """The step, the paths of the tensors that it reads, and the names that it assigns."""
    run = SymbolicRun(symbolic, trace.assumptions, dependencies, module._substitute)
    dependencies.watch_method(type(module)._step, type(module))
    starts = dict(run.assigned)
    try:
        with dependencies.observing(), symbolic_run(run.graph):
            output = type(module)._step(StandIn(module, run), run.x)
    finally:
        trace.assumptions.drop(run.assigned.keys() - set(symbolic))
    dependencies.watch_passes(run.graph.functions)
    # The first step's run comes last, and may call fewer surrogates.
    check = watch_late_reads(run.graph, dependencies, real_object)
    trace.before_backward = check if trace.step is None else trace.before_backward
    if reason := dependencies.guards.impure:
        raise UntraceableError(reason)
    for name, symbol in {"its input": run.x, **run.tensors}.items():
        if symbol.is_changed:
            raise UntraceableError(f"it changes {name} in place.")
    _refuse_shared_states(starts, run.assigned, output)
    output, *values = map(run.x.real, (output, *run.assigned.values()))
    changed = {
        name: node
        for name, node, before in zip(run.assigned, values, state_names(len(values)), strict=True)
        if run.graph.nodes[node].label != before
    }
    params, assigned, next_states = tuple(run.tensors), tuple(changed), changed.values()
    step = StepGraph(Graph(run.graph.nodes), len(params), output, tuple(next_states), ())
    trace.functions |= run.graph.functions
    recorder = weakref.ref(run.graph)
    del run, symbol, starts
    if recorder() is not None and (gc.collect(), recorder())[1] is not None:
        raise UntraceableError("it keeps a value outside the module, such as in a list.")
    return step, params, assigned


def _refuse_shared_states(
    starts: Mapping[str, Any], finals: Mapping[str, Any], output: Any
) -> None:
    """The next step's change in place would reach whatever else has that state's memory."""
    results = [value for value in (output, *finals.values()) if isinstance(value, Symbol)]
    for name, start in starts.items():
        if start.is_changed and isinstance(final := finals.get(name), Symbol):
            sharing = [value for value in results if value.memory is final.memory]
            if final.memory.holder or len(sharing) > 1:
                raise UntraceableError(
                    f"it changes self.{name} in place, while another value or an autograd.Function "
                    "still has that tensor from the step before. Assign a new one."
                )
