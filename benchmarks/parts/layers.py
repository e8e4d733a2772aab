"""Single layers on a GPU, beside other libraries and the speed of a copy."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import clocks
import torch
import workloads
from contenders import BACKENDS, COMPILED, CONTENDERS, PEERS, check
from part import OURS, RELU, Figures, Job, Part, Ratio, Row, Setting, Step, Subject
from torch import Tensor
from workloads import Case

from snncore.tools import measuring

# torch.compile unrolls the loop, and takes minutes for 128 steps.
_MOST_COMPILED_STEPS = 16
_WARM_UPS = 3  # TorchScript compiles on its third call.


def _kept_bytes(layer: measuring.Layer, *inputs: Tensor) -> int:
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        layer(*inputs)
    return sum(sizes)


def build(case: Case, name: str, setting: Setting) -> Subject:
    """Keeps only the layer between its turns, since the inputs of all cases would not fit."""
    is_replayed = case in workloads.REPLAYED and (name not in PEERS or name == COMPILED)
    case, device = case._replace(shape=setting.shape(case.shape)), setting.device
    x = workloads.draw(case, device)[0]
    layer = CONTENDERS[name].make(case, x, setting.library)
    inputs = 2 if case.variant == workloads.TWO_INPUTS else 1
    floor = measuring.floor_bytes(x, is_training=case.is_training, inputs=inputs)
    del x

    def start() -> Step:
        return measuring.work(layer, *workloads.draw(case, device))

    def prepare(_: Step) -> Row:
        return {} if name == RELU else check(name, case, layer, device)

    def inspect(step: Step) -> Row:
        row = {"peak_mib": clocks.peak_mib(step, device)}
        if name == OURS and case.is_training:
            x, _, *later = workloads.draw(case, device)
            row["kept_bytes"] = _kept_bytes(layer, x, *later) / x.numel()  # For a neuron-step.
        return row | ({"graph_us": clocks.graph_us(step, device)} if is_replayed else {})

    clocks.wall_us(start(), device, _WARM_UPS)  # It compiles here, side by side with the others.
    return Subject(start, prepare, inspect=inspect, figures={"floor_bytes": floor})


def _takers(case: Case, names: Iterable[str]) -> list[str]:
    is_short = case.shape[0] <= _MOST_COMPILED_STEPS
    return [n for n in names if case in CONTENDERS[n].cases and (n != COMPILED or is_short)]


def _jobs(cases: Sequence[Case]) -> Iterator[Job]:
    for case in cases:
        for name in _takers(case, CONTENDERS):
            contender, process, gib = CONTENDERS[name], name, 3.0
            if name in (OURS, RELU):
                process, gib = OURS, 8
            elif name == COMPILED:  # Each T and dtype takes long to compile.
                process, gib = f"{name}, {case.shape[0]}, {case.dtype}", 1.5
            yield Job(
                str(case),
                name,
                functools.partial(build, case, name),
                process,
                contender.environment,
                gib,
                is_peer=name in PEERS,
                needs_gpu=contender.needs_gpu,
                has_baseline=name == OURS,
            )


def _floor_limits() -> dict[Case, float]:
    """The most that our time may be, in times the floor."""
    return {
        **dict.fromkeys(workloads.LAYERS, math.inf),
        **{case: 1.15 if case.dtype == "float32" else 1.25 for case in workloads.TRAINING},
        **dict.fromkeys(workloads.INFERENCE, 1.1),
        **dict.fromkeys(workloads.LEARNED, 1.5),
        workloads.LONG: 1.4,
        workloads.SECOND_INPUT: 1.15,
    }


def _layer_ratios(figures: Figures) -> Iterator[Ratio]:
    get, small = figures.get, workloads.SMALL
    for case, limit in _floor_limits().items():
        if case not in (small, workloads.STEPS):  # The host bounds these.
            yield Ratio(case, "over the floor", figures.over_floor(case), at_most=limit)
    for case, name in itertools.product(workloads.TRAINING, BACKENDS):
        yield Ratio(case, f"{name} over the floor", figures.over_floor(case, name), at_most=1.4)
    targets = {"float32": 1.2, "bfloat16": 1.5, "float16": -math.inf}
    speed_ups = {workloads.LONG: 3.0, **{case: targets[case.dtype] for case in workloads.TRAINING}}
    for case in workloads.COMPARED:
        speed_up = figures.least(case, _takers(case, PEERS)) / get(case)
        yield Ratio(case, "speed-up", speed_up, at_least=speed_ups.get(case, -math.inf))
    for case in (*workloads.TRAINING[:3], workloads.LONG):
        extra = get(case, OURS, "kept_bytes") - 4
        yield Ratio(case, "bytes kept for a neuron-step, beside the input", extra, at_most=0.3)
    for case, field in itertools.product(workloads.TENFOLD, ("us", "peak_mib")):
        growth = get(case, OURS, field) / get(workloads.USUAL, OURS, field)
        yield Ratio(case, f"{field} over a tenth of the size", growth, at_most=11)
    yield Ratio(small, "over a ReLU", get(small) / get(small, RELU), at_most=2)
    for case in (case for case in workloads.LAYOUTS if case.variant):
        cost = get(case) / get(case._replace(variant=""))
        yield Ratio(case, "over contiguous", cost, at_most=1.05)


def _length_ratios(figures: Figures) -> Iterator[Ratio]:
    for case, name in itertools.product(workloads.ANY_LENGTH, BACKENDS):
        cost = figures.get(case, name, "graph_us") / figures.get(case, RELU, "graph_us")
        limit = 1.25 if name == "triton" else 1.4  # `auto` takes Triton.
        yield Ratio(case, f"{name} over a ReLU", cost, at_most=limit)


def _precision_ratios(figures: Figures) -> Iterator[Ratio]:
    for case in workloads.PRECISIONS:
        yield Ratio(case, "over none", figures.get(case) / figures.get(case._replace(variant="")))


def _part(
    jobs: Iterable[Job], ratios: Callable[[Figures], Iterable[Ratio]], *smoke_cases: Case
) -> Part:
    listed = [*jobs]
    peers = ["spikingjelly", "snntorch"] * any(job.is_peer for job in listed)
    return Part(listed, ratios, smoke_cases, ["triton", "cupy", "numba-cuda", *peers])


LAYERS = _part(_jobs(workloads.LAYERS), _layer_ratios, workloads.TRAINING[0], workloads.STEPS)
LENGTHS = _part(_jobs(workloads.ANY_LENGTH), _length_ratios, workloads.ANY_LENGTH[0])
_PLAIN = [workloads.USUAL, workloads.USUAL._replace(is_training=False)]
PRECISION = _part(
    (job for job in _jobs([*_PLAIN, *workloads.PRECISIONS]) if job.contender == OURS),
    _precision_ratios,
    workloads.USUAL,
    workloads.PRECISIONS[0],
)
