"""Steps that count, for a monitor."""

import dataclasses

from snncore.program.graph import Graph, StepGraph
from snncore.program.variables import FIRST_INPUT, state_names


def with_count(step: StepGraph) -> StepGraph:
    """The step, with the sum of its outputs as one more state."""
    graph = Graph(step.graph.nodes)
    count = graph.input(state_names(len(step.states) + 1)[-1])
    next_states = (*step.next_states, graph.apply("add", count, step.output))
    return dataclasses.replace(step, graph=graph, next_states=next_states, has_count=True)


def tally() -> StepGraph:
    """Makes a step that counts its inputs other than 0, and notes any other than -1, 0 and 1."""
    graph = Graph()
    x, active, graded = map(graph.input, (FIRST_INPUT, *state_names(2)))
    zero, one = graph.constant(0), graph.constant(1)
    is_active = graph.apply("where", graph.apply("ne", x, zero), one, zero)
    is_graded = graph.apply("ne", graph.apply("abs", x), is_active)
    next_states = (
        graph.apply("add", active, is_active),
        graph.apply("where", is_graded, one, graded),
    )
    return StepGraph(graph, 0, x, next_states, ())
