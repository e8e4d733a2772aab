"""A loop that Dynamo is tracing. Once a step leaves Python as it was, the rest is skipped."""

import functools
import itertools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from snncore import _torch
from snncore.compiler import findings, frames, nodes
from snncore.compiler.loops import record
from snncore.compiler.loops.capturing import lengths, variables
from snncore.compiler.loops.capturing.counters import Clock
from snncore.compiler.loops.capturing.iterables import Iterable
from snncore.compiler.loops.capturing.lists import Growing
from snncore.compiler.loops.capturing.snapshots import Snapshot
from snncore.compiler.loops.capturing.variables import Deferred, fake_of, integer_of, traced_call
from snncore.compiler.loops.record import Loop, Step, Treatment

BROKEN = "the graph breaks inside it. Mend that break"
_PATIENCE = 8  # After so many steps that differ, the rest are traced with no snapshots.


class RunningLoop(Deferred):
    """The iterator of a loop."""

    def __init__(self, iterable: Iterable) -> None:
        self._iterable, self._count = iterable, integer_of(iterable.count)
        self._clock: Clock | None = None
        self._known: set[Node] = set()
        self._before: Snapshot | None = None
        self._patience = _PATIENCE

    @property
    def loop(self) -> Loop | None:
        return self._clock.loop if self._clock else None

    def make(self) -> Any:
        if self.loop:
            record.refuse([self.loop], Treatment.IGNORED, BROKEN)
        return traced_call(frames.current(), iter, self._iterable.plain())

    def start(
        self, frame: Any, site: record.Site, place: findings.LoopPlace, *, may_skip: bool
    ) -> None:
        autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        loop = Loop(site, place, frame.output.fake_mode, torch.is_grad_enabled(), autocast)
        self._clock = Clock(loop, functools.partial(self._generalize, frame, has_rows=True), -1)
        self._known, self._patience = {*frame.output.graph.nodes}, _PATIENCE * may_skip
        record.captured_loops().append(self._clock.loop)

    def next(self, frame: Any) -> Any:
        """Ends the current step. Returns the next one's item, or None after the last."""
        clock = self._clock
        assert clock is not None
        if clock.index >= 0:
            clock.loop.steps.append(Step(self._new_nodes(frame)))
        clock.index += 1
        clock.loop.horizon, clock.loop.drift = clock.horizon, clock.reader
        if self._patience:
            self._try_to_skip(frame, clock)
        clock.horizon, clock.reader = math.inf, None
        if clock.index < self._count:
            return self._iterable.item(frame, clock)
        return None

    def _new_nodes(self, frame: Any) -> list[Node]:
        newest = reversed(frame.output.graph.nodes)
        found = [*itertools.takewhile(lambda node: node not in self._known, newest)][::-1]
        self._known.update(found)
        return [node for node in found if node.op != "placeholder"]

    def _try_to_skip(self, frame: Any, clock: Clock) -> None:
        before, after = self._before, Snapshot(frame, clock)
        if before and _watch_growing_lists(before, after):
            after = Snapshot(frame, clock)
        self._before = after
        if before is None or clock.horizon <= clock.index:
            return
        if name := not clock.reader and before.difference(after):
            clock.loop.drift = f"`{name}` changes in Python at each step. Keep it in a tensor"
        clock.loop.difference = clock.loop.drift or _difference(before, after, clock)
        if clock.loop.difference or self._gives_way_to_an_inner_loop(clock.loop):
            self._patience -= 1
            return
        self._generalize(frame, has_rows=False)
        is_to_end = clock.horizon == math.inf or not clock.horizon < self._count
        end = self._iterable.count if is_to_end else variables.constant(clock.horizon)
        _skip(frame, clock, before, after, end)
        clock.loop.steps[-1].nodes += self._new_nodes(frame)
        self._before, self._patience = Snapshot(frame, clock) if not is_to_end else None, _PATIENCE

    def _generalize(self, frame: Any, *, has_rows: bool) -> None:
        """The sooner the capture starts again, the less it has traced in vain."""
        if type(self._count) is int and self._patience:
            lengths.generalize(frame, self._iterable.source, self._count if has_rows else None)

    def _gives_way_to_an_inner_loop(self, loop: Loop) -> bool:
        """Only one of two nested loops can be lifted. The other one is unrolled."""
        loops = record.captured_loops()
        inner = [each for each in loops[loops.index(loop) + 1 :] if each.has_skipped]
        if inner and all(each.length < _torch.size_hint(self._count) for each in inner):
            record.refuse(inner, Treatment.IGNORED, "it is inside a longer loop")
        loop.length = _torch.size_hint(self._count)
        return bool(inner)


