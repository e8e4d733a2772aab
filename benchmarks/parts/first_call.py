"""The seconds that a layer's first training step takes in a new process, with and without caches.

The clock starts once torch is ready. It includes tracing, and importing the backend's library.
"""

import functools
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import clocks
import recurrent_work
import torch
import workloads
from part import OURS, Figures, Job, Part, Ratio, Setting, Subject

from snncore.tools import measuring

_Case = workloads.Case | recurrent_work.Case
NEURONS = [workloads.Case("fatigue", (steps, 1 << 15)) for steps in (4, 16, 1000)]
RECURRENT = [
    recurrent_work.Case(shape, "float32")
    for shape in ((100, 128, 128), (250, 128, 512), (100, 128, 1024), (250, 256, 1024))
]
_CACHES = ("SNN_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


def keep_caches_in(folder: str) -> None:
    os.environ.update(dict.fromkeys(_CACHES, folder))


def _seconds(case: _Case, name: str, device: torch.device, folder: str) -> float:
    keep_caches_in(folder)
    torch.set_num_threads(1)  # Other processes compile beside this one.
    backend = None if name == OURS else name
    if isinstance(case, workloads.Case):
        x, gradient, *_ = workloads.draw(case, device)
        measuring.work(torch.relu, x, gradient)()

        def first() -> None:
            measuring.work(workloads.our_layer(case, backend, device), x, gradient)()
    else:
        data = recurrent_work.draw(case, device)
        measuring.work(lambda x: x @ data.weight, data.x.requires_grad_(), data.gradient)()

        def first() -> None:
            recurrent_work.ours(recurrent_work.our_layer(case, data, backend), data)()

    return clocks.wall_us(first, device, 1) / 1e6


def _build(case: _Case, name: str, setting: Setting) -> Subject:
    case = case._replace(shape=setting.shape(case.shape))
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        run = functools.partial(_seconds, case, name, setting.device, folder)
        figures = {cache: pool.submit(run).result() for cache in ("cold_s", "warm_s")}
    return Subject(None, figures=figures)


def case_name(case: _Case) -> str:
    return str(case) if isinstance(case, workloads.Case) else f"Recurrent {case}"


def _jobs() -> Iterator[Job]:
    cases: list[_Case] = [*NEURONS, *RECURRENT]
    for case in cases:
        for name in (OURS, "cupy", "numba") if case in NEURONS else (OURS, "cupy"):
            build, process = functools.partial(_build, case, name), f"{name}, {case in NEURONS}"
            yield Job(case_name(case), name, build, process, needs_gpu=name != OURS)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    for case in map(case_name, NEURONS):
        for field, limit in {"cold_s": 3, "warm_s": 0.5}.items():
            yield Ratio(case, field, figures.get(case, OURS, field), at_most=limit)
    for case in map(case_name, RECURRENT):
        for name in (OURS, "cupy"):
            yield Ratio(case, f"{name}, cold_s", figures.get(case, name, "cold_s"), at_most=5)


FIRST_CALL = Part([*_jobs()], _ratios, NEURONS[:1], ["triton", "cupy", "numba-cuda"])
