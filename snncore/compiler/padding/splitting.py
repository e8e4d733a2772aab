"""Splits a graph with a symbolic T into a causal part, and what runs before and after that."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from snncore import _torch
from snncore.compiler import functions, nodes
from snncore.compiler.cuda_graphs import cuda
from snncore.compiler.cuda_graphs.padded import Padding, TimeAxis
from snncore.compiler.cuda_graphs.plan import NotReplayable
from snncore.compiler.effects import (
    is_barrier,
    label_memory,
    last_writes,
    memory_of,
    running_statistics_of,
    written_by,
)
from snncore.compiler.emitter import Emitter, emitting_before
from snncore.compiler.neuron_calls import NeuronCall, neuron_calls
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.padding.rules import Time
from snncore.compiler.passes import hidden_work, in_place, sizes
from snncore.compiler.passes.stretches.grouping import stop_reading_shapes
from snncore.compiler.passes.stretches.time_axes import summed_axes
from snncore.ops.real_steps import as_device_count, sum_of_first

_MEANS = functions.named("mean")


def causal_part(captured: GraphModule, inputs: Sequence[Any]) -> "CausalPart | None":
    """Returns None for a fixed T or with no GPU. Raises if a neuron must not see padding."""
    graph = nodes.copy_of(captured.graph)
    series = [value_of(call.tensors[0]) for call in neuron_calls(graph)]
    lengths = [x.shape[0] for x in series if cuda.can_record(x.device)]
    symbols = {s for n in lengths if nodes.is_symbolic(n) for s in n.node.expr.free_symbols}
    given = [x for x in graph.find_nodes(op="placeholder") if isinstance(value_of(x), torch.SymInt)]
    steps = [x for x in given if {value_of(x).node.expr} == symbols]
    return CausalPart(captured, graph, steps[0], inputs) if steps else None


class CausalPart:
    """`module` runs it, on inputs like the `examples`."""

    def __init__(
        self, captured: GraphModule, graph: Graph, steps: Node, inputs: Sequence[Any]
    ) -> None:
        self._graph, self._time = graph, (time := Time(value_of(steps)))
        given = graph.find_nodes(op="placeholder")
        self.place_of_steps = given.index(steps)
        for node in given:  # Dynamo may pass T once for each tensor that has it.
            if node is not steps and nodes.is_symbolic(size := value_of(node)) and time.sets(size):
                if not nodes.are_equal(size, time.steps):
                    raise NotReplayable("one of its numbers follows from T")
                node.replace_all_uses_with(steps)
        label_memory(graph)
        for rewrite in (hidden_work.remove_idle, sizes.rewrite, in_place.rewrite):
            rewrite(graph)
        varying = {node for node in graph.nodes if time.sets(value_of(node))}
        stop_reading_shapes(sorted(_draws(graph, captured)), varying)
        calls = [call for call in neuron_calls(graph) if time.sets(value_of(call.tensors[0]))]
        self._before, self._inside = _partition(graph, time, calls, _draws(graph, captured))
        self._steps, self._counts = steps, dict[int, Node]()
        neurons = {call.node: call for call in calls}
        for node in sorted(self._inside):
            if node in neurons:
                self._stop_at_the_end(neurons[node])
            elif time.sums_steps(node):
                self._sum_real_steps(node)
        self._outputs = [x for x in graph.nodes if x in self._inside and {*x.users} - self._inside]
        part, self._inputs = self._own_graph(steps)
        self.module = GraphModule(captured, part)
        real = dict(zip(given, inputs, strict=True))
        self.examples = [real.get(node, value_of(node)) for node in self._inputs]
        self.padding = Padding(self._axes(self._inputs), self._axes(self._outputs))

    @contextlib.contextmanager
    def _counting(self, node: Node, x: Node) -> Iterator[tuple[Emitter, Node]]:
        """Yields an emitter of nodes in this part, and the number of real steps of `x`."""
        fake, time = value_of(x), self._time.axis_of(x)
        assert time is not None
        with emitting_before(node) as emit:
            if time.offset not in self._counts:
                given = emit(operator.add, self._steps, time.offset), fake.device
                count = emit.add(
                    as_device_count, given, {}, fake.new_empty((), dtype=torch.float32)
                )
                self._before.add(self._counts.setdefault(time.offset, count))
            yield emit, self._counts[time.offset]
        self._inside.update(x for x in emit.added if nodes.is_tensor(x) and x not in self._before)

    def _stop_at_the_end(self, call: NeuronCall) -> None:
        """Gives the neuron `lengths`, so that its final state is that after the real steps."""
        node, x = call.node, call.tensors[0]
        given: Any = _torch.op_arguments(node.target, node.args, dict(node.kwargs))
        with self._counting(node, x) as (emit, count):
            if (lengths := given["lengths"]) is None:
                lengths = emit(Tensor.expand, emit(Tensor.long, count), (value_of(x).shape[1],))
            else:  # A length past the real steps must stay out of range.
                is_past = emit(operator.gt, lengths, count)
                lengths = emit(Tensor.masked_fill, emit(Tensor.long, lengths), is_past, -1)
        node.args, node.kwargs = tuple((given | {"lengths": lengths}).values()), {}

    def _sum_real_steps(self, node: Node) -> None:
        x, y, time = first(node), value_of(node), self._time.axis_of(first(node))
        settings = time and time.axis, sorted(summed_axes(node) or ()), function_of(node) in _MEANS
        with self._counting(node, x) as (emit, count):
            total = emit.add(sum_of_first, (x, count, *settings, y.shape, y.dtype), {}, y)
        total.meta = dict(node.meta)
        self._inside.discard(node)
        nodes.replace(node, total)

    def _own_graph(self, steps: Node) -> tuple[Graph, list[Node]]:
        """It computes its own sizes, which so follow the padded T."""
        members, graph, copies = {*self._inside}, Graph(), dict[Node, Node]()
        for node in reversed(self._graph.nodes):
            if _is_free(node) and node.op != "placeholder" and not members.isdisjoint(node.users):
                members.add(node)
        read = {each for node in members for each in node.all_input_nodes} - members - {steps}
        inputs = [steps, *sorted(read)]
        for node in inputs:
            if node.op != "placeholder" and not nodes.is_tensor(node):
                raise NotReplayable(f"{nodes.place_of(node)} passes on what is no tensor")
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in sorted(members):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(map(copies.__getitem__, self._outputs)))
        return graph, inputs

    def _axes(self, group: Sequence[Node]) -> dict[int, TimeAxis]:
        found: dict[int, Any] = {
            place: self._time.axis_of(node)
            for place, node in enumerate(group)
            if nodes.is_tensor(node) and self._time.sets(value_of(node))
        }
        if None in found.values():
            raise NotReplayable("a tensor has T on several axes")
        return found

    def around(self, run: Callable[..., Sequence[Tensor]]) -> Graph:
        """The whole graph, with a call of `run` in the place of this part."""
        graph, copies = Graph(), dict[Node, Node]()
        early = [x for x in self._graph.nodes if x in self._before or _is_free(x)]
        for node in early:
            copies[node] = graph.node_copy(node, copies.__getitem__)

        def causal_part(*given: Any) -> Sequence[Tensor]:
            return run(*given)

        call = graph.call_function(causal_part, tuple(map(copies.__getitem__, self._inputs)))
        for place, node in enumerate(self._outputs):
            copies[node] = graph.call_function(operator.getitem, (call, place))
        for node in self._graph.nodes:
            if node not in copies and node not in self._inside:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        return graph


def _is_free(node: Node) -> bool:
    """Whether it is an input, or a size or a number that follows from those."""
    if node.op in ("placeholder", "get_attr"):
        return True
    value = value_of(node)
    is_number = nodes.is_symbolic(value) or isinstance(value, torch.Size | int | float)
    return is_number and all(map(_is_free, node.all_input_nodes))


def _partition(
    graph: Graph, time: Time, calls: Collection[NeuronCall], draws: Collection[Node]
) -> tuple[set[Node], set[Node]]:
    """Returns the nodes before the causal part, and those in it. It has every neuron."""
    neurons, writers = {call.node: call for call in calls}, last_writes(graph, _changed_by)
    before, inside, after = set[Node](), set[Node](), dict[Node, Node]()
    late, last_effect = {*neurons}, None  # `late` gets all that follows a neuron.
    for node in graph.nodes:
        if _is_free(node) or node.op == "output":
            continue
        is_surrogate = getattr(node.target, "__name__", "") == "autograd_function_apply"
        if is_barrier(node) and not (written_by(node) or is_surrogate):
            raise NotReplayable(f"{nodes.place_of(node)} switches a mode, or has another effect")
        read = node.all_input_nodes
        late.update([node] * (not late.isdisjoint(read)))
        writes = [writers[at] for at in map(memory_of, (node, *read)) if at in writers]
        has_effect = any(write >= node for write in writes) or node in draws
        is_allowed = time.allows_neuron(neurons[node]) if node in neurons else time.allows(node)
        is_item = node.target is operator.getitem and not nodes.is_tensor(first(node))
        is_allowed = first(node) in inside if is_item else is_allowed and not has_effect
        # Draws and changes keep their order. `after` has the node that has put each one there.
        earlier = [*read, *writes, *[last_effect] * has_effect]
        causes = [after[each] for each in earlier if each in after]
        if causes or (node in late and not is_allowed):
            after[node] = causes[0] if causes else node
        elif is_allowed:
            inside.add(node)
        else:
            _move_with_operands(node, inside, before)
        last_effect = node if has_effect else last_effect
    if culprit := next((after[node] for node in neurons if node in after), None):
        raise NotReplayable(f"{culprit.name} at {nodes.place_of(culprit)} must not see padding")
    for node in reversed(graph.nodes):  # A replay returns copies, so views are made after it.
        is_view = memory_of(node) is not None and memory_of(node) in map(
            memory_of, node.all_input_nodes
        )
        is_item = node.target is operator.getitem and not nodes.is_tensor(first(node))
        if (is_view or node not in late) and not is_item and inside.isdisjoint(node.users):
            inside.discard(node)
    return before, inside


def _draws(graph: Graph, module: GraphModule) -> set[Node]:
    """The nodes that may draw, also inside the passes of an `autograd.Function`."""
    found = {node for node in graph.nodes if functions.may_draw(function_of(node))}
    for node in graph.find_nodes(op="get_attr"):
        body = operator.attrgetter(node.target)(module)
        if isinstance(body, GraphModule) and _draws(body.graph, body):
            found.update(node.users)
    return found


def _move_with_operands(node: Node, source: set[Node], target: set[Node]) -> None:
    pending = [node]
    while pending:
        source.discard(node := pending.pop())
        target.add(node)
        items = () if nodes.is_tensor(node) else node.users
        pending += source.intersection([*node.all_input_nodes, *items])


def _changed_by(node: Node) -> list[Node]:
    """The arguments that it changes in place, with a norm's running statistics in training."""
    return written_by(node) + (running_statistics_of(node) if node.args[5:6] != (False,) else [])
