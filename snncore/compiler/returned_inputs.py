"""Takes out of a graph's results the inputs that it has changed in place.

`self.mean += x` returns the buffer, only to assign it again. A replay would return a copy.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph

from snncore.compiler import nodes
from snncore.compiler.nodes import first, value_of

_Run = Callable[..., Any]


def remove(graph: Graph) -> Callable[[_Run], _Run]:
    """Returns a wrapper for what runs the graph, which puts those results back."""
    inputs = {
        id(value_of(node)): place
        for place, node in enumerate(graph.find_nodes(op="placeholder"))
        if nodes.is_tensor(node) and not value_of(node).requires_grad
    }
    outputs = first(graph.output_node())
    sources = [inputs.get(id(value_of(each))) for each in outputs]
    pairs = zip(outputs, sources, strict=True)
    graph.output_node().args = (tuple(each for each, source in pairs if source is None),)

    def wrap(run: _Run) -> _Run:
        def run_and_return_inputs(*given: Any) -> Any:
            results = iter(run(*given))
            return [next(results) if place is None else given[place] for place in sources]

        return run if sources.count(None) == len(sources) else run_and_return_inputs

    return wrap
