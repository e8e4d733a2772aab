"""Shares a kernel's tiles among as many threads as torch uses.

Numba's `parallel=True` is no option: its OpenMP layer overrides torch.set_num_threads and kills
forked DataLoader workers, and its workqueue layer aborts under Python threads.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

# Waking a thread costs about as much as this many neuron-steps.
_WORK_PER_THREAD = 1 << 17
# After a torch op, its threads spin for a while, which slows some of ours. The others take over.
_SHARES_PER_THREAD = 8


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # The pool starts a thread only when none is idle, so a high limit costs nothing.
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="snn_numba")


if hasattr(os, "register_at_fork"):  # A child inherits the pool, but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_tiles(run: Callable[[int, int], None], tiles: int, work: int) -> None:
    """Call `run(first, last)` on ranges that cover the tiles. It must release the GIL."""
    most = max(1, min(tiles, work // _WORK_PER_THREAD))
    threads = min(torch.get_num_threads(), most)
    count = min(threads * _SHARES_PER_THREAD, most) if threads > 1 else 1
    shares = iter([(tiles * i // count, tiles * (i + 1) // count) for i in range(count)])

    def take_shares() -> None:
        for share in shares:
            run(*share)

    started: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
        started.extend(_pool().submit(take_shares) for _ in range(threads - 1))
    take_shares()
    for future in started:
        future.result()
