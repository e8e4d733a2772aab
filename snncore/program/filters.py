"""A filter over time as a step, and two steps that run as one."""

import dataclasses

from snncore.program.graph import Graph, StepGraph
from snncore.program.variables import FIRST_INPUT, input_names, param_names, state_names


def filter_step(taps: int) -> StepGraph:
    """Makes the step of `y[t] = sum(p[k] * x[t - k])`, with one parameter for each tap.

    State `k` holds what earlier inputs will add to the output `k` steps from now. No slope depends
    on those sums, so backward needs none of them.
    """
    graph = Graph()
    x, pending = graph.input(FIRST_INPUT), [*map(graph.input, state_names(taps - 1))]
    terms = [graph.apply("mul", graph.input(name), x) for name in param_names(taps)]
    sums = [graph.apply("add", *pair) for pair in zip(pending, terms, strict=False)]
    output, *next_states = *sums, terms[-1]
    return StepGraph(graph, taps, output, tuple(next_states), (), has_filter=True)


def chained(first: StepGraph, second: StepGraph, rounding: str | None) -> StepGraph:
    """The step that gives `second` the output of `first`, rounded to the format `rounding`.

    Its later inputs, states, parameters and traces are those of `first`, then those of `second`.
    """
    graph = Graph()
    first = first.rebuilt_in(graph, {})
    inputs = input_names(first.input_count + second.input_count - 1)
    states = state_names(len(first.states) + len(second.states))
    params = param_names(first.param_count + second.param_count)
    names = (
        *zip(second.inputs[1:], inputs[first.input_count :], strict=True),
        *zip(second.states, states[len(first.states) :], strict=True),
        *zip(second.params, params[first.param_count :], strict=True),
    )
    moved = {old: graph.input(new) for old, new in names}
    second = second.rebuilt_in(graph, moved | {FIRST_INPUT: graph.round_to(rounding, first.output)})
    return dataclasses.replace(
        second,
        param_count=len(params),
        next_states=first.next_states + second.next_states,
        traces=first.traces + second.traces,
        input_count=len(inputs),
        has_filter=first.has_filter or second.has_filter,
    )
