"""Layers with learned delays or noise, beside a compiled loop, a convolution and DCLS."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import clocks
import delay_work
import torch
from delay_work import Case
from part import OURS, Figures, Job, Part, Ratio, Row, Setting, Step, Subject

import snncore
from parts.cpu import THREADS

PEER, WITHOUT, APART = "peer", "without", "snncore, two kernels"
EAGER, EAGER_PEER = "snncore, no graph", "peer, no graph"
# Each case, with its least speed-up over the peer. Nothing was tuned on those that have none.
SPEED_UPS = {
    Case("Recurrent", (250, 32, 256)): 12,
    Case("Recurrent", (250, 256, 256)): 8,
    Case("Recurrent", (120, 64, 384), 16): -math.inf,
    Case("Recurrent", (200, 48, 128), 101): -math.inf,
    Case("LIF, Delay", (100, 256, 256)): 8,
    Case("LIF, Delay", (40, 64, 3000), 9): -math.inf,
    Case("LIF, Delay", (300, 32, 512), 80): -math.inf,
    Case("DelayLinear", (100, 256, 256)): 2,
    Case("DelayLinear", (100, 256, 256), autocast=True): 3,
    Case("DelayLinear", (100, 128, 512), 31): 2,
    Case("DelayLinear", (100, 128, 512), 31, autocast=True): 3,
    Case("DelayLinear", (300, 20, 140), 41): -math.inf,
}
# Each case, with the most that it may cost in times of the same neuron with no noise.
NOISY = {Case("Noisy LIF", (16, 1 << 22)): 1.25, Case("Noisy LIF", (100, 1 << 16)): math.inf}
ON_A_CPU = {
    Case("Recurrent", (250, 32, 256)): 5,
    Case("LIF, Delay", (100, 64, 256)): -math.inf,
    Case("DelayLinear", (100, 32, 128)): -math.inf,
}


def _build(case: Case, name: str, setting: Setting) -> Subject:
    warnings.simplefilter("error", RuntimeWarning)  # Such as a fall to another path.
    torch.set_num_threads(THREADS)
    torch.backends.cudnn.benchmark, is_gpu = True, setting.device.type == "cuda"
    case = case._replace(shape=setting.shape(case.shape), taps=setting.shape([case.taps])[0])
    model, x = delay_work.build(case, setting.device)
    ours, run = delay_work.training(case, model, x, model), model
    if name == WITHOUT:
        run = model = delay_work.without(case, model)
    elif name.startswith(PEER) and case.kind == "DelayLinear":
        run, model = delay_work.dcls(model)
    elif name.startswith(PEER):
        is_loop = case.kind == "Recurrent"
        run = delay_work.loop(model, compiled=is_gpu) if is_loop else delay_work.depthwise(model)
    elif name == OURS and case.kind == "LIF, Delay":
        snncore.compile(model, cuda_graphs=False)
    work = delay_work.training(case, run, x, model)
    found = work()
    if name.startswith(PEER):
        delay_work.check(case, found, ours())
    step: Any = clocks.captured(work)[0] if is_gpu and name not in (EAGER, EAGER_PEER) else work

    def inspect(step: Step) -> Row:
        return {"peak_mib": clocks.peak_mib(work, x.device)} | clocks.profiled(step, x.device)

    return Subject(lambda: step, inspect=inspect if is_gpu else None)


def _job(case: Case, name: str) -> Job:
    return Job(
        str(case),
        name,
        functools.partial(_build, case, name),
        str(case),
        gib=4,
        is_peer=name.startswith(PEER),
    )


def _speed_ups(targets: dict[Case, float], figures: Figures) -> Iterator[Ratio]:
    for case, target in targets.items():
        yield Ratio(case, "speed-up", figures.get(case, PEER) / figures.get(case), at_least=target)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    yield from _speed_ups(SPEED_UPS, figures)
    for case, limit in NOISY.items():
        time = figures.get(case) / figures.get(case, WITHOUT)
        memory = figures.get(case, OURS, "peak_mib") / figures.get(case, WITHOUT, "peak_mib")
        yield Ratio(case, "time over no noise", time, at_most=limit)
        # A call's seed takes one block of torch's allocator.
        yield Ratio(case, "memory over no noise", round(memory, 4), at_most=1)


_JOBS = [
    *(_job(case, name) for case in (*SPEED_UPS, *NOISY) for name in (OURS, EAGER, WITHOUT)),
    *(_job(case, APART) for case in SPEED_UPS if case.kind == "LIF, Delay"),
    *(_job(case, name) for case in SPEED_UPS for name in (PEER, EAGER_PEER)),
]
DELAYS = Part(_JOBS, _ratios, [next(iter(SPEED_UPS)), next(iter(NOISY))], ["triton", "dcls"])
DELAYS_ON_A_CPU = Part(
    [_job(case, name) for case in ON_A_CPU for name in (OURS, WITHOUT, PEER)],
    functools.partial(_speed_ups, ON_A_CPU),
    [*ON_A_CPU][1:],
    ["numba", "dcls"],
    device="cpu",
)
