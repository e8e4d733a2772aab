"""Keeps an infinite slope out of the gradient, in the last steps of a state that nobody reads.

autograd skips those steps. A kernel gives them a gradient of zero, and zero times infinity is NaN.
"""

from collections.abc import Collection, Iterable

from snncore.program.autodiff import backpropagate
from snncore.program.graph import Graph, StepGraph
from snncore.program.variables import numbered

# The operations whose slope can be infinite, each with the arguments that can make it so.
_SINGULAR = {"div": (1,), "pow": (0, 1), **dict.fromkeys(("sqrt", "log", "log1p", "exp"), (0,))}


class UnusedStates:
    """Keeps a flag for each state, which says whether any gradient has reached it yet.

    A step with no such slope behind its states gets no flags, and so no more code.
    """

    def __init__(
        self,
        step: StepGraph,
        graph: Graph,
        hoisted: set[int],
        series: Iterable[int],
        arriving: Collection[str],
    ) -> None:
        """`series` get a gradient at each step, and the states in `arriving` after the last."""
        self.setup: dict[str, int] = {}
        self.retreat: dict[str, int] = {}
        self.masks: dict[int, int] = {}  # For each node, when it passes its gradient on.

        def reached(roots: Iterable[int]) -> set[int]:
            scratch = Graph(step.graph.nodes)
            return {*backpropagate(scratch, [(n, scratch.constant(1)) for n in roots], hoisted)}

        always = reached(series)
        behind = [reached([node]) - always for node in step.next_states]
        if not any(_is_singular(graph, node, hoisted) for node in set().union(*behind)):
            return
        flags = numbered("u", len(step.states))
        zero, one = graph.constant(0), graph.constant(1)

        def is_reached(node: int) -> int:
            total = one if node in always else zero
            for flag, nodes in zip(flags, behind, strict=True):
                total = graph.apply("add", total, graph.input(flag)) if node in nodes else total
            return graph.apply("lt", zero, total)

        self.masks = {node: is_reached(node) for node in sorted(set().union(*behind))}
        for flag, state in zip(flags, step.states, strict=True):
            self.setup[flag] = one if state in arriving else zero
            self.retreat[flag] = graph.apply("where", is_reached(graph.input(state)), one, zero)


def _is_singular(graph: Graph, node: int, hoisted: set[int]) -> bool:
    op, args, _ = graph.nodes[node]
    return any(args[index] not in hoisted for index in _SINGULAR.get(op, ()))
