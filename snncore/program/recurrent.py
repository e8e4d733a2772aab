"""The plans of a step whose output comes back, through a weight, to some of its inputs.

The product with the weight mixes neurons, so it is in no plan. A plan reads the product's result
as a variable, and the kernel's skeleton sets that between steps. It also applies any taps.
"""

import dataclasses
from collections.abc import Collection, Sequence

from snncore.program import plan
from snncore.program.graph import Graph, StepGraph
from snncore.program.lower import Target
from snncore.program.plan import Plan, Statement
from snncore.program.variables import (
    FIRST_INPUT,
    OUTPUT,
    gradient_of,
    input_names,
    numbered,
    state_names,
)


def with_feedback(step: StepGraph, into: tuple[int, ...], has_taps: bool = False) -> StepGraph:
    """The step, with a current for each input in `into`, and any taps and the weight as parameters.

    The last output is one more state, so that it stays after a sample's length.
    """
    states, params = (*step.next_states, step.output), step.param_count + has_taps + 1
    step = dataclasses.replace(step, next_states=states, param_count=params)
    return dataclasses.replace(step, into=into, has_taps=has_taps)


def for_one_step(step: StepGraph) -> StepGraph:
    """The step with one more state, which comes in as a current and leaves as the output.

    The current is added to the first input. So a single step needs no product in its kernel.
    """
    graph, current = Graph(), state_names(len(step.states) + 1)[-1]
    total = graph.apply("add", graph.input(FIRST_INPUT), graph.input(current))
    step = step.rebuilt_in(graph, {FIRST_INPUT: total})
    return dataclasses.replace(step, next_states=(*step.next_states, step.output))


def first_currents(step: StepGraph) -> tuple[str, ...]:
    """The variables that a call gives the currents of the first step in."""
    return numbered("q", len(step.into))


def product_of(step: StepGraph, *, backward: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The variables that a pass sends into the product, and those that receive its result."""
    if not backward:
        return (OUTPUT,), input_names(step.input_count + len(step.into))[step.input_count :]
    # The gradient that comes back through the weight arrives as that of one more trace.
    returning = gradient_of(numbered("r", len(step.traces) + 1)[-1])
    return tuple(gradient_of(step.inputs[place]) for place in step.into), (returning,)


def plan_forward(step: StepGraph, target: Target, final_state: bool, kept: Sequence[str]) -> Plan:
    """The variables in `kept` become further traces. An input's trace has its current added."""
    graph, (_, currents), firsts = Graph(), product_of(step, backward=False), first_currents(step)
    summed = {
        step.inputs[place]: graph.apply("add", *map(graph.input, (step.inputs[place], current)))
        for place, current in zip(step.into, currents, strict=True)
    }
    step = step.rebuilt_in(graph, summed)
    traces = (*step.traces, *(summed.get(name, graph.input(name)) for name in kept))
    step = dataclasses.replace(step, traces=traces, input_count=step.input_count + len(currents))
    found = plan.plan_forward(step, target, final_state=final_state)
    pairs = zip(currents, firsts, strict=True)
    start = found.start + tuple(Statement(current, "copy", (first,)) for current, first in pairs)
    inputs = found.inputs.difference(currents).union(firsts)
    return dataclasses.replace(found, start=start, inputs=inputs)


def plan_backward(
    step: StepGraph, target: Target, *, incoming: Collection[str], wanted: Collection[str]
) -> Plan:
    sent, (returning,) = product_of(step, backward=True)
    step = dataclasses.replace(step, traces=(*step.traces, step.output))
    found = plan.plan_backward(
        step, target, incoming=(*incoming, returning), wanted=(*wanted, *sent), replays=False
    )
    start, inputs = (Statement(returning, "const"),), found.inputs - {returning}
    return dataclasses.replace(found, start=start, inputs=inputs)
