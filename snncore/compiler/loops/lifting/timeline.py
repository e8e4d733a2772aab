"""A whole loop as runs and single steps, and where in those each of its values is."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from snncore.compiler import nodes
from snncore.compiler.effects import written_by
from snncore.compiler.loops.lifting import rolling, terms
from snncore.compiler.loops.lifting.gradients import has_infinite_slope
from snncore.compiler.loops.lifting.numbering import Numbering
from snncore.compiler.loops.lifting.reading import Reader, check_statistics
from snncore.compiler.loops.lifting.rolling import Run
from snncore.compiler.loops.lifting.tensors import storage_of
from snncore.compiler.loops.lifting.terms import PUT, Term
from snncore.compiler.loops.record import ROW, Loop, Step, Unliftable
from snncore.compiler.nodes import first, value_of


class Piece(NamedTuple):
    """Steps `start` to `stop` of a run's term. A `stop` of None is its end."""

    run: Run
    term: Term
    start: int
    stop: int | None


class Rows(NamedTuple):
    """The rows that the loop writes into a tensor from outside."""

    tensor: Node
    axis: int
    start: int
    pieces: list[Piece | Term]


class Timeline:
    def __init__(self, loop: Loop, steps: Sequence[Sequence[Node]], reader: Reader) -> None:
        self._loop, self._reader, self.steps = loop, reader, reader.steps
        self.runs: list[Run] = []
        self.counted = collections.defaultdict[Node, Any](int)  # What it adds to each counter.
        for step, members in zip(loop.steps, steps, strict=True):
            self._read(members, step.marker)
        check_statistics(self.steps)
        self._numbering = Numbering(self.steps)
        if not self.runs:
            self.runs = [rolling.compared(self.steps[-2], self.steps[-1], len(steps) - 1)]
        self._take_in_earlier_steps()

    def _read(self, members: Sequence[Node], marker: Node | None) -> None:
        reader, tensors = self._reader, self._reader.tensors
        marked: Any = marker.args if marker else (1, [], [], [])
        count, before, after, appended = marked
        pairs = [
            (tensors.term_of(a), b)
            for a, b in zip(before, after, strict=True)
            if tensors.is_readable(a)
        ]
        changes = len(tensors.changes)
        reader.read([node for node in members if node is not marker])
        for counter, added in reader.counted.items():
            self.counted[counter] += added * value_of(count)
        if marker is None:
            return
        _check_writes(members)
        index = len(self.steps) - 1
        moved = {id(value_of(old)): new for old, new in zip(before, after, strict=True)}
        changed: set[object] = set()  # The memories that one step leaves and the next changes.
        for fake, old, node in (x for x in tensors.changes[changes:] if x[1].step < index):
            changed.add(storage_of(value_of(moved.get(id(fake), node))))
            if id(fake) in moved:
                tensors.forget(fake)
            else:
                pairs.append((old, node))
        if not changed.isdisjoint(storage_of(value_of(node)) for node in appended):
            raise Unliftable("it changes in place a tensor that is in a list. Append a clone()")
        used = {each for term in self.steps[-1] for each in term.inputs}
        carried = {old: tensors.term_of(new) for old, new in pairs if old in used}
        steady = [x for x in used - carried.keys() if x.is_tensor and x.step < index]
        is_one_to_one = len(carried) == sum(old in used for old, _ in pairs)
        if not is_one_to_one or any(storage_of(each.value) in changed for each in steady):
            raise Unliftable("it changes in place a tensor that has a view. Write that anew")
        self.runs.append(rolling.repeated(self.steps[-1], index, value_of(count), carried))

    def _take_in_earlier_steps(self) -> None:
        floor = 0
        for run in self.runs:
            rolling.merge_equal(run, self._numbering)
            for index in reversed(range(floor, run.index)):
                if not rolling.take_in(run, self.steps[index], self._numbering):
                    break
            rolling.track_gradients(run)
            floor = run.index + 1
        if not self._loop.has_skipped and not self.runs[0].earlier:
            raise Unliftable(rolling.DIFFERENT)

    def pieces(self, items: Sequence[Any], repeats: Sequence[Step | None]) -> list[Any]:
        """Finds a list's items among the runs' series. Any other item stays as it is."""
        found: list[Any] = []
        for item, step in reversed([*zip(items, repeats, strict=True)]):
            later = (
                found[-1] if found and isinstance(found[-1], Piece) and found[-1].start else None
            )
            if step is not None:
                if step not in self._loop.steps:
                    raise Unliftable("another loop adds to the same list. Give each loop its own")
                run = next(x for x in self.runs if x.index == self._loop.steps.index(step))
                found.append(Piece(run, run.own.get(item, item), len(run.earlier), None))
            elif later and self._is_at(later.run, later.term, later.start - 1, item):
                found[-1] = later._replace(start=later.start - 1)
            else:
                found.append(self.piece(item) or item)
        return found[::-1]

    def piece(self, item: Any) -> Piece | None:
        """Finds a term of one step, unless that step was skipped from."""
        for run in self.runs if isinstance(item, Term) else ():
            if item in run.own and not self._loop.has_skipped:
                return Piece(run, run.own[item], len(run.earlier), None)
            if 0 <= (position := item.step - run.start) < len(run.earlier):
                own = (x for x in run.terms if self._is_at(run, x, position, item))
                if (term := next(own, None)) is not None:
                    return Piece(run, term, position, position + 1)
        return None

    def _is_at(self, run: Run, term: Term, position: int, item: Any) -> bool:
        if not (isinstance(item, Term) and item.is_tensor and term.is_tensor):
            return False
        numbers, of = run.earlier[position], self._numbering.of
        is_equal = (numbers[term] if term in numbers else of(term)) == of(item)
        return is_equal and nodes.are_all_equal(item.value.shape, term.value.shape)

    def written_rows(self) -> list[Rows]:
        found: dict[Node, Rows] = {}
        ends: dict[Node, Any] = {}
        for index, step in enumerate(self.steps):
            run = next((x for x in self.runs if x.start <= index <= x.index), None)
            for put in step if run is None or run.index == index else ():
                if put.op is not PUT:
                    continue
                base, axis, at, row = (run.own[put] if run else put).args
                start, count = (run.first_row(put), run.count) if run else (at, 1)
                tensor = base.origin
                if not nodes.are_equal(ends.get(tensor, start), start):
                    raise Unliftable(f"it fills {tensor.name} out of order. Write `out[t] = y`")
                ends[tensor] = start + count
                rows = found.setdefault(tensor, Rows(tensor, axis, start, []))
                rows.pieces.append(Piece(run, row, 0, None) if run else row)
        return [*found.values()]

    def check_unread(self, seen: Sequence[Piece]) -> None:
        """A row of a series would get only a part of the gradient that the step's tensor does."""
        read = {x for run in self.runs for x in run.following.values()}
        for run in self.runs:
            read.update(x for term in run.terms if not term.has_effect for x in term.inputs)
        if any(piece.term.needs_grad and piece.term in read for piece in seen):
            raise Unliftable(
                "it returns or keeps a list of tensors that it also computes with. Give out "
                "torch.stack of that list"
            )

    def check_slopes(self, partly_used: Sequence[Piece]) -> None:
        for run, term, *_ in partly_used:
            sources = terms.cone([term], lambda x, own=run.terms: x.inputs if x in own else ())  # type: ignore[misc]
            if has_infinite_slope({*sources}.intersection(run.terms)):
                raise Unliftable(
                    "only some steps' results are used, and a slope such as that of sqrt may be "
                    "infinite in the others. Stack all steps, and apply that function afterwards"
                )


def _check_writes(step: Sequence[Node]) -> None:
    """For a step that stands for many, whose reads must also be right after its own writes."""
    older = [node for node in step[0].graph.nodes if node < step[0] and nodes.is_tensor(node)]
    fakes, memories = {id(value_of(x)) for x in older}, {storage_of(value_of(x)) for x in older}
    for write in step:
        for fake in map(value_of, written_by(write)):
            if (memory := storage_of(fake)) not in memories:
                continue
            readers = [
                node
                for node in step
                for each in filter(nodes.is_tensor, node.all_input_nodes)
                if storage_of(value_of(each)) is memory and not nodes.reads_metadata(node)
                if not (ROW in node.meta and written_by(node) and each is first(node))
            ]
            if id(fake) not in fakes or (ROW in write.meta and readers):
                raise Unliftable(
                    f"at {nodes.place_of(write)} it changes a part of a tensor that it also reads. "
                    "Keep the last row in a variable"
                )
