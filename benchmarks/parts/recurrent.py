"""A recurrent layer's training step, beside a compiled loop, JAX and cuDNN."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from unittest import mock

import clocks
import recurrent_work
from part import OURS, Figures, Job, Part, Ratio, Row, Setting, Step, Subject
from recurrent_work import Case

from snncore.backends.discovery import installed
from snncore.codegen.recurrent import tiling

_DTYPES = ("float32", "bfloat16")
# For each shape, the speed-up over the loop: with all of the GPU's features, and with sm_80's.
_SPEED_UPS: dict[tuple[int, ...], tuple[float, float]] = {
    (100, 128, 128): (10, 4),
    (250, 32, 256): (10, 2.4),
    (250, 128, 512): (4, 2.4),
}
_LARGE, _LARGE_SPEED_UPS = [(100, 128, 1024), (250, 256, 1024)], {"float32": 1.5, "bfloat16": 2}
_BEATS_CUDNN = [(100, 128, 128), (250, 32, 256)]  # Even with no CUDA graph.
_TUNED = [Case(shape, dtype) for dtype in _DTYPES for shape in (*_SPEED_UPS, *_LARGE)]
CASES = [*_TUNED, Case((400, 48, 720), "float32"), Case((1300, 16, 36), "float32")]
# A case, the one that it is compared with, and the most that it may cost in times of that.
_SCALING = [
    *((Case((250, 32, 200), dtype), Case((250, 32, 256), dtype), 1.0) for dtype in _DTYPES),
    *((Case((250, 128, 360), dtype), Case((250, 128, 512), dtype), 1.0) for dtype in _DTYPES),
    *((case._replace(neuron="AdaptiveLIF"), case, 1.5) for case in _TUNED),
    (Case((10_000, 32, 256), "float32"), Case((1000, 32, 256), "float32"), 10.5),
]
GRAPH, LOOP = "snncore, graph", "loop, graph"
_LIMITED = ("triton, sm_80, graph", "cupy, sm_80, graph", "triton, general path, graph")
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def _subject(step: Step, setting: Setting, has_peak: bool = False) -> Subject:
    def inspect(step: Step) -> Row:
        peak = {"peak_mib": clocks.peak_mib(step, setting.device)} if has_peak else {}
        return peak | clocks.profiled(step, setting.device)

    return Subject(lambda: step, inspect=inspect)


@functools.cache
def _limit(name: str, setting: Setting) -> None:
    """Takes from the backend what the name says, for the rest of this process."""
    if "sm_80" in name:
        limits = tiling.limits_of(setting.device)._replace(has_clusters=False)
        mock.patch.object(tiling, "limits_of", return_value=limits).start()
    elif "general path" in name:
        backend = installed()["triton"].backend
        mock.patch.object(backend, "recurrent_refusals", return_value=["-"]).start()


def _ours(case: Case, name: str, setting: Setting) -> Subject:
    warnings.simplefilter("error", RuntimeWarning)  # Such as a fall to another path.
    _limit(name, setting)
    data = recurrent_work.draw(case._replace(shape=setting.shape(case.shape)), setting.device)
    backend = None if name.startswith(OURS) else name.partition(",")[0]
    work = recurrent_work.ours(recurrent_work.our_layer(case, data, backend, setting.library), data)
    step, found = clocks.captured(work) if name.endswith("graph") else (work, work())
    if case.neuron == "LIF" and case in CASES:
        recurrent_work.check(found, data)
    return _subject(step, setting, has_peak=name == OURS)


def _peer(case: Case, name: str, setting: Setting) -> Subject:
    data = recurrent_work.draw(case._replace(shape=setting.shape(case.shape)), setting.device)
    if name == LOOP:
        return _subject(clocks.captured(recurrent_work.loop(data, compiled=True))[0], setting)
    make = recurrent_work.cudnn if name == "cuDNN" else recurrent_work.lax_scan
    return _subject(make(data), setting)


def _jobs() -> Iterator[Job]:
    others = sorted({case for pair in _SCALING for case in pair[:2]}.difference(CASES))
    for case, host in zip([*CASES, *others], itertools.cycle(CASES)):
        job = functools.partial(Job, str(case), environment=_ENVIRONMENT, gib=4)
        variants = ("triton, graph", "cupy, graph", *_LIMITED) if case in CASES else ()
        for name in (OURS, GRAPH, *variants):
            build, process = functools.partial(_ours, case, name), str(host)
            process = name if name in _LIMITED else process
            yield job(
                name, build, process, needs_gpu=name != OURS, has_baseline=name in (OURS, GRAPH)
            )
        for name in ("cuDNN", LOOP, "JAX") if case in CASES else ():
            build = functools.partial(_peer, case, name)
            yield job(name, build, str(host), is_peer=True, needs_gpu=name != "cuDNN")


def _speed_up(figures: Figures, case: Case, name: str, peer: str, target: float) -> Ratio:
    value = figures.get(case, peer) / figures.get(case, name)
    return Ratio(case, f"{name}: times as fast as {peer}", value, at_least=target)


def _ratios_with_no_graph(figures: Figures) -> Iterator[Ratio]:
    for case in CASES:
        target = 1 if case.shape in _BEATS_CUDNN else -math.inf
        yield _speed_up(figures, case, OURS, "cuDNN", target)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    speed_up = functools.partial(_speed_up, figures)
    for case in CASES:
        if case not in _TUNED:
            yield speed_up(case, GRAPH, LOOP, -math.inf)
            continue
        full, older = _SPEED_UPS.get(case.shape) or (_LARGE_SPEED_UPS[case.dtype],) * 2
        yield speed_up(case, GRAPH, LOOP, full)
        yield from (speed_up(case, name, LOOP, older) for name in _LIMITED[:2])
        if case.dtype == "bfloat16":
            yield from (speed_up(case, GRAPH, peer, 1) for peer in ("JAX", "cuDNN"))
    for case, other, limit in _SCALING:
        time = figures.get(case, GRAPH) / figures.get(other, GRAPH)
        yield Ratio(case, f"time over {other}", time, at_most=limit)
        if case.neuron == "LIF":
            memory = figures.get(case, OURS, "peak_mib") / figures.get(other, OURS, "peak_mib")
            yield Ratio(case, f"memory over {other}", memory, at_most=limit)


RECURRENT = Part([*_jobs()], _ratios, CASES[:1], ["triton", "cupy", "jax"], rounds=11)
NO_GRAPH = RECURRENT._replace(
    jobs=[
        job
        for job in RECURRENT.jobs
        if job.contender in (OURS, "cuDNN") and job.case in map(str, CASES)
    ],
    ratios=_ratios_with_no_graph,
    packages=["triton"],
)
