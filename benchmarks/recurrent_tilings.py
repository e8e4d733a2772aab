"""Times the persistent kernels in many tilings, to show how much a search would gain."""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import recurrent_work
import torch
from recurrent_work import Case
from tables import finish, print_row

from snn_cupy.compiler import compile_cubin
from snn_cupy.recurrent import CudaRecurrentWriter
from snn_cupy.settings import Settings
from snncore.codegen.recurrent import tiling
from snncore.plugin import Cubin, Kernel, RecurrentJob, architecture, persistent_launcher
from snncore.runtime import feedback_paths
from snncore.runtime.call_cache import CallCache

_SHAPES = [(128, 128), (32, 256), (128, 512), (128, 1024), (256, 1024), (400, 200), (64, 360)]
CASES = [Case((100, *shape), dtype) for shape in _SHAPES for dtype in ("float32", "bfloat16")]
CASES += [Case((100, 128, size), "bfloat16", "AdaptiveLIF") for size in (128, 512)]
_DEVICE = torch.device("cuda", 0)
_LAUNCHES = 8


class Pass(NamedTuple):
    job: RecurrentJob
    arguments: tuple[Any, ...]


def _passes(case: Case) -> list[Pass]:
    """Runs a training step, and returns what each of its two kernels was given."""
    data, build, passes = recurrent_work.draw(case, _DEVICE), feedback_paths._build, []

    def build_and_record(job: RecurrentJob, *choice: Any) -> Kernel:
        def run(*arguments: Any) -> None:
            passes.append(Pass(job, arguments))
            build(job, *choice).run(*arguments)

        return Kernel(run)

    with (
        mock.patch.object(feedback_paths, "_build", build_and_record),
        mock.patch.object(CallCache, "of", side_effect=lambda *_: CallCache()),
    ):
        recurrent_work.ours(recurrent_work.our_layer(case, data, "cupy"), data)()
    return passes


def _tilings(work: Pass, count: int) -> Iterator[tiling.Tiling]:
    """For each exchange, those that the estimate ranks first."""
    limits = tiling.limits_of(_DEVICE)
    ranked = list(tiling.candidates(tiling.Problem.of(work.job), limits))
    ranked.sort(key=lambda each: tiling.cycles(each, limits))
    for exchange in dict.fromkeys(each.exchange for each in ranked):
        yield from [each for each in ranked if each.exchange == exchange][:count]


def _compile(work: Pass, shape: tiling.Tiling) -> Cubin:
    source = CudaRecurrentWriter(work.job, shape).write()
    return Cubin(compile_cubin(source.text, Settings(), architecture(_DEVICE)), source.name)


def _microseconds(work: Pass, shape: tiling.Tiling, cubin: Cubin, steps: int) -> float:
    job = dataclasses.replace(work.job, steps=steps)
    writer = CudaRecurrentWriter(job, shape)
    run = persistent_launcher(job, writer, writer.write(), hash(cubin), lambda: cubin)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_000_000)  # The host then gets ahead of the GPU.
    run(*work.arguments)
    start.record()
    for _ in range(_LAUNCHES):
        run(*work.arguments)
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end) / _LAUNCHES)


def _measure(work: Pass, cubins: dict[tiling.Tiling, Callable[[], Cubin]]) -> Iterator[Any]:
    written: Any = work.arguments[work.job.arguments.index(work.job.sent[0])]
    expected = written.clone().float()
    for shape, cubin in cubins.items():
        time = functools.partial(_microseconds, work, shape, cubin())
        first_us = time(1)
        written.detach().fill_(7)
        us, error = time(work.job.steps), (written - expected).norm() / expected.norm()
        is_right = bool(error < (1e-5 if written.dtype == torch.float32 else 1e-2))
        yield {"tiling": shape, "us": us, "first_us": first_us, "is_right": is_right}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=16, help="tilings for each exchange")
    parser.add_argument("--output", type=Path, default=Path("outputs/recurrent_tilings.json"))
    options, found = parser.parse_args(), {}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    print_row(["pass", "chosen", "us", "best", "us"], header=True)
    with ThreadPoolExecutor() as pool, torch.no_grad():
        with torch.enable_grad():
            passes = [(case, work) for case in CASES for work in _passes(case)]
        compiling = [
            {s: pool.submit(_compile, work, s).result for s in _tilings(work, options.count)}
            for _, work in passes
        ]
        pool.shutdown()  # Or compiling threads would hold up the launches.
        for (case, work), cubins in zip(passes, compiling, strict=True):
            name = f"{case}, {'backward' if work.job.plan.backward else 'forward'}"
            rows = found[name] = list(_measure(work, dict(cubins)))
            shown = (rows[0], min(rows, key=lambda row: row["us"]))
            print_row([name, *(t for r in shown for t in (str(r["tiling"][1:]), f"{r['us']:.0f}"))])
            options.output.write_text(json.dumps(found))
    finish([f"{n}: {r} is wrong" for n, rows in found.items() for r in rows if not r["is_right"]])


if __name__ == "__main__":
    main()
