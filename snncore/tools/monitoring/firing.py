"""Adds up what one layer of neurons put out."""

import math
from typing import Any

import torch
from torch import Tensor

from snncore.errors import SnnError
from snncore.memory.packing import PackedSpikes, pack
from snncore.runtime.monitoring.measures import Firing, Form, Settings
from snncore.runtime.monitoring.probe import Backward
from snncore.tools.monitoring.sums import FOLD_AT, by_shape, wide


class FiringTotals:
    def __init__(self, name: str, records: bool) -> None:
        self._name, self._records = name, records
        self._pending: list[tuple[Tensor, Backward]] = []
        self._tracked: list[tuple[Tensor, Backward]] = []
        self._untracked: Any = 0.0
        self._has_spent_call = False
        self._elements: Any = 0  # A tensor, once a call has had lengths.
        self._activity: list[Tensor] = []
        self._recorded: list[PackedSpikes | Tensor] = []
        self._checked = 0  # The number of those that are known to be packed if they can be.
        self.forms: list[Form] = []

    def add(self, firing: Firing, settings: Settings, backward: Backward) -> None:
        self._dtype, self._device = firing.total.dtype, firing.total.device
        shape = firing.shape.shape[1:]
        if firing.valid_steps.numel():
            self._elements = self._elements + firing.valid_steps[0] * math.prod(shape[2:])
        else:
            self._elements = self._elements + shape.numel()
        self._pending.append((firing.total, backward))
        self._activity.append(firing.activity)
        if self._records:
            kept, dtype = firing.recorded, firing.shape.dtype
            self._recorded.append(PackedSpikes(kept, shape, dtype) if settings.is_binary else kept)
            self.forms.append(settings.form)
        if len(self._pending) >= FOLD_AT:
            self._fold()

    def _fold(self) -> None:
        """Keeps only the histories that a backward pass could still follow."""
        recent, self._pending = self._tracked[-FOLD_AT:] + self._pending, []
        del self._tracked[-FOLD_AT:]
        plain = []
        for total, backward in recent:
            self._has_spent_call |= total.requires_grad and backward.has_freed
            if total.requires_grad and not backward.has_freed:
                self._tracked.append((total, backward))
            else:
                plain.append(total.detach().to(self._device))
        if plain:
            self._untracked = self._untracked + wide(torch.stack(plain)).sum()
        self._activity = [torch.stack(group).amax(0) for group in by_shape(self._activity)]

    def rate(self) -> Tensor:
        calls = self._tracked + self._pending
        totals = [total.to(self._device) for total, _ in calls]
        if len(totals) == 1 and isinstance(self._untracked, float):
            total = totals[0]
        else:
            total = wide(torch.stack(totals)).sum() + self._untracked if totals else self._untracked
        count = self._elements
        rate: Tensor = total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
        rate = rate.to(self._device, self._dtype)
        if self._has_spent_call or any(t.requires_grad and b.has_freed for t, b in calls):
            rate = _Spent.apply(rate.detach().requires_grad_(), self._name)
        return rate

    def silent_and_all(self) -> tuple[int, int]:
        """The numbers of neurons. Calls with another shape have other neurons."""
        merged = [torch.stack(group).amax(0) for group in by_shape(self._activity)]
        return sum(int((each == 0).sum()) for each in merged), sum(map(Tensor.numel, merged))

    def recorded(self) -> list[PackedSpikes | Tensor]:
        for at in range(self._checked, len(self._recorded)):
            output = self._recorded[at]
            if isinstance(output, Tensor) and bool(((output == 0) | (output == 1)).all()):
                self._recorded[at] = pack(output, check=False)
        self._checked = len(self._recorded)
        return [*self._recorded]


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rate: Tensor, name: str) -> Tensor:
        ctx.name = name
        return rate.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise SnnError(
            f"the rate of {ctx.name!r} covers a call whose backward pass has already run. To train "
            "on rates, enter a new monitor for each step, and add them to that step's loss."
        )
