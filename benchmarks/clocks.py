"""The ways to time a step."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import profiles
import torch
from part import Row, Step

from snncore.tools import measuring


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_us(step: Step, device: torch.device, calls: int) -> float:
    """Times calls back to back, so the result is the longer of the host's time and the GPU's."""
    wait(device)
    started = time.perf_counter()
    for _ in range(calls):
        step()
    wait(device)
    return 1e6 * (time.perf_counter() - started) / calls


def calls_in(seconds: float, step: Step, device: torch.device) -> int:
    calls = 1
    while (us := wall_us(step, device, calls)) * calls < 1e6 * seconds / 10:
        calls *= 4
    return math.ceil(1e6 * seconds / us)


def host_us(step: Step, device: torch.device, repeats: int) -> float:
    """Times how long the host takes to issue one step to an idle GPU."""
    times = []
    for _ in range(repeats):
        wait(device)
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times)


def profiled(step: Step, device: torch.device) -> Row:
    """Gives the GPU's busy time in one step, in all, in products, and by kernel, longest first."""
    kinds = torch.profiler.ProfilerActivity
    activity = kinds.CUDA if device.type == "cuda" else kinds.CPU
    wait(device)
    with torch.profiler.profile(activities=[activity]) as profile:
        step()
        wait(device)
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    kernels = {event.key: (event.count, event.self_device_time_total) for event in events}
    total = sum(us for _, us in kernels.values())
    products = sum(us for name, (_, us) in kernels.items() if profiles.is_product(name))
    return {"gpu_us": total or math.nan, "products_us": products or math.nan, "kernels": kernels}


def peak_mib(step: Step, device: torch.device) -> float:
    peak = measuring.peak_bytes(step, device)
    return math.nan if peak is None else peak / 2**20


def graph_us(step: Step, device: torch.device) -> float:
    return 1000 * measuring.replay_ms(step, device) if device.type == "cuda" else math.nan


def captured(step: Step) -> tuple[Callable[[], None], Any]:
    """Returns the replay of a CUDA graph, and what it computes."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    graph.replay()
    # The graph reads the tensors that `step` holds.
    return functools.partial(lambda _: graph.replay(), step), results
