"""Operations that move values and change none."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor

from snncore.exchange.exporting.values import Place, Value, in_order
from snncore.exchange.network import Shape


def reshaped(place: Place, output: Tensor, x: Value, *_: Any, **__: Any) -> Value:
    if output.dtype != x.meta.dtype:
        raise place.refusal("reads a tensor's bits as another dtype", "Leave that out.")
    if output.shape == x.meta.shape:
        return x
    letters = "".join(x.lead)
    for lead in (x.lead, tuple(letters), (letters,)):
        sizes = tuple(math.prod(map(place.sizes.__getitem__, axis)) for axis in lead)
        if x.is_in_order and output.shape[: len(lead)] == sizes:
            break
    else:
        raise place.refusal(
            f"reshapes {list(x.meta.shape)} to {list(output.shape)}, which mixes time steps, "
            "samples or reordered axes with others",
            "Keep time and batch first, apart or merged. The example is [T, batch, ...].",
        )
    wanted = tuple(output.shape[len(lead) :])
    x = Value(x.sources, output.reshape(*sizes, *x.shape), in_order(lead, len(x.shape)))
    for first, last in _merges(place, x.shape, wanted):
        node = nir.Flatten({"input": np.array(x.shape)}, first, last)
        merged = x.meta.flatten(len(lead) + first, last if last < 0 else len(lead) + last)
        x = place.through(node, x, merged, "flatten")
    return x


def _merges(place: Place, shape: Shape, wanted: Shape) -> list[tuple[int, int]]:
    """The first and last axes of the Flatten nodes that take one shape to the other, in turn."""
    for cuts in itertools.combinations(range(1, len(shape)), max(len(wanted) - 1, 0)):
        groups = [shape[start:end] for start, end in itertools.pairwise((0, *cuts, len(shape)))]
        if shape and tuple(map(math.prod, groups)) == wanted:
            ends = [*(at + len(group) - 1 for at, group in enumerate(groups[:-1])), -1]
            return [(at, ends[at]) for at, group in enumerate(groups) if len(group) > 1]
    if shape == wanted:
        return []
    raise place.refusal(
        f"reshapes each sample from {list(shape)} to {list(wanted)}, and NIR can only flatten",
        "Give the example that shape, or use a Linear.",
    )


def permuted(operation: Callable[[Tensor], Tensor], output: Tensor, x: Value) -> Value:
    """Translates a permutation. The sizes of a probe show where each axis goes."""
    order = operation(torch.empty(tuple(range(x.meta.dim())), device="meta")).shape
    return Value(x.sources, output, tuple(x.axes[axis] for axis in order))


def unchanged(place: Place, output: Tensor, x: Value, *_: Any, **__: Any) -> Value:
    """Translates a copy, or a cast that loses nothing."""
    if torch.promote_types(output.dtype, x.meta.dtype) != output.dtype:
        raise place.refusal(f"rounds {x.meta.dtype} to {output.dtype}", "Leave that cast out.")
    return Value(x.sources, output, x.axes)
