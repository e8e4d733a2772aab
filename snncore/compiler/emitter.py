"""Adds nodes to a graph, each with a fake of its result."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from snncore.compiler import nodes
from snncore.compiler.nodes import VALUE, is_symbolic, value_of

_ORIGINS = ("nn_module_stack", "stack_trace")
_COMBINING = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Pow": operator.pow,
}


class Emitter:
    """`size_of` gives the node for a symbolic size. New nodes go to the graph's insertion point."""

    def __init__(self, graph: Graph, size_of: Callable[[Any], Any] | None = None) -> None:
        self.graph, self.added = graph, list[Node]()
        self.origin: Node | None = None  # The plain model's node that the next ones come from.
        self._size_of = size_of or self._computed_size
        self._sizes: dict[Any, Any] = {}

    def add(self, function: Any, args: Any, kwargs: Any, value: Any) -> Node:
        args, kwargs = map_aggregate((args, kwargs), self.literal)
        name = getattr(function, "__name__", "")
        if getattr(Tensor, name, None) is function:
            node = self.graph.call_method(name, tuple(args), dict(kwargs))
        else:
            node = self.graph.call_function(function, tuple(args), dict(kwargs))
        meta = self.origin.meta if self.origin else {}
        node.meta = {VALUE: value, **{key: meta[key] for key in _ORIGINS if key in meta}}
        self.added.append(node)
        return node

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Node:
        fakes, options = torch.fx.map_arg((args, kwargs), value_of)
        return self.add(function, args, kwargs, nodes.on_fakes(function, *fakes, **options))

    def attribute(self, name: str) -> Node:
        self.added.append(self.graph.create_node("get_attr", name))
        return self.added[-1]

    def literal(self, value: Any) -> Any:
        if not is_symbolic(value):
            return value
        if not isinstance(value, torch.SymInt):
            return bool(value) if isinstance(value, torch.SymBool) else float(value)
        if (expression := value.node.expr).is_number:
            return int(expression)
        if expression not in self._sizes:
            self._sizes[expression] = self._size_of(value)
        return self._sizes[expression]

    def _computed_size(self, size: torch.SymInt) -> Any:
        """A size that cannot be read from the graph's inputs is fixed."""
        found = self.from_inputs(size)
        return int(size) if found is None else found

    def from_inputs(self, size: torch.SymInt) -> Any:
        """Computes it from the sizes of the graph's inputs, if it is a sum or a product of them."""
        known: dict[Any, tuple[Node, int | None]] = {}
        for node in self.graph.find_nodes(op="placeholder"):
            sizes = (
                enumerate(value_of(node).shape)
                if nodes.is_tensor(node)
                else [(None, value_of(node))]
            )
            known |= {x.node.expr: (node, axis) for axis, x in sizes if isinstance(x, torch.SymInt)}

        def build(expression: Any) -> Any:
            if expression.is_Integer:
                return int(expression)
            if expression in known:
                node, axis = known[expression]
                return node if axis is None else self(Tensor.size, node, axis)
            combine = _COMBINING[type(expression).__name__]
            return functools.reduce(functools.partial(self, combine), map(build, expression.args))

        try:
            return build(size.node.expr)
        except KeyError:
            return None

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value_of(node).dtype == dtype else self(Tensor.to, node, dtype)

    def expand(self, node: Node, shape: Sequence[Any]) -> Node:
        is_done = nodes.are_all_equal(value_of(node).shape, shape)
        return node if is_done else self(Tensor.expand, node, tuple(shape))

    def reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        is_done = nodes.are_all_equal(value_of(node).shape, shape)
        return node if is_done else self(Tensor.reshape, node, tuple(shape))

    def move_axis(self, node: Node, source: int, target: int) -> Node:
        return node if source == target else self(Tensor.movedim, node, source, target)


@contextlib.contextmanager
def emitting_before(node: Node) -> Iterator[Emitter]:
    """The new nodes count as that one's in reports."""
    emit = Emitter(node.graph)
    emit.origin, is_tracked = node, getattr(value_of(node), "requires_grad", True)
    with node.graph.inserting_before(node), torch.set_grad_enabled(is_tracked):
        yield emit
