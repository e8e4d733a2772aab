"""Draws recorded spikes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from snncore.errors import SnnError, optional
from snncore.memory.packing import PackedSpikes, unpack
from snncore.monitoring.measures import Form

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_STEPS, _MAX_NEURONS = 1000, 200  # About the pixels that a raster has.
_Calls = Sequence[tuple[PackedSpikes | Tensor, Form]]


def draw(layers: Mapping[str, _Calls]) -> "Figure":
    pyplot = optional("matplotlib.pyplot", "plot")
    if not layers:
        raise SnnError("no neuron has run inside this monitor. Call the model in its `with` block.")
    figure, rows = pyplot.subplots(
        len(layers), 2, figsize=(10, 0.6 + 1.7 * len(layers)), squeeze=False, layout="constrained"
    )
    for (left, right), (name, calls) in zip(rows, layers.items(), strict=True):
        raster, rates = _series(calls)
        left.imshow(
            raster.T, cmap="Greys", aspect="auto", origin="lower", interpolation="antialiased"
        )
        left.set_ylabel("neuron")
        left.set_title(f"{name or 'the model'}: the first sample", loc="left", parse_math=False)
        right.plot(rates, marker="." if len(rates) < 50 else None)
        right.set_ylim(bottom=min(0.0, float(rates.nan_to_num(0, 0, 0).min())))
        right.set_ylabel("rate")
        right.set_title("all samples", loc="left")
        for axis in (left.xaxis, left.yaxis, right.xaxis):
            axis.set_major_locator(pyplot.MaxNLocator("auto", integer=True))
    for axes in rows[-1]:
        axes.set_xlabel("time step")
    return cast("Figure", figure)


def _series(calls: _Calls) -> tuple[Tensor, Tensor]:
    """Joins the first calls, and returns a raster of the first sample and the rates of all."""
    rasters, rates = [], []
    for output, form in calls:
        series = form.time_first(unpack(output) if isinstance(output, PackedSpikes) else output)
        if not series.numel():
            continue
        sample = (series[:, 0] if series.dim() > 2 else series).reshape(len(series), -1)
        rasters.append(sample[:, :: -(-sample.shape[1] // _MAX_NEURONS)].float().cpu())
        rates.append(series.reshape(len(series), -1).float().mean(1).cpu())
        if sum(map(len, rates)) >= _MAX_STEPS:
            break
    alike = itertools.takewhile(lambda raster: raster.shape[1] == rasters[0].shape[1], rasters)
    raster = torch.cat([*alike] or [torch.zeros(1, 1)])[:_MAX_STEPS]
    return raster, torch.cat(rates or [torch.zeros(1)])[: len(raster)]
