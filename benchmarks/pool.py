"""Runs a part's jobs. They compile side by side in worker processes, and are timed one at a time.

The contenders of a case take turns for several rounds, so that a drift in speed hits all alike.
Jobs run in waves that fit in the GPU's memory. If the part `overlaps`, later waves compile while
an earlier one has the GPU, and are paused while it is timed.
"""

import contextlib
import math
import os
import queue
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import results
import torch
import workers
from part import COLD, Job, Part, Row
from shares import Share

_TURN_SECONDS = 60  # The longest that a job may take for one turn, once it has compiled.
_USABLE_MEMORY = 0.85
_BUILD_MEMORY = 0.65  # A job is at its peak for only a small part of its build.
_IDLE_GIB = 0.9  # What a process holds on the GPU between compiling and its turn.
_IDLE_MEMORY = 0.37  # The most of the usable memory that such processes take.


class _Machine:
    """What the waves of a part share."""

    def __init__(self, part: Part, device: torch.device, is_smoke: bool) -> None:
        free = torch.cuda.mem_get_info(device)[0] / 2**30 if device.type == "cuda" else math.inf
        self.part, self.gib = part, _USABLE_MEMORY * free
        self.deadline = time.monotonic() + part.limit
        self.crew = workers.Crew(device, is_smoke, forks=part.overlaps)
        self.news: queue.Queue[tuple[Job, Row] | Future[None]] = queue.Queue()
        self.gpu = Share(1)
        if part.overlaps:
            cores, count = results.cores(), len({job.process for job in part.jobs})
            processes = min(count, 2 * cores, _IDLE_MEMORY * self.gib / _IDLE_GIB)
            self.processes, self.memory = Share(processes), Share(self.gib - _IDLE_GIB * processes)
            self.cores = Share(cores - 1)  # One is left to the wave that has the GPU.
        else:
            self.processes, self.memory, self.cores = Share(0), Share(math.inf), Share(math.inf)


