"""Draws the figures in neurons.md, from the package's own neurons and surrogates."""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

import snncore
from snncore.cli.layers import BUILT_INS

# Where a default would hide what sets the neuron apart.
_ARGUMENTS = {"LIF": {"tau": 4.0}, "Izhikevich": {"tau_w": 20.0, "b": 0.3}}
_CURRENTS = {"IF": 0.2, "QIF": 0.4, "EIF": 0.4, "SynapticLIF": 0.08, "AdaptiveLIF": 25.0}


def neurons() -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, (name, cls) in zip(figure.subplots(2, 5).flat, BUILT_INS.items(), strict=True):
        x, arguments = torch.zeros(50), _ARGUMENTS.get(name, {})
        x[5:40] = current = _CURRENTS.get(name, 1.3)
        spikes, _, traces = cls(**arguments).scan(x, record=["h"])  # type: ignore[arg-type]
        axes.axvspan(5, 39, color="0.93")
        axes.plot(charge := traces["h"].detach(), linewidth=1)
        if name != "LeakyIntegrator":
            axes.plot(fired := spikes.nonzero().flatten(), charge[fired], "k.")
        shown = "".join(f", {key}={value:g}" for key, value in arguments.items())
        axes.set_title(f"{name}\nx={current:g}{shown}", fontsize=9)
    figure.supxlabel("time step", fontsize=9)
    figure.supylabel("h", fontsize=9)
    return figure


def surrogates() -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    grid, u = list(figure.subplots(3, 6, sharex=True).flat), torch.linspace(-2, 2, 801)
    for name in snncore.surrogate.__all__:
        axes = grid.pop(0)
        axes.plot(u, getattr(snncore.surrogate, name)().derivative(u), linewidth=1)
        axes.set_ylim(bottom=0)
        axes.set_title(name, fontsize=9)
    for unused in grid:
        unused.set_axis_off()
    figure.supxlabel("u", fontsize=9)
    figure.supylabel("derivative", fontsize=9)
    return figure


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    with snncore.use_backend("reference"):
        for draw in (neurons, surrogates):
            draw().savefig(folder / f"{draw.__name__}.png", dpi=90)
