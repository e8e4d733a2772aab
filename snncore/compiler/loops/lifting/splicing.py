"""Emits a loop's steps anew, and gives the nodes after the loop what they read from it."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from snncore.compiler import functions, nodes
from snncore.compiler.loops import record
from snncore.compiler.loops.lifting import terms
from snncore.compiler.loops.lifting.cycles import Part, Way
from snncore.compiler.loops.lifting.emitter import Emitter
from snncore.compiler.loops.lifting.layers import Layers, covers
from snncore.compiler.loops.lifting.reading import Reader
from snncore.compiler.loops.lifting.results import Results
from snncore.compiler.loops.lifting.rolling import Run
from snncore.compiler.loops.lifting.terms import GIVEN, PUT, Term
from snncore.compiler.loops.lifting.timeline import Piece, Rows, Timeline
from snncore.compiler.loops.record import AS_LIST, REPEATS, Loop, Unliftable
from snncore.compiler.nodes import first, function_of, value_of
from snncore.monitoring import probe

_CONCATENATING = functions.named("cat", "concat", "concatenate")


def splice(module: GraphModule, loop: Loop, steps: Sequence[Sequence[Node]]) -> list[Part]:
    """Replaces the nodes of those steps. If it raises, the graph is as it was."""
    work = _Splice(module, loop, steps)
    try:
        with module.graph.inserting_before(work.inside[-1].next):
            work.build()
    except Unliftable:
        for node in reversed(work.emit.added):
            module.graph.erase_node(node)
        raise
    work.results.apply()
    return work.parts


class _Splice:
    def __init__(self, module: GraphModule, loop: Loop, steps: Sequence[Sequence[Node]]) -> None:
        self._module, self._loop = module, loop
        self.inside = inside = [node for step in steps for node in step]
        before = [*itertools.takewhile(lambda node: node is not inside[0], module.graph.nodes)]
        self._reader = Reader(module, before, loop)
        self._timeline = Timeline(loop, steps, self._reader)
        self.emit, self.parts = Emitter(module.graph), list[Part]()
        self.emit.scalars_on = _only_gpu(self._timeline.steps)
        self.results = Results(module.graph, inside, self._reader.tensors, self.emit)
        self._nodes: dict[Term, Node] = {}
        self._layers: dict[Run, Layers] = {}

    def build(self) -> None:
        """Emits the new nodes. Each tensor from outside is read before any is written."""
        reader, results, timeline = self._reader, self.results, self._timeline
        stacks, written = dict(self._stacks()), timeline.written_rows()
        readers = {*self.inside, *stacks}
        singles = {x: reader.operand(x) for x in results.escaping if not readers >= {*x.users}}
        finals = {node: reader.tensors.term_of(node) for node in reader.tensors.changed.values()}
        asked = [x for x in (*singles.values(), *finals.values()) if isinstance(x, Term)]
        middles = {x: piece for x in asked if (piece := timeline.piece(x)) and piece.stop}
        seen = [x for user in stacks if results.is_seen_list(user) for x in stacks[user]]
        seen += [middles.get(term) for node, term in singles.items() if results.is_returned(node)]
        timeline.check_unread([each for each in seen if isinstance(each, Piece)])
        items = [*itertools.chain(*stacks.values(), *(rows.pieces for rows in written))]
        listed = [x for user in stacks if AS_LIST in user.meta for x in stacks[user]]
        partial = [x for x in items if isinstance(x, Piece) and (x.start or x.stop or x in listed)]
        timeline.check_slopes([*partial, *middles.values()])
        self._emit_steps([*asked, *middles.values(), *items])

        def value(operand: Any) -> Any:
            if not isinstance(operand, Term):
                return map_aggregate(operand, self.emit.literal)
            if (row := middles.get(operand)) is None:
                return self._once(operand)
            return self.emit(torch.select, self._layers[row.run].series(row.term), 0, row.start)

        for counter, added in timeline.counted.items():
            self.emit(Tensor.add_, counter, added)
        series = {user: self._all_series(each) for user, each in stacks.items()}
        values, lasts = ({node: value(x) for node, x in each.items()} for each in (singles, finals))
        for rows, parts in [(rows, self._all_series(rows.pieces)) for rows in written]:
            self._write(rows, parts)
        for node, last in lasts.items():
            results.assign(node, last)
        for node in sorted(values, key=lambda x: not getattr(value_of(x), "requires_grad", 0)):
            results.replace(node, values[node])
        for user, parts in series.items():
            with self._module.graph.inserting_before(user):
                results.replace_whole(user, self._stacked(user, stacks[user], parts))

    def _stacks(self) -> Iterator[tuple[Node, list[Any]]]:
        """Each `stack` or `cat` after the loop that takes its steps' results, with its pieces."""
        for user in self.results.users:
            function, items = function_of(user), first(user)
            if function not in (record.stacked, torch.stack, *_CONCATENATING) or not items:
                continue
            fakes = [value_of(item) for item in items] if isinstance(items, list | tuple) else []
            is_even = fakes and all(nodes.are_all_equal(x.shape, fakes[0].shape) for x in fakes)
            repeats = user.meta.get(REPEATS) or [None] * len(fakes)
            if is_even and (any(repeats) or len(fakes) > 1) and not user.kwargs.get("out"):
                self.results.check_unchanged(items)
                given = [self._reader.operand(x) if self._reader.has_met(x) else x for x in items]
                yield user, self._timeline.pieces(given, repeats)

    def _emit_steps(self, asked: Sequence[Any]) -> None:
        """`asked` has the terms and the pieces that are read afterwards."""
        steps, runs = self._timeline.steps, self._timeline.runs
        pieces = [each for each in asked if isinstance(each, Piece)]
        for run in runs:
            later = [x for step in steps[run.index + 1 :] for term in step for x in term.inputs]
            lasts = {run.own[term] for term in (*asked, *later) if term in run.own}
            series = {x.term for x in pieces if x.run is run}.intersection(run.terms)
            self._layers[run] = Layers(run, series, lasts, self.emit, self._once)
            self.parts += self._layers[run].parts
        has_neuron = any(part.is_cyclic and part.way is Way.KERNEL for part in self.parts)
        if not (has_neuron or self._loop.has_skipped):  # It may be a loop over layers.
            raise Unliftable("its steps differ, and it has no elementwise cycle. Make them alike")
        start = 0
        for run in runs:
            self._emit_effects(steps[start : run.start])
            self._layers[run].emit_all(self._module)
            left = self._layers[run].last_values()
            self._nodes |= {old: left[new] for old, new in run.own.items() if new in left}
            start = run.index + 1
        self._emit_effects(steps[start:])

    def _emit_effects(self, steps: Sequence[Sequence[Term]]) -> None:
        """For single steps. Their other terms are computed when something asks for them."""
        for term in itertools.chain(*steps):
            if term.has_effect and term.op is not PUT:
                self._once(term)

    def _once(self, term: Term) -> Node:
        """Computes a term of one traced step, or finds it among what a run has left."""
        origin, known = self.emit.origin, self._nodes
        for each in terms.cone([term], lambda x: () if x in known else x.inputs):
            if each in known:
                continue
            if any(run.holds(each) for run in self._timeline.runs):
                raise Unliftable("it keeps a value of one step in the middle. Stack all of them")
            if each.op is GIVEN:
                known[each] = self.results.given(each.origin, self._reader.written_rows)
            elif each.op is probe.OP:
                known[each] = self.emit.add(each.op, *each.with_inputs(known.__getitem__), None)
            else:
                known[each] = self.emit.once(each, known.__getitem__)
        self.emit.origin = origin
        return known[term]

    def _all_series(self, pieces: Sequence[Any]) -> list[Node]:
        """Each with time first. A node from elsewhere stays as it is, since it may come later."""
        return [each if isinstance(each, Node) else self._series(each) for each in pieces]

    def _series(self, piece: Piece | Term) -> Node:
        if isinstance(piece, Term):
            return self.emit(Tensor.unsqueeze, self._once(piece), 0)
        run, term, start, stop = piece
        node = self._layers[run].series(term)
        if start or stop:
            node = self.emit(Tensor.narrow, node, 0, start, (stop or run.count) - start)
        return node

    def _joined(self, parts: Sequence[Node], dtype: torch.dtype) -> Node:
        parts = [self.emit.cast(each, dtype) for each in parts]
        return self.emit(torch.cat, parts) if len(parts) > 1 else parts[0]

    def _stacked(self, user: Node, pieces: Sequence[Any], parts: Sequence[Node]) -> Node:
        emit, fake, keywords = self.emit, value_of(user), user.kwargs
        pairs = zip(pieces, parts, strict=True)
        parts = [emit(Tensor.unsqueeze, x, 0) if x is piece else x for piece, x in pairs]
        dim: Any = user.args[1] if user.args[1:] else keywords.get("dim", keywords.get("axis", 0))
        node = emit.move_axis(self._joined(parts, fake.dtype), 0, dim % fake.dim())
        return emit.reshape(node, fake.shape) if function_of(user) in _CONCATENATING else node

    def _write(self, rows: Rows, parts: Sequence[Node]) -> None:
        (tensor, axis, start, _), fake = rows, value_of(rows.tensor)
        joined = self.emit.move_axis(self._joined(parts, fake.dtype), 0, axis)
        count = value_of(joined).shape[axis]
        if covers(fake.shape[axis], start, count):
            self.results.assign(tensor, joined)
        else:
            index = (*[slice(None)] * axis, slice(start, start + count))
            self.emit.add(operator.setitem, (tensor, index, joined), {}, None)
            self.results.note_written(tensor)


def _only_gpu(steps: Sequence[Sequence[Term]]) -> torch.device | None:
    """The device of all tensors, apart from CPU scalars that are constants, as Norse has them."""
    found = [x for step in steps for term in step for x in (term, *term.inputs) if x.is_tensor]
    devices = {x.value.device for x in found if x.value.dim() or x.needs_grad or not x.value.is_cpu}
    return devices.pop() if len(devices) == 1 and torch.device("cpu") not in devices else None
