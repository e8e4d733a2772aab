"""A LIF layer and a recurrent one on two cores of a CPU, beside other libraries and a loop."""

import functools
import math
from collections.abc import Iterator

import recurrent_work
import torch
import workloads
from part import OURS, RELU, Figures, Job, Part, Ratio, Setting, Subject

from parts import layers

LAYERS = [workloads.Case("LIF", shape) for shape in ((4, 1 << 20), (16, 1 << 20), (100, 1 << 14))]
_SHAPES = [(100, 128, 128), (250, 32, 256), (100, 64, 360), (100, 32, 720), (1000, 16, 36)]
RECURRENT = [recurrent_work.Case(shape, "float32") for shape in _SHAPES]
# Each name here, and that of the same contender on a GPU. On a CPU, SpikingJelly picks its kernels.
_PEERS = {"SpikingJelly": "SpikingJelly 2 CUDA", "snnTorch": "snnTorch"}
THREADS = 2


def _layer(case: workloads.Case, name: str, setting: Setting) -> Subject:
    torch.set_num_threads(THREADS)
    return layers.build(case, name, setting)._replace(inspect=None)


def _recurrent(case: recurrent_work.Case, name: str, setting: Setting) -> Subject:
    torch.set_num_threads(THREADS)
    data = recurrent_work.draw(case._replace(shape=setting.shape(case.shape)), setting.device)
    if name != OURS:
        return Subject(lambda: recurrent_work.loop(data, compiled=False))
    layer = recurrent_work.our_layer(case, data, "numba", setting.library)
    recurrent_work.check((step := recurrent_work.ours(layer, data))(), data)
    is_persistent = setting.library.explain(layer, data.x).path == "persistent"
    return Subject(lambda: step, figures={"is_persistent": is_persistent})


def _jobs() -> Iterator[Job]:
    for case in LAYERS:
        for name, contender in {RELU: RELU, OURS: "numba", **_PEERS}.items():
            build = functools.partial(_layer, case, contender)
            yield Job(str(case), name, build, is_peer=name in _PEERS, has_baseline=name == OURS)
    for each in RECURRENT:
        for name in (OURS, "loop"):
            build = functools.partial(_recurrent, each, name)
            is_ours = name == OURS
            yield Job(f"Recurrent {each}", name, build, is_peer=not is_ours, has_baseline=is_ours)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    for case in LAYERS:
        yield Ratio(case, "speed-up", figures.least(case, _PEERS) / figures.get(case), at_least=4)
    for each in RECURRENT:
        name, target = f"Recurrent {each}", 2.5 if each == RECURRENT[0] else -math.inf
        yield Ratio(name, "speed-up", figures.get(name, "loop") / figures.get(name), target)


CPU = Part(
    [*_jobs()],
    _ratios,
    smoke_cases=[LAYERS[0], f"Recurrent {RECURRENT[0]}"],
    packages=["numba", "spikingjelly", "snntorch"],
    device="cpu",
)
