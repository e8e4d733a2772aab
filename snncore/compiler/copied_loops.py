"""Leaves a function to Python if a loop in it would miss a change to what it goes through.

Dynamo often loops over a copy of a list, a deque or a dict: under `reversed` in torch 2.13, and
always in 2.8. The loop would then get the old value of an entry that its body has replaced.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from snncore import _torch
from snncore.compiler import findings, frames

_CAUSE = "a loop's body changes the list or dict that the loop goes through"


class _Change(NamedTuple):
    mutable: Any
    before: list[Any]  # Its entries. Dynamo announces a few changes only after it has made them.
    loops: list[tuple[Any, list[Any]]]  # The frame and the iterators of each that was running.


def install() -> None:
    """Wraps the method with which Dynamo announces each change, and each step of a loop."""
    effects = _torch.dynamo("side_effects:SideEffects")
    announce = effects.mutation

    def look_and_announce(self: Any, variable: Any) -> Any:
        if _torch.compiles_for_us():
            check_last_change(graph := self.output_graph_weakref())
            if frames.is_mutable(variable) and variable.items:
                _remember(graph, variable)
        return announce(self, variable)

    effects.mutation = look_and_announce


def _iterators(iterator: Any) -> list[Any]:
    """One over a plain sequence has no others, and searching a long one at each step is slow."""
    return [iterator] if "items" in vars(iterator) else frames.iterators_in(iterator)


def _remember(graph: Any, mutable: Any) -> None:
    """Keeps the change for `check_last_change`, since Dynamo has usually not made it yet."""
    running = frames.loops(graph.current_tx)
    if loops := [(frame, _iterators(frame.stack[at].unwrap())) for frame, at in running]:
        graph.snncore_change = _Change(mutable, frames.entries(mutable), loops)


def check_last_change(graph: Any) -> None:
    """Gives up the capture if a loop holds what the last change has put out of date."""
    change = vars(graph).pop("snncore_change", None)
    for frame, iterators in change.loops if change else ():
        for items, index in _sources(iterators):
            if items is change.mutable.items or not _is_outdated(items, index, change):
                continue
            # Another list may hold the same values: one in a callee, or the loop's real one.
            known = [each.items for each in frames.mutables(frame)]
            if id(change.mutable.items) in map(id, known) and id(items) not in map(id, known):
                _give_up(frame)


def _is_copy(items: list[Any], entries: list[Any]) -> bool:
    """Forwards or backwards. One entry in its place is enough, since a loop replaces others."""
    is_alike = (any(map(_holds, items, entries[::step])) for step in (1, -1))
    return len(items) == len(entries) and any(is_alike)


def _is_outdated(items: list[Any], index: int, change: _Change) -> bool:
    """Whether `items` is a copy of what has changed, and now differs from `index` on."""
    if not _is_copy(items, change.before):
        return False
    now = frames.entries(change.mutable)
    is_current = (all(map(_holds, items[index:], now[::step][index:])) for step in (1, -1))
    return len(now) != len(items) or not any(is_current)


def _give_up(frame: Any) -> None:
    name, source = findings.users_place(frames.stack_of(frame))
    text = f"`{source}`: {_CAUSE}, so its function runs as Python. Loop over indices"
    findings.note(findings.Finding("break", name, False, text))
    _torch.skip_frame(f"{_CAUSE}, at {name}")


def changeable_entries(iterators: list[Any], mutables: list[Any]) -> Iterator[Any]:
    """Yields the entries of each list, deque or dict that they go through, or through a copy of."""
    sources = [items for items, _ in _sources(iterators)]
    for entries in map(frames.entries, mutables):
        if any(_is_copy(items, entries) for items in sources):
            yield from entries
    # A generator, such as `chain`, may hold one that it has yet to start on.
    for held in filter(frames.is_mutable, frames.inside([*filter(frames.is_generator, iterators)])):
        yield from frames.entries(held)
    for iterator in iterators:
        yield from _torch.dict_values_to_come(iterator)


def _sources(iterators: list[Any]) -> Iterator[tuple[list[Any], int]]:
    """Yields each list that they take values from, and the place of its next value."""
    for fields in map(vars, iterators):
        held = [fields.get("items"), fields.get("iterable"), *fields.get("iterables", ())]
        yield from ((each, fields.get("index", 0)) for each in held if isinstance(each, list))


def _holds(item: Any, entry: Any) -> bool:
    """Whether the item is that entry, or a tuple with it, such as `enumerate` gives."""
    if (item := item.unwrap()) is entry.unwrap():
        return True
    is_tuple = type(item).__name__ == "TupleVariable"
    return is_tuple and any(_holds(member, entry) for member in item.items)
