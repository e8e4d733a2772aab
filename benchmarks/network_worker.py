"""Times one network's training step, in a process of its own, for the network benchmarks."""

import contextlib
import io
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import models
import peers
import torch
from torch import nn

import snncore
from snncore.tools import measuring

# The shape of each network's input, and its number of classes.
NETWORKS = {
    "SEW-ResNet-18": ((4, 128, 3, 224, 224), 1000),
    "CIFAR Spikformer": ((4, 128, 3, 32, 32), 10),
    "Spikformer": ((4, 32, 3, 224, 224), 1000),
    "DVSGestureNet": ((16, 16, 2, 128, 128), 11),
    "MS-ResNet-18": ((4, 64, 3, 224, 224), 1000),
    "MS transformer": ((4, 32, 3, 224, 224), 1000),
}
DEVICE = torch.device("cuda", 0)
_WARM_UPS, _BACK_TO_BACK = 4, 7


class Setup(NamedTuple):
    name: str
    peer_kernels: str | None = None  # SpikingJelly's, or "loop". None is snncore.
    optimized: bool = False
    channels_last: bool = False
    compiled: bool = False
    converted: bool = False  # SpikingJelly's model, on snncore.
    replayed: bool = False  # `snncore.compile`, or for a peer torch's own CUDA graphs.


OPTIMIZED = Setup("snncore, `optimize`", optimized=True)
CONVERTED = Setup("SpikingJelly's, `convert` and `optimize`", optimized=True, converted=True)
PLAIN = Setup("snncore, channels-last", channels_last=True)
PEERS = [
    Setup("SpikingJelly Triton, channels-last", "triton", channels_last=True),
    Setup("SpikingJelly CUDA, channels-last", "cuda", channels_last=True),
    Setup("SpikingJelly Triton, channels-last, compiled", "triton", False, True, True),
]


def training_step(network: str, setup: Setup) -> tuple[Callable[..., Any], nn.Module]:
    torch.manual_seed(0)
    if setup.peer_kernels == "loop":
        model = peers.as_plain_loops(peers.spikingjelly_network(network))
    elif setup.peer_kernels:
        os.environ["SJ_LIF_CUDA_IMPLEMENTATION"] = setup.peer_kernels
        model = peers.on_its_fast_path(peers.spikingjelly_network(network))
    elif setup.converted:
        model = snncore.convert(peers.spikingjelly_network(network))
    else:
        model = models.Spikformer() if network == "Spikformer" else models.sew_resnet18()
    model.to(DEVICE)
    shape, classes = NETWORKS[network]
    images = torch.randn(shape, device=DEVICE)
    labels = torch.randint(classes, images.shape[1:2], device=DEVICE)
    if setup.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = images.movedim(2, -1).contiguous().movedim(-1, 2)
    if setup.optimized:
        with torch.autocast("cuda", torch.bfloat16):
            snncore.optimize(model, images)
    forward: Callable[..., Any] = model
    if setup.compiled:
        forward = torch.compile(model, mode="reduce-overhead" if setup.replayed else None)
    elif setup.replayed:
        snncore.compile(model, stateless=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(
        forward: Callable[..., Any] = forward, penalty: Callable[[], Any] | None = None
    ) -> Any:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(forward(images).mean(0), labels)
        (loss + penalty() if penalty else loss).backward()
        optimizer.step()
        if setup.converted or setup.replayed:  # A peer's Dropout keeps its mask too.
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


@contextlib.contextmanager
def _logged() -> Iterator[list[str]]:
    lines: list[str] = []
    logger, text = logging.getLogger("snncore"), io.StringIO()
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(text))
    yield lines
    lines += text.getvalue().splitlines()


def main(network: str, setup: Setup, tunes_cudnn: bool, pipe: Any) -> None:
    """It gets one turn to warm up, and one to time. torch's slow compiler runs between them."""
    torch.backends.cudnn.benchmark = tunes_cudnn
    torch.cuda.synchronize()
    pipe.recv()
    with tempfile.TemporaryDirectory() as cache, _logged() as lines:
        os.environ["SNN_CACHE_DIR"], started = cache, time.perf_counter()
        step, model = training_step(network, setup)
        if setup.compiled:
            if tunes_cudnn:  # It keeps its choices, and must time them on an idle GPU.
                step(model)
                torch.cuda.empty_cache()
            pipe.send("warm")
        for _ in range(_WARM_UPS):
            step()
        torch.cuda.synchronize()
        start_s = time.perf_counter() - started
        torch.cuda.empty_cache()
    if not setup.compiled:
        pipe.send("warm")
    pipe.send("ready")
    pipe.recv()
    row: dict[str, Any] = {"ms": step_ms(step), "host_ms": host_ms(step)}
    row |= {"start_s": start_s, "reserved_bytes": torch.cuda.memory_reserved(), "log": lines}
    model.zero_grad()
    row["peak_bytes"] = torch.cuda.memory_allocated() + (measuring.peak_bytes(step, DEVICE) or 0)
    assert step().isfinite(), "the loss is not finite"
    row["parameters"] = [list(parameter.shape) for parameter in model.parameters()]
    row["kernel_ms"] = kernel_times(step)
    if setup.optimized:
        row["replay_ms"] = measuring.replay_ms(step, DEVICE)
    pipe.send(row)
