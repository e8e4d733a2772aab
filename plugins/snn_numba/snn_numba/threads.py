"""Shares a kernel's tiles among as many threads as torch uses.

Numba's `parallel=True` is no option: its OpenMP layer overrides torch.set_num_threads and kills
forked DataLoader workers, and its workqueue layer aborts under Python threads.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

# Waking a thread costs about as much as this many neuron-steps.
_WORK_PER_THREAD = 1 << 17


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # The pool starts a thread only when none is idle, so a high limit costs nothing.
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="snn_numba")


if hasattr(os, "register_at_fork"):  # A child inherits the pool, but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_tiles(run: Callable[[int, int], None], tiles: int, work: int) -> None:
    """Call `run(first, last)` on ranges that cover the tiles. It must release the GIL."""
    threads = max(1, min(torch.get_num_threads(), tiles, work // _WORK_PER_THREAD))
    shares = [(tiles * i // threads, tiles * (i + 1) // threads) for i in range(threads)]
    started: list[Future[None]] = []
    try:
        while len(shares) > 1:
            started.append(_pool().submit(run, *shares[-1]))
            shares.pop()
    except RuntimeError:  # The interpreter is shutting down, and takes no new threads.
        pass
    for share in shares:
        run(*share)
    for future in started:
        future.result()
