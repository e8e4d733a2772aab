"""The reference for low-precision arithmetic: the traced operations, rounded, under autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import CONVERSIONS
from snncore.backends.reference import function_for, scalar
from snncore.program.fields import Results
from snncore.program.graph import StepGraph
from snncore.program.variables import SEEDS
from snncore.runtime.call import PythonStep
from snncore.runtime.custom_gradients import rounded, with_slope

DRAWING_LIKE = {"uniform": torch.rand_like, "normal": torch.randn_like}


def emulated_step(step: StepGraph) -> PythonStep:
    """Follows the graph, with torch's own functions. Any draws are torch's too."""
    graph, backward = step.graph, step.formats.backward
    hoisted = graph.computed_from(step.params)
    positions = [at for at in graph.cone(step.roots) if graph.nodes[at].label not in SEEDS]

    def advance(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Results[Tensor]:
        names, x = (*step.inputs, *step.states, *step.params), inputs[0]
        named = dict(zip(names, (*inputs, *states, *params), strict=True))
        values: dict[int, Tensor] = {}

        def round_gradient(value: Tensor) -> Tensor:
            """For each neuron, before any sum over neurons."""
            if not backward or not (
                value.requires_grad or (_torch.is_transformed() and value.is_floating_point())
            ):
                return value
            return rounded(value.expand_as(x), None, getattr(torch, backward))

        for position in positions:
            op, args, label = graph.nodes[position]
            # Arithmetic on parameters alone is done once, so its gradients are sums.
            watched = (lambda value: value) if position in hoisted else round_gradient
            given: list[Any] = [watched(values[arg]) for arg in args if op not in DRAWING_LIKE]
            if op == "input":
                value = named[label]
            elif op == "const":
                value = scalar(float(label), x.dtype, x.device)
            elif op in CONVERSIONS:
                value = rounded(given[0], CONVERSIONS[op], None)
            elif op in DRAWING_LIKE:
                value = DRAWING_LIKE[op](x)
            elif op == "with_slope":
                value = with_slope(*given)
            elif op == "div" and (literal := graph.constant_value(args[1])) is not None:
                value = given[0] / literal  # torch divides by a number in its own way.
            else:
                value = function_for(op)(*given)
            values[position] = watched(value)

        roots = Results(step.output, step.traces, step.next_states)
        return roots.refill(round_gradient(values[root]) for root in roots.flat())

    return advance
