"""Times one network's training step, in a process of its own, for networks.py."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import models
import peers
import torch
from torch import nn

import snncore
from snncore.tools import measuring

STEPS, SIDE = 4, 224
BATCHES = {"SEW-ResNet-18": 128, "Spikformer": 32}
DEVICE = torch.device("cuda", 0)
_WARM_UPS, _BACK_TO_BACK = 3, 7


class Setup(NamedTuple):
    name: str
    peer_kernels: str | None = None  # SpikingJelly's. None is snncore.
    optimized: bool = False
    channels_last: bool = False
    compiled: bool = False
    converted: bool = False  # SpikingJelly's model, on snncore.


OPTIMIZED = Setup("snncore, `optimize`", optimized=True)
CONVERTED = Setup("SpikingJelly's, `convert` and `optimize`", optimized=True, converted=True)
PLAIN = Setup("snncore, channels-last", channels_last=True)
PEERS = [
    Setup("SpikingJelly Triton, channels-last", "triton", channels_last=True),
    Setup("SpikingJelly CUDA, channels-last", "cuda", channels_last=True),
    Setup("SpikingJelly Triton, channels-last, compiled", "triton", False, True, True),
]


def training_step(network: str, setup: Setup) -> tuple[Callable[[], Any], nn.Module]:
    torch.manual_seed(0)
    if setup.peer_kernels:
        os.environ["SJ_LIF_CUDA_IMPLEMENTATION"] = setup.peer_kernels
        model = peers.on_its_fast_path(peers.spikingjelly_network(network))
    elif setup.converted:
        model = snncore.convert(peers.spikingjelly_network(network))
    else:
        model = models.Spikformer() if network == "Spikformer" else models.sew_resnet18()
    model.to(DEVICE)
    images = torch.randn(STEPS, BATCHES[network], 3, SIDE, SIDE, device=DEVICE)
    labels = torch.randint(1000, images.shape[1:2], device=DEVICE)
    if setup.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = images.movedim(2, -1).contiguous().movedim(-1, 2)
    if setup.optimized:
        with torch.autocast("cuda", torch.bfloat16):
            snncore.optimize(model, images)
    forward = torch.compile(model) if setup.compiled else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(forward(images).mean(0), labels)
        loss.backward()
        optimizer.step()
        if setup.converted:
            peers.reset_spikingjelly(model)
        return loss.detach()

    return step, model


def step_ms(step: Callable[[], Any]) -> float:
    """Back to back, as in training, where the host starts a step while the GPU ends the last."""
    return snncore.time_ms(lambda: [step() for _ in range(_BACK_TO_BACK)], DEVICE) / _BACK_TO_BACK


def host_ms(step: Callable[[], Any]) -> float:
    """How long the host takes to issue one step to an idle GPU."""
    times = []
    for _ in range(_BACK_TO_BACK):
        torch.cuda.synchronize()
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def kernel_times(work: Callable[[], Any]) -> dict[str, float]:
    """The milliseconds that the GPU spends in each kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return {event.key: event.self_device_time_total / 1000 for event in profile.key_averages()}


def main(network: str, setup: Setup, warming: Any, pipe: Any) -> None:
    """It compiles, reports that, and waits for its turn to time."""
    with warming:
        step, model = training_step(network, setup)
        for _ in range(_WARM_UPS):
            step()
        torch.cuda.empty_cache()
    pipe.send("ready")
    pipe.recv()
    row: dict[str, Any] = {"ms": step_ms(step), "host_ms": host_ms(step)}
    model.zero_grad()
    row["peak_bytes"] = torch.cuda.memory_allocated() + (measuring.peak_bytes(step, DEVICE) or 0)
    assert step().isfinite(), "the loss is not finite"
    row["parameters"] = [list(parameter.shape) for parameter in model.parameters()]
    row["kernel_ms"] = kernel_times(step)
    if setup.optimized:
        row["replay_ms"] = measuring.replay_ms(step, DEVICE)
    pipe.send(row)
