"""The functions that pick, drop or join time steps, as lifted loops and long filters use them."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from snncore.compiler import functions
from snncore.compiler.passes.stretches.time_axes import expanded_index
from snncore.streaming.signals import Refusal, Signal, Time, is_series
from snncore.streaming.step import Builder

_SELECTING, _NARROWING = functions.named("select"), functions.named("narrow")
_JOINING, _PADDING = functions.named("cat", "concat", "concatenate"), functions.named("pad")


def shifted(build: Builder, name: str, function: Any, args: Any, kwargs: Any, whole: Any) -> Any:
    """The call's `Signal`, or None unless it works along a time axis."""
    x, *others = args or [None]
    if function in _JOINING and isinstance(x, list | tuple):
        axis = (others[0] if others else kwargs.get("dim", kwargs.get("axis", 0))) % whole.dim()
        series = [each for each in x if is_series(each)]
        is_along = series and all(each.time.axis == axis and _is_bare(each) for each in series)
        return _joined(build, name, x, axis, whole) if is_along else None
    if not (is_series(x) and _is_bare(x)) or (kwargs and function not in _PADDING):
        return None
    axis, rank = x.time.axis, x.whole.dim()
    if function in _PADDING and others and len(others[0]) == 2 * (rank - axis):
        *inner, before, after = others[0]
        is_constant = (*others[1:], kwargs.get("mode", "constant"))[0] == "constant"
        if is_constant and before >= 0 and not any((*inner, after)):
            return _joined(build, name, [whole.narrow(axis, 0, before), x], axis, whole)
    if function in _SELECTING | _NARROWING and others[0] % rank == axis:
        first = others[1] % x.time.length
        part = first if function in _SELECTING else slice(first, first + others[2])
        return _indexed(build, x, [*[slice(None)] * axis, part], whole)
    parts = expanded_index(others[0], rank) if function is operator.getitem else None
    return parts and _indexed(build, x, parts, whole)


def _is_bare(signal: Signal) -> bool:
    return signal.time is not None and signal.time.is_bare(signal.whole)


def _indexed(build: Builder, x: Signal, parts: Sequence[Any], whole: Tensor) -> Signal | None:
    """`parts` are integers, slices and None."""
    assert x.time is not None
    places = [at for at, part in enumerate(parts) if part is not None]
    places += range(len(parts), len(parts) + x.whole.dim())
    parts = [*parts, *[slice(None)] * (places[x.whole.dim() - 1] + 1 - len(parts))]
    taken = range(x.time.length)[parts[place := places[x.time.axis]]]
    if taken == range(x.time.length) or (
        isinstance(taken, range) and (taken.step != 1 or not taken)
    ):
        return None

    def new_axis(old: int) -> int:
        return sum(type(part) is not int for part in parts[: places[old]])

    is_one = isinstance(taken, int)
    is_whole = x.samples is not None and parts[places[x.samples]] == slice(None)
    samples = new_axis(x.samples) if x.samples is not None and is_whole else None
    parts[place] = 0 if is_one else slice(None)
    node, start = build.add(operator.getitem, x.node, tuple(parts)), x.start
    if isinstance(taken, int):
        return Signal(node, whole, None, start + taken, samples) if start + taken >= 0 else whole  # type: ignore[return-value]
    if (missing := -(start + taken[-1] + 1)) > 0:  # It must show all that comes before the time 0.
        build.missing_steps = max(build.missing_steps, missing)
        raise Refusal("reaches further back than the example is long. Give a longer one.")
    return Signal(node, whole, Time(new_axis(x.time.axis), len(taken)), start + taken[0], samples)


def _joined(build: Builder, name: str, parts: Sequence[Any], axis: int, whole: Tensor) -> Signal:
    """At each time it takes the part that has that step. The last one goes on for ever."""
    tensors = [each.whole if isinstance(each, Signal) else each for each in parts]
    parts = [part for part, x in zip(parts, tensors, strict=True) if x.numel()]
    sizes = [x.shape[axis] for x in tensors if x.numel()]
    places = [sum(sizes[:at]) for at in range(len(sizes))]
    if not is_series(parts[-1]):
        raise Refusal("adds steps at the end of the sequence, which a stream never reaches.")
    signals = [(x, at) for x, at in zip(parts, places, strict=True) if isinstance(x, Signal)]
    start, time = max(x.start - at for x, at in signals), Time(axis, sum(sizes))
    samples = parts[-1].samples if len({x.samples for x, _ in signals}) == 1 else None
    node, like = None, time.step_of(whole, 0)
    for part, place, size in reversed([*zip(parts, places, sizes, strict=True)]):
        if is_series(part):
            rows = [(place + size - 1, build.starting_at(start + place, part, name).node)]
        elif isinstance(part, Signal):
            held = part if size == 1 and part.start == start + place else build.held(part, name)
            rows = [
                (place + k, build.add(Tensor.narrow, held.node, axis, k, 1)) for k in range(size)
            ]
        else:
            rows = [(place + k, part.narrow(axis, k, 1).clone()) for k in range(size)]
        for last, row in reversed(rows):
            if node is None:
                node = build.add(Tensor.to, row, whole.dtype)
            elif start + last >= 0:
                node = build.until(
                    start + last, build.add(Tensor.to, row, whole.dtype), node, like, samples
                )
    assert node is not None
    return Signal(node, whole, time, start, samples)
