"""Makes a monitor's measurements part of the graph, and hands them over after each run.

A neuron's kernel sums its own spikes, so its fusions stay, and a rate's gradient costs no pass.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.fx import Graph, Node

from snncore.compiler import nodes
from snncore.compiler.effects import Effects, memory_of
from snncore.compiler.nodes import first, function_of, value_of
from snncore.compiler.passes import scans
from snncore.monitoring import measures, probe
from snncore.monitoring.in_graphs import inputs_from_spikes
from snncore.monitoring.measures import Firing, Form, Inputs, Settings, Weight

_RESULTS: dict[str, Any] = {
    "firing": Firing,
    "inputs": Inputs,
    "feedback": Inputs,
    "weight": Weight,
}
_Run = Callable[..., Sequence[Any]]


@dataclasses.dataclass(eq=False)
class _Observation:
    kind: str
    key: str
    settings: Settings
    node: Node
    output: int | None = None  # The graph's result that is measured after the run instead.


class Monitors:
    """Three passes, and the observations that they share. The constructor finds those."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._count = graph, len(first(graph.output_node()))
        self._observations: list[_Observation] = []
        self.replay_refusal: str | None = None
        for node in graph.find_nodes(op="call_function", target=probe.OP):
            given: Any = node.args
            kind, key, tensors, *flags = given
            self._observations.append(_Observation(kind, key, probe.settings_of(key, *flags), node))
            self._retarget(self._observations[-1], *tensors)
            node.meta[nodes.VALUE] = []

    def _retarget(self, observation: _Observation, *tensors: Any) -> None:
        target = nodes.bound(measures.MEASURES[observation.kind], observation.settings)
        nodes.retarget(observation.node, target, *tensors)

    def _of_kind(self, kind: str) -> list[_Observation]:
        return [each for each in self._observations if each.kind == kind and each.output is None]

    def leave_returned_spikes(self, graph: Graph) -> int:
        """A replay returns copies, and a rate's gradient would go around those."""
        outputs, effects = [*first(graph.output_node())], Effects(graph)
        for observation in self._of_kind("firing"):
            spikes, lengths = observation.node.args
            assert isinstance(spikes, Node)
            if memory_of(spikes) not in effects.returned or not value_of(spikes).requires_grad:
                continue
            if spikes in outputs and memory_of(spikes) not in effects.written and lengths is None:
                observation.output = outputs.index(spikes)
                self._graph.erase_node(observation.node)
            else:
                self.replay_refusal = "a monitor measures spikes that it returns in another form"
        return sum(each.output is not None for each in self._observations)

    def count_in_kernels(self, graph: Graph) -> int:
        """Returns the number of neurons that sum their own spikes."""
        counted, effects = dict[Node, Node](), Effects(graph)
        for observation in self._of_kind("firing"):
            if spikes := _spikes_of(observation):
                observation.settings = observation.settings._replace(is_binary=True)
                if _count_in_kernel(observation, spikes, effects):
                    counted[spikes] = observation.node
                else:
                    self._retarget(observation, *observation.node.args)
        seen: dict[Hashable, Node] = {}
        for observation in self._of_kind("inputs"):
            node, settings = observation.node, observation.settings
            root, *views = nodes.views_before(first(node))
            if memory_of(root) in effects.written:
                continue
            key = (
                root,
                settings.axes,
                *((function_of(v), str(v.args[1:]), str(v.kwargs)) for v in views),
            )
            if not settings.axes and key in seen:  # As a query, a key and a value share theirs.
                self._graph.erase_node(node)
                observation.node = seen[key]
            elif root in counted:
                target = nodes.bound(inputs_from_spikes, settings)
                nodes.retarget(node, target, *node.args, root, counted[root])
            seen[key] = observation.node
        return len(counted)

    def add_outputs(self, graph: Graph) -> int:
        output, effects = graph.output_node(), Effects(graph)
        with self._graph.inserting_before(output):
            self._measure_weights_together(effects)
            fields = {
                each: [nodes.item(each.node, at) for at in range(len(_RESULTS[each.kind]._fields))]
                for each in self._observations
                if each.output is None
            }
            if counted := [
                own for o, own in fields.items() if o.node.target is measures.firing_from_counts
            ]:
                totals = self._graph.call_function(
                    measures.totals, tuple(own[0] for own in counted)
                )
                for place, own in enumerate(counted):
                    own[0] = nodes.item(totals, place)
        output.args = ((*first(output), *itertools.chain(*fields.values())),)
        return len(fields)

    def _measure_weights_together(self, effects: Effects) -> None:
        """Those that the graph is given, and leaves as they are."""
        groups = defaultdict(list)
        for observation in self._of_kind("weight"):
            weight = first(observation.node)
            if weight.op == "placeholder" and memory_of(weight) not in effects.written:
                groups[observation.settings].append(observation)
        for settings, group in groups.items():
            target = nodes.bound(measures.measure_weights, settings)
            together = self._graph.call_function(target, tuple(first(each.node) for each in group))
            for place, observation in enumerate(group):
                self._graph.erase_node(observation.node)
                observation.node = nodes.item(together, place)

    def delivering(self, run: _Run) -> _Run:
        """`run` returns what the rewritten graph does, and the result only the model's share."""
        count = self._count
        observations = [(o.kind, o.key, o.settings, o.output) for o in self._observations]

        def run_and_deliver(*given: Any) -> Sequence[Any]:
            results = run(*given)
            outputs, rest = results[:count], iter(results[count:])
            backward = probe.Backward(results)
            for kind, key, settings, output in observations:
                if output is not None:
                    flags = (settings.form, settings.is_binary)
                    probe.observe_now(kind, key, (outputs[output], None), *flags)
                    continue
                fields = _RESULTS[kind]
                measured = fields(*itertools.islice(rest, len(fields._fields)))
                for sink in probe.sinks_of(key):
                    sink(measured, settings, backward)
            return outputs

        return run_and_deliver if observations else run


