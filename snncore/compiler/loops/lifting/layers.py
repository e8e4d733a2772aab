"""Emits a run of steps a layer at a time."""

import collections
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from snncore.compiler import nodes
from snncore.compiler.loops.lifting import batching, cycles, products, stepwise, terms
from snncore.compiler.loops.lifting.calls import Custom, NeuronStep
from snncore.compiler.loops.lifting.cycles import Part, Way
from snncore.compiler.loops.lifting.emitter import Emitter
from snncore.compiler.loops.lifting.kernels import Getter, Kernel
from snncore.compiler.loops.lifting.rolling import Run
from snncore.compiler.loops.lifting.terms import CARRY, EACH, FILL, PUT, ROWS, Term
from snncore.compiler.loops.record import Unliftable
from snncore.compiler.nodes import value_of
from snncore.monitoring import probe


class Layers:
    """`series` and `lasts` are the terms whose every value, or last value, is read afterwards.

    `once` emits a term that is not the run's own.
    """

    def __init__(
        self,
        run: Run,
        series: Collection[Term],
        lasts: Collection[Term],
        emit: Emitter,
        once: Callable[[Term], Node],
    ) -> None:
        self.run, self.emit, self.once = run, emit, once
        self.count, self.following, self.own = run.count, run.following, {*run.terms}
        self._series: dict[Term, Getter] = {}
        self._lasts: dict[Term, Getter] = {}
        self._casts: dict[Term, Node] = {}
        self._returned = {*series}
        effects = [term for term in run.terms if term.has_effect]
        live = terms.cone([*series, *lasts, *effects], self._inputs)
        self.reached = {
            *terms.cone([*series, *lasts, *effects], lambda x: self._inputs(x) * x.needs_grad)
        }
        self._readers = collections.defaultdict[Term, list[Term]](list)
        for term in live:
            for each in self._inputs(term):
                self._readers[each].append(term)
        components = cycles.strongly_connected({*live}, self._inputs)
        parts = [self._part(each, lasts) for each in components]
        # What only the last step's results need is computed for that step alone.
        seeds = [x for part in parts if part.is_cyclic for x in part.terms]
        seeds += [term for term in live if term.op is CARRY or term.draws]
        needed = {*terms.cone([*series, *effects, *seeds], self._inputs)}
        self._late = {*terms.cone(lasts, lambda x: () if x in needed else self._inputs(x))}
        self._needed = needed
        self.parts = cycles.merged([x for x in parts if x.terms[0] in needed], self._inputs)

    def _inputs(self, term: Term) -> list[Term]:
        given = [self.following[term]] if term.op is CARRY else term.inputs
        return [each for each in given if each in self.own]

    def _part(self, members: list[Term], lasts: Collection[Term]) -> Part:
        if len(members) == 1 and self.following.get(members[0]) is not members[0]:
            is_fused = cycles.fits_a_kernel(members[0]) and not cycles.is_residual_sum(members[0])
            return Part(Way.KERNEL if is_fused else Way.BATCHED, members)
        if self._is_sum(members) and members[0] not in lasts:
            return Part(Way.SUM, members, True)
        product = products.recurrent_product(members, self.own)
        is_kernel = product or all(map(cycles.fits_a_kernel, members))
        return Part(Way.KERNEL if is_kernel else Way.STEPWISE, members, True, product)

    def _is_sum(self, members: list[Term]) -> bool:
        carry, total = members[0], members[-1]
        is_sum = total.op in terms.ADDING and len(total.inputs) == len(total.arguments) == 2
        is_unseen = all(len(self._readers[x]) == 1 and x not in self._returned for x in members)
        return len(members) == 2 and is_sum and is_unseen and carry.value.dtype != torch.bool

    def emit_all(self, root: GraphModule) -> None:
        for part in self.parts:
            outside = [
                term
                for term in part.terms
                if term in self._returned
                or any(x in self._needed and x not in part.terms for x in self._readers[term])
            ]
            lasts = [term for term in part.terms if term in self._late]
            if part.way is Way.SUM:
                self._lasts[part.terms[1]] = functools.partial(self._total, *part.terms)
            elif part.way is Way.STEPWISE:
                self._note(*stepwise.emit(part, outside, lasts, self, root))
            elif part.way is Way.KERNEL and (part.is_cyclic or _is_worth_a_kernel(part)):
                self._note(*Kernel(part, outside, lasts, self).emit())
            else:
                for term in part.terms if part.way is Way.BATCHED else self._sorted(part):
                    self._batch(term, root)

    def _sorted(self, part: Part) -> list[Term]:
        """A carry is made ahead of the term that it delays."""
        return [term for (term,) in cycles.strongly_connected(part.terms, self._inputs)]

    def _note(self, series: dict[Term, Getter], lasts: dict[Term, Getter]) -> None:
        def own(term: Term, getter: Getter) -> Node:
            """All results of one call require grad if any does."""
            node = getter()
            is_cut = term.is_tensor and value_of(node).requires_grad and not term.needs_grad
            return self.emit(Tensor.detach, node) if is_cut else node

        for found, getters in ((self._series, series), (self._lasts, lasts)):
            for term, getter in getters.items():
                found[term] = functools.cache(functools.partial(own, term, getter))

    def _batch(self, term: Term, root: GraphModule) -> None:
        emit = self.emit
        emit.origin = term.origin
        if term.op is PUT or term in self._series:
            return
        if term.op is ROWS:
            node: Node | None = self._rows(term)
        elif term.op is EACH:
            self._note({term: lambda: emit(torch.stack, self.items(term))}, {})
            return
        elif term.op is CARRY:
            first = emit(Tensor.unsqueeze, emit.fitted(self.start(term), term.value), 0)
            joined = emit(torch.cat, [first, self.series(self.following[term])])
            node = emit(Tensor.narrow, joined, 0, 0, self.count)
        elif (node := batching.batched(term, self)) is None:
            results = [term] if term.is_tensor else [x for x in self._readers[term] if x.is_tensor]
            self._needed.update(results)
            part = Part(Way.STEPWISE, [*dict.fromkeys([term, *results])])
            self._note(*stepwise.emit(part, results, [], self, root))
            return
        if term.op is not probe.OP:
            self._series[term] = lambda: node  # type: ignore[assignment, return-value]

    def _rows(self, term: Term) -> Node:
        base, axis, _ = term.args
        node, first = self.once(base), self.run.first_row(term)
        if not covers(base.value.shape[axis], first, self.count):
            node = self.emit(Tensor.narrow, node, axis, first, self.count)
        return self.emit.move_axis(node, axis, 0)

    def _total(self, carry: Term, total: Term) -> Node:
        emit, dtype = self.emit, total.value.dtype
        (added,) = (each for each in total.inputs if each is not carry)
        series, start = self.series(added), self.start(carry)
        emit.origin = total.origin
        summed = emit(Tensor.sum, series, 0, dtype=dtype)
        if isinstance(start, Node) or start:
            summed = emit(torch.add, summed, start)
        return emit.fitted(summed, total.value)

    def series(self, term: Term, *, is_exact: bool = True) -> Node:
        """The term's value at each step. Unless it `is_exact`, it may have another dtype."""
        if term not in self.own:
            return self.emit.expand(
                self.emit(Tensor.unsqueeze, self.once(term), 0), (self.count, *term.value.shape)
            )
        node = self._series[term]()
        if not (term.is_tensor and is_exact):
            return node
        if term not in self._casts:
            self._casts[term] = self.emit.cast(node, term.value.dtype)
        return self._casts[term]

    def items(self, term: Term) -> list[Node]:
        return [*map(self.once, self.run.each[term])]

    def start(self, term: Term) -> Any:
        if term not in self.own:
            return term.args[0] if term.op is FILL else self.once(term)
        if term.op is CARRY:
            initial = self.run.initial[term]
            return self.start(initial) if isinstance(initial, Term) else initial

        def node_of(each: Term) -> Node:
            return (
                self.emit.fitted(self.start(each), each.value)
                if each in self.own
                else self.once(each)
            )

        return self.emit.once(term, node_of)

    def is_rounded(self, term: Term) -> bool:
        return term not in self._returned and all(
            (each.op in batching.ROUNDING and each.value.dtype.itemsize == 2)
            or (each.op in batching.SELECTING and self.is_rounded(each) and each not in self._late)
            for each in self._readers[term]
            if not any(term in part.terms and each in part.terms for part in self.parts)
        )

    def last_values(self) -> dict[Term, Node]:
        found: dict[Term, Node] = {}
        for term in terms.in_order(self._late):
            if term in self._lasts:
                found[term] = self.emit.cast(self._lasts[term](), term.value.dtype)
            elif term.op is EACH:
                found[term] = self.once(self.run.each[term][-1])
            elif term.op is ROWS:
                index = self.run.first_row(term) + self.count - 1
                check_rows(term.args[0].value.shape[term.args[1]], index + 1)
                found[term] = self.emit(torch.select, self.once(term.args[0]), term.args[1], index)
            elif term not in self._needed:
                found[term] = self.emit.once(
                    term, lambda x: found[x] if x in found else self.once(x)
                )
            elif term.is_tensor:
                found[term] = self.emit(torch.select, self.series(term), 0, -1)
            else:
                whole = self.series(term)
                rows = [
                    self.emit(torch.select, nodes.item(whole, at), 0, -1)
                    for at in range(len(value_of(whole)))
                ]
                found[term] = self.emit(tuple, rows)
        return found


def _is_worth_a_kernel(part: Part) -> bool:
    """A surrogate's graph has the shape of one step built in, so only a kernel can batch it."""
    has_surrogate = any(isinstance(term.op, Custom | NeuronStep) for term in part.terms)
    return has_surrogate or len(part.terms) >= stepwise.FEWEST_FUSED


def check_rows(size: Any, end: Any) -> None:
    if not end <= size:
        raise Unliftable("it indexes past the end of a tensor. Loop over fewer steps")


def covers(size: Any, first: int, count: Any) -> bool:
    """Whether the steps use each row of an axis."""
    is_whole = first == 0 and bool(count == size)
    if not is_whole:
        check_rows(size, first + count)
    return is_whole
