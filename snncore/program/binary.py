"""Proves from its graph that a step's output is always 0 or 1."""

from snncore.program.graph import GRADIENT_OPS, ROUNDING_OPS, Graph, StepGraph

_COPYING = ("single", *GRADIENT_OPS, *ROUNDING_OPS)


def has_binary_output(step: StepGraph) -> bool:
    return step.output in binary_nodes(step.graph)


def binary_nodes(graph: Graph) -> set[int]:
    """The nodes that are provably 0 or 1.

    A state is not binary, since a caller may start it at any value. Neither is -0.0.
    """
    binary: set[int] = set()
    for position, (op, args, label) in enumerate(graph.nodes):
        if op == "const":
            is_binary = label in ("0.0", "1.0")
        elif op in _COPYING:
            is_binary = args[0] in binary
        elif op == "sub":
            is_binary = graph.constant_value(args[0]) == 1 and args[1] in binary
        else:
            is_closed = op in ("where", "mul", "minimum", "maximum")
            is_binary = is_closed and binary.issuperset(args[-2:])
        if is_binary:
            binary.add(position)
    return binary
