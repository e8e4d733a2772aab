"""Writes a program's `storage` and `forward` formats into its graph."""

from snncore.program.graph import DRAWS, Graph, StepGraph

# Operations whose result needs no rounding if their arguments are already rounded.
_SELECTING = ("where", "neg", "abs", "minimum", "maximum", "detach")


def with_rounding(step: StepGraph) -> StepGraph:
    """Round the inputs and each result. Literals stay unrounded, as in torch's half precision."""
    source, graph, formats = step.graph, Graph(), step.formats
    if not formats.storage and not formats.forward:
        return step
    in_format = {graph.constant(0), graph.constant(1)}
    moved: list[int] = []

    def rounded(node: int) -> int:
        if node not in in_format and not graph.is_boolean(node):
            in_format.add(node := graph.round_to(formats.forward, node))
        return node

    def unrounded(slope: int, u: int) -> int:
        """Copies a slope, which belongs to backward, with no forward rounding except in `u`."""
        copies = {u: moved[u]}
        for position in source.cone([slope]):
            node = source.nodes[position]
            if position != u:
                copies[position] = graph.intern(
                    node._replace(args=tuple(map(copies.__getitem__, node.args)))
                )
                if node.label in step.inputs:
                    copies[position] = graph.round_to(formats.storage, copies[position])
        return copies[slope]

    for node in source.nodes:
        args = [moved[arg] for arg in node.args]
        if node.op in DRAWS:  # A seed keeps all its bits.
            args = [graph.intern(source.nodes[arg]) for arg in node.args]
        if node.op == "with_slope":
            args[2] = unrounded(node.args[2], node.args[1])
        new = graph.intern(node._replace(args=tuple(args)))
        if node.label in step.inputs:
            new = graph.round_to(formats.storage, new)
        chosen = args[:1] if node.op == "with_slope" else args if node.op in _SELECTING else [new]
        if all(value in in_format or graph.is_boolean(value) for value in chosen):
            in_format.add(new)
        moved.append(new if node.op == "const" else rounded(new))

    return step.renumbered(graph, {root: rounded(moved[root]) for root in step.roots})
