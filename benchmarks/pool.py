"""Runs a part's jobs. They compile side by side in worker processes, and are timed one at a time.

The contenders of a case take turns for several rounds, so that a drift in speed hits all alike.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import baseline
import clocks
import torch
from part import SCRATCH, Job, Part, Row, Setting, Step, Subject

_WARM_UPS = 3  # TorchScript compiles on its third call.
_TURN_SECONDS = 60  # The longest that a job may take for one turn, once it has compiled.
_USABLE_MEMORY = 0.85


class _Bench:
    """Holds the jobs of one worker process. The pool calls its public methods."""

    def __init__(self, device: torch.device, is_smoke: bool) -> None:
        self.device, self.is_smoke = device, is_smoke
        self.subjects: dict[int, Subject] = {}
        self.steps: dict[int, tuple[Step, int]] = {}

    def build(self, key: int, job: Job) -> Row:
        library = importlib.import_module(baseline.NAME if job.is_baseline else "snncore")
        self.subjects[key] = subject = job.build(Setting(library, self.device, self.is_smoke))
        self.release(key)
        return dict(subject.figures)

    def prepare(self, key: int) -> Row:
        return self._run(key, self.subjects[key].prepare)

    def warm_up(self, key: int) -> Row:
        def repeat(step: Step) -> Row:
            for _ in range(_WARM_UPS):
                step()
            return {}

        row = self._run(key, self.subjects[key].warm_up or repeat)
        gc.collect()
        gc.freeze()  # Or each later collection would walk all that the compilers left.
        return row

    def time(self, key: int, seconds: float) -> float | None:
        if not (start := self.subjects[key].start):
            return None
        if key not in self.steps:
            (step := start())()
            self.steps[key] = step, clocks.calls_in(seconds, step, self.device)
        step, calls = self.steps[key]
        step()  # Another process may have had the GPU.
        return clocks.wall_us(step, self.device, calls)

    def release(self, key: int) -> None:
        self.steps.pop(key, None)
        clocks.wait(self.device)
        torch.cuda.empty_cache()

    def start_profiler(self, key: int) -> None:
        """Its first use takes seconds, which all workers can spend at once."""
        if self.subjects[key].inspect and self.device.type == "cuda":
            clocks.profiled(lambda: torch.zeros(1, device=self.device), self.device)

    def inspect(self, key: int) -> Row:
        return self._run(key, self.subjects[key].inspect)

    def _run(self, key: int, function: Callable[[Step], Row] | None) -> Row:
        start = self.subjects[key].start
        row = function(start()) if function and start else {}
        self.release(key)
        return row


def _serve(pipe: Any, device: torch.device, is_smoke: bool, paths: list[str], scratch: str) -> None:
    sys.path[:0] = paths
    os.environ[SCRATCH] = scratch
    bench = _Bench(device, is_smoke)
    while True:
        method, *arguments = pipe.recv()
        try:
            pipe.send((getattr(bench, method)(*arguments), "", True))
        except Exception as error:
            traceback.print_exc()
            reason, is_usable = f"{type(error).__name__}: {error}"[:300], False
            with contextlib.suppress(Exception):  # A fault on the GPU spoils the process.
                torch.ones(1, device=device).item()
                is_usable = True
            pipe.send((None, reason, is_usable))


class _Worker:
    def __init__(self, job: Job, device: torch.device, is_smoke: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        # A spawned process takes its parent's sys.path, whatever its PYTHONPATH is.
        paths = [*filter(None, [job.environment.get("PYTHONPATH")])]
        self.scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.process = context.Process(
            target=_serve, args=(theirs, device, is_smoke, paths, self.scratch.name)
        )
        with mock.patch.dict(os.environ, job.environment):
            self.process.start()
        theirs.close()
        self.is_alive = True

    def call(self, seconds: float, *message: Any) -> tuple[Any, str]:
        """Returns the result, and the reason if it failed."""
        try:
            self.pipe.send(message)
            late = None, f"no answer within {seconds:.0f} s", False
            result, failure, is_usable = self.pipe.recv() if self.pipe.poll(seconds) else late
        except (EOFError, OSError):
            result, failure, is_usable = None, "its process ended", False
        if not is_usable:
            self.stop()
        return result, failure

    def stop(self) -> None:
        self.is_alive = False
        self.process.kill()
        self.process.join()
        self.scratch.cleanup()


class _Wave:
    """Runs jobs that fit in the GPU's memory together."""

    def __init__(
        self, jobs: Sequence[Job], device: torch.device, is_smoke: bool, deadline: float
    ) -> None:
        self.jobs, self.rows, self.deadline = jobs, [Row() for _ in jobs], deadline
        firsts = {job.process: job for job in reversed(jobs)}
        self.workers = {name: _Worker(job, device, is_smoke) for name, job in firsts.items()}

    def run(self, part: Part) -> Iterator[tuple[Job, Row]]:
        """Yields a job's row each time that it gains figures."""
        keys, patience = range(len(self.jobs)), part.patience
        self._side_by_side("build", keys, patience)
        _log("preparing each alone")
        for key in keys:
            self.rows[key] |= self._call(key, "prepare", seconds=patience) or {}
        _log("warming up")
        self._side_by_side("warm_up", keys, patience)
        _log("timing")
        for case in dict.fromkeys(job.case for job in self.jobs):
            rivals = [key for key in keys if self.jobs[key].case == case]
            self._time(rivals, part)
            yield from ((self.jobs[key], self.rows[key]) for key in rivals)
        _log("inspecting")
        lasts = {job.process: key for key, job in enumerate(self.jobs)}
        self._side_by_side("start_profiler", lasts.values(), _TURN_SECONDS)
        for key in keys:
            self.rows[key] |= self._call(key, "inspect", seconds=patience) or {}
            yield self.jobs[key], self.rows[key]

    def lost_jobs(self) -> list[Job]:
        """Lists the jobs that were never timed because another one ended their process."""
        return [
            job
            for job, row in zip(self.jobs, self.rows, strict=True)
            if not self.workers[job.process].is_alive and not row.keys() & {"us", "failed"}
        ]

    def _time(self, keys: list[int], part: Part) -> None:
        times: dict[int, list[float | None]] = {key: [] for key in keys}
        for index in range(part.rounds):
            for key in reversed(keys) if index % 2 else keys:
                times[key].append(self._call(key, "time", part.batch_seconds))
        for key in keys:
            self._call(key, "release")
            if len(rounds := [*filter(None, times[key])]) == part.rounds:
                self.rows[key] |= {"us": statistics.median(rounds), "rounds": rounds}

    def _side_by_side(self, method: str, keys: Iterable[int], seconds: float) -> None:
        def work_through(process: str) -> None:
            for key in (key for key in keys if self.jobs[key].process == process):
                arguments = [self.jobs[key]] if method == "build" else []
                self.rows[key] |= self._call(key, method, *arguments, seconds=seconds) or {}

        with ThreadPoolExecutor(len(self.workers)) as threads:
            list(threads.map(work_through, self.workers))

    def _call(self, key: int, method: str, *arguments: Any, seconds: float = _TURN_SECONDS) -> Any:
        job, row = self.jobs[key], self.rows[key]
        if "failed" in row or not self.workers[job.process].is_alive:
            return None
        result, failure = None, "the part's time ran out, which --limit extends"
        if (seconds := min(seconds, self.deadline - time.monotonic())) > 0:
            result, failure = self.workers[job.process].call(seconds, method, key, *arguments)
        if failure:
            row["failed"] = f"in {method}, {failure}"
            _log(f"{job.case}, {job.contender} failed {row['failed']}")
        return result


