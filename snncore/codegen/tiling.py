"""How a job is shared out among GPU threads, chosen from its shape and the size of its program.

benchmarks/tilings.py compares these rules with a search.
"""

from typing import NamedTuple

import torch

from snncore.backends.contract import Job
from snncore.program.plan import CHUNK

# Fewer threads than this leave an H100's 132 multiprocessors short of loads in flight.
_ENOUGH_THREADS = 1 << 16
# The 32-bit registers that a thread may fill with its neurons. With more, too few threads fit.
_CHUNK_REGISTERS = 128
_WIDEST_LOAD = 16
_SECTOR_LANES = 16  # The 16-bit elements in a sector of memory.
# Unrolled code beyond this many instructions takes seconds to compile, and waits on arithmetic.
_MAX_LENGTH = 3000
# On 16-bit data or with one lane, testing for the last step takes longer than the step's loads.
# From this many elements on, it pays to compile a kernel for each length of the last chunk instead.
_WORTH_FITTING = 1 << 23
# Rough instruction counts of the expensive operations.
_LONG = {
    **dict.fromkeys(("pow", "sin", "cos"), 100),
    **dict.fromkeys(("log", "log1p", "erf", "tanh"), 25),
    **dict.fromkeys(("exp", "sigmoid", "sqrt"), 10),
}


class Tiling(NamedTuple):
    """The shape of a GPU kernel's loops and of its launch.

    Attributes:
        unroll: Time steps in a chunk.
        looped: Whether there may be several chunks.
        ragged: Whether steps of the last chunk may lie past the end.
        lanes: Neighbouring neurons in one thread.
        threads: Threads in one block.

    Example:
        >>> snncore.plugin.Tiling(4, False, False, lanes=2, threads=128).block
        256
    """

    unroll: int
    looped: bool
    ragged: bool
    lanes: int
    threads: int

    @property
    def block(self) -> int:
        """Neurons in one block."""
        return self.lanes * self.threads

    def blocks(self, job: Job) -> int:
        """Blocks in the job's launch."""
        return -(-(job.period or job.neurons) // self.block)


def tile_for_gpu(job: Job, max_lanes: int = _WIDEST_LOAD, *, fit_steps: bool = False) -> Tiling:
    """Choose the `Tiling` of a `job`, with at most `max_lanes` neurons in a thread.

    With `fit_steps`, which is for a `GpuWriter`, a large job in 16 bits or with one lane is never
    ragged. Its last chunk has code of just its length.

    Example:
        >>> from snncore.testing import training_jobs
        >>> x = torch.empty(4, 8, device="meta")
        >>> job, _ = training_jobs(snncore.LIF(), x, torch.device("cuda"))
        >>> snncore.plugin.tile_for_gpu(job).unroll
        4
    """
    # A mask is a small part of the traffic, and would make the other loads too wide.
    moved = [*(series for series in job.reads if series.dtype != torch.bool), *job.writes]
    narrowest = min(series.dtype.itemsize for series in moved or job.results or job.reads)
    is_fitted = (
        fit_steps
        and (narrowest <= 2 or max_lanes == 1)
        and job.steps * job.neurons >= _WORTH_FITTING
    )
    # Otherwise powers of two only, so that a sweep over T compiles at most ten kernels.
    unroll = min(CHUNK, job.steps if is_fitted else 1 << (job.steps - 1).bit_length())
    is_short = job.steps < 2 * CHUNK and _registers(job, job.steps) <= _CHUNK_REGISTERS
    if is_fitted and is_short and job.plan.backward:
        unroll = job.steps  # A second chunk would wait for its loads after the first.
    registers = _registers(job, unroll)
    lanes = min(max_lanes, _WIDEST_LOAD // narrowest)
    length = unroll * sum(_LONG.get(line.op, 1) for line in job.plan.step + job.plan.replay)
    while lanes > 1 and (
        lanes * registers > _CHUNK_REGISTERS
        or lanes * length > _MAX_LENGTH
        or job.neurons < lanes * _ENOUGH_THREADS
    ):
        lanes //= 2
    threads = 128  # A short chunk is so little work that starting blocks would be the limit.
    if is_fitted and lanes <= 2 and not job.plan.backward:
        # Narrow stores may end inside a sector of memory, which costs most between two blocks.
        threads = 512 if job.neurons % _SECTOR_LANES else 256
    elif unroll > CHUNK and lanes == 1:
        # Backward's narrow stores gain from large blocks too, until its registers limit those.
        threads = 256 if unroll < 24 else 128
    elif unroll == CHUNK and not (is_fitted and lanes == 1):
        # Backward takes many registers, so small blocks pack a multiprocessor better. Forward's
        # steps lie far apart in memory, so it gains from the longer runs that large blocks read.
        is_wide = not job.plan.backward and job.neurons >= lanes * 4 * _ENOUGH_THREADS
        threads = 256 if is_wide else 64
    is_ragged = job.steps % unroll != 0 and not is_fitted
    return Tiling(unroll, job.steps > unroll, is_ragged, lanes, threads)


def should_prefetch(job: Job, tiling: Tiling) -> bool:
    """Whether to load the next chunk during this one, at the price of its registers."""
    if not tiling.looped or not job.reads or _registers(job, CHUNK) > _CHUNK_REGISTERS:
        return False
    # With few threads, or with much arithmetic for each byte, other threads do not hide the wait.
    is_dense = job.plan.backward and all(series.dtype.itemsize <= 2 for series in job.reads)
    return is_dense or job.neurons < 2 * _ENOUGH_THREADS


def _registers(job: Job, unroll: int) -> int:
    """Estimates the registers for one neuron: its chunk, and the values live at once in a step."""
    kept = len(job.plan.states) * job.dtype.itemsize if job.plan.backward else 0
    chunk = unroll * (sum(series.dtype.itemsize for series in job.reads) + kept)
    return (chunk + len(job.plan.step) // 3 * job.dtype.itemsize) // 4
