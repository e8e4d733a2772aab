"""Draws the time and the memory of a LIF layer against T, for docs/performance.md."""

import math
from pathlib import Path

import workloads
from contenders import PEERS
from matplotlib.figure import Figure
from part import OURS, RELU, Figures
from results import Run

_PLOTS = {"sweep-time.png": ("us", "microseconds"), "sweep-memory.png": ("peak_mib", "peak MiB")}


def _plot(figures: Figures, field: str, label: str) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), ("float16", "float32"), strict=True):
        cases = [case for case in workloads.SWEEP if case.dtype == dtype]
        steps = [case.shape[0] for case in cases]
        for name in (OURS, *PEERS, RELU):
            values = [figures.get(case, name, field) for case in cases]
            style = {OURS: "ko-", RELU: "k:"}.get(name, ".-")
            if not all(map(math.isnan, values)):
                axes.loglog(steps, values, style, label=name)
        axes.set(title=f"LIF training step, N = 2^20, {dtype}", xlabel="T")
        axes.set_xticks(steps, map(str, steps))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(label)
    figure.legend(*figure.axes[1].get_legend_handles_labels(), loc="outside right center")
    return figure


def draw(run: Run, folder: Path) -> None:
    """Takes a run of the part `layers`. One that lacks some of the sweep leaves the old picture."""
    figures = Figures(run["figures"])
    for name, (field, label) in _PLOTS.items():
        if any(math.isnan(figures.get(case, OURS, field)) for case in workloads.SWEEP):
            print(f"{name} is not redrawn, since the run lacks some of its cases.")
        else:
            _plot(figures, field, label).savefig(folder / name, dpi=90)
