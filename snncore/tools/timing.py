"""`time_ms`: a clock that is right for asynchronous devices."""

import math
import statistics
import time
from collections.abc import Callable

import torch

_BATCHES = 5
# Long enough to hide the wait at its end, and a clock that has yet to ramp up.
_BATCH_SECONDS = 0.02


def time_ms(fn: Callable[[], object], device: torch.device | str | int) -> float:
    """Time a function on any device, also one that works asynchronously.

    After a warm-up, it times batches of back-to-back calls by wall clock, and waits for the device
    around each. So the result is the host's time or the device's, whichever is longer.

    Args:
        fn: A function with no arguments. It is called many times.
        device: The device on which `fn` does its work.

    Returns:
        The median time of one call, in milliseconds.

    Example:
        >>> layer, x = snncore.LIF(), torch.rand(4, 8, 16)
        >>> snncore.time_ms(lambda: layer(x), "cpu") > 0
        True
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, such as lambda: layer(x), but got {fn!r:.80}")
    device = available_device(device)
    torch.empty(0, device=device)  # torch skips the wait for a device that it has not used yet.

    def wait() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    def seconds(calls: int) -> float:
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            fn()
        wait()
        return time.perf_counter() - started

    seconds(2)  # The first calls may compile.
    calls = 1
    while (taken := seconds(calls)) < _BATCH_SECONDS / 2:
        calls = min(10 * calls, math.ceil(calls * _BATCH_SECONDS / max(taken, 1e-9)))
    return 1000 * statistics.median(seconds(calls) for _ in range(_BATCHES)) / calls


def available_device(name: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"{name!r} is no torch device here. Try 'cpu' or 'cuda'.") from error
    if device.type != "cpu":
        found = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if found and found.type == device.type else 0
        if (device.index or 0) >= count:
            raise ValueError(f"torch {torch.__version__} sees no device {device}. Try cpu.")
    return device
