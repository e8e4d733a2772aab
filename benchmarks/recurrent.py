"""Times a recurrent layer's training step on a GPU. It exits with 1 if a target is missed.

Each case has a process. They all compile at once, and then take turns on the GPU.
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import recurrent_work
import torch
from recurrent_work import Case
from tables import finish, print_row, versions

import snncore
from snncore.backends.discovery import installed
from snncore.codegen.recurrent import tiling
from snncore.nn.neuron import program_of
from snncore.tools import measuring

_DEVICE = torch.device("cuda", 0)
_DTYPES = ("float32", "bfloat16")
# For each shape, the speedup over the loop: with all of the GPU's features, and with sm_80's.
_SPEEDUPS = {(100, 128, 128): (10, 4), (250, 32, 256): (10, 2.4), (250, 128, 512): (4, 2.4)}
_LARGE, _LARGE_SPEEDUPS = [(100, 128, 1024), (250, 256, 1024)], {"float32": 1.5, "bfloat16": 2}
HEADLINE = [Case(shape, dtype) for dtype in _DTYPES for shape in (*_SPEEDUPS, *_LARGE)]
_UNTUNED = [Case((400, 48, 720), "float32"), Case((1300, 16, 36), "float32")]
# A case, the one that it is compared with, and the most that it may cost in times of that.
_RATIOS = [
    *((Case((250, 32, 200), dtype), Case((250, 32, 256), dtype), 1.0) for dtype in _DTYPES),
    *((Case((250, 128, 360), dtype), Case((250, 128, 512), dtype), 1.0) for dtype in _DTYPES),
    *((case._replace(neuron="AdaptiveLIF"), case, 1.5) for case in HEADLINE),
    (Case((10_000, 32, 256), "float32"), Case((1000, 32, 256), "float32"), 10.5),
]
_FIRST_CALL_SECONDS = 5
_OURS = ("auto", "triton", "cupy", "triton, sm_80", "cupy, sm_80", "general path")
Figures = dict[str, float]
Faults = list[str]


@contextlib.contextmanager
def _limited(name: str) -> Iterator[str]:
    """Takes from the backend what the name says, and gives the backend's own name."""
    limits = tiling.limits_of(_DEVICE)._replace(has_clusters=False)
    with contextlib.ExitStack() as patches:
        if name.endswith("sm_80"):
            patches.enter_context(mock.patch.object(tiling, "limits_of", return_value=limits))
        elif name == "general path":
            name, backend = "triton", installed()["triton"].backend
            refusing = mock.patch.object(backend, "recurrent_refusals", return_value=["-"])
            patches.enter_context(refusing)
        yield name.partition(",")[0]


