"""Emits a loop's steps anew, and gives the nodes after the loop what they read from it."""

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from snncore.compiler import functions, nodes
from snncore.compiler.loops import record
from snncore.compiler.loops.lifting import rolling, terms
from snncore.compiler.loops.lifting.cycles import Part, Way
from snncore.compiler.loops.lifting.emitter import Emitter
from snncore.compiler.loops.lifting.layers import Layers, covers
from snncore.compiler.loops.lifting.numbering import Numbering
from snncore.compiler.loops.lifting.reading import Reader, check_statistics
from snncore.compiler.loops.lifting.results import Results
from snncore.compiler.loops.lifting.rolling import Run
from snncore.compiler.loops.lifting.tensors import storage_of
from snncore.compiler.loops.lifting.terms import GIVEN, PUT, Term
from snncore.compiler.loops.record import REPEATS, Loop, Unliftable
from snncore.compiler.nodes import first, function_of, value_of
from snncore.monitoring import probe

_CONCATENATING = functions.named("cat", "concat", "concatenate")


class _Piece(NamedTuple):
    """Steps `start` to `stop` of a run's term. A `stop` of None is its end."""

    run: Run
    term: Term
    start: int
    stop: int | None


def _only_gpu(steps: Sequence[Sequence[Term]]) -> torch.device | None:
    """The device of all tensors, apart from CPU scalars that are constants, as Norse has them."""
    found = [x for step in steps for term in step for x in (term, *term.inputs) if x.is_tensor]
    devices = {x.value.device for x in found if x.value.dim() or x.needs_grad or not x.value.is_cpu}
    return devices.pop() if len(devices) == 1 and torch.device("cpu") not in devices else None


