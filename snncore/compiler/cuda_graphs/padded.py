"""Replays a causal graph for any T from a few recordings, by padding each sequence at its end.

Only a recording sees the padding. Any call that is not replayed runs on the sequences as they are.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore.backends.layout import memory_order
from snncore.compiler.cuda_graphs.plan import NotReplayable, ReplayPlan
from snncore.compiler.cuda_graphs.recording import Pool, Recording, Run
from snncore.compiler.cuda_graphs.replayer import Replayer

MOST_EXACT_LENGTHS = 3  # A model that meets no more than these has a recording of each.
_NOTHING = torch.empty((), device="cpu")


class TimeAxis(NamedTuple):
    """An axis with the steps outermost, whose size is a multiple of `T + offset`."""

    axis: int
    offset: int

    def resized(self, tensor: Tensor, steps: int, other: int) -> int:
        """The axis's size for that `other` T, given a tensor for `steps`."""
        return tensor.shape[self.axis] // (steps + self.offset) * (other + self.offset)


class Padding(NamedTuple):
    """The graph's inputs and outputs that run over time, by their places. Its first input is T."""

    inputs: Mapping[int, TimeAxis]
    outputs: Mapping[int, TimeAxis]


def padded_length(steps: int) -> int:
    """One of four lengths in each doubling, so that a tenth of the steps are padding on average."""
    unit = 1 << max((steps - 1).bit_length() - 3, 2)
    return -(-steps // unit) * unit


def by_variety(exact: Run, padded: Run, place: int) -> Run:
    """Runs `exact` until the input at that place, which is T, has had too many values."""
    seen: set[int] = set()

    def run(*inputs: Any) -> Sequence[Tensor]:
        if len(seen) <= MOST_EXACT_LENGTHS:
            seen.add(inputs[place])
        return (exact if len(seen) <= MOST_EXACT_LENGTHS else padded)(*inputs)

    return run


def _order(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    is_plain = tensor.is_contiguous() or 0 in strides
    return tuple(range(len(strides))) if is_plain else memory_order(strides)


def _padded(tensor: Tensor, time: TimeAxis, steps: int) -> Tensor:
    """A dense tensor with zeros after the steps, and its axes in the same order in memory."""
    order, extra = _order(tensor), time.resized(tensor, steps, padded_length(steps))
    sides = (0, 0) * (len(order) - 1 - order.index(time.axis))
    sides += (0, extra - tensor.shape[time.axis])
    if order == tuple(range(len(order))):
        return functional.pad(tensor, sides).contiguous()
    whole = functional.pad(tensor.permute(order), sides).contiguous()
    return whole.movedim(tuple(range(len(order))), order)


def _cut(tensor: Tensor, time: TimeAxis, steps: int) -> Tensor:
    return tensor.narrow(time.axis, 0, time.resized(tensor, padded_length(steps), steps)).clone()


class PaddedReplayer(Replayer):
    def __init__(self, run: Run, plan: ReplayPlan, padding: Padding) -> None:
        if plan.detached or not padding.inputs.keys().isdisjoint(plan.fixed):
            raise NotReplayable("it returns a tensor twice, or has a parameter for each time step")
        kept = [place for place in plan.kept if place not in padding.inputs]
        super().__init__(run, plan._replace(kept=kept))
        self._padding = padding
        self._recordings_left *= 2

    def _key_of(self, inputs: Sequence[Any]) -> Hashable:
        steps, others, series = inputs[0], [padded_length(inputs[0]), *inputs[1:]], []
        for place, time in self._padding.inputs.items():
            tensor, others[place] = inputs[place], _NOTHING
            shape = [*tensor.shape]
            shape[time.axis] = time.resized(tensor, steps, others[0])
            series.append((*shape, _order(tensor), tensor.is_leaf))
        return super()._key_of(others), *series

    def _new_recording(self, inputs: Sequence[Any], seeded: Sequence[int], pool: Pool) -> Recording:
        return _PaddedRecording(self.run, self.plan, inputs, seeded, pool, self._padding)


class _PaddedRecording(Recording):
    """It takes and gives tensors with no padding."""

    def __init__(
        self,
        run: Run,
        plan: ReplayPlan,
        inputs: Sequence[Any],
        seeded: Sequence[int],
        pool: Pool,
        padding: Padding,
    ) -> None:
        self._padding, self._steps = padding, inputs[0]
        given = self._with_padding(inputs)
        for place in padding.inputs:
            if inputs[place].is_leaf:
                given[place] = given[place].detach().requires_grad_(inputs[place].requires_grad)
        _rehearse(run, given, seeded)
        super().__init__(run, plan, given, seeded, pool)
        self.unread = {at: x for at, x in self.unread.items() if at not in padding.inputs}

    def _with_padding(self, inputs: Sequence[Any]) -> list[Any]:
        given = [padded_length(self._steps), *inputs[1:]]
        for place, time in self._padding.inputs.items():
            given[place] = _padded(inputs[place], time, self._steps)
        return given

    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        self._steps = inputs[0]
        outputs = super().forward(self._with_padding(inputs))
        for place, time in self._padding.outputs.items():
            outputs[place] = _cut(outputs[place], time, self._steps)
        return outputs

    def backward(self, arriving: Mapping[int, Tensor]) -> dict[int, Tensor]:
        (inputs, outputs), steps = self._padding, self._steps
        padded = {at: _padded(arriving[at], outputs[at], steps) for at in arriving if at in outputs}
        found = super().backward({**arriving, **padded})
        return found | {at: _cut(found[at], inputs[at], steps) for at in found if at in inputs}


def _rehearse(run: Run, inputs: Sequence[Any], seeded: Sequence[int]) -> None:
    """Runs both passes once, since a recording can tune no kernel. The graph has no effects."""
    own = [x.data.requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
    roots = [*map(run(*own).__getitem__, seeded)]
    if roots:
        leaves = [*itertools.compress(own, (getattr(x, "requires_grad", False) for x in own))]
        with torch.autocast(roots[0].device.type, enabled=False):
            torch.autograd.grad(roots, leaves, [*map(torch.zeros_like, roots)], allow_unused=True)
