"""Adds up the synaptic operations of one weight, by NeuroBench's definitions.

An operation is a pair of an input and a weight. So a layer's count is the layer itself, applied to
how often each input was not 0, with the number of weights that are not 0 as its weight.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore.monitoring.attaching import settings_for
from snncore.monitoring.measures import FOLD_AT, Inputs, Weight, measure_weight, wide


class Operations(NamedTuple):
    """A layer's synaptic operations, in total over the calls, samples and time steps.

    An operation is a pair of an input and a weight.

    Attributes:
        accumulates: Pairs in which neither is 0, in calls whose inputs were all -1, 0 or 1.
        multiply_accumulates: Pairs in which neither is 0, in all other calls.
        dense: All pairs.
    """

    accumulates: int
    multiply_accumulates: int
    dense: int


class _Geometry(NamedTuple):
    """A convolution's settings at the time of a call."""

    stride: Any = ()
    dilation: Any = ()
    padding: Any = ()
    padding_mode: Any = "zeros"

    @staticmethod
    def of(conv: Any) -> "_Geometry":
        settings = (conv.stride, conv.dilation, conv.padding, conv.padding_mode)
        return _Geometry(*(tuple(each) if isinstance(each, list) else each for each in settings))


class _Kind(NamedTuple):
    """Calls that can be counted together."""

    places: tuple[int, ...]  # The channels and sizes of one input.
    result: tuple[int, ...]  # The sizes of a convolution's output.
    weight: tuple[int, ...]  # The weight's shape.
    geometry: _Geometry


class OperationTotals:
    def __init__(self, layer: Any) -> None:
        self._layer, self._settings = layer, settings_for(layer)
        self._weight: Weight | None = None
        self._pending: list[tuple[_Kind, Inputs, Tensor]] = []
        self._rows: Counter[_Kind] = Counter()
        self._effective: Tensor | None = None  # Accumulates, and multiply-accumulates.

    def add(self, measured: Inputs | Weight) -> None:
        if isinstance(measured, Weight):
            self._weight = measured
            return
        if self._weight is None:  # `parametrize.cached` computed it before the monitor began.
            self._weight = measure_weight(self._settings, self._layer.weight)
        rows: Any = (
            measured.valid_steps[0] if measured.valid_steps.numel() else measured.shape.shape[1]
        )
        kind = self._kind_of(measured, self._weight)
        self._rows[kind] = self._rows[kind] + rows
        self._pending.append((kind, measured, self._weight.fan_out))
        if len(self._pending) >= FOLD_AT:
            self._fold()

    def _kind_of(self, inputs: Inputs, weight: Weight) -> _Kind:
        axes = self._settings.axes
        places, result = inputs.active.shape[-1 - axes :], inputs.shape.shape[2:]
        geometry = _Geometry.of(self._layer) if axes else _Geometry()
        return _Kind(places, result, weight.shape.shape[1:], geometry)

    def _fold(self) -> None:
        groups = defaultdict(list)
        for kind, inputs, fan_out in self._pending:
            count, active = len(inputs.active), inputs.active
            if unsummed := [*range(1, active.dim() - len(kind.places))]:
                active = wide(active).sum(unsummed)
            graded = inputs.graded if inputs.graded.numel() else inputs.active.new_zeros(count)
            row = (active, fan_out.expand(count, *fan_out.shape), graded)
            groups[kind, fan_out.device].append(row)
        self._pending = []
        for (kind, _), rows in groups.items():
            active, fan_out, graded = (wide(torch.cat(each)) for each in zip(*rows, strict=True))
            pairs = self._pairs(active, fan_out, kind).flatten(1).sum(1).round().long()
            both = torch.stack([pairs * (graded == 0), pairs * (graded > 0)]).sum(1)
            self._effective = both if self._effective is None else both + self._effective.to(both)

    def _pairs(self, active: Tensor, fan_out: Tensor, kind: _Kind) -> Tensor:
        """Counts the pairs. Both tensors and the result have the axes `[calls, channels, ...]`."""
        layer, axes = kind.geometry, self._settings.axes
        if not axes:
            return active * fan_out
        images, kernels = active.flatten(0, 1)[None], fan_out.flatten(0, 1)[:, None]
        options = {"stride": layer.stride, "dilation": layer.dilation, "groups": len(kernels)}
        if self._settings.is_transposed:
            full = getattr(functional, f"conv_transpose{axes}d")(images, kernels, **options)
            # The layer crops its padding. `output_size` may have moved the far edge.
            sizes = zip(layer.padding, full.shape[2:], kind.result, strict=True)
            edges = [edge for near, size, out in sizes for edge in (out + near - size, -near)]
            result = functional.pad(full, edges[::-1])
        else:
            mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
            padded = functional.pad(images, _padding_of(layer, kind.weight[2:]), mode)
            result = getattr(functional, f"conv{axes}d")(padded, kernels, **options)
        return result[0].unflatten(0, active.shape[:2])  # type: ignore[no-any-return]

    def read(self) -> Operations | None:
        """Returns the totals, or None if no call has been counted."""
        self._fold()
        if self._effective is None:
            return None
        dense = sum(int(rows) * self._dense(kind) for kind, rows in self._rows.items())
        accumulates, multiply_accumulates = self._effective.tolist()
        return Operations(accumulates, multiply_accumulates, dense)

    def _dense(self, kind: _Kind) -> int:
        """Returns the number of all pairs for one vector or image."""
        (channels, *sizes), settings = kind.places, self._settings
        taps = torch.ones(1, 1, *kind.weight[2:], device="cpu", dtype=torch.float64)
        pairs = int(self._pairs(taps.new_ones(1, 1, *sizes), taps, kind).sum().round())
        reached = kind.weight[1] if settings.is_transposed else kind.weight[0] // settings.groups
        return pairs * channels * reached


def _padding_of(conv: _Geometry, kernel: tuple[int, ...]) -> list[int]:
    """Returns the padding as `pad` takes it: both sides of each axis, from the last."""
    if conv.padding == "same":
        totals = [gap * (size - 1) for gap, size in zip(conv.dilation, kernel, strict=True)]
    else:
        totals = [0] * len(kernel) if conv.padding == "valid" else [2 * p for p in conv.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