class Splice:
    """`apply` changes the graph. Until then, `undo` leaves it as it was."""

    def __init__(self, module: GraphModule, loop: Loop, steps: Sequence[Sequence[Node]]) -> None:
        self._module, self._loop = module, loop
        self.inside = inside = [node for step in steps for node in step]
        self.emit = Emitter(module.graph)
        self.parts: list[Part] = []
        before = [*itertools.takewhile(lambda node: node is not inside[0], module.graph.nodes)]
        self._reader = reader = Reader(module, before, loop)
        self._runs: list[Run] = []
        self._counted = collections.defaultdict[Node, Any](int)
        for step, members in zip(loop.steps, steps, strict=True):
            self._read(members, step.marker)
        check_statistics(reader.steps)
        self.emit.scalars_on = _only_gpu(reader.steps)
        self._numbering = Numbering(reader.steps)
        if not self._runs:
            self._runs = [rolling.compared(reader.steps[-2], reader.steps[-1], len(steps) - 1)]
        self._take_in_earlier_steps()
        self._nodes: dict[Term, Node] = {}
        self._layers: dict[Run, Layers] = {}
        self._results = Results(module.graph, inside, reader.tensors, self.emit)

    def _read(self, members: Sequence[Node], marker: Node | None) -> None:
        reader, tensors = self._reader, self._reader.tensors
        count, before, after, appended = marker.args if marker else (1, [], [], [])  # type: Any, Any, Any, Any
        read = [tensors.term_of(node) if tensors.is_readable(node) else None for node in before]
        changes = len(tensors.changes)
        reader.read([node for node in members if node is not marker])
        for counter, added in reader.counted.items():
            self._counted[counter] += added * value_of(count)
        if marker is None:
            return
        index = len(reader.steps) - 1
        pairs = [(old, new) for old, new in zip(read, after, strict=True) if old is not None]
        moved = {id(value_of(old)): new for old, new in zip(before, after, strict=True)}
        changed: set[object] = set()  # The memories that one step leaves and the next changes.
        for fake, old, node in tensors.changes[changes:]:
            if old.step < index:
                changed.add(storage_of(value_of(moved.get(id(fake), node))))
                pairs += [] if id(fake) in moved else [(old, node)]
                if id(fake) in moved:
                    tensors.forget(fake)
        if not changed.isdisjoint(storage_of(value_of(node)) for node in appended):
            raise Unliftable(
                "it changes a tensor in place that it has put in a list. Add a clone()"
            )
        used = {each for term in reader.steps[-1] for each in term.inputs}
        carried = {old: tensors.term_of(new) for old, new in pairs if old in used}
        if len(carried) < sum(old in used for old, _ in pairs) or any(
            storage_of(each.value) in changed
            for each in used - carried.keys()
            if each.is_tensor and each.step < index
        ):
            raise Unliftable(
                "it changes a tensor in place that has a view. Write that out of place"
            )
        self._runs.append(rolling.repeated(reader.steps[-1], index, value_of(count), carried))

    def _take_in_earlier_steps(self) -> None:
        floor = 0
        for run in self._runs:
            rolling.merge_equal(run, self._numbering)
            for index in reversed(range(floor, run.index)):
                if not rolling.take_in(run, self._reader.steps[index], self._numbering):
                    break
            floor = run.index + 1
        if not self._loop.has_skipped and not self._runs[0].earlier:
            raise Unliftable(rolling.DIFFERENT)

    def _once(self, term: Term) -> Node:
        """Computes a term of one traced step, or finds it among what a run has left."""
        origin, known = self.emit.origin, self._nodes
        for each in terms.cone([term], lambda x: () if x in known else x.inputs):
            if each in known:
                continue
            if any(run.holds(each) for run in self._runs):
                raise Unliftable("it keeps a value of one step in the middle. Stack all of them")
            if each.op is GIVEN:
                known[each] = self._results.given(each.origin, self._reader.written_rows)
            elif each.op is probe.OP:
                known[each] = self.emit.add(each.op, *each.with_inputs(known.__getitem__), None)
            else:
                known[each] = self.emit.once(each, known.__getitem__)
        self.emit.origin = origin
        return known[term]

    def _pieces(self, items: Sequence[Any], repeats: Sequence[Any]) -> list[Any]:
        """Finds the items among the runs' series. Each item is a term, or a node from elsewhere."""
        pieces: list[Any] = []
        for item, step in reversed([*zip(items, repeats, strict=True)]):
            later = pieces[-1] if pieces and isinstance(pieces[-1], _Piece) else None
            if step is not None:
                if step not in self._loop.steps:
                    raise Unliftable("another loop adds to the same list. Give each loop its own")
                run = next(x for x in self._runs if x.index == self._loop.steps.index(step))
                pieces.append(_Piece(run, run.own.get(item, item), len(run.earlier), None))
            elif (
                later and later.start and self._is_at(later.run, later.term, later.start - 1, item)
            ):
                pieces[-1] = later._replace(start=later.start - 1)
            else:
                pieces.append(self._found(item) or item)
        return pieces[::-1]

    def _is_at(self, run: Run, term: Term, position: int, item: Any) -> bool:
        if not isinstance(item, Term) or not nodes.are_all_equal(
            item.value.shape, term.value.shape
        ):
            return False
        numbers, of = run.earlier[position], self._numbering.of
        return (numbers[term] if term in numbers else of(term)) == of(item)

    def _found(self, item: Any) -> _Piece | None:
        for run in self._runs if isinstance(item, Term) else ():
            if item in run.own:
                start = len(run.earlier) if not self._loop.has_skipped else -1
                return _Piece(run, run.own[item], start, None) if start >= 0 else None
            if 0 <= (position := item.step - run.index + len(run.earlier)) < len(run.earlier):
                own = (x for x in run.terms if x.is_tensor and self._is_at(run, x, position, item))
                if (term := next(own, None)) is not None:
                    return _Piece(run, term, position, position + 1)
        return None

    def _stacks(self) -> Iterator[tuple[Node, list[Any]]]:
        """Each `stack` or `cat` after the loop that takes its steps' results."""
        inside = {*self.inside}
        for user in self._results.users:
            function, items = function_of(user), first(user)
            if function not in (record.stacked, torch.stack, *_CONCATENATING) or not items:
                continue
            fakes = [value_of(item) for item in items] if isinstance(items, list | tuple) else []
            is_even = fakes and all(nodes.are_all_equal(x.shape, fakes[0].shape) for x in fakes)
            repeats = user.meta.get(REPEATS) or [None] * len(fakes)
            if is_even and (any(repeats) or len(fakes) > 1) and not user.kwargs.get("out"):
                self._results.check_unchanged(items)
                given = [self._reader.operand(x) if x in inside else x for x in items]
                given = [self._given_or(x) for x in given]
                yield user, self._pieces(given, repeats)

    def _given_or(self, item: Any) -> Any:
        """A list may start with the first state, as that of a carry does."""
        is_known = isinstance(item, Node) and self._reader.tensors.is_unchanged(item)
        return self._reader.tensors.term_of(item) if is_known else item

    def build(self) -> None:
        """Emits the new nodes, after the old ones."""
        reader, results = self._reader, self._results
        stacks = dict(self._stacks())
        singles = {
            node: reader.operand(node)
            for node in results.escaping
            if not {*node.users} <= {*self.inside, *stacks}
        }
        finals = {node: reader.tensors.term_of(node) for node in reader.tensors.changed.values()}
        found = {
            x: self._found(x) for x in (*singles.values(), *finals.values()) if isinstance(x, Term)
        }
        rows = {term: x for term, x in found.items() if x and term not in x.run.own}
        puts = self._puts()
        pieces = [*rows.values(), *itertools.chain(*stacks.values(), *(x for *_, x in puts))]
        self._check_lists(stacks, singles)
        asked = [x for x in (*singles.values(), *finals.values(), *pieces) if isinstance(x, Term)]
        self._emit_steps([x for x in pieces if isinstance(x, _Piece)], asked)

        def node_of(operand: Any) -> Any:
            if not isinstance(operand, Term):
                return torch.fx.node.map_aggregate(operand, self.emit.literal)
            if (row := rows.get(operand)) is None:
                return self._once(operand)
            return self.emit(torch.select, self._layers[row.run].series(row.term), 0, row.start)

        for counter, added in self._counted.items():
            self.emit(Tensor.add_, counter, added)
        series = {user: [*map(self._series, each)] for user, each in stacks.items()}
        values = {node: node_of(operand) for node, operand in singles.items()}
        written = [
            (base, axis, start, [*map(self._series, each)]) for base, axis, start, each in puts
        ]
        for node, last in [(node, node_of(term)) for node, term in finals.items()]:
            results.assign(node, last)
        for base, axis, start, each in written:
            self._write(base, axis, start, each)
        for node, value in values.items():
            results.replace(node, value)
        for user, each in series.items():
            with self._module.graph.inserting_before(user):
                results.replace_whole(user, self._stacked(user, each))

    def _puts(self) -> list[tuple[Node, int, int, list[Any]]]:
        """For each tensor whose rows the loop writes: it, the axis, the first row, the pieces."""
        found = collections.defaultdict[tuple[Node, int], list[tuple[int, Any, Any]]](list)
        for index, step in enumerate(self._reader.steps):
            run = next(
                (x for x in self._runs if x.index - len(x.earlier) <= index <= x.index), None
            )
            for put in (
                term for term in step if term.op is PUT and (not run or run.index == index)
            ):
                base, axis, at, row = (run.own[put] if run else put).args
                piece = _Piece(run, row, 0, None) if run else row
                start, count = (run.first_row(put), run.count) if run else (at, 1)
                found[base.origin, axis].append((start, count, piece))
        stretches = []
        for (base, axis), parts in found.items():
            ends = [start + count for start, count, _ in parts]
            if not all(map(nodes.are_equal, ends, (start for start, *_ in parts[1:]))):
                raise Unliftable(
                    f"it writes the rows of {base.name} out of order. Use `out[t] = y`"
                )
            stretches.append((base, axis, parts[0][0], [piece for *_, piece in parts]))
        return stretches

    def _check_lists(self, stacks: dict[Node, list[Any]], singles: dict[Node, Any]) -> None:
        """A row of a series would get only a part of the gradient that the step's tensor does."""
        seen = [
            x.term
            for user, each in stacks.items()
            if self._results.is_seen_list(user)
            for x in each
            if isinstance(x, _Piece)
        ]
        for node, term in singles.items():
            if self._results.is_returned(node) and (piece := self._found(term)) and piece.stop:
                seen.append(piece.term)
        read = {
            x
            for run in self._runs
            for term in run.terms
            for x in term.inputs
            if not term.has_effect
        }
        read |= {x for run in self._runs for x in run.following.values()}
        if any(term.needs_grad and term in read for term in seen):
            raise Unliftable(
                "it returns or keeps a list of tensors that it also computes with. Give out "
                "torch.stack of that list"
            )

    def _emit_steps(self, pieces: Sequence[_Piece], asked: Sequence[Term]) -> None:
        steps = self._reader.steps
        for run in self._runs:
            later = [x for step in steps[run.index + 1 :] for term in step for x in term.inputs]
            lasts = {run.own[term] for term in (*asked, *later) if term in run.own}
            series = {x.term for x in pieces if x.run is run and x.term in run.terms}
            self._layers[run] = Layers(run, series, lasts, self.emit, self._once)
            self.parts += self._layers[run].parts
        if not self._loop.has_skipped and not any(
            part.is_cyclic and part.way is Way.KERNEL for part in self.parts
        ):
            raise Unliftable(
                "its steps differ, and it has no elementwise cycle. Make the steps alike"
            )
        start = 0
        for run in self._runs:
            self._emit_effects(steps[start : run.index - len(run.earlier)])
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

    def _series(self, piece: Any) -> Node:
        """A piece or a single item, with time first. A node from after the loop stays as it is."""
        if isinstance(piece, Node):
            return (piece,)  # type: ignore[return-value]
        if isinstance(piece, Term):
            return self.emit(Tensor.unsqueeze, self._once(piece), 0)
        run, term, start, stop = piece
        node = self._layers[run].series(term)
        if start or stop:
            node = self.emit(Tensor.narrow, node, 0, start, (stop or run.count) - start)
        return node

    def _joined(self, series: Sequence[Any], dtype: torch.dtype) -> Node:
        emit = self.emit
        parts = [emit(Tensor.unsqueeze, x[0], 0) if isinstance(x, tuple) else x for x in series]
        parts = [emit.cast(each, dtype) for each in parts]
        return emit(torch.cat, parts) if len(parts) > 1 else parts[0]

    def _stacked(self, user: Node, series: Sequence[Any]) -> Node:
        fake, is_cat = value_of(user), function_of(user) in _CONCATENATING
        dim: Any = (
            user.args[1] if user.args[1:] else user.kwargs.get("dim", user.kwargs.get("axis", 0))
        )
        node = self.emit.move_axis(self._joined(series, fake.dtype), 0, dim % fake.dim())
        return self.emit.reshape(node, fake.shape) if is_cat else node

    def _write(self, base: Node, axis: int, start: int, series: Sequence[Any]) -> None:
        emit, fake = self.emit, value_of(base)
        rows = emit.move_axis(self._joined(series, fake.dtype), 0, axis)
        count = value_of(rows).shape[axis]
        if covers(fake.shape[axis], start, count):
            self._results.assign(base, rows)
        else:
            index = (*[slice(None)] * axis, slice(start, start + count))
            emit.add(operator.setitem, (base, index, rows), {}, None)
            self._results.note_written(base)

    def apply(self) -> None:
        self._results.apply()

    def undo(self) -> None:
        for node in reversed(self.emit.added):
            self._module.graph.erase_node(node)
