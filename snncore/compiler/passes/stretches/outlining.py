"""Replaces a group of causal nodes with one call, which runs their graph on each stretch."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from snncore.backends.contract import arithmetic_dtype
from snncore.compiler import functions, nodes
from snncore.compiler.effects import MEMORY, Effects, memory_of
from snncore.compiler.emitter import Emitter
from snncore.compiler.nodes import VALUE, first, function_of, value_of
from snncore.compiler.passes import recomputation, scans
from snncore.compiler.passes.layout import plain_order
from snncore.compiler.passes.stretches.carriers import Carrier, State, carrier_of
from snncore.compiler.passes.stretches.time_axes import Axes, summed_axes
from snncore.ops import continuing
from snncore.ops.stretches import Input, Output, Stretches
from snncore.runtime.copies import can_change


class Group(NamedTuple):
    steps: Any
    axes: Axes  # Each member's time axis, or -1 for a sum over time or a value at its end.
    operands: dict[Node, Axes]  # Those of each member that vary over time. It lacks the items.
    later: list[Node]  # The nodes among the members that read their results.


def outline(
    group: Group, length: int, optimize: Callable[[Graph], object], recompute: bool
) -> None:
    graph, last = max(group.operands).graph, max(group.operands)
    effects, results = Effects(graph), [x for x in group.axes if {*x.users} - group.axes.keys()]
    after = last.next
    with graph.inserting_before(after), torch.enable_grad():
        emit = Emitter(graph)
        emit.origin = max(filter(carrier_of, group.operands))
        body = _Body(group, length, emit, effects)
        outputs = [*map(body.output, results)]
        body.graph.output((*map(body.copies.__getitem__, results), *body.next_states))
        given = [_safe(x, role, effects, emit) if recompute else x for x, role in body.inputs]
        weights = [x for x, role in body.inputs if _is_weight(x, group, effects)]
        states = [_initial(state, body.device, emit) for state in body.states]
        roles = [role for _, role in body.inputs]
        runnables = _runnables(body.graph, optimize)
        target = Stretches(*runnables, length, body.device, roles, outputs, recompute)
        arguments = group.steps, given, states, weights
        call = emit.add(target, arguments, {}, [*map(value_of, results)])
        call.meta[nodes.IS_STRETCHED] = True
        for place, result in enumerate(results):
            found = _finished(result, nodes.item(call, place), outputs[place], emit)
            found.meta = dict(result.meta)
            result.replace_all_uses_with(found, lambda user: user not in group.axes)
    for node in group.later:
        if node < call:
            after.prepend(node)
    for node in sorted(group.axes, reverse=True):
        graph.erase_node(node)


def _runnables(graph: Graph, optimize: Callable[[Graph], object]) -> tuple[Any, Any]:
    """The passes build in a stretch's length. So a shorter one runs the graph as it is."""
    plain = nodes.copy_of(graph)
    optimize(graph)
    for each in (graph, plain):
        recomputation.make_repeatable(each)
    return GraphModule({}, graph).forward, GraphModule({}, plain).forward


