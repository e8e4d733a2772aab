"""Time a neuron on each installed backend, beside a ReLU and the speed of a copy."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore.backends.discovery import describe, installed
from snncore.backends.formats import carries_gradient
from snncore.backends.selection import Preference, check_preference
from snncore.cli import layers
from snncore.tools import measuring
from snncore.tools.timing import available_device

_Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_arguments(parser, default_neuron="LIF")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if any)")
    parser.add_argument("--backend", default="auto", help="names, with commas (default: all)")
    parser.add_argument("--inference", action="store_true", help="forward only, with no gradient")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(options: argparse.Namespace) -> int:
    check_preference(options.backend, "--backend")
    names = Preference(options.backend, "--backend").names
    device = available_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    like, is_training = layers.meta_input(options), not options.inference
    neuron = layers.make_layer(options.neuron or "LIF", options)
    layer = layers.as_asked(neuron, options).to(device)
    spikes = (neuron._precision or snncore.Precision()).spikes or like.dtype
    if is_training and not carries_gradient(spikes):
        raise ValueError("spikes of that dtype carry no gradient. Add --inference.")
    speed = measuring.copy_bytes_per_ms(device)
    try:
        x, gradient = measuring.draw(like.shape, like.dtype, device)
        later = measuring.draw_like(x, neuron._input_count - 1)
    except RuntimeError as error:
        raise ValueError(f"--shape {options.shape} does not fit on {device}: {error}") from error
    if layer.stateful:  # Each timed call then starts from rest.
        layer.register_forward_pre_hook(lambda *_: layer.reset())
    layer.backend = None
    description = repr(layer)
    layer.backend = "auto"
    choice = snncore.explain(layer, x)
    floor = measuring.floor_bytes(x, is_training=is_training, inputs=1 + len(later)) / speed
    asked = [name for name in installed() if name in names or "auto" in names]
    rows = list(_rows(layer, asked, choice.refused, x, gradient if is_training else None, later))
    report = {
        "neuron": description,
        "shape": options.shape,
        "dtype": options.dtype,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "torch": torch.__version__,
        "work": "training" if is_training else "inference",
        "copy_gb_per_s": speed / 1e6,
        "floor_ms": floor,
        "auto": choice.backend,
        "results": [row | {"over_floor": row["ms"] and row["ms"] / floor} for row in rows],
    }
    print(json.dumps(report, indent=2) if options.json else _table(report))
    return 0 if any(row["ms"] for row in rows[1:]) else 1


def _rows(
    layer: snncore.Neuron | snncore.Recurrent,
    names: list[str],
    refused: dict[str, list[str]],
    x: Tensor,
    gradient: Tensor | None,
    later: list[Tensor],
) -> Iterator[_Row]:
    def measure(name: str, function: measuring.Layer, why: list[str], *inputs: Tensor) -> _Row:
        row = dict.fromkeys(("ms", "peak_bytes")) | {"name": name, "not_run": why}
        work = measuring.work(function, x, gradient, *inputs)
        try:
            if not why:
                row["ms"] = snncore.time_ms(work, x.device)
                row["peak_bytes"] = measuring.peak_bytes(work, x.device)
        except (snncore.BackendError, RuntimeError) as error:  # Such as running out of memory.
            row["not_run"] = [describe(error)]
        return row

    yield measure("torch.relu", torch.relu, [])
    for name in names:
        if name not in refused:
            layer.backend = name
        row = measure(name, layer, refused.get(name, []), *later)
        if isinstance(layer, snncore.Recurrent) and row["ms"]:
            row["path"] = layer._explain(x).path
        yield row


def _table(report: dict[str, Any]) -> str:
    lines = [
        report["neuron"],
        f"{report['work'].capitalize()} on {report['shape']} {report['dtype']}, {report['device']}",
        f"A copy moves {report['copy_gb_per_s']:.0f} GB/s, which sets the floor.",
        "",
        f"{'':20}{'ms':>10}{'x floor':>10}{'peak MiB':>10}",
        f"{'floor':20}{report['floor_ms']:10.3f}",
    ]
    for row in report["results"]:
        name = row["name"] + " (auto)" * (row["name"] == report["auto"])
        if row["ms"] is None:
            lines.append(f"{name:20}not run: {'; '.join(row['not_run'])}")
        else:
            peak = "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.1f}"
            lines.append(f"{name:20}{row['ms']:10.3f}{row['over_floor']:10.2f}{peak:>10}")
            lines[-1] += f"  {row['path']}" if "path" in row else ""
    return "\n".join(lines)
