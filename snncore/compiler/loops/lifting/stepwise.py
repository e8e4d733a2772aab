"""Runs a cycle that has no kernel a step at a time, with its elementwise parts fused."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from snncore.compiler import nodes
from snncore.compiler.loops.lifting import cycles, kernels
from snncore.compiler.loops.lifting.cycles import Part, Way
from snncore.compiler.loops.lifting.elementwise import is_elementwise
from snncore.compiler.loops.lifting.emitter import Emitter
from snncore.compiler.loops.lifting.kernels import Getter, Kernel
from snncore.compiler.loops.lifting.terms import CARRY, EACH, Term
from snncore.compiler.loops.record import Unliftable
from snncore.compiler.nodes import value_of
from snncore.compiler.passes import scans

FEWEST_FUSED = 3  # With fewer terms, torch's own kernels are as fast.


def run_steps(
    step: Callable[..., Sequence[Tensor]],
    count: int,
    stacked: int,
    states: Sequence[Tensor],
    series: Sequence[Tensor],
    constants: Sequence[Any],
) -> list[Tensor]:
    """`step` returns the next states, then `stacked` results to stack, and then any others.

    This returns those stacks, and then the others as the last step gave them.
    """
    rows, history, results = [each.unbind() for each in series], [], states
    for t in range(count):
        results = step(*results[: len(states)], *(each[t] for each in rows), *constants)
        history.append(results[len(states) : len(states) + stacked])
    stacks = [torch.stack(column) for column in zip(*history, strict=True)]
    return [*stacks, *(each.clone() for each in results[len(states) + stacked :])]


class _Step:
    """The graph of one step. To `Kernel` it looks like a run of one step with no cycle."""

    count = 1

    def __init__(self, part: Part, outer: kernels.Values) -> None:
        self.graph, self._outer, self.following = Graph(), outer, dict[Term, Term]()
        self.emit, self.own = Emitter(self.graph, self._constant), outer.own
        self.reached = outer.reached
        self.constants: list[Any] = []
        self.carries = [term for term in part.terms if term.op is CARRY]
        read = [x for term in part.terms for x in term.inputs if x in outer.own]
        self.inputs = [*dict.fromkeys(each for each in read if each not in part.terms)]
        self._last_given: Node | None = None
        self._nodes: dict[Term, Any] = {}
        for term in (*self.carries, *self.inputs):
            if not term.is_tensor or (term.op is EACH and any(x.has_effect for x in part.terms)):
                raise Unliftable("a cycle in it has a BatchNorm for each step. Share one")
            fake = term.value.new_empty(term.value.shape)
            needs_grad = torch.is_grad_enabled() and term.needs_grad
            self._nodes[term] = self._given(fake.requires_grad_(needs_grad))

    def _given(self, value: Any) -> Node:
        with (
            self.graph.inserting_after(self._last_given)
            if self._last_given
            else self.graph.inserting_before()
        ):
            self._last_given = node = self.graph.placeholder(f"given_{len(self.graph.nodes)}")
        node.meta[nodes.VALUE] = value
        return node

    def _constant(self, operand: Any) -> Node:
        self.constants.append(operand)
        return self._given(value_of(operand))

    def once(self, term: Term) -> Node:
        if term not in self._nodes:
            self._nodes[term] = self._constant(self._outer.once(term))
        node: Node = self._nodes[term]
        return node

    def series(self, term: Term, *, is_exact: bool = True) -> Node:
        return self.emit(Tensor.unsqueeze, self.once(term), 0)

    def is_rounded(self, term: Term) -> bool:
        return False

    def compute(self, members: Sequence[Term], results: Sequence[Term]) -> None:
        parts = [Part(Way.KERNEL if is_elementwise(x) else Way.BATCHED, [x]) for x in members]
        for part in cycles.merged(parts, lambda term: term.inputs):
            if len(part.terms) < FEWEST_FUSED:
                for term in part.terms:
                    self._nodes[term] = self.emit.once(term, self.once)
                continue
            read = {x for term in members if term not in part.terms for x in term.inputs}
            wanted = [term for term in part.terms if term in read or term in results]
            for term, getter in Kernel(part, wanted, [], self).emit()[0].items():  # type: ignore[arg-type]
                row = self.emit(Tensor.squeeze, getter(), 0)
                self._nodes[term] = self.emit.cast(row, term.value.dtype)
        self.graph.output([*map(self.once, results)])
        scans.rewrite(self.graph)


def emit(
    part: Part, series: Sequence[Term], lasts: Sequence[Term], values: kernels.Values, root: Any
) -> tuple[dict[Term, Getter], dict[Term, Getter]]:
    """Returns a getter for each series and each last value. `root` gets the step's graph."""
    if not all(term.is_tensor for term in (*series, *lasts)):
        raise Unliftable(f"{part.terms[0].name} in it cannot take all steps at once. Move it out")
    step, outer = _Step(part, values), values.emit
    results = [*(values.following[carry] for carry in step.carries), *series, *lasts]
    step.compute([term for term in part.terms if term.op is not CARRY], results)
    root.add_submodule(name := f"step_{len([*root.children()])}", GraphModule(root, step.graph))
    states = [outer.fitted(values.start(carry), carry.value) for carry in step.carries]
    given = (states, [*map(values.series, step.inputs)], step.constants)
    shapes = [(values.count, *x.value.shape) for x in series] + [x.value.shape for x in lasts]
    fakes = [
        term.value.new_empty(shape).requires_grad_(term.needs_grad and torch.is_grad_enabled())
        for term, shape in zip((*series, *lasts), shapes, strict=True)
    ]
    outer.origin = part.terms[-1].origin
    call = outer.add(
        run_steps, (outer.attribute(name), values.count, len(series), *given), {}, fakes
    )
    getters = [functools.partial(outer, operator.getitem, call, at) for at in range(len(fakes))]
    stacks = dict(zip(series, getters, strict=False))
    return stacks, dict(zip(lasts, getters[len(series) :], strict=True))  # type: ignore[return-value]
