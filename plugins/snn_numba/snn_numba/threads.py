"""Shares a kernel's tiles among as many threads as torch uses.

Numba's `parallel=True` is no option: its OpenMP layer overrides torch.set_num_threads and kills
forked DataLoader workers, and its workqueue layer aborts under Python threads.
"""

import contextlib
import functools
import os
import queue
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


def is_small(work: int) -> bool:
    """Whether one thread will always do that many neuron-steps."""
    return work < 2 * _WORK_PER_THREAD


def run_tiles(run: Callable[[int, int], None], tiles: int, work: int) -> None:
    """Call `run(first, last)` on ranges that cover the tiles. It must release the GIL."""
    most = max(1, min(tiles, work // _WORK_PER_THREAD))
    if (threads := min(torch.get_num_threads(), most)) == 1:
        return run(0, tiles)
    count, shares = min(threads * _SHARES_PER_THREAD, most), queue.Queue[int]()
    for share in range(count):
        shares.put(share)

    def take_shares() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                share = shares.get_nowait()
                try:
                    run(tiles * share // count, tiles * (share + 1) // count)
                finally:
                    shares.task_done()

    started: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # No thread can start, as when the interpreter ends.
        started.extend(_pool().submit(take_shares) for _ in range(threads - 1))
    take_shares()
    shares.join()  # A thread of the pool may take a share even though `submit` has failed.
    for future in started:
        future.result()
