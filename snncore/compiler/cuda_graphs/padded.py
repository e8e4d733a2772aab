"""Replays a causal graph for any T from a few recordings, by padding each sequence at its end.

Only a recording sees the padding. Any call that is not replayed runs on the sequences as they are.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore.backends.layout import memory_order
from snncore.compiler.cuda_graphs.copies import Inlet, Outlet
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
        self._padding, self._latest = padding, [inputs[0]]
        given: list[Any] = [padded_length(inputs[0]), *inputs[1:]]
        for place, time in padding.inputs.items():
            given[place] = _padded(x := inputs[place], time, inputs[0])
            if x.is_leaf:
                given[place] = given[place].detach().requires_grad_(x.requires_grad)
        _rehearse(run, given, seeded)
        super().__init__(run, plan, given, seeded, pool)
        self.unread = {at: x for at, x in self.unread.items() if at not in padding.inputs}

    def _inlet(self, tensors: Mapping[int, Tensor], *, of_inputs: bool = False) -> Inlet:
        series = _Series(tensors, self._padding[not of_inputs], self._latest)
        return _PaddedInlet(series, spanned=series.others if of_inputs else ())

    def _outlet(self, tensors: Mapping[int, Tensor], *, of_inputs: bool = False) -> Outlet:
        return _PaddedOutlet(_Series(tensors, self._padding[not of_inputs], self._latest))

    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        self._latest[0] = inputs[0]
        return super().forward(inputs)


class _Series:
    """A recording's tensors. `latest` holds the T of its latest forward pass."""

    def __init__(
        self, tensors: Mapping[int, Tensor], axes: Mapping[int, TimeAxis], latest: Sequence[int]
    ) -> None:
        self.own = {place: (x, axes[place]) for place, x in tensors.items() if place in axes}
        self.others = {place: x for place, x in tensors.items() if place not in axes}
        self.latest = latest

    def split(self) -> dict[int, tuple[Tensor, ...]]:
        """The real steps and the padding of each tensor that runs over time."""
        steps = self.latest[0]
        return {
            place: x.tensor_split([time.resized(x, padded_length(steps), steps)], time.axis)
            for place, (x, time) in self.own.items()
        }


class _PaddedInlet(Inlet):
    """One copy fills in the real steps, and clears what an earlier call left after them."""

    def __init__(self, series: _Series, spanned: Iterable[int]) -> None:
        self.places, self._series = {*series.own, *series.others}, series
        self._whole, self._known = [*spanned], dict[int, tuple[Inlet, dict[int, Tensor]]]()
        self._zeros: dict[int, Tensor] = {}

    def fill(self, values: Mapping[int, Tensor] | Sequence[Tensor]) -> None:
        if (steps := self._series.latest[0]) not in self._known:
            self._known[steps] = self._for_the_latest()
        inlet, zeros = self._known[steps]
        inlet.fill({place: values[place] for place in self.places} | zeros)

    def _for_the_latest(self) -> tuple[Inlet, dict[int, Tensor]]:
        """The padding of the tensor at a place has the place `~place`."""
        tensors, zeros = dict(self._series.others), {}
        for place, (real, padding) in self._series.split().items():
            tensors[place], tensors[~place] = real, padding
            if place not in self._zeros or len(self._zeros[place]) < padding.numel():
                self._zeros[place] = padding.new_zeros(1 << padding.numel().bit_length())
            zeros[~place] = self._zeros[place][: padding.numel()].view(padding.shape)
        return Inlet(tensors, self._whole), zeros


class _PaddedOutlet(Outlet):
    def __init__(self, series: _Series) -> None:
        super().__init__(series.others)
        self._series = series

    def copies(self) -> dict[int, Tensor]:
        parts = self._series.split() if self._series.own else {}
        return super().copies() | {place: real.clone() for place, (real, _) in parts.items()}


def _rehearse(run: Run, inputs: Sequence[Any], seeded: Sequence[int]) -> None:
    """Runs both passes once, since a recording can tune no kernel. The graph has no effects."""
    own = [x.data.requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
    roots = [*map(run(*own).__getitem__, seeded)]
    if roots:
        leaves = [*itertools.compress(own, (getattr(x, "requires_grad", False) for x in own))]
        with torch.autocast(roots[0].device.type, enabled=False):
            torch.autograd.grad(roots, leaves, [*map(torch.zeros_like, roots)], allow_unused=True)
