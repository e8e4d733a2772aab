"""The results of one run of gpu.py, to look up by contender and case."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from contenders import PEERS, RELU
from workloads import TWO_INPUTS, Case

from snncore.tools import measuring


class Figures:
    def __init__(self, path: Path) -> None:
        self.run: dict[str, Any] = json.loads(path.read_text())
        self.rows: dict[tuple[str, Case], dict[str, Any]] = {}
        for row in self.run["rows"]:
            neuron, shape, *rest = row["case"]
            self.rows.setdefault((row["name"], Case(neuron, tuple(shape), *rest)), {}).update(row)

    def get(self, name: str, case: Case, field: str = "us") -> float:
        """NaN if it was not measured."""
        return float(self.rows.get((name, case), {}).get(field, math.nan))

    def floor(self, case: Case) -> float:
        x = torch.empty(case.shape, dtype=getattr(torch, case.dtype), device="meta")
        inputs = 2 if case.variant == TWO_INPUTS else 1
        moved = measuring.floor_bytes(x, is_training=case.is_training, inputs=inputs)
        return moved / float(self.run["copy_bytes_per_us"])

    def over_relu(self, name: str, case: Case) -> float:
        """In the GPU's own time."""
        return self.get(name, case, "replay_us") / self.get(RELU, case, "replay_us")

    def fastest_peer(self, case: Case) -> float:
        times = (self.get(name, case) for name in PEERS)
        return min((time for time in times if not math.isnan(time)), default=math.nan)
