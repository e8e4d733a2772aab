"""Traces a module's step. The attributes that it assigns are its states.

Each `module` here is a `TracedModule`.
"""

import gc
import pickle
import random
import re
import sys
import weakref
from collections.abc import Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from snncore.compat.methods.graphs import gradient_sources, lift_literals, value_sources
from snncore.compat.methods.stand_in import StandIn, SymbolicRun
from snncore.compat.methods.trace import Trace
from snncore.frontend.guards import Guards
from snncore.program import text
from snncore.program.graph import Graph, StepGraph
from snncore.program.symbol import UntraceableError
from snncore.program.variables import FIRST_INPUT, state_names

_ATTEMPTS = 4
_RANDOM = re.compile("rand|bernoulli|normal|uniform|choice|gauss|sample|poisson|dropout")


def fill(trace: Trace, module: Any) -> None:
    """Traces the step into `trace`, first with the usual states and again if it assigns others."""
    trace.states = module._usual_states
    for _ in range(_ATTEMPTS):
        states = trace.states
        step, trace.params, trace.states = _read(trace, module, states)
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


def first_step(trace: Trace, module: Any, tensors: Collection[str]) -> Hashable:
    """Traces with only the states in `tensors` as symbols, since code often treats numbers apart.

    Returns a key for that trace. A number that later steps also have appears as its index there.
    """
    step, params, assigned = _read(trace, module, tensors)
    if extra := [name for name in (*params, *assigned) if name not in trace.params + trace.states]:
        raise UntraceableError(f"it uses self.{extra[0]} only on its first step.")
    step, numbers = lift_literals(step, "cpu")
    later = trace.program("cpu", ())[1]
    return text.dump(step), *(str(later.index(n)) if n in later else n for n in numbers)


@torch.enable_grad()
def _read(
    trace: Trace, module: Any, symbolic: Collection[str]
) -> tuple[StepGraph, tuple[str, ...], tuple[str, ...]]:
    """The step, the paths of the tensors that it reads, and the names that it assigns."""
    run, generators = (
        SymbolicRun(symbolic, trace.assumptions, module._substitute),
        _generators(),
    )
    try:
        output = type(module)._step(StandIn(module, run), run.x)
    finally:
        trace.assumptions.drop(run.assigned.keys() - set(symbolic))
    # Another thread may have drawn the numbers, so the step must also name a random function.
    if _generators() != generators and any(
        map(_RANDOM.search, Guards(trace.assumptions.functions).names)
    ):
        raise UntraceableError("it draws random numbers. Add the noise to its input instead.")
    for name, symbol in {"its input": run.x, **run.tensors}.items():
        if run.graph.nodes[symbol.node].op != "input":
            raise UntraceableError(f"it changes {name} in place.")
    output, *values = map(run.x.real, (output, *run.assigned.values()))
    changed = {
        name: node
        for name, node, before in zip(run.assigned, values, state_names(len(values)), strict=True)
        if run.graph.nodes[node].label != before
    }
    params, assigned, next_states = tuple(run.tensors), tuple(changed), changed.values()
    step = StepGraph(Graph(run.graph.nodes), len(params), output, tuple(next_states), ())
    recorder = weakref.ref(run.graph)
    del run, symbol
    if recorder() is not None and (gc.collect(), recorder())[1] is not None:
        raise UntraceableError("it keeps a value outside the module, such as in a list.")
    return step, params, assigned


def _generators() -> tuple[object, ...]:
    numpy = sys.modules.get("numpy")
    with ThreadPoolExecutor(1) as thread:  # A new thread is free of modes such as fake tensors.
        of_torch = thread.submit(lambda: torch.get_rng_state().tolist()).result()
    of_numpy = numpy and pickle.dumps(numpy.random.get_state())
    return random.getstate(), of_numpy, of_torch
