"""What a part of the benchmark is made of. Each module in parts/ defines one or more."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

OURS, RELU = "snncore", "torch.relu"
RATIOS = "ratios"  # In the results, a case's ratios stand beside its contenders.
SCRATCH = "BENCH_SCRATCH"  # A worker's variable that names a folder which is deleted after it.
COLD = "cold_"  # It marks the figures from the first process of a job that starts twice.
Step = Callable[[], Any]
Row = dict[str, Any]  # One contender's figures for one case. Each key ends in its unit.


class Setting(NamedTuple):
    library: Any  # snncore, or the baseline's copy of it.
    device: torch.device
    is_smoke: bool
    now: Callable[[], float] = time.perf_counter  # It leaves out the pauses of its process.

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Shrinks a shape in a smoke run."""
        return tuple(min(size, 8) if self.is_smoke else size for size in shape)


class Subject(NamedTuple):
    """What is timed. The pool calls these functions in the order of their definition."""

    # Makes the step. Tensors that only the step holds are freed between its turns.
    start: Callable[[], Step] | None
    # Runs alone on the GPU, for tuning and for checks that need much memory.
    prepare: Callable[[Step], Row] | None = None
    # Runs side by side with others, and may compile.
    warm_up: Callable[[Step], Row] | None = None
    # Runs alone after all timing, since a profiler slows what follows it.
    inspect: Callable[[Step], Row] | None = None
    figures: Mapping[str, float] = {}  # Those that are known once it is built.


class Job(NamedTuple):
    """One contender on one case."""

    case: str
    contender: str
    build: Callable[[Setting], Subject]  # It is pickled, and runs side by side with others.
    process: str = ""  # Jobs that name the same process share it, and its environment.
    environment: Mapping[str, str] = {}
    gib: float = 2  # The GPU memory that its process needs.
    is_peer: bool = False
    needs_gpu: bool = False  # A smoke run leaves it out.
    has_baseline: bool = False  # It uses `Setting.library`, so `--baseline` can repeat it.
    is_baseline: bool = False
    runs_in_build: bool = True  # So it needs its memory while it compiles.
    starts_twice: bool = False  # A process with the same scratch folder prepares it first.


class Figures(NamedTuple):
    rows: dict[str, dict[str, Row]]  # By case, and then by contender.
    copy_bytes_per_us: float = math.nan

    def get(self, case: object, contender: str = OURS, field: str = "us") -> float:
        """Returns NaN for a figure that was not measured."""
        return float(self.rows.get(str(case), {}).get(contender, {}).get(field, math.nan))

    def over_floor(self, case: object, contender: str = OURS) -> float:
        """Divides the time by that of a copy which moves the contender's `floor_bytes`."""
        floor_us = self.get(case, contender, "floor_bytes") / self.copy_bytes_per_us
        return self.get(case, contender) / floor_us

    def least(self, case: object, contenders: Iterable[str], field: str = "us") -> float:
        """Returns NaN if one is missing, so that a peer's failure cannot flatter us."""
        values = [self.get(case, contender, field) for contender in contenders]
        return math.nan if any(map(math.isnan, values)) else min(values, default=math.nan)


class Ratio(NamedTuple):
    """A figure that follows from the measured ones, with its target if it has one."""

    case: object
    name: str
    value: float
    at_least: float = -math.inf
    at_most: float = math.inf


class Part(NamedTuple):
    jobs: Sequence[Job]
    ratios: Callable[[Figures], Iterable[Ratio]]
    smoke_cases: Sequence[object]
    packages: Sequence[str] = ()  # Their versions are recorded, beside snncore's and torch's.
    device: str = "cuda"
    rounds: int = 5
    batch_seconds: float = 0.02
    times_host: bool = False  # Whether each round also times the launch of a step, as `host_us`.
    # The host's speed differs between processes by more than most changes do. So the baseline
    # shares our process, unless each needs its own for the figures of its memory.
    baseline_shares_process: bool = True
    # Whether some cases compile while others are timed. That suits long compilations. Each process
    # then compiles on a core of its own.
    overlaps: bool = False
    patience: float = 300  # The seconds that a job may take to compile.
    limit: float = math.inf  # The seconds after which each job that is not done fails.
