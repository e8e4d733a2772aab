"""A step with arithmetic joined to its first input, or to its output."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from snncore.program.graph import Graph, StepGraph
from snncore.program.symbol import Symbol
from snncore.program.variables import FIRST_INPUT, input_names, param_names


class Operand(NamedTuple):
    """A tensor, which becomes the step's last input or its last parameter."""

    is_input: bool
    rounding: str | None  # The format that it is rounded to before it is used.


class Operation(NamedTuple):
    """`combine(value, operand)`, rounded to the format `rounding`. A cast combines nothing."""

    combine: Callable[[Any, Any], Symbol] | None
    operand: Operand | float | None
    is_value_first: bool
    rounding: str | None
    passes_gradient: bool  # If so, the value gets the result's gradient as it is.


def joined(step: StepGraph, before: Sequence[Operation], after: Sequence[Operation]) -> StepGraph:
    graph, counts = Graph(), {True: step.input_count, False: step.param_count}

    def apply(operations: Sequence[Operation], node: int) -> int:
        for combine, operand, is_value_first, rounding, passes_gradient in operations:
            other: Any = operand
            if isinstance(operand, Operand):
                counts[operand.is_input] += 1
                names = (input_names if operand.is_input else param_names)(counts[operand.is_input])
                other = Symbol(graph, graph.round_to(operand.rounding, graph.input(names[-1])))
            pair = (Symbol(graph, node), other)[:: 1 if is_value_first else -1]
            result = graph.round_to(rounding, combine(*pair).node if combine else node)
            node = (
                graph.apply("with_slope", result, node, graph.constant(1))
                if passes_gradient
                else result
            )
        return node

    moved = step.rebuilt_in(graph, {FIRST_INPUT: apply(before, graph.input(FIRST_INPUT))})
    output = apply(after, moved.output)
    return dataclasses.replace(
        moved, output=output, input_count=counts[True], param_count=counts[False]
    )
