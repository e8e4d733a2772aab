"""Times Triton's kernels in many tilings, to show how much a search would gain over the rule."""

import functools
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import workloads
from tables import print_row

from snn_triton.compiler import compile_job
from snn_triton.writer import TritonWriter
from snncore.plugin import (
    Broadcast,
    Cubin,
    Job,
    Number,
    Series,
    Spread,
    architecture,
    cuda_launcher,
)
from snncore.testing import training_jobs

CASES = [*workloads.TRAINING[:6], workloads.LONG, *workloads.LEARNED[1:5]]
_DEVICE = torch.device("cuda", 0)
_Choice = tuple[int, int, bool] | None  # Lanes, threads and prefetching. None follows the rule.
_LAUNCHES = 20


def _job(case: workloads.Case, backward: bool) -> Job:
    layer: Any = workloads.our_layer(case, None, torch.device("cpu"))
    x = torch.empty(case.shape, dtype=getattr(torch, case.dtype), device="meta")
    return training_jobs(layer, x, _DEVICE)[backward]


def _writer(job: Job, choice: _Choice) -> TritonWriter:
    writer = TritonWriter(job)
    if choice:
        lanes, threads, writer.prefetches = choice
        writer.tiling = writer.tiling._replace(lanes=lanes, threads=threads)
    return writer


def _compile(target: int, task: tuple[workloads.Case, bool, _Choice]) -> Cubin:
    writer = _writer(_job(*task[:2]), task[2])
    return compile_job(writer.write(), writer.signature(), writer.tiling.threads, target).as_cubin()


def _choices(job: Job) -> list[_Choice]:
    lanes = (1, 2, 4) if job.reads[0].dtype.itemsize == 4 else (2, 4, 8)
    prefetching = (False, True) if TritonWriter(job).tiling.looped else (False,)
    return [None, *itertools.product(lanes, (64, 256), prefetching)]


def _arguments(job: Job) -> list[Any]:
    def draw(argument: Spread | Series | Broadcast) -> torch.Tensor:
        shape = (1 if isinstance(argument, Spread) else job.steps, job.neurons)
        return torch.empty(shape, dtype=argument.dtype, device=_DEVICE).uniform_(0.5, 1.5)

    return [1.5 if isinstance(argument, Number) else draw(argument) for argument in job.arguments]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this tool needs a GPU, and torch sees none")
    jobs = {(case, backward): _job(case, backward) for case in CASES for backward in (False, True)}
    tasks = [(*key, choice) for key, job in jobs.items() for choice in _choices(job)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        compiled = pool.map(functools.partial(_compile, architecture(_DEVICE)), tasks)
        cubins = dict(zip(tasks, compiled, strict=True))
    print_row(["Kernel", "Rule, us", "Best, us", "Its lanes, threads, prefetching"], header=True)
    for key, job in jobs.items():
        arguments, times = _arguments(job), {}
        for choice in _choices(job):
            writer, cubin = _writer(job, choice), cubins[(*key, choice)]
            source = writer.write()
            run = cuda_launcher(job, source, writer.tiling, hash(cubin), lambda c=cubin: c)  # type: ignore[misc]
            times[choice] = _microseconds(functools.partial(run, *arguments))
        name = f"{key[0]}, {'backward' if key[1] else 'forward'}"
        best = min(times, key=times.__getitem__)
        print_row([name, f"{times[None]:.0f}", f"{times[best]:.0f}", str(best)])


def _microseconds(launch: Any) -> float:
    """By events, since there are too many kernels to give each a clock's fifth of a second."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch()
    start.record()
    for _ in range(_LAUNCHES):
        launch()
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end) / _LAUNCHES)


if __name__ == "__main__":
    main()
