"""How a recurrent job is shared out on a GPU, solved from that GPU's own limits.

A group of blocks takes a few samples through all steps. Each block owns some of the neurons, and
keeps their rows of the matrix in registers, and in shared memory where those run out.
benchmarks/recurrent_tilings.py compares the choice with a search.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from snncore.backends.contract import RecurrentJob, Spread
from snncore.codegen.gpu import architecture
from snncore.program.plan import carried_variables

WARP = 32
SLAB = 32  # The columns of the matrix that one 16-byte load of each thread multiplies.
TILE = 8  # The samples in one product of the tensor cores.
SLAB_BYTES = TILE * SLAB * 2
HEADER_BYTES = 128  # For the mbarriers, or for a group's counter.
_FIRST_ARCHITECTURE, _FIRST_WITH_CLUSTERS = 80, 90
_MAX_CLUSTER = 8  # Not every GPU that has clusters has larger ones.
_PART = 16  # The multiprocessors in one part of the chip, at least. No cluster spans two parts.
_REGISTERS = 255
# A thread with more work takes seconds to compile, and is no faster than the general path.
_MAX_ELEMENTS, _MAX_PRODUCTS = 16, 1024

# Where a group's blocks meet: there is only one, or they form a cluster, or in global memory.
Exchange = Literal["block", "cluster", "grid"]


class Limits(NamedTuple):
    architecture: int
    processors: int
    shared_bytes: int  # For one block.
    has_clusters: bool


@functools.cache
def limits_of(device: torch.device) -> Limits:
    """The limits of a GPU. With none, as for `snncore dump`, those of an H100."""
    if not torch.cuda.is_available():
        return Limits(90, 132, 227 << 10, True)
    found: Any = torch.cuda.get_device_properties(device)
    version = architecture(device)
    sizes = (found.multi_processor_count, found.shared_memory_per_block_optin)
    return Limits(version, *sizes, has_clusters=version >= _FIRST_WITH_CLUSTERS)


class Problem(NamedTuple):
    """All that a tiling depends on in a job."""

    batch: int
    size: int
    sent: int
    received: int
    # Tensor cores take 16-bit numbers, so a float32 is a sum of bfloat16 planes.
    weight_planes: int
    value_planes: int
    step_length: int  # Instructions for one neuron.
    live: int  # Registers that one neuron of one sample needs from step to step.
    shared_live: int  # Those that all samples of a neuron share.
    ring_slots: int = 0  # The earlier values that a filter reads, in whole fours.
    members: int = 1  # Each has a batch, and a matrix of its own.

    @staticmethod
    def of(job: RecurrentJob) -> "Problem":
        planes = 1 if job.matrix.dtype.itemsize == 2 else 2 if job.allows_tf32 else 3
        plan, moved = job.plan, len(job.reads) + len(job.writes)
        spreads = sum(isinstance(constant, Spread) for constant in job.constants)
        live = len(carried_variables(plan)) + len(job.received) + 2 * bool(job.taps)
        return Problem(
            job.neurons // job.row,
            job.row,
            len(job.sent),
            len(job.received),
            planes,
            1 if job.is_binary else planes,
            sum(line.op not in ("copy", "const") for line in plan.step) + 4 * moved,
            live + max(len(job.reads), len(job.writes)),
            2 * moved + 2 * spreads + 4 * bool(job.taps),
            (job.taps.count + 2) // 4 * 4 if job.taps else 0,
            job.members,
        )

    @property
    def terms(self) -> list[tuple[int, int]]:
        """The pairs of a weight's plane and a value's whose product is large enough to count."""
        pairs = itertools.product(range(self.weight_planes), range(self.value_planes))
        return [pair for pair in pairs if sum(pair) < self.weight_planes]


class Tiling(NamedTuple):
    problem: Problem
    exchange: Exchange
    neurons: int  # In a block. It divides the threads.
    samples: int  # In a group.
    row_warps: int
    column_warps: int

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.column_warps

    @property
    def ranks(self) -> int:
        """Blocks in a group."""
        return -(-self.problem.size // self.neurons)

    @property
    def groups_in_member(self) -> int:
        return -(-self.problem.batch // self.samples)

    @property
    def groups(self) -> int:
        return self.problem.members * self.groups_in_member

    @property
    def blocks(self) -> int:
        return self.groups * self.ranks

    @property
    def abreast(self) -> int:
        """Samples that a block's threads take side by side."""
        return self.threads // self.neurons

    @property
    def elements(self) -> int:
        """Samples in a thread, which has one neuron of each."""
        return -(-self.samples // self.abreast)

    @property
    def tiles(self) -> int:
        return -(-self.samples // TILE)

    @property
    def rows(self) -> int:
        """Rows of the matrix in a block."""
        return self.problem.received * self.neurons

    @property
    def strips(self) -> int:
        """Sets of 16 rows in a warp."""
        return self.rows // 16 // self.row_warps

    @property
    def slabs_per_value(self) -> int:
        return -(-self.problem.size // SLAB)

    @property
    def slabs(self) -> int:
        """Slabs in a warp."""
        return -(-self.problem.sent * self.slabs_per_value // self.column_warps)

    @property
    def products(self) -> int:
        """Instructions of the tensor cores, in a warp at each step."""
        return 2 * self.strips * self.slabs * self.tiles * len(self.problem.terms)

    @property
    def loads_ahead(self) -> int:
        """How many loads of sent values a thread has in flight."""
        count = self.tiles * self.slabs * self.problem.value_planes
        return min(count, 8 if self.exchange == "grid" else 4)

    @property
    def sums(self) -> int:
        """Separate sums for each strip. Small terms stay apart from large ones, which the tensor
        cores would truncate them to. More sums also wait less for each other."""
        return min(self.problem.weight_planes, 2) * (2 if self.strips <= 2 else 1)

    @property
    def fragments(self) -> int:
        """Pieces of the matrix in a thread. Each is one plane of a strip's slab, in 8 registers."""
        return self.strips * self.slabs * self.problem.weight_planes

    @property
    def spilled(self) -> int:
        """The fragments that are in shared memory."""
        problem = self.problem
        cell = self.elements * problem.live + problem.shared_live
        product = 4 * self.strips * self.sums + 4 * self.loads_ahead
        return max(0, self.fragments - max(0, _REGISTERS - 44 - cell - product) // 8)

    @property
    def plane_bytes(self) -> int:
        return self.column_warps * self.slabs * SLAB_BYTES

    @property
    def values_bytes(self) -> int:
        """What a group sends in one step. There is room for two steps."""
        return self.tiles * self.problem.value_planes * self.plane_bytes

    @property
    def sample_bytes(self) -> int:
        """One sample's partial sums. The padding keeps them in different banks."""
        return 4 * (self.rows + 4)

    @property
    def sums_bytes(self) -> int:
        return self.column_warps * self.tiles * TILE * self.sample_bytes

    @property
    def sums_start(self) -> int:
        """The partial sums' offset in shared memory: after the values, before the spills."""
        return 0 if self.exchange == "grid" else HEADER_BYTES + 2 * self.values_bytes

    @property
    def spilled_start(self) -> int:
        # In a cluster no barrier stands between a step's sums and those of the next.
        return self.sums_start + self.sums_bytes * (2 if self.exchange == "cluster" else 1)

    @property
    def ring_start(self) -> int:
        return self.spilled_start + self.spilled * 32 * self.threads

    @property
    def ring_bytes(self) -> int:
        return 4 * self.problem.ring_slots * self.elements * self.threads

    @property
    def table_start(self) -> int:
        """The offset of the block's taps, which it holds twice."""
        return self.ring_start + self.ring_bytes

    @property
    def shared_bytes(self) -> int:
        return self.table_start + 2 * 4 * self.problem.ring_slots * self.neurons

    @property
    def group_bytes(self) -> int:
        """A group's global memory, if its blocks meet there."""
        return HEADER_BYTES + 2 * self.values_bytes


def resident_groups(ranks: int, exchange: Exchange, limits: Limits) -> int:
    """Counts the groups that can run at once, if each block has a multiprocessor to itself."""
    if exchange != "cluster" or ranks <= 2:
        return limits.processors // ranks
    parts, rest = divmod(limits.processors * 10 // 11, _PART)
    return parts * (_PART // ranks) + rest // ranks


def candidates(problem: Problem, limits: Limits) -> Iterator[Tiling]:
    for neurons in (32, 64, 128, 256):
        ranks = -(-problem.size // neurons)
        exchanges: list[Exchange] = ["block"] if ranks == 1 else ["grid"]
        if limits.has_clusters and 1 < ranks <= _MAX_CLUSTER:
            exchanges.append("cluster")
        for exchange in exchanges:
            if room := resident_groups(ranks, exchange, limits):
                least = -(-problem.batch // max(room // problem.members, 1))
                for samples in sorted({least, 1 << (least - 1).bit_length(), 1, 2, 4, 8, 16}):
                    is_resident = exchange != "grid" or (
                        samples >= least and room >= problem.members
                    )
                    if is_resident and samples <= 2 * least:
                        yield from _with_warps(problem, exchange, neurons, samples, limits)
        if ranks == 1:
            return


def _with_warps(
    problem: Problem, exchange: Exchange, neurons: int, samples: int, limits: Limits
) -> Iterator[Tiling]:
    for warps, row_warps in itertools.product((4, 8), (1, 2, 4, 8)):
        if row_warps <= min(warps, neurons // 16) and neurons <= WARP * warps:
            tiling = Tiling(problem, exchange, neurons, samples, row_warps, warps // row_warps)
            is_short = tiling.elements <= _MAX_ELEMENTS and tiling.products <= _MAX_PRODUCTS
            if is_short and tiling.shared_bytes <= limits.shared_bytes:
                yield tiling


def cycles(tiling: Tiling, limits: Limits) -> float:
    """Estimates the time of one step. The constants are a fit to 900 tilings on an H100."""
    problem, warps = tiling.problem, tiling.threads // WARP
    length = problem.step_length + 4 * tiling.column_warps * problem.received
    cell = tiling.elements * length * (2.2 + warps / 4)
    product = warps * (1.6 * tiling.products + tiling.tiles * (5 * tiling.spilled + tiling.strips))
    loads = warps * tiling.tiles * tiling.slabs * problem.value_planes
    sent = tiling.samples * problem.sent * problem.size * problem.value_planes
    exchange = {
        "block": 3.2 * loads,
        "cluster": 3.2 * loads + 150 + sent / 10,
        "grid": 2200 + 11 * loads * min(tiling.samples, TILE) / TILE,
    }
    waves = -(-tiling.groups // resident_groups(tiling.ranks, tiling.exchange, limits))
    ring = warps * problem.ring_slots * (1 + tiling.elements)  # Each is one load of a warp.
    return waves * (250 + cell + product + ring + exchange[tiling.exchange])


@functools.lru_cache(maxsize=256)
def _best(problem: Problem, limits: Limits) -> Tiling | None:
    return min(candidates(problem, limits), key=lambda each: cycles(each, limits), default=None)


def choose_tiling(job: RecurrentJob) -> Tiling | None:
    return _best(Problem.of(job), limits_of(job.device))


def persistent_refusals(job: RecurrentJob) -> list[str]:
    """Return why a `PtxWriter` cannot write the kernel of this `job` for its GPU.

    Example:
        >>> from snncore.testing import training_jobs
        >>> layer, x = snncore.Recurrent(snncore.LIF(), 8), torch.empty(4, 2, 8, device="meta")
        >>> job, _ = training_jobs(layer, x, torch.device("cpu"))
        >>> snncore.plugin.persistent_refusals(job)
        ['its persistent kernel needs a GPU']
    """
    if job.device.type != "cuda":
        return ["its persistent kernel needs a GPU"]
    if (found := limits_of(job.device).architecture) < _FIRST_ARCHITECTURE:
        return [f"its persistent kernel needs sm_{_FIRST_ARCHITECTURE}, and this is sm_{found}"]
    if job.dtype != torch.float32:
        return ["its persistent kernel has no float64"]
    if job.taps and job.taps.row_stride:
        return ["its persistent kernel needs all samples to share their taps"]
    if choose_tiling(job) is None:
        sizes = f"{job.row} neurons, with the states of {job.neurons // job.row} samples,"
        sizes += f" and {job.taps.count} taps," if job.taps else ""
        return [f"the weights of {sizes} do not fit on this GPU's chip"]
    return []