def _captured(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """The replay of a CUDA graph, and what it computes."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        results = work()
    graph.replay()
    # The graph reads the tensors that `work` holds.
    return functools.partial(lambda _: graph.replay(), work), results


def _prepare(case: Case, names: tuple[str, ...], has_peers: bool) -> tuple[dict[str, Any], Faults]:
    data, results = recurrent_work.draw(case, _DEVICE), {}
    works: dict[str, Any] = {}
    for name in names:
        with _limited(name) as backend:
            layer = recurrent_work.our_layer(case, data, backend)
            works[name], results[name] = _captured(recurrent_work.ours(layer, data))
        program_of(layer.neuron, data.x.dtype).call_cache.clear()
    works["auto, eager"] = recurrent_work.ours(recurrent_work.our_layer(case, data), data)
    if has_peers:
        works["loop"], _ = _captured(recurrent_work.loop(data, compiled=True))
        works |= {"JAX": recurrent_work.lax_scan(data), "cuDNN": recurrent_work.cudnn(data)}
    for work in works.values():
        work()
    return works, _faults(case, data, results) if case.neuron == "LIF" else []


def _faults(case: Case, data: recurrent_work.Data, results: dict[str, Any]) -> Faults:
    """Compares with the plain loop. The compiled one rounds otherwise, so it can flip a spike."""
    expected = recurrent_work.loop(data, compiled=False)()
    return [
        f"{case}, {name}: {fault}"
        for name, found in results.items()
        for fault in recurrent_work.faults(found, expected)
    ]


def _measure(
    cases: list[Case], has_peers: bool, ready: Any, turn: Any
) -> list[tuple[Figures, Faults]]:
    warnings.simplefilter("error", RuntimeWarning)  # Such as a fall to another path.
    try:
        first, *others = cases
        prepared = [
            _prepare(first, _OURS, has_peers),
            *(_prepare(c, _OURS[:1], False) for c in others),
        ]
        torch.cuda.synchronize()
    finally:
        ready.wait()
    with turn:
        return [(_timed(works), faults) for works, faults in prepared]


def _timed(works: dict[str, Any]) -> Figures:
    times = {name: 1000 * snncore.time_ms(work, _DEVICE) for name, work in works.items()}
    return times | {"MiB": (measuring.peak_bytes(works["auto, eager"], _DEVICE) or 0) / 2**20}


def _first_call(case: Case, backend: str) -> float:
    """With empty caches, once torch is ready. It includes importing the backend's library."""
    torch.set_num_threads(1)  # Other processes compile beside this one.
    with tempfile.TemporaryDirectory() as folder:
        caches = ("SNN_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
        os.environ.update(dict.fromkeys(caches, folder))
        data = recurrent_work.draw(case, _DEVICE)
        measuring.work(lambda x: x @ data.weight, data.x.requires_grad_(), data.gradient)()
        torch.cuda.synchronize()
        started = time.perf_counter()
        recurrent_work.ours(recurrent_work.our_layer(case, data, backend), data)()
        torch.cuda.synchronize()
        return time.perf_counter() - started


def measure(has_peers: bool) -> tuple[dict[Case, Figures], Faults]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    shares = [[case] for case in (*HEADLINE, *_UNTUNED)]
    extra = {case for pair in _RATIOS for case in pair[:2]}.difference(HEADLINE)
    for index, case in enumerate(sorted(extra)):
        shares[index % len(shares)].append(case)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        locks = manager.Barrier(len(shares)), manager.Lock()
        runs = [pool.submit(_measure, share, has_peers, *locks) for share in shares]
        pairs = (
            zip(share, run.result(), strict=True) for share, run in zip(shares, runs, strict=True)
        )
        found = {case: each for pair in pairs for case, each in pair}
    faults = [line for _, lines in found.values() for line in lines]
    return {case: figures for case, (figures, _) in found.items()}, faults


def measure_first_calls() -> dict[str, float]:
    context = multiprocessing.get_context("spawn")
    firsts = [(case, name) for case in (HEADLINE[0], *HEADLINE[2:5]) for name in ("triton", "cupy")]
    with ProcessPoolExecutor(len(firsts), context, max_tasks_per_child=1) as pool:
        seconds = {f"{case}, {name}": pool.submit(_first_call, case, name) for case, name in firsts}
    return {name: run.result() for name, run in seconds.items()}


def _missed_speedups(case: Case, found: Figures) -> Iterator[str]:
    full, older = _SPEEDUPS.get(case.shape) or (_LARGE_SPEEDUPS[case.dtype],) * 2
    for name, target in {"auto": full, "triton, sm_80": older, "cupy, sm_80": older}.items():
        if not (speedup := found.get("loop", math.nan) / found[name]) >= target:
            yield f"{case}, {name}: {speedup:.1f} times the loop's speed, and not {target}"
    for peer in ("JAX", "cuDNN") if case.dtype == "bfloat16" else ():
        if not found["auto"] < found.get(peer, math.nan):
            yield f"{case}: no faster than {peer}"


def report(figures: dict[Case, Figures], first_calls: dict[str, float]) -> list[str]:
    """Prints the tables, and returns the targets that were missed."""
    columns = ("loop", "JAX", "cuDNN", *_OURS, "auto, eager", "MiB")
    print_row(["us", *columns], header=True)
    for case in (*HEADLINE, *_UNTUNED):
        print_row([str(case), *(f"{figures[case].get(name, math.nan):,.0f}" for name in columns)])
    missed = [line for case in HEADLINE for line in _missed_speedups(case, figures[case])]
    print()
    print_row(["case", "us", "compared with", "time", "memory"], header=True)
    for case, other, limit in _RATIOS:
        times, memory = (figures[case][name] / figures[other][name] for name in ("auto", "MiB"))
        cells = (f"{figures[case]['auto']:,.0f}", str(other), f"{times:.2f}", f"{memory:.2f}")
        print_row([str(case), *cells])
        if times > limit or (memory > limit and case.neuron == "LIF"):
            missed.append(f"{case}: over {limit} times the cost of {other}")
    print()
    print_row(["first call", "s"], header=True)
    for name, seconds in first_calls.items():
        print_row([name, f"{seconds:.1f}"])
        missed += [f"{name}: the first call takes {seconds:.1f} s"] * (
            seconds > _FIRST_CALL_SECONDS
        )
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="time snncore alone")
    parser.add_argument("--output", type=Path, default=Path("outputs/recurrent.json"))
    options = parser.parse_args()
    relu = measuring.work(torch.relu, *measuring.draw((4, 4096), torch.float32, _DEVICE))
    print(f"{torch.cuda.get_device_name(_DEVICE)}, {versions('torch', 'triton')}")
    print(f"On this host a tiny ReLU trains in {1000 * snncore.time_ms(relu, _DEVICE):.0f} us.\n")
    figures, faults = measure(not options.no_peers)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps({str(case): found for case, found in figures.items()}))
    finish(faults + report(figures, measure_first_calls()))


if __name__ == "__main__":
    main()
