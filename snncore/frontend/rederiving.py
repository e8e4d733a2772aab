"""Traces a step's derivatives again, with the values that they would read now.

Each gets the `ctx` or the surrogate of the first trace, so the forward pass stays as it was.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from snncore.program.graph import Graph, Node, StepGraph
from snncore.program.own_gradients import Context
from snncore.program.recorder import Derivative, StepRecorder
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Symbol
from snncore.program.trace import symbolic_run
from snncore.runtime.spike import Surrogate


def attributes_of(owner: Context | Surrogate) -> dict[str, Any]:
    return owner._attributes() if isinstance(owner, Surrogate) else vars(owner)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to a value, and to all inside a `ctx`, a surrogate or a plain container."""
    if isinstance(value := change(value), Surrogate | Context):
        changed = {name: mapped(each, change) for name, each in attributes_of(value).items()}
        if isinstance(value, Surrogate):
            return value._from_attributes(changed)
        value = copy.copy(value)
        value.__dict__.update(changed)
    if type(value) not in (tuple, list, dict):
        return value
    items = [*value.values()] if type(value) is dict else [*value]
    results = [mapped(item, change) for item in items]
    if all(map(operator.is_, results, items)):
        return value  # Not a copy, since the user may still change their own container.
    return dict(zip(value, results, strict=True)) if type(value) is dict else type(value)(results)


def moved_to(graph: Graph, value: Any) -> Any:
    """Moves a symbol to a graph that has the same nodes. Returns any other value as it is."""
    if not isinstance(value, Symbol):
        return value
    return Symbol(graph, value.node, narrow=value.narrow, selection=value.selection)


def with_new_slopes(
    step: StepGraph, nodes: Sequence[Node], derivatives: Sequence[Derivative]
) -> StepGraph:
    """Returns `step` with new derivatives. Both count their positions in `nodes`."""
    graph = StepRecorder(nodes)
    move = functools.partial(moved_to, graph)
    replaced: dict[int, int] = {}
    with symbolic_run(graph):
        for each in derivatives:
            graph.draw_count = each.draws_before
            for old, new in each.derive(mapped(each.owner, move), mapped(each.operands, move)):
                if replaced.setdefault(old, new) != new:
                    raise UntraceableError(f"{each} shares a result with another derivative.")
    rebuilt, moved = Graph(), dict[int, int]()
    for position in range(len(nodes)):
        result, needed = replaced.get(position, position), [position]
        if result != position:  # The replacement may need new nodes, which must come first.
            needed = [at for at in graph.cone([result]) if at not in moved]
        for at in needed:
            node = graph.nodes[at]
            moved[at] = rebuilt.intern(node._replace(args=tuple(moved[arg] for arg in node.args)))
        moved[position] = moved[result]
    return step.renumbered(rebuilt, moved)