def _spikes_of(observation: _Observation) -> Node | None:
    """The binary output of a neuron's kernel, if the observed tensor is a view of one."""
    spikes = nodes.views_before(first(observation.node))[0]
    scan = scans.scan_of(first(spikes))
    if scan is None or spikes.args[1] != 0 or not scan.block.program.is_binary:
        return None
    return spikes


def _is_time_first(observation: _Observation, spikes: Node) -> bool:
    """Whether the observed tensor is `spikes` once its time axis is put first."""
    views, form = nodes.views_before(first(observation.node))[1:], observation.settings.form
    if form is Form.TIME_FIRST or len(views) != 1:
        return form is Form.TIME_FIRST and not views
    shape = value_of(spikes).shape
    if nodes.is_permuting(views[0]):
        swapped = [1, 0, *range(2, len(shape))]
        return form is Form.BATCH_FIRST and nodes.permutation(views[0]) == swapped
    return form is Form.ONE_STEP and nodes.are_all_equal(value_of(views[0]).shape, shape[1:])


def _count_in_kernel(observation: _Observation, spikes: Node, effects: Effects) -> bool:
    neuron = first(spikes)
    scan = scans.scan_of(neuron)
    assert scan is not None
    step, x = scan.block.program.step, value_of(spikes)
    is_plain = neuron.args[2] is None and not (step.has_count or observation.settings.records)
    if not (is_plain and effects.is_private(spikes) and _is_time_first(observation, spikes)):
        return False
    block = scan.block._replace(counts_spikes=True)
    if x.dim() < 2 or scan.refusal(block, x):
        return False
    scans.extend(neuron, block)
    with neuron.graph.inserting_before(observation.node):
        counts = nodes.item(neuron, len(value_of(neuron)) - 1)
    nodes.retarget(
        observation.node, measures.firing_from_counts, counts, scans.tensors_of(neuron)[0]
    )
    return True
