"""The reference for low-precision arithmetic: the traced operations, rounded, under autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import CONVERSIONS
from snncore.backends.formats import round_to
from snncore.backends.reference import function_for, scalar
from snncore.program.fields import Results
from snncore.program.graph import StepGraph
from snncore.runtime.call import PythonStep


def emulated_step(step: StepGraph) -> PythonStep:
    """Follows the graph, with torch's own functions."""
    graph, backward = step.graph, step.formats.backward
    hoisted = graph.computed_from(step.params)
    positions = graph.cone(step.roots)

    def advance(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Results[Tensor]:
        names, x = (*step.inputs, *step.states, *step.params), inputs[0]
        named = dict(zip(names, (*inputs, *states, *params), strict=True))
        values: dict[int, Tensor] = {}

        def round_gradient(value: Tensor) -> Tensor:
            """For each neuron, before any sum over neurons."""
            if not backward or not value.requires_grad:
                return value
            return rounded(value.expand_as(x), None, getattr(torch, backward))

        for position in positions:
            op, args, label = graph.nodes[position]
            # Arithmetic on parameters alone is done once, so its gradients are sums.
            watched = (lambda value: value) if position in hoisted else round_gradient
            given: list[Any] = [watched(values[arg]) for arg in args]
            if op == "input":
                value = named[label]
            elif op == "const":
                value = scalar(float(label), x.dtype, x.device)
            elif op in CONVERSIONS:
                value = rounded(given[0], CONVERSIONS[op], None)
            elif op == "with_slope":
                value = _WithSlope.apply(*torch.broadcast_tensors(given[0].detach(), *given[1:]))
            elif op == "div" and (literal := graph.constant_value(args[1])) is not None:
                value = given[0] / literal  # torch divides by a number in its own way.
            else:
                value = function_for(op)(*given)
            values[position] = watched(value)

        roots = Results(step.output, step.traces, step.next_states)
        return roots.refill(round_gradient(values[root]) for root in roots.flat())

    return advance


def rounded(value: Tensor, forward: torch.dtype | None, backward: torch.dtype | None) -> Tensor:
    """Rounds the value to `forward` and its gradient to `backward`. None passes either as it is."""
    result: Tensor = _Round.apply(value, forward, backward)
    return result


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, forward: torch.dtype | None, backward: Any) -> Tensor:
        ctx.format = backward
        ctx.set_materialize_grads(False)
        return round_to(value, forward) if forward else value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None and ctx.format:
            gradient = rounded(gradient, ctx.format, None)
        return gradient, None, None


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, u: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None if gradient is None else gradient * ctx.saved_tensors[0], None
