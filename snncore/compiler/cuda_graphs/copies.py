"""Copies many tensors with few calls, since the host bounds a replay of a small model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from snncore import _torch
from snncore.memory.saved import extent

_EXACT_TIMES_ONE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Inlet:
    """Fills the same tensors again and again. At the places in `spanned` it copies all memory."""

    def __init__(self, tensors: Mapping[int, Tensor], spanned: Iterable[int] = ()) -> None:
        self.places = {*tensors}
        self._spanned = [place for place in spanned if not tensors[place].is_contiguous()]
        self._groups = _by_dtype({**tensors, **spans(tensors, self._spanned)})

    def fill(self, values: Mapping[int, Tensor] | Sequence[Tensor]) -> None:
        if self._spanned:
            values = {place: values[place] for place in self.places} | spans(values, self._spanned)
        for places, tensors in self._groups:
            if len(places) == 1:
                tensors[0].copy_(values[places[0]])
            else:
                _torch.copy_each(tensors, [*map(values.__getitem__, places)])


class Outlet:
    """Copies the same tensors again and again, with their strides."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        dense = {
            place: each
            for place, each in tensors.items()
            if each.numel()
            and each.dtype in _EXACT_TIMES_ONE
            and (each * 1).stride() == each.stride()
        }
        self._dense = _by_dtype(dense)
        self._others = {place: each for place, each in tensors.items() if place not in dense}

    def copies(self) -> dict[int, Tensor]:
        found = {place: empty_like(each) for place, each in self._others.items()}
        if found:
            Inlet(found, spanned=found).fill(self._others)
        for places, tensors in self._dense:
            if len(places) == 1:
                found[places[0]] = tensors[0].clone()
            else:  # One call allocates and fills them all.
                found.update(zip(places, _torch.multiply_each(tensors, 1), strict=True))
        return found


def _by_dtype(tensors: Mapping[int, Tensor]) -> list[tuple[list[int], list[Tensor]]]:
    """torch takes one kernel for many tensors only if they have one dtype."""
    groups = defaultdict(list)
    for place, tensor in tensors.items():
        if tensor.numel():
            groups[tensor.dtype].append(place)
    return [(places, [tensors[at] for at in places]) for places in groups.values()]


def spans(
    tensors: Mapping[int, Tensor] | Sequence[Tensor], places: Iterable[int]
) -> dict[int, Tensor]:
    return {place: span(tensors[place]) for place in places}


def empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def span(tensor: Tensor) -> Tensor:
    """A tensor's memory from first element to last. Unlike an expanded tensor, it takes a copy."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))
