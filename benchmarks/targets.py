"""What the GPU figures should be."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import workloads
from contenders import AUTO, BACKENDS, RELU
from figures import Figures


class Target(NamedTuple):
    what: str
    measured: float
    limit: float
    is_minimum: bool = False

    @property
    def is_met(self) -> bool:
        return self.measured >= self.limit if self.is_minimum else self.measured <= self.limit


def targets(figures: Figures) -> Iterator[Target]:
    def over_floor(case: workloads.Case, limit: float, name: str = AUTO) -> Target:
        ratio = figures.get(name, case) / figures.floor(case)
        return Target(f"{case}, {name} over the floor", ratio, limit)

    def speed_up(case: workloads.Case, limit: float) -> Target:
        ratio = figures.fastest_peer(case) / figures.get(AUTO, case)
        return Target(f"{case}, speed-up over the fastest peer", ratio, limit, is_minimum=True)

    for case in workloads.TRAINING:
        yield over_floor(case, 1.15 if case.dtype == "float32" else 1.25)
        yield from (over_floor(case, 1.4, name) for name in BACKENDS)
        if case.dtype != "float16":
            yield speed_up(case, 1.2 if case.dtype == "float32" else 1.5)
    yield from (over_floor(case, 1.1) for case in workloads.INFERENCE)
    yield from (over_floor(workloads.LONG, 1.4), speed_up(workloads.LONG, 3))
    yield from (over_floor(case, 1.5) for case in workloads.LEARNED)
    yield over_floor(workloads.SECOND_INPUT, 1.15)
    for case, name in itertools.product(workloads.ANY_LENGTH, ("cupy", "numba")):
        yield Target(f"{case}, {name} over a ReLU", figures.over_relu(name, case), 1.3)
    for case in (*workloads.TRAINING[:3], workloads.LONG):
        elements = math.prod(case.shape)
        extra = figures.get(AUTO, case, "kept_bytes") / elements - 4
        yield Target(f"{case}, bytes kept for each neuron-step beside the input", extra, 0.3)

    for case, field in itertools.product(workloads.TENFOLD, ("us", "peak_bytes")):
        ratio = figures.get(AUTO, case, field) / figures.get(AUTO, workloads.USUAL, field)
        yield Target(f"{case}, {field} over a tenth of the size", ratio, 11)

    small = workloads.SMALL
    yield Target(f"{small}, over a ReLU", figures.get(AUTO, small) / figures.get(RELU, small), 2)
    for case in workloads.LAYOUTS:
        if case.variant:
            ratio = figures.get(AUTO, case) / figures.get(AUTO, case._replace(variant=""))
            yield Target(f"{case}, over contiguous", ratio, 1.05)
    if not figures.run["first_calls"]:
        yield Target("first call", math.nan, 3)
    for call in figures.run["first_calls"]:
        for cache, limit in {"cold": 3, "warm": 0.5}.items() if call["backend"] == "auto" else ():
            what = f"first call at T={call['steps']}, seconds with a {cache} cache"
            yield Target(what, call[f"{cache}_s"], limit)
