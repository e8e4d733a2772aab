"""Adds up the synaptic operations of one weight, by NeuroBench's definitions.

An operation is a pair of an input and a weight. So a layer's count is the layer itself, applied to
how often each input was not 0, with the number of weights that are not 0 as its weight.
"""

import warnings
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore.runtime.monitoring.measures import Inputs, Weight, measure_weight
from snncore.tools.monitoring.attaching import settings_for
from snncore.tools.monitoring.sums import FOLD_AT, wide


class Operations(NamedTuple):
    """A layer's synaptic operations, in total over the calls, samples and time steps."""

    accumulates: int
    multiply_accumulates: int
    dense: int


class _Kind(NamedTuple):
    """Calls that can be counted together."""

    places: tuple[int, ...]  # The channels and sizes of one input.
    result: tuple[int, ...]  # The sizes of a convolution's output.


class OperationTotals:
    def __init__(self, name: str, layer: Any) -> None:
        self._name, self._layer, self._settings = name, layer, settings_for(layer)
        self._fan_out: Tensor | None = None
        self._pending: list[tuple[Inputs, Tensor]] = []
        self._rows: Counter[_Kind] = Counter()
        self._effective: list[Tensor] = []  # Accumulates, and multiply-accumulates.
        self._fitting: dict[_Kind, bool] = {}

    def add(self, measured: Inputs | Weight) -> None:
        if isinstance(measured, Weight):
            self._fan_out = measured.fan_out
            return
        if self._fan_out is None:  # `parametrize.cached` computed it before the monitor began.
            self._fan_out = measure_weight(self._settings, self._layer.weight).fan_out
        rows: Any = (
            measured.valid_steps[0] if measured.valid_steps.numel() else measured.shape.shape[1]
        )
        kind = self._kind_of(measured)
        self._rows[kind] = self._rows[kind] + rows
        self._pending.append((measured, self._fan_out))
        if len(self._pending) >= FOLD_AT:
            self._fold()

    def _kind_of(self, inputs: Inputs) -> _Kind:
        places = inputs.active.shape[-1 - self._settings.axes :]
        return _Kind(tuple(places), tuple(inputs.shape.shape[2:]))

    def _fits(self, kind: _Kind, fan_out: Tensor) -> bool:
        """A subclass may pad or reshape its input, which a hook does not see."""
        if kind in self._fitting:
            return self._fitting[kind]
        try:
            image = torch.empty(1, *kind.places, device="meta")
            fits = self._pairs(image, fan_out[None].to(image), kind).shape[2:] == kind.result
        except (RuntimeError, ValueError):
            fits = False
        if not (fits := fits and kind.places[0] == len(fan_out)):
            warnings.warn(
                f"the monitor leaves out {self._name!r}, which does not apply its weight to its "
                "input as it stands. Pad or reshape in a layer of its own, before this one.",
                RuntimeWarning,
                stacklevel=1,
            )
        return self._fitting.setdefault(kind, fits)

    def _fold(self) -> None:
        groups = defaultdict(list)
        for inputs, fan_out in self._pending:
            if not self._fits(kind := self._kind_of(inputs), fan_out):
                continue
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
            self._effective.append(
                torch.stack([pairs * (graded == 0), pairs * (graded > 0)]).sum(1)
            )
        if len(self._effective) > 1:
            self._effective = [
                torch.stack([e.to(self._effective[0]) for e in self._effective]).sum(0)
            ]

    def _pairs(self, active: Tensor, fan_out: Tensor, kind: _Kind) -> Tensor:
        """Both have the axes `[calls, channels, ...]`, and so has the result."""
        layer, axes = self._layer, self._settings.axes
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
            padded = functional.pad(images, _padding_of(layer), mode)
            result = getattr(functional, f"conv{axes}d")(padded, kernels, **options)
        return result[0].unflatten(0, active.shape[:2])  # type: ignore[no-any-return]

    def read(self) -> Operations | None:
        """It is None if no call has been counted."""
        self._fold()
        if not self._effective:
            return None
        assert self._fan_out is not None
        each_weight, dense = torch.ones(1, 1, *self._fan_out.shape[1:], device="cpu").double(), 0
        for kind in filter(self._fitting.get, self._rows):
            ones = each_weight.new_ones(1, 1, *kind.places[1:])
            pairs = int(self._pairs(ones, each_weight, kind).sum().round())
            dense += int(self._rows[kind]) * pairs * kind.places[0] * _fan_out_of(self._layer)
        accumulates, multiply_accumulates = self._effective[0].tolist()
        return Operations(accumulates, multiply_accumulates, dense)


def _fan_out_of(layer: Any) -> int:
    """The number of outputs that one input channel reaches."""
    if hasattr(layer, "out_channels"):
        return int(layer.out_channels // layer.groups)
    return int(
        layer.out_features
        if hasattr(layer, "out_features")
        else layer.size * len(layer._fed_inputs())
    )


def _padding_of(conv: Any) -> list[int]:
    """As `pad` takes it: both sides of each axis, from the last."""
    if conv.padding == "same":
        totals = [
            gap * (size - 1) for gap, size in zip(conv.dilation, conv.kernel_size, strict=True)
        ]
    else:
        totals = (
            [0] * len(conv.kernel_size)
            if conv.padding == "valid"
            else [2 * p for p in conv.padding]
        )
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
