"""Reads a subscript as one row and the rest, as `x[:, t, :4]` is `x.select(1, t)[:, :4]`."""

from typing import Any

import torch


def _is_whole(part: Any) -> bool:
    if isinstance(part, slice):
        return all(each is None for each in (part.start, part.stop, part.step))
    return part is ...


def only_adds_axes(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or _is_whole(part) for part in parts)


def split_index(index: Any, rank: int, place: int | None) -> tuple[tuple[int, int], Any] | None:
    """The axis and the row of the integer at `place`, and the rest, which is None if it is whole.

    With no place, it takes the only integer. It returns None for any other index.
    """
    parts = [*index] if isinstance(index, tuple) else [index]
    is_basic = (x is None or x is ... or type(x) in (int, slice, torch.SymInt) for x in parts)
    places = [at for at, part in enumerate(parts) if type(part) is int]
    if not all(is_basic) or (place is None and len(places) != 1):
        return None
    place = places[0] if place is None else place
    ahead, behind = parts[:place], parts[place + 1 :]
    if any(part is ... for part in ahead):
        axis = rank - 1 - sum(part is not None for part in behind)
    else:
        axis = sum(part is not None for part in ahead)
    rest = (*ahead, *behind)
    return (axis, parts[place]), None if all(map(_is_whole, rest)) else rest
