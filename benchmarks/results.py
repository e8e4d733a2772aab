"""The file of results. It holds each part's last run: the machine, the versions and the figures."""

import contextlib
import datetime
import json
import math
import os
import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import baseline
import torch
from part import Row

import snncore
from snncore.tools import measuring

PUBLISHED = Path(__file__).with_name("results.json")
Run = dict[str, Any]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine(device: torch.device, packages: Iterable[str]) -> Run:
    versions = {"snncore": snncore.__version__, "torch": torch.__version__.partition("+")[0]}
    for package in packages:
        for name in (package, f"{package}-cuda12x", f"{package}-cuda13x"):  # As CuPy's are named.
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(name)
    host: dict[str, Any] = {"cpu": platform.machine(), "cores": cores()}
    with contextlib.suppress(OSError):  # This needs Linux.
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            host["cpu"] = model[1]
    run = {"date": datetime.date.today().isoformat(), "host": host, "versions": versions}
    if device.type != "cuda":
        return run
    relu = measuring.work(torch.relu, *measuring.draw((4, 1 << 12), torch.float32, device))
    host["relu_us"] = round(1000 * snncore.time_ms(relu, device))
    speed = round(measuring.copy_bytes_per_ms(device) / 1000)
    torch.cuda.empty_cache()
    return run | {"gpu": {"name": torch.cuda.get_device_name(device), "copy_bytes_per_us": speed}}


def published(rows: dict[str, dict[str, Row]]) -> dict[str, dict[str, Row]]:
    """Keeps only the numbers, and none of the baseline's."""

    def numbers(row: Row) -> Row:
        found = {key: value for key, value in row.items() if isinstance(value, int | float)}
        return {key: float(f"{value:.5g}") for key, value in found.items() if math.isfinite(value)}

    return {
        case: {
            name: numbers(row)
            for name, row in contenders.items()
            if numbers(row) and not name.endswith(baseline.SUFFIX)
        }
        for case, contenders in rows.items()
    }


def load(path: Path) -> dict[str, Run]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, runs: dict[str, Run]) -> None:
    """Replaces those parts, and keeps the others. An interrupted save leaves the old file."""
    text = json.dumps(load(path) | runs, indent=1)
    text = re.sub(r"\{[^{}]*\}", lambda row: re.sub(r"\n *", " ", row[0]), text)  # A line a row.
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_suffix(".draft")).write_text(text + "\n")
    draft.replace(path)
