"""Reverse-mode differentiation, which adds each gradient to the graph as new nodes."""

import math
from collections.abc import Callable, Container, Iterable, Mapping

from snncore.program.decompositions import where
from snncore.program.graph import ROUNDING_OPS, Graph
from snncore.program.symbol import Symbol

_Gradients = tuple[Symbol | None, ...]


def _to_larger(g: Symbol, a: Symbol, b: Symbol) -> _Gradients:
    share = where(a == b, g * 0.5, g)
    return where(a < b, 0, share), where(a > b, 0, share)


def _power(g: Symbol, y: Symbol, base: Symbol, exponent: Symbol) -> _Gradients:
    return (
        where(exponent == 0, 0, g * (exponent * base ** (exponent - 1))),
        g * where((base == 0) & (exponent >= 0), 0, y * base.log()),
    )


# (incoming gradient, result, *arguments) -> a gradient for each argument. Ties follow torch.
# An operation that is not listed passes no gradient.
_RULES: dict[str, Callable[..., _Gradients]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "pow": _power,
    "maximum": lambda g, y, a, b: _to_larger(g, a, b),
    "minimum": lambda g, y, a, b: _to_larger(g, b, a),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * a.sign(),),
    "sqrt": lambda g, y, a: (g / (2 * y),),
    "exp": lambda g, y, a: (g * y,),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "sigmoid": lambda g, y, a: (g * (1 - y) * y,),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi) * (-(a * a)).exp()),),
    "sin": lambda g, y, a: (g * a.cos(),),
    "cos": lambda g, y, a: (-g * a.sin(),),
    # A float32 tensor has a float32 gradient.
    "single": lambda g, y, a: (Symbol(g.graph, g.graph.apply("single", g.node)),),
    **dict.fromkeys(ROUNDING_OPS, lambda g, y, a: (g,)),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "with_slope": lambda g, y, value, u, slope: (None, g * slope, None),
}


def backpropagate(
    graph: Graph,
    seeds: Iterable[tuple[int, int]],
    stop_at: Container[int] = (),
    rounding: str | None = None,
    masks: Mapping[int, int] | None = None,
) -> dict[int, int]:
    """Map each node that the seeds reach to the node that holds its gradient.

    A seed pairs a node with its incoming gradient. Nodes in `stop_at` receive a gradient but pass
    none on. Each gradient that is passed is rounded to the format `rounding`, and so is their sum
    at a node outside `stop_at`. A node in `masks` passes exactly 0 where its condition is false.
    """
    gradients: dict[int, int] = {}

    def receive(node: int, gradient: int) -> None:
        earlier, gradient = gradients.get(node), graph.round_to(rounding, gradient)
        gradients[node] = gradient if earlier is None else graph.apply("add", earlier, gradient)

    for node, gradient in seeds:
        receive(node, gradient)
    for node in reversed(graph.cone(gradients)):
        op, args, _ = graph.nodes[node]
        if node not in gradients or node in stop_at:
            continue
        gradients[node] = graph.round_to(rounding, gradients[node])
        if op in _RULES:
            passed = _RULES[op](*(Symbol(graph, n) for n in (gradients[node], node, *args)))
            for arg, symbol in zip(args, passed, strict=True):
                if symbol is not None and masks and node in masks:
                    receive(arg, graph.apply("where", masks[node], symbol.node, graph.constant(0)))
                elif symbol is not None:
                    receive(arg, symbol.node)
    return gradients