def _watch_growing_lists(before: Snapshot, after: Snapshot) -> bool:
    """Returns whether a list of tensors has grown for the first time."""
    grown = [
        variable
        for variable, length in after.lists.items()
        if length > before.lists.get(variable, length) and type(variable.items) is list
        if all(map(variables.is_tensor, variable.items))
        and not any(variable.items is each for each in after.iterated)
    ]
    for variable in grown:
        variable.items = Growing(variable)
    return bool(grown)


def _growth(before: Snapshot, after: Snapshot) -> list[tuple[Growing, int]]:
    return [
        (variable.items, length - before.lists[variable])
        for variable, length in after.lists.items()
        if type(variable.items) is Growing and length > before.lists[variable]
    ]


def _difference(before: Snapshot, after: Snapshot, clock: Clock) -> str | None:
    """Why the next step's tensors may be linked otherwise than the last one's, or None."""
    grown = [growing.owner for growing, _ in _growth(before, after)]
    if any(after.reads[each] > before.reads[each] for each in grown):
        return "a step reads the list that it adds to. Keep what it needs in a variable"
    if any(added > 1 for _, added in _growth(before, after)):
        return "a step adds several items to a list. Give each its own list"
    pairs = {
        (id(fake_of(old.variable)), id(fake_of(new.variable))): (old, new)
        for old, new in zip(before.slots, after.slots, strict=True)
    }
    made = {node for step in clock.loop.steps[:-1] for node in step.nodes}
    moved = [(old, new) for (a, b), (old, new) in pairs.items() if a != b]
    is_one_to_one = all(len({pair[side] for pair in pairs}) == len(pairs) for side in (0, 1))
    if not is_one_to_one or any(
        old.variable.as_proxy().node not in made or type(new.holder) is tuple for old, new in moved
    ):
        return "its variables trade their tensors. Give each a clone()"
    return None


def _skip(frame: Any, clock: Clock, before: Snapshot, after: Snapshot, end: Any) -> None:
    """Makes the last step stand for each one ahead of `end`."""
    step, aliases = clock.loop.steps[-1], {}
    made = {id(nodes.value_of(node)) for node in step.nodes}

    def own(variable: Any) -> Any:
        """A value from an earlier step would be mistaken for that step's."""
        if (key := id(fake_of(variable))) not in made and key not in aliases:
            aliases[key] = frames.graph_call(frame, torch.ops.aten.alias, variable.as_proxy())
            made.add(id(fake_of(aliases[key])))
        return aliases.get(key, variable)

    carried = {}
    for old, new in zip(before.slots, after.slots, strict=True):
        if fake_of(old.variable) is not fake_of(new.variable):
            new.holder[new.key] = own(new.variable)
            carried[id(fake_of(old.variable))] = old.variable, own(new.variable)
    count = traced_call(frame, operator.sub, end, clock.index - 1)
    for growing, _ in _growth(before, after):
        if fake_of(growing.traced[-1]) is fake_of(growing.traced[-2]):
            growing.steady.add(len(growing.traced) - 1)
        growing.traced[-1] = own(growing.traced[-1])
        growing.repeats[len(growing.traced) - 1] = step, count
    items = [growing.traced[-1].as_proxy() for growing, _ in _growth(before, after)]
    sides = ([pair[side].as_proxy() for pair in carried.values()] for side in (0, 1))
    arguments = (count.as_proxy(), *sides, items)
    step.marker = frame.output.create_proxy("call_function", record.repeat, arguments, {}).node
    for counter in {*after.counters}:
        counter.value += integer_of(end) - clock.index
    clock.index = integer_of(end)
