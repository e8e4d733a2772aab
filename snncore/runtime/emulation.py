"""The reference for low-precision arithmetic: the traced operations, rounded, under autograd."""

from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import CONVERSIONS
from snncore.backends.formats import round_to
from snncore.backends.reference import function_for, scalar
from snncore.program.graph import StepGraph
from snncore.program.trace import Step


def emulated_step(step: StepGraph) -> Step:
    """A step function whose parameters and intermediates have the graph's names."""
    graph, backward = step.graph, step.formats.backward
    hoisted = graph.computed_from(step.params)
    positions = graph.cone(step.roots)

    def advance(x: Tensor, *states: Tensor, **params: Tensor) -> tuple[Any, ...]:
        inputs = {"x": x, **dict(zip(step.states, states, strict=True)), **params}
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
                value = inputs[label]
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

        output, *others = (round_gradient(values[root]) for root in step.roots)
        traces = dict(zip(step.series[1:], others, strict=False))
        return output, *others[len(traces) :], traces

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