def _log(text: str) -> None:
    print(time.strftime("%X"), text, file=sys.stderr, flush=True)


def _first_wave(jobs: Sequence[Job], gib: float) -> list[Job]:
    """Takes whole cases while their processes fit in that much memory, and at least one."""
    wave: list[Job] = []
    for case in dict.fromkeys(job.case for job in jobs):
        more = wave + [job for job in jobs if job.case == case]
        needs = {job.process: job.gib for job in sorted(more, key=lambda job: job.gib)}
        if not wave or sum(needs.values()) <= gib:
            wave = more
    return wave


def measure(part: Part, device: torch.device, is_smoke: bool) -> Iterator[tuple[Job, Row]]:
    """Yields each job's row as it grows. The row of one that fails has the reason in "failed"."""
    free = torch.cuda.mem_get_info(device)[0] / 2**30 if device.type == "cuda" else float("inf")
    waiting, deadline = list(part.jobs), time.monotonic() + part.limit
    while waiting:
        jobs = _first_wave(waiting, _USABLE_MEMORY * free)
        wave = _Wave(jobs, device, is_smoke, deadline)
        _log(f"building {len(jobs)} of {len(waiting)} jobs in {len(wave.workers)} processes")
        try:
            yield from wave.run(part)
            waiting = [job for job in waiting if job not in jobs] + wave.lost_jobs()
        finally:
            for worker in wave.workers.values():
                worker.process.kill()  # All first, since each takes a while to leave the GPU.
            for worker in wave.workers.values():
                worker.stop()
