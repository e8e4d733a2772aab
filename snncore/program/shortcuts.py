"""Steps that also compute what comes before or after them. Each new operand or trace is last."""

import dataclasses

from snncore.program.graph import Formats, Graph, StepGraph
from snncore.program.normalized import normalize
from snncore.program.symbol import Symbol
from snncore.program.variables import FIRST_INPUT, input_names, param_names


def after_sum(step: StepGraph, rounding: str | None, *, normalized: bool) -> StepGraph:
    """The step, on the sum of its first input and a new one, rounded to the format `rounding`.

    If the new one is `normalized` first, the step also gains the parameters of `normalize`.
    """
    graph, inputs, params = Graph(), step.input_count + 1, step.param_count + 4 * normalized
    names = (input_names(inputs)[-1], *param_names(params)[step.param_count :])
    addend, *vectors = (Symbol(graph, graph.input(name)) for name in names)
    term = graph.round_to(rounding, normalize(addend, *vectors).node) if vectors else addend.node
    total = graph.round_to(rounding, graph.apply("add", graph.input(FIRST_INPUT), term))
    moved = step.rebuilt_in(graph, {FIRST_INPUT: total})
    return dataclasses.replace(moved, input_count=inputs, param_count=params)


def recording_input(step: StepGraph, rounding: str | None) -> StepGraph:
    """The step, with its first input as a trace. The traces are stored in the format `rounding`."""
    graph = Graph(step.graph.nodes)
    traces = (*step.traces, graph.input(FIRST_INPUT))
    step = dataclasses.replace(step, graph=graph, traces=traces, formats=Formats(storage=rounding))
    return dataclasses.replace(step, is_rounded=rounding is not None)


def with_factor(step: StepGraph, *, as_trace: bool) -> StepGraph:
    """The step, with its output times a new parameter as its output, or else as a new trace."""
    graph, params = Graph(step.graph.nodes), step.param_count + 1
    scaled = graph.apply("mul", step.output, graph.input(param_names(params)[-1]))
    output, traces = (step.output, (*step.traces, scaled)) if as_trace else (scaled, step.traces)
    return dataclasses.replace(step, graph=graph, output=output, traces=traces, param_count=params)


def with_shortcut(step: StepGraph) -> StepGraph:
    """The step, with a new input added to its output."""
    graph, inputs = Graph(step.graph.nodes), step.input_count + 1
    output = graph.apply("add", step.output, graph.input(input_names(inputs)[-1]))
    return dataclasses.replace(step, graph=graph, output=output, input_count=inputs)
