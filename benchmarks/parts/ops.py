"""`NormNeuron`, `pack` and `unpack` alone, beside the bytes that each must move."""

import functools
import itertools
import math
from collections.abc import Iterator

import clocks
import torch
from part import OURS, Figures, Job, Part, Ratio, Setting, Step, Subject
from torch import nn

import snncore
from snncore.tools import measuring

_NORMALIZED_SHAPE, _PACKED_SPIKES = (4, 128, 128, 56, 56), 1 << 28
NORMS = {
    f"NormNeuron, {dtype}, channels-{layout}": (getattr(torch, dtype), axis)
    for dtype in ("bfloat16", "float32")
    for layout, axis in {"first": 2, "last": -1}.items()
}
PACKINGS = {
    f"{function}, {dtype}": (function, getattr(torch, dtype))
    for function in ("pack", "pack(check=False)", "unpack")
    for dtype in ("float32", "bfloat16", "bool")
}
_BACKENDS = (OURS, "cupy", "numba")


def _norm(dtype: torch.dtype, axis: int, setting: Setting) -> Subject:
    shape, device = setting.shape(_NORMALIZED_SHAPE), setting.device
    neuron = snncore.LIF(surrogate=snncore.surrogate.ATan())
    layer = snncore.NormNeuron(nn.BatchNorm2d(shape[2]), neuron).to(device)

    def start() -> Step:
        drawn = measuring.draw(shape, dtype, device)
        x, gradient = (t.detach().movedim(2, axis).contiguous().movedim(axis, 2) for t in drawn)
        return measuring.work(layer, x.requires_grad_(), gradient)

    floor = 8 * math.prod(shape) * dtype.itemsize  # BatchNorm adds three passes to a ReLU's five.
    inspect = functools.partial(clocks.profiled, device=device)
    return Subject(start, inspect=inspect, figures={"floor_bytes": floor})


def _packing(function: str, dtype: torch.dtype, name: str, setting: Setting) -> Subject:
    (count,) = setting.shape([_PACKED_SPIKES])
    backend = "auto" if name == OURS else name

    def start() -> Step:
        spikes = (torch.rand(count, device=setting.device) < 0.3).to(dtype)
        with snncore.use_backend(backend):
            packed = snncore.pack(spikes)
            assert torch.equal(snncore.unpack(packed), spikes), "the spikes come back changed"

        def step() -> object:
            with snncore.use_backend(backend):
                if function == "unpack":
                    return snncore.unpack(packed)
                return snncore.pack(spikes, check=function == "pack")

        return step

    return Subject(start, figures={"floor_bytes": count * (dtype.itemsize + 1 / 8)})


def _jobs() -> Iterator[Job]:
    for case, settings in NORMS.items():
        yield Job(case, OURS, functools.partial(_norm, *settings), gib=12)
    for (case, (function, dtype)), name in itertools.product(PACKINGS.items(), _BACKENDS):
        build = functools.partial(_packing, function, dtype, name)
        yield Job(case, name, build, needs_gpu=name != OURS)


def _ratios(figures: Figures) -> Iterator[Ratio]:
    for case in NORMS:
        yield Ratio(case, f"{OURS} over the floor", figures.over_floor(case), at_most=1.35)
    for case, name in itertools.product(PACKINGS, _BACKENDS):
        limit = 1.2 if name == OURS else math.inf
        yield Ratio(case, f"{name} over the floor", figures.over_floor(case, name), at_most=limit)


OPS = Part(
    [*_jobs()],
    _ratios,
    smoke_cases=["NormNeuron, float32, channels-last", "pack, float32", "unpack, bool"],
    packages=["triton", "cupy", "numba-cuda"],
)
