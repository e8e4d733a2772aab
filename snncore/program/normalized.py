"""BatchNorm's equations, for tensors and symbols alike, and a step that begins with them."""

import dataclasses
from typing import Any

from snncore.program.graph import Graph, StepGraph
from snncore.program.symbol import Symbol
from snncore.program.variables import FIRST_INPUT, input_names, param_names


def normalize(x: Any, mean: Any, invstd: Any, weight: Any, bias: Any) -> Any:
    # Folding the mean into the bias would cancel digits when it is far from zero.
    return (x - mean) * (invstd * weight) + bias


def through_statistics(
    x: Any, mean: Any, invstd: Any, weight: Any, dweight: Any, dbias: Any, share: Any
) -> Any:
    """The gradient that reaches `x` through the batch's mean and variance."""
    factor = -(invstd * weight) * share
    return (x - mean) * (factor * invstd * dweight) + factor * dbias


def after_batch_norm(step: StepGraph, rounding: str | None, *, corrected: bool) -> StepGraph:
    """The step, on a first input that is normalised and then rounded to the format `rounding`.

    The step gains the parameters of `normalize`. If `corrected`, it also gains the remaining ones
    of `through_statistics`, whose result it adds to the input's gradient.
    """
    graph = Graph()
    count = step.param_count + (7 if corrected else 4)
    names = (FIRST_INPUT, *param_names(count)[step.param_count :])
    x, mean, invstd, weight, bias, *sums = (Symbol(graph, graph.input(name)) for name in names)
    normalized = graph.round_to(rounding, normalize(x, mean, invstd, weight, bias).node)
    return dataclasses.replace(
        step.rebuilt_in(graph, {FIRST_INPUT: normalized}),
        param_count=count,
        added_gradient=through_statistics(x, mean, invstd, weight, *sums).node if sums else None,
    )


def after_running_norm(step: StepGraph, rounding: str | None, place: int) -> StepGraph:
    """The step, with the input at `place` normalised by running statistics, and then rounded.

    It gains the mean, the variance, the weight, the bias, a bias that the input lacks, and eps.
    """
    graph, count = Graph(), step.param_count + 6
    names = (input_names(step.input_count)[place], *param_names(count)[step.param_count :])
    x, mean, variance, weight, bias, shift, eps = (Symbol(graph, graph.input(n)) for n in names)
    value = normalize(x, mean - shift, 1 / (variance + eps).sqrt(), weight, bias)
    moved = step.rebuilt_in(graph, {names[0]: graph.round_to(rounding, value.node)})
    return dataclasses.replace(moved, param_count=count)


def step_inputs(rounding: str | None, mean: Any, invstd: Any, weight: Any, bias: Any) -> list[Any]:
    """The inputs that `after_step_norm` adds. Each one costs a kernel a load at every step."""
    scale = invstd * weight
    # A 16-bit input leaves float32 enough digits to fold the mean into the bias.
    return [scale, bias.addcmul(mean, scale, value=-1)] if rounding else [scale, bias, mean]


def after_step_norm(step: StepGraph, rounding: str | None, place: int) -> StepGraph:
    """The step, with the input at `place` normalised and then rounded to the format `rounding`.

    It gains `step_inputs`, which get no gradient. That input gets the one of its normalised value.
    """
    graph, names = Graph(), input_names(step.input_count + (2 if rounding else 3))
    given = (names[place], *names[step.input_count :])
    x, scale, bias, *mean = (Symbol(graph, graph.input(name)) for name in given)
    value = graph.round_to(rounding, ((x - mean[0] if mean else x) * scale + bias).node)
    normalized = graph.apply("with_slope", value, x.node, graph.constant(1))
    moved = step.rebuilt_in(graph, {names[place]: normalized})
    return dataclasses.replace(moved, input_count=len(names))


def adding_through_statistics() -> StepGraph:
    """A step that adds `through_statistics` of its first input to its second. It has no state."""
    graph, names = Graph(), (*input_names(2), *param_names(6))
    x, dx, *others = (Symbol(graph, graph.input(name)) for name in names)
    return StepGraph(graph, 6, (dx + through_statistics(x, *others)).node, (), (), input_count=2)
