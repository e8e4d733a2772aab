"""Calls each neuron's kernels directly, in the place of its op, and drops what nobody reads."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.backends.selection import Preference
from snncore.compiler import nodes
from snncore.ops.block import Block, traced_step
from snncore.program import text
from snncore.program.graph import StepGraph
from snncore.program.plan import CHUNK
from snncore.program.program import Program
from snncore.runtime.call import Options
from snncore.runtime.call_cache import as_template
from snncore.runtime.op_call import op_operands

# More checkpoints than this would take more memory than the filter's stored output.
_MOST_CHECKPOINTED = CHUNK


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """The target of a node that runs a block.

    The node's arguments are the op's operands, and its keywords those of `Block.run`. It returns
    the output, the traces and the states.
    """

    block: Block
    kinds: str  # As in the op's call.
    options: Options
    __name__ = "scan"

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[float],
        lengths: Tensor | None,
        **parts: Any,
    ) -> list[Tensor]:
        neuron = self.block.neuron
        operands = op_operands(neuron.step, tensors, self.kinds, numbers, lengths)
        call = as_template(traced_step(neuron), operands, self.options)
        return self.block.run(*call, **parts).flat()

    def refusal(self, block: Block, x: Tensor) -> str | None:
        """Why `block` cannot take the place of this one's, on input like `x`."""
        return block.refusal(Preference.resolve(self.options.backend), x.device)


def extend(node: Node, block: Block, **parts: Node) -> None:
    """Makes the node run `block`, which takes those further tensors."""
    scan: Any = node.target
    results, x = [*nodes.value_of(node)], nodes.value_of(tensors_of(node)[0])
    if block.returns_input > scan.block.returns_input:
        results.insert(place := len(block.program.step.traces), x)
        for at, result in results_of(node):
            result.update_arg(1, at + (at >= place))
    if block.counts_spikes > scan.block.counts_spikes:
        results.append(nodes.fake_like(x, x.shape[1:]))
    node.meta[nodes.VALUE] = results
    nodes.retarget(node, dataclasses.replace(scan, block=block), *node.args, **node.kwargs, **parts)


def keeps_too_much(step: StepGraph, node: Node) -> bool:
    """Whether backward would have to recompute a long filter, if the node ran that step."""
    is_long = step.has_filter and len(step.checkpointed) > _MOST_CHECKPOINTED
    return is_long and any(nodes.is_tracked(user) for user in node.users)


def scan_of(node: Any) -> Scan | None:
    return node.target if isinstance(node, Node) and isinstance(node.target, Scan) else None


def tensors_of(node: Node) -> list[Node]:
    return list(nodes.first(node))


def results_of(node: Node) -> list[tuple[Any, Node]]:
    """The nodes that take the node's results, each after the result's place."""
    return [(user.args[1], user) for user in node.users]


def rewrite(graph: Graph) -> int:
    """Returns the number of neurons whose final state is dropped."""
    dropped = 0
    for node in graph.find_nodes(op="call_function", target=torch.ops.snncore.scan_forward.default):
        if node.kwargs or any(user.target is not operator.getitem for user in node.users):
            continue
        given: Any = (*node.args, None)
        program_text, tensors, kinds, numbers, backend, has_state, _, lengths = given[:8]
        for user in [user for user in node.users if not user.users]:
            graph.erase_node(user)
        program = Program.load(program_text)
        count = len(program.step.traces)
        places = {place for place, _ in results_of(node)}
        if count and places.isdisjoint(range(1, 1 + count)):
            program = _without_traces(program)
            for place, user in results_of(node):
                user.update_arg(1, place and place - count)
        final_state = any(place > count for place in places)
        dropped += has_state and not final_state
        output, *others = nodes.value_of(node)  # The op's has what backward needs after these.
        states = others[count : count + len(program.step.states) * final_state]
        node.meta[nodes.VALUE] = [output, *others[: len(program.step.traces)], *states]
        block = Block(program, nodes.value_of(tensors[0]).dtype)
        scan = Scan(block, kinds, Options(final_state, backend))
        nodes.retarget(node, scan, tensors, numbers, lengths)
    return dropped


def _without_traces(program: Program) -> Program:
    return Program.load(text.dump(dataclasses.replace(text.parse(program.text), traces=())))
