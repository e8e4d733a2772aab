"""Calls each neuron's kernels directly, in the place of its op, and drops what nobody reads."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.backends.contract import Request
from snncore.backends.selection import Preference, first_accepting
from snncore.compiler import nodes
from snncore.ops.norm_kernel import unfused_reason
from snncore.program import text
from snncore.program.program import Program
from snncore.runtime.call import Normalization, Options, TracedStep
from snncore.runtime.call_cache import as_template
from snncore.runtime.dispatch import run_program
from snncore.runtime.op_call import op_operands


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """A node's target. It takes the op's operands, and returns the output, traces and states."""

    program: Program
    kinds: str
    backend: str | None
    final_state: bool
    __name__ = "scan"

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[float],
        lengths: Tensor | None,
        norm: Normalization | None = None,
    ) -> list[Tensor]:
        step = self.program.step
        traced = TracedStep(self.program.text, self.program, step.operands, step.trace_names)
        operands = op_operands(step, tensors, self.kinds, numbers, lengths)
        call = as_template(traced, operands, Options(self.final_state, self.backend))
        return run_program(*call, norm).flat()

    def refusal(self, program: Program, x: Tensor) -> str | None:
        """Why `program` cannot take the place of this one, on input like `x`."""
        preference = Preference.resolve(self.backend)
        backend = first_accepting(preference, Request(x.device, x.dtype, self.program.operations))
        if backend is None:
            return "no backend accepts the neuron"
        if reason := unfused_reason(backend, x.dtype, any(text.parse(self.program.text).formats)):
            return reason
        reasons = backend.refusals(Request(x.device, x.dtype, program.operations))
        return f"the {backend.name} backend refuses: {reasons[0]}" if reasons else None


def scan_of(node: Any) -> Scan | None:
    return node.target if isinstance(node, Node) and isinstance(node.target, Scan) else None


def tensors_of(node: Node) -> list[Node]:
    return list(nodes.first(node))


def results_of(node: Node) -> list[tuple[Any, Node]]:
    """The nodes that take its results, each after the result's place."""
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
        nodes.retarget(node, Scan(program, kinds, backend, final_state), tensors, numbers, lengths)
    return dropped


def _without_traces(program: Program) -> Program:
    return Program.load(text.dump(dataclasses.replace(text.parse(program.text), traces=())))
