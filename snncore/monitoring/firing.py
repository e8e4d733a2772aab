"""Adds up what one layer of neurons put out."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.errors import SnnError
from snncore.memory.packing import PackedSpikes, pack
from snncore.monitoring.measures import FOLD_AT, Firing, Form, Settings, wide
from snncore.monitoring.probe import Backward

_SPENT = (
    "covers a call whose backward pass has already run. To train on rates, enter a new monitor "
    "for each step, and add them to that step's loss."
)
_IN_FUNCTION = (
    "covers a call inside a reentrant checkpoint or an autograd.Function, which keeps no graph. "
    "To train on it, pass use_reentrant=False to the checkpoint, or call the layer outside."
)


class FiringTotals:
    """One layer's sums over its calls.

    The rate's gradient needs the graph of every call. Once one is lost, only the latest is kept.
    """

    def __init__(self, name: str, records: bool) -> None:
        self._name, self._records = name, records
        self.tracked: list[Tensor] = []  # Each call's total, if that has a graph.
        self._latest: Tensor | None = None  # The last of those.
        self._pending: list[Tensor] = []  # The other totals, until they are added to `_folded`.
        self._folded: Tensor | None = None
        self._spent = threading.Event()  # Set once a backward pass has freed one of the graphs.
        self._refusal: str | None = None  # Why the rate has no gradient.
        self._elements: Any = 0  # A tensor, once a call has had lengths.
        self._activity: list[Tensor] = []
        self.calls = 0
        self._recorded: list[PackedSpikes | Tensor] = []
        self._checked = 0  # How many outputs `recorded` has already tried to pack.
        self.forms: list[Form] = []

    def add(self, firing: Firing, settings: Settings, backward: Backward) -> None:
        self._dtype, self._device = firing.total.dtype, firing.total.device
        shape = firing.shape.shape[1:]
        if firing.valid_steps.numel():
            self._elements = self._elements + firing.valid_steps[0] * math.prod(shape[2:])
        else:
            self._elements = self._elements + shape.numel()
        self._add_total(firing.total, backward)
        self._activity.append(firing.activity)
        if self._records:
            kept, dtype = firing.recorded, firing.shape.dtype
            self._recorded.append(PackedSpikes(kept, shape, dtype) if settings.is_binary else kept)
            self.forms.append(settings.form)
        self.calls += 1
        if self.calls % FOLD_AT == 0:
            self._fold()

    def _add_total(self, total: Tensor, backward: Backward) -> None:
        if _torch.in_function_forward():
            self._refusal = self._refusal or _IN_FUNCTION
        if total.requires_grad:
            self.tracked.append(total)
            self._latest = total
            backward.flags.append(self._spent)
        else:
            self._pending.append(total)
        if refusal := self._why_no_gradient():
            self.drop_graphs(refusal)

    def _why_no_gradient(self) -> str | None:
        return self._refusal or (_SPENT if self._spent.is_set() else None)

    def drop_graphs(self, refusal: str) -> None:
        """Keeps only the values. A backward pass through the rate then raises with `refusal`."""
        if self.tracked:
            self._refusal = self._why_no_gradient() or refusal
            self._pending += map(Tensor.detach, self.tracked)
            self.tracked = []

    def _fold(self) -> None:
        if self._pending:
            self._folded, self._pending = self._sum(self._pending), []
        self._activity = _merged(self._activity)

    def _sum(self, totals: list[Tensor]) -> Tensor:
        """Returns the sum of `totals` and of those that were folded earlier."""
        if not totals:
            assert self._folded is not None
            return self._folded
        total = wide(torch.stack([each.to(self._device) for each in totals])).sum()
        return total if self._folded is None else total + self._folded.to(total.device)

    def rate(self, parameters: Callable[[], Tensor]) -> Tensor:
        """Returns the mean output. `parameters` returns `leading_to` of the model's parameters."""
        totals, count = self.tracked + self._pending, self._elements
        total = totals[0] if len(totals) == 1 and self._folded is None else self._sum(totals)
        rate: Tensor = total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
        rate = rate.to(self._device, self._dtype)
        if refusal := self._why_no_gradient():
            message = f"the rate of {self._name!r} {refusal}"
            rate = _WithoutGradient.apply(rate.detach(), message, parameters(), self._latest)
        return rate

    def silent_and_all(self) -> tuple[int, int]:
        """Counts the silent neurons and all neurons. A call of another shape has other neurons."""
        merged = _merged(self._activity)
        return sum(int((each == 0).sum()) for each in merged), sum(map(Tensor.numel, merged))

    def recorded(self) -> list[PackedSpikes | Tensor]:
        for at in range(self._checked, len(self._recorded)):
            output = self._recorded[at]
            if isinstance(output, Tensor) and bool(((output == 0) | (output == 1)).all()):
                self._recorded[at] = pack(output, check=False)
        self._checked = len(self._recorded)
        return [*self._recorded]


def _merged(activities: list[Tensor]) -> list[Tensor]:
    """Returns the maximum for each shape. `DataParallel` may have left them on several devices."""
    groups: dict[torch.Size, list[Tensor]] = {}
    for activity in activities:
        group = groups.setdefault(activity.shape, [])
        group.append(activity.to(group[0]) if group else activity)
    return [torch.stack(group).amax(0) for group in groups.values()]


def leading_to(tensors: Iterable[Tensor]) -> Tensor:
    """Returns an empty tensor that requires grad, with an autograd edge to each of `tensors`."""
    empty = torch.empty(0, device="cpu", requires_grad=True)
    joined: Tensor = _WithoutGradient.apply(empty, "", *tensors)
    return joined


class _WithoutGradient(torch.autograd.Function):
    """Raises in a backward pass. A detached rate would pass for a constant in the loss.

    `torch.autograd.grad` runs only the nodes that lead to its inputs, so this one takes `sources`.
    """

    @staticmethod
    def forward(ctx: Any, rate: Tensor, message: str, *sources: Tensor | None) -> Tensor:
        ctx.message = message
        return rate.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise SnnError(ctx.message)
