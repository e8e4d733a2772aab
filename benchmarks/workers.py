"""The processes in which jobs are built and timed."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple
from unittest import mock

import baseline
import clocks
import torch
from part import SCRATCH, Job, Row, Setting, Step, Subject

_WARM_UPS = 3  # TorchScript compiles on its third call.
_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # Many workers compile at once.


def _settle_garbage() -> None:
    gc.collect()
    gc.freeze()  # Or each later collection would walk all that the compilers left.


class _Bench:
    """Holds the jobs of one worker process. The pool calls its public methods."""

    def __init__(self, device: torch.device, is_smoke: bool, paused: Any) -> None:
        self.device, self.is_smoke, self.paused = device, is_smoke, paused
        self.subjects: dict[int, Subject] = {}
        self.steps: dict[int, tuple[Step, int]] = {}

    def build(self, key: int, job: Job) -> Row:
        library = importlib.import_module(baseline.NAME if job.is_baseline else "snncore")
        setting = Setting(library, self.device, self.is_smoke, self._now)
        self.subjects[key] = subject = job.build(setting)
        _settle_garbage()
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
        _settle_garbage()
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

    def time_host(self, key: int) -> float:
        """Times the launch of the step that `time` has just run."""
        step, calls = self.steps[key]
        return clocks.host_us(step, self.device, calls)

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

    def _now(self) -> float:
        return time.perf_counter() - float(self.paused.value)

    def _run(self, key: int, function: Callable[[Step], Row] | None) -> Row:
        start = self.subjects[key].start
        row = function(start()) if function and start else {}
        self.release(key)
        return row


class Answer(NamedTuple):
    result: Any = None
    failure: str = ""
    traceback: str = ""
    is_usable: bool = True  # Whether the process can go on.


def _serve(pipe: Any, bench: _Bench, environment: dict[str, str], paths: list[str]) -> None:
    os.setpgrp()  # So the system ends it, if the run is killed while it is paused.
    sys.path[:0] = paths
    os.environ.update(environment)
    while True:
        method, *arguments = pipe.recv()
        try:
            pipe.send(Answer(getattr(bench, method)(*arguments)))
        except Exception as error:
            print(trace := traceback.format_exc(), file=sys.stderr)
            reason, is_usable = f"{type(error).__name__}: {error}"[:300], False
            with contextlib.suppress(Exception):  # A fault on the GPU spoils the process.
                torch.ones(1, device=bench.device).item()
                is_usable = True
            pipe.send(Answer(None, reason, trace, is_usable))


class Worker:
    def __init__(self, process: Any, pipe: Any) -> None:
        self.process, self.pipe, self.is_alive = process, pipe, True

    def call(self, seconds: float, *message: Any) -> Answer:
        answer = Answer(failure=f"no answer within {seconds:.0f} s", is_usable=False)
        try:
            self.pipe.send(message)
            answer = self.pipe.recv() if self.pipe.poll(seconds) else answer
        except (EOFError, OSError):
            answer = answer._replace(failure="its process ended")
        if not answer.is_usable:
            stop([self])
        return answer

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.is_alive:
                os.kill(self.process.pid, number)


def stop(workers: Collection[Worker]) -> None:
    for worker in workers:  # All first, since each takes a while to leave the GPU.
        worker.send_signal(signal.SIGKILL)
        worker.is_alive = False
    for worker in workers:
        worker.process.join()


class Crew:
    """Starts workers, and pauses them. Any thread may call it.

    With `forks`, they are forked from a process that has imported torch, which saves seconds each.
    """

    def __init__(self, device: torch.device, is_smoke: bool, forks: bool) -> None:
        self._context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        self._context.set_forkserver_preload(["torch", "torch._dynamo"])
        self._paused = self._context.RawValue("d")  # The seconds of all pauses so far.
        self._bench = _Bench(device, is_smoke, self._paused)
        self._forks, self._lock = forks, threading.Lock()
        self.workers: list[Worker] = []

    def start(self, job: Job, scratch: str) -> Worker:
        ours, theirs = self._context.Pipe()
        environment = {**_ENVIRONMENT, **job.environment, SCRATCH: scratch}
        # A new process takes its parent's sys.path, whatever its PYTHONPATH is.
        paths = [*filter(None, [job.environment.get("PYTHONPATH")])]
        arguments = theirs, self._bench, environment, paths
        process = self._context.Process(target=_serve, args=arguments)
        # All forks would inherit the environment of the first.
        with self._lock, mock.patch.dict(os.environ, _ENVIRONMENT if self._forks else environment):
            process.start()
            self.workers.append(worker := Worker(process, ours))
        theirs.close()
        return worker

    @contextlib.contextmanager
    def paused_but_for(self, running: Collection[Worker]) -> Iterator[None]:
        """Leaves the cores and the GPU to those workers. The others' clocks stand still."""
        with self._lock:
            others, started = [w for w in self.workers if w not in running], time.perf_counter()
            for worker in others:
                worker.send_signal(signal.SIGSTOP)
            try:
                yield
            finally:
                self._paused.value += time.perf_counter() - started
                for worker in others:
                    worker.send_signal(signal.SIGCONT)
