"""Times `NormNeuron`, `pack` and `unpack` alone, beside the bytes that each must move."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from network_worker import DEVICE, kernel_times
from torch import nn

import snncore
from snncore.tools import measuring

NORMALIZED_SHAPE = (4, 128, 128, 56, 56)
PACKED_SPIKES = 1 << 28


def _row(name: str, work: Any, moved: int, limit: float | None) -> dict[str, Any]:
    measured = {"us": 1000 * snncore.time_ms(work, DEVICE), "kernel_ms": kernel_times(work)}
    return {"name": name, "bytes": moved, "limit": limit, **measured}


def host_microseconds() -> float:
    work = measuring.work(torch.relu, *measuring.draw((4, 1 << 12), torch.float32, DEVICE))
    return 1000 * snncore.time_ms(work, DEVICE)


def norm_neuron() -> Iterator[dict[str, Any]]:
    for dtype in (torch.bfloat16, torch.float32):
        drawn = measuring.draw(NORMALIZED_SHAPE, dtype, DEVICE)
        for layout in ("first", "last"):
            order = -1 if layout == "last" else 2
            x, gradient = (
                t.detach().movedim(2, order).contiguous().movedim(order, 2) for t in drawn
            )
            neuron = snncore.LIF(surrogate=snncore.surrogate.ATan())
            layer = snncore.NormNeuron(nn.BatchNorm2d(x.shape[2]), neuron).to(DEVICE)
            work = measuring.work(layer, x.requires_grad_(), gradient)
            name = f"`NormNeuron`, {str(dtype).removeprefix('torch.')}, channels-{layout}"
            yield _row(name, work, 8 * x.nbytes, 1.35)


def packing(backend: str, limit: float | None) -> Iterator[dict[str, Any]]:
    for dtype in (torch.float32, torch.bfloat16, torch.bool):
        spikes = (torch.rand(PACKED_SPIKES, device=DEVICE) < 0.3).to(dtype)
        with snncore.use_backend(backend):
            packed = snncore.pack(spikes)
            assert torch.equal(snncore.unpack(packed), spikes), "the spikes come back changed"
            works = {
                "`pack`": functools.partial(snncore.pack, spikes),
                "`pack(check=False)`": functools.partial(snncore.pack, spikes, check=False),
                "`unpack`": functools.partial(snncore.unpack, packed),
            }
            for name, work in works.items():
                label = f"{name}, {str(dtype).removeprefix('torch.')}, {backend}"
                yield _row(label, work, spikes.nbytes + packed.bits.nbytes, limit)


def measure() -> list[dict[str, Any]]:
    others = [row for backend in ("cupy", "numba") for row in packing(backend, None)]
    return [*norm_neuron(), *packing("auto", 1.2), *others]
