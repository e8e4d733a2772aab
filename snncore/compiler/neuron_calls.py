"""Finds the neurons' ops in a captured graph, and the backend that each will get."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from snncore import _torch
from snncore.backends.contract import Request
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference, first_accepting
from snncore.compiler import findings, nodes
from snncore.nn.history_layer import HistoryLayer
from snncore.ops.block import NO_KERNELS
from snncore.program.program import Program

_OPS = ("snncore.scan_forward.default", "snncore.recurrent_forward.default")


class NeuronCall(NamedTuple):
    node: Node
    program: Program
    tensors: list[Node]  # The inputs, and then the states and parameters that are tensors.
    backend: str | None


def neuron_calls(graph: Graph) -> Iterator[NeuronCall]:
    for node in graph.nodes:
        if str(node.target) in _OPS:
            given: Any = _torch.op_arguments(node.target, node.args, dict(node.kwargs))
            yield NeuronCall(node, Program.load(given["text"]), given["tensors"], given["backend"])


def note_neurons(captured: GraphModule) -> None:
    """Reports each neuron, also under a checkpoint."""
    graphs = [module.graph for module in captured.modules() if isinstance(module, GraphModule)]
    for call in (call for graph in graphs for call in neuron_calls(graph)):
        x = nodes.value_of(call.tensors[0])
        request = Request(x.device, x.dtype, call.program.operations)
        backend = first_accepting(Preference.resolve(call.backend), request)
        is_kernel = backend is not None and type(backend) is not ReferenceBackend
        kind: Any = "delay" if is_of_a_delay(call.node) else "neuron"
        if not (backend and is_kernel):
            text = NO_KERNELS
        elif kind == "delay":
            text = f"kernels of its own on {backend.name}"
        else:
            text = f"one kernel on {backend.name}, at {nodes.place_of(call.node)}"
        findings.note(findings.Finding(kind, nodes.layer_of(call.node), is_kernel, text))


def is_of_a_delay(node: Node) -> bool:
    """Whether the node comes from the call of a `Filter`, a `Delay` or a `DelayLinear`."""
    innermost = [*node.meta.get("nn_module_stack", {}).values()][-1:]
    return any(isinstance(cls, type) and issubclass(cls, HistoryLayer) for _, cls in innermost)
