"""Run the conformance suite on a backend."""

import argparse
import collections
import functools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from snncore import testing
from snncore.backends.contract import CONVERSIONS, INPUTS, MEMBERS, NOISE, OPERATIONS, TAPS
from snncore.backends.discovery import Installed, describe
from snncore.backends.selection import find, list_reasons
from snncore.errors import BackendError
from snncore.testing import Case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend")
    parser.add_argument("--device", help="such as cpu or cuda (default: each that it can use)")
    parser.add_argument("--match", default="", help="run only the cases with this in their name")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run (default: 1)")


def run(options: argparse.Namespace) -> int:
    entry = find(options.backend)
    optional = set(entry.backend.operations if entry.backend else ()).difference(OPERATIONS)
    cases = testing.cases(
        precision=bool(optional & CONVERSIONS.keys()),
        tasks=bool(optional.difference(CONVERSIONS, [INPUTS, MEMBERS, NOISE, TAPS])),
        inputs=INPUTS in optional,
        noise=NOISE in optional,
    )
    cases = [case for case in cases if options.match in case.name]
    if not cases:
        raise ValueError(f"no case has {options.match!r} in its name. Try LIF or odd_sizes.")
    status = 0
    for device in _devices(entry, options.device):
        counts = collections.Counter({"passed": 0, "failed": 0, "declined": 0})
        outcomes = _outcomes(cases, options.backend, device, options.jobs)
        for case, (outcome, reason) in zip(cases, outcomes, strict=True):
            counts[outcome] += 1
            print(f"{outcome:8} {case.name}{reason}", flush=True)
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        print(f"{options.backend} on {device}: {summary}")
        status |= bool(counts["failed"] or not counts["passed"])
    return status


def _devices(entry: Installed, asked: str | None) -> list[str]:
    problems = entry.problems()
    if asked is not None:
        try:
            problems = {asked: entry.problems_on(torch.device(asked).type)}
        except RuntimeError as error:
            raise ValueError(
                f"--device {asked!r} is no torch device, such as cpu or cuda"
            ) from error
    usable = [device for device, reasons in problems.items() if not reasons]
    if not usable:
        raise BackendError(f"{entry.name} cannot run on this machine:{list_reasons(problems)}")
    return ["cpu", *["cuda"] * torch.cuda.is_available()] if usable == ["any"] else usable


def _outcomes(cases: list[Case], backend: str, device: str, jobs: int) -> Iterator[tuple[str, str]]:
    run_case = functools.partial(_run_case, backend, device)
    if jobs == 1:
        yield from map(run_case, cases)
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        try:
            yield from pool.map(run_case, cases)
        except BrokenProcessPool as error:
            raise BackendError(
                f"{backend} crashed its process. Find where with --jobs 1."
            ) from error


def _run_case(backend: str, device: str, case: Case) -> tuple[str, str]:
    try:
        case.run(backend, device)
    except testing.Declined as reason:
        return "declined", f": {str(reason).splitlines()[1].strip()}"
    except Exception as error:
        return "failed", f": {describe(error)}"
    return "passed", ""