class _Body:
    """The graph of one stretch. It takes the first step's index, the states and the `inputs`."""

    def __init__(self, group: Group, length: int, outer: Emitter, effects: Effects) -> None:
        self._group, self._length, self._outer, self._effects = group, length, outer, effects
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.inputs: dict[tuple[Node, Input], Node] = {}
        self.states: list[State] = []
        self.next_states: list[Node] = []
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}
        like = next(value_of(x) for each in group.operands.values() for x in each)
        self.device = like.device
        self._first_step = self._last_state = self.graph.placeholder("first_step")
        self._first_step.meta[VALUE] = like.new_empty((), dtype=torch.float32)
        for node in group.operands:
            if carrier := carrier_of(node):
                self._continue(node, carrier)
            else:
                self._copy(node)

    def _placeholder(self, after: Node, value: Any) -> Node:
        with self.graph.inserting_after(after):
            node = self.graph.placeholder(f"x{len(self.graph.nodes)}")
        node.meta[VALUE] = value
        return node

    def _operand(self, x: Node, user: Node, lengths: Node | None = None) -> Node:
        if x.graph is self.graph or x in self.copies:
            return self.copies.get(x, x)
        role = Input(self._group.operands[user].get(x), x is lengths)
        is_whole = role.axis is None or not self._effects.is_private(x)
        if function_of(user) in functions.PRODUCTS and is_whole and nodes.is_tensor(x):
            x = self._cast(x, value_of(user).dtype)
        if (x, role) not in self.inputs:
            last = self.graph.find_nodes(op="placeholder")[-1]
            node = self.inputs[x, role] = self._placeholder(last, self._cut(value_of(x), role.axis))
            node.meta[MEMORY] = x if memory_of(x) is None and nodes.is_tensor(x) else memory_of(x)
        return self.inputs[x, role]

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        """Casts it once, where autocast would do so in each stretch."""
        if (x, dtype) not in self._casts:
            self._casts[x, dtype] = self._outer.cast(x, dtype)
        return self._casts[x, dtype]

    def _cut(self, value: Any, axis: int | None) -> Any:
        """A fake of one stretch of it."""
        if axis is None or axis < 0:
            return value
        if not isinstance(value, Tensor):
            return [self._cut(each, axis) for each in value]
        shape = [*value.shape]
        shape[axis] = shape[axis] // self._group.steps * self._length
        like = {"dtype": value.dtype, "device": value.device, "requires_grad": value.requires_grad}
        with value.fake_mode:  # type: ignore[attr-defined]
            return torch.empty_permuted(shape, plain_order(value), **like)  # type: ignore[arg-type]

    def _add(self, node: Node, function: Any, args: Any, kwargs: Any) -> Node:
        """Adds the call that stands for that node."""
        op = "call_method" if isinstance(function, str) else "call_function"
        copy = self.copies[node] = self.graph.create_node(op, function, tuple(args), dict(kwargs))
        copy.meta = {**node.meta, VALUE: self._cut(value_of(node), self._group.axes[node])}
        return copy

    def _copy(self, node: Node) -> None:
        function, args, kwargs, axis = node.target, node.args, node.kwargs, self._group.axes[node]
        if nodes.is_rearranging(node) and not _keeps_axes(node):  # Its sizes may include T.
            sizes = [-1 if at == axis else n for at, n in enumerate(value_of(node).shape)]
            shape = [*map(self._outer.literal, sizes)]
            function, args, kwargs = "reshape", (first(node), shape), {}
        elif nodes.is_cast(node):
            function, args, kwargs = "to", (first(node), value_of(node).dtype), {}
        elif axis < 0 and function_of(node) in functions.SUMMING:
            function, args = "sum", (first(node), sorted(summed_axes(node) or ()), True)
            kwargs = {"dtype": arithmetic_dtype(value_of(node).dtype)}
        copy = self._add(node, function, *map_arg((args, kwargs), lambda x: self._operand(x, node)))
        if axis < 0 and function == "sum":
            copy.meta[VALUE] = nodes.on_fakes(torch.sum, *map(value_of, copy.args), **kwargs)
        for item in () if nodes.is_tensor(node) else node.users:
            self._add(item, operator.getitem, (copy, item.args[1]), {})

    def _continue(self, node: Node, carrier: Carrier) -> None:
        values = [value_of(node)] if nodes.is_tensor(node) else value_of(node)
        series, states = self._cut(values[: carrier.series], 0), []
        is_tracked = any(each.requires_grad for each in values)
        for state in carrier.states:
            fake = series[0].new_empty(state.shape, dtype=state.dtype).requires_grad_(is_tracked)
            states.append(self._placeholder(self._last_state, fake))
            self._last_state = states[-1]
        self.states += carrier.states
        function, args = carrier.continued(states, self._first_step)
        args = map_arg(args, lambda x: self._operand(x, node, carrier.lengths))
        call = self.graph.call_function(function, args)
        call.meta = {**node.meta, MEMORY: None}
        call.meta[VALUE] = [*series, *(nodes.another(value_of(each)) for each in states)]
        finals = [nodes.item(call, carrier.series + at) for at in range(len(states))]
        self.next_states += finals
        items: Any = [(0, node)] if nodes.is_tensor(node) else scans.results_of(node)
        for place, item in items:
            if place < carrier.series:
                self._add(item, operator.getitem, (call, place), {})
            elif item.users:
                self.copies[item] = finals[place - len(values)]

    def output(self, result: Node) -> Output:
        if (axis := self._group.axes[result]) >= 0:
            return Output("series", axis, plain_order(result))
        return Output("total" if function_of(result) in functions.SUMMING else "last")


def _keeps_axes(view: Node) -> bool:
    return nodes.is_permuting(view) or function_of(view) is Tensor.contiguous


def _safe(x: Node, role: Input, effects: Effects, emit: Emitter) -> Node:
    """Copies a series that other code may change, unless the plain model keeps it too."""
    if role.axis is None or effects.is_private(x) or not can_change(value_of(x)):
        return x
    products = [each for each in x.users if function_of(each) in functions.PRODUCTS]
    weights = [each.args[1] for each in products if each.args[:1] == (x,) and len(each.args) > 1]
    is_uncast = all(value_of(each).dtype == value_of(x).dtype for each in products)
    return x if is_uncast and any(map(nodes.is_tracked, weights)) else emit(torch.clone, x)


def _is_weight(x: Node, group: Group, effects: Effects) -> bool:
    layers = [user for user in x.users if user in group.axes and user.args[1:2] == (x,)]
    return not effects.is_private(x) and any(
        function_of(layer) in functions.PRODUCTS or carrier_of(layer) for layer in layers
    )


def _initial(state: State, device: torch.device, emit: Emitter) -> Node:
    given = (state.start, tuple(state.shape), state.dtype, device)
    return emit.add(continuing.initial_state, given, {}, [])


def _finished(result: Node, joined: Node, output: Output, emit: Emitter) -> Node:
    """Gives a sum over time the plain model's shape and dtype, and divides it if it is a mean."""
    if output.kind != "total":
        return joined
    x, y = value_of(first(result)), value_of(result)
    is_mean = function_of(result) in functions.named("mean")
    count = math.prod(x.shape[at] for at in summed_axes(result) or ()) if is_mean else 1
    return emit.add(continuing.finish_total, (joined, count, tuple(y.shape), y.dtype), {}, y)