class _Wave:
    """Runs jobs that fit in the GPU's memory together. A lower `rank` goes first."""

    def __init__(self, jobs: Sequence[Job], rank: int, machine: _Machine, scratch: str) -> None:
        self.jobs, self.rank, self.machine, self.scratch = jobs, rank, machine, scratch
        self.rows, self.keys = [Row() for _ in jobs], range(len(jobs))
        self.processes = {job.process: key for key, job in enumerate(jobs)}  # To its last job.
        self.workers: dict[str, workers.Worker] = {}
        self.lost: set[int] = set()

    def run(self) -> None:
        machine = self.machine
        with ThreadPoolExecutor(len(self.processes)) as threads:
            cold = {name: threads.submit(self._build_cold, name) for name in self.processes}

            def build(process: str) -> None:
                cold[process].result()
                self._build(process, self._keys_in(process), self.rank)

            with machine.processes.hold(self.rank, len(self.processes)):
                try:
                    self._side_by_side(build)
                    with machine.memory.hold(-2, _gib(self.jobs) - _IDLE_GIB * len(self.processes)):
                        self._measure()
                        workers.stop(self.workers.values())
                finally:
                    workers.stop(self.workers.values())

    def lost_jobs(self) -> list[Job]:
        """Lists the jobs that were never timed because another one ended their process."""
        return [self.jobs[key] for key in sorted(self.lost) if "us" not in self.rows[key]]

    def _build_cold(self, process: str) -> None:
        """Builds and prepares in a process that then ends. What it has tuned is not timed."""
        keys = [key for key in self._keys_in(process) if self.jobs[key].starts_twice]
        self._build(process, keys, -1, is_final=False)
        for row in (self.rows[key] for key in keys if "failed" not in self.rows[key]):
            row |= {COLD + name: row.pop(name) for name in list(row)}

    def _build(self, process: str, keys: list[int], rank: int, is_final: bool = True) -> None:
        if not (jobs := [self.jobs[key] for key in keys]):
            return
        machine, folder = self.machine, os.path.join(self.scratch, str(self.processes[process]))
        os.makedirs(folder, exist_ok=True)
        gib = _gib(job for job in jobs if job.runs_in_build) * (_BUILD_MEMORY if is_final else 1)
        memory = machine.memory.hold(rank, gib) if gib else contextlib.nullcontext()
        with memory, machine.cores.hold(rank):
            if self._seconds_left() > 0:
                self.workers[process] = machine.crew.start(jobs[0], folder)
            started = time.monotonic()
            for key, job in zip(keys, jobs, strict=True):
                self._gather(key, "build", job)
                if not is_final:
                    self._gather(key, "prepare")
            if process in self.workers:
                _log(f"{process or 'all'}: built in {time.monotonic() - started:.0f} s")
                workers.stop([] if is_final else [self.workers.pop(process)])

    def _measure(self) -> None:
        with self._turn("tuned and timed"):
            for key in self.keys:
                self._gather(key, "prepare")
            self._side_by_side(self._warm_up)
            with self.machine.crew.paused_but_for(self.workers.values()):
                for case in dict.fromkeys(job.case for job in self.jobs):
                    self._time([key for key in self.keys if self.jobs[key].case == case])
        self._side_by_side(lambda process: self._call(self.processes[process], "start_profiler"))
        with self._turn("inspected", -1), self.machine.crew.paused_but_for(self.workers.values()):
            for key in self.keys:
                self._gather(key, "inspect")
                self._publish(key)

    def _warm_up(self, process: str) -> None:
        for key in self._keys_in(process):
            self._gather(key, "warm_up")

    @contextlib.contextmanager
    def _turn(self, what: str, rank: int | None = None) -> Iterator[None]:
        with self.machine.gpu.hold(self.rank if rank is None else rank):
            started = time.monotonic()
            yield
            name = self.jobs[0].case if self.machine.part.overlaps else f"{len(self.jobs)} jobs"
            _log(f"{name}: {what} in {time.monotonic() - started:.1f} s")

    def _time(self, keys: list[int]) -> None:
        part = self.machine.part
        times: dict[int, list[float | None]] = {key: [] for key in keys}
        hosts: dict[int, list[Any]] = {key: [] for key in keys}
        for index in range(part.rounds):
            for key in reversed(keys) if index % 2 else keys:
                times[key].append(self._call(key, "time", part.batch_seconds))
                if part.times_host:
                    hosts[key].append(self._call(key, "time_host"))
        for key in keys:
            self._call(key, "release")
            if len(rounds := [*filter(None, times[key])]) == part.rounds:
                self.rows[key] |= {"us": statistics.median(rounds), "rounds": rounds}
            if hosts[key] and all(hosts[key]):
                self.rows[key]["host_us"] = statistics.median(hosts[key])
            self._publish(key)

    def _publish(self, key: int) -> None:
        self.machine.news.put((self.jobs[key], dict(self.rows[key])))

    def _keys_in(self, process: str) -> list[int]:
        return [key for key in self.keys if self.jobs[key].process == process]

    def _side_by_side(self, work: Callable[[str], object]) -> None:
        with ThreadPoolExecutor(len(self.processes)) as threads:
            list(threads.map(work, self.processes))

    def _seconds_left(self) -> float:
        return self.machine.deadline - time.monotonic()

    def _gather(self, key: int, method: str, *arguments: Any) -> None:
        found = self._call(key, method, *arguments, seconds=self.machine.part.patience)
        self.rows[key] |= found or {}

    def _call(self, key: int, method: str, *arguments: Any, seconds: float = _TURN_SECONDS) -> Any:
        job, row = self.jobs[key], self.rows[key]
        if "failed" in row:
            return None
        if (seconds := min(seconds, self._seconds_left())) <= 0:
            answer = workers.Answer(failure="the part's time ran out, which --limit extends")
        elif (worker := self.workers[job.process]).is_alive:
            answer = worker.call(seconds, method, key, *arguments)
        else:
            self.lost.add(key)
            return None
        if answer.failure:
            row |= {"failed": f"in {method}, {answer.failure}", "traceback": answer.traceback}
            _log(f"{job.case}, {job.contender} failed {row['failed']}")
        return answer.result


def _log(text: str) -> None:
    print(f"{time.strftime('%X')} {text}\n", end="", file=sys.stderr, flush=True)


def _gib(jobs: Iterable[Job]) -> float:
    return sum({job.process: job.gib for job in sorted(jobs, key=lambda job: job.gib)}.values())


def _first_wave(jobs: Sequence[Job], gib: float) -> list[Job]:
    """Takes whole cases while their processes fit in that much memory, and at least one.

    A case that needs no further memory always joins.
    """
    wave: list[Job] = []
    for case in dict.fromkeys(job.case for job in jobs):
        more = wave + [job for job in jobs if job.case == case]
        if not wave or _gib(more) <= max(gib, _gib(wave)):
            wave = more
    return wave


def _run(jobs: Sequence[Job], rank: int, machine: _Machine) -> None:
    while jobs:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            (wave := _Wave(jobs, rank, machine, scratch)).run()
        jobs = wave.lost_jobs()


def measure(part: Part, device: torch.device, is_smoke: bool) -> Iterator[tuple[Job, Row]]:
    """Yields each job's row as it grows. The row of one that fails has the reason in "failed"."""
    machine, waiting, running = _Machine(part, device, is_smoke), list(part.jobs), 0
    with ThreadPoolExecutor(len(waiting)) as threads:
        try:
            while waiting:
                jobs = _first_wave(waiting, 0 if part.overlaps else machine.gib)
                waiting = [job for job in waiting if job not in jobs]
                threads.submit(_run, jobs, running, machine).add_done_callback(machine.news.put)
                running += 1
            while running:
                if isinstance(news := machine.news.get(), Future):
                    news.result()
                    running -= 1
                else:
                    yield news
        finally:
            machine.deadline = -math.inf
            workers.stop(machine.crew.workers)
