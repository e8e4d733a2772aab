"""The persistent GPU kernel, which the plugins share.

A thread has one neuron of a few samples, its elements. Each step has three phases: the threads run
the plan's step, the group's blocks exchange what that gave, and each block multiplies.
"""

import functools
from collections.abc import Iterator
from typing import cast

import torch

from snncore.backends.contract import Number, RecurrentJob, Series, Spread
from snncore.codegen.divisors import with_inverted_divisors
from snncore.codegen.recurrent import ptx
from snncore.codegen.recurrent.exchanges import EXCHANGES
from snncore.codegen.recurrent.product import Product
from snncore.codegen.recurrent.ring import Ring
from snncore.codegen.recurrent.threads import ThreadWriter
from snncore.codegen.recurrent.tiling import SLAB_BYTES, TILE, Tiling, choose_tiling
from snncore.program.plan import Block

# A step can be shorter than a load from main memory, so the second-level cache gets a head start.
_PREFETCH_STEPS = 6


def _of_element(element: int, name: str) -> str:
    return f"{name}_e{element}"


class PtxWriter(ThreadWriter):
    """Writes the persistent kernel of a `job` for NVIDIA GPUs, if `persistent_refusals` is empty.

    It chooses the `tiling` itself, unless it is given one.

    Example:
        >>> sorted(snncore.plugin.PtxWriter.__abstractmethods__)  # what a subclass defines
        ['assemble', 'assign', 'code', 'find_shared_memory', 'frame']
    """

    def __init__(self, job: RecurrentJob, tiling: Tiling | None = None) -> None:
        tiling = tiling or choose_tiling(job)
        assert tiling is not None
        super().__init__(cast("RecurrentJob", with_inverted_divisors(job)), tiling)
        self._exchange, self._product = EXCHANGES[tiling.exchange](self), Product(self)
        self._ring = Ring(self) if job.taps else None
        self._elements = range(tiling.elements)
        self._reads = cast("tuple[Series, ...]", job.reads)
        # Loads are a whole step early, unless the wait for other blocks hides them anyway.
        self._stages = ("now",) if tiling.exchange == "grid" else ("now", "next")

    @property
    def parameters(self) -> tuple[str, ...]:
        """The job's arguments, a workspace if the blocks meet in global memory, and the sizes."""
        arguments = map(self.parameter, self.job.arguments)
        workspace = ["workspace"] * (self.tiling.exchange == "grid")
        return (*arguments, *workspace, *(f"{name}_value" for name in self.sizes))

    def size(self, name: str, value: int) -> str:
        return f"{super().size(name, value)}_value"

    def begin(self) -> None:
        job = self.job
        self._find_elements()
        self._product.begin()
        for series in (*self._reads, *job.writes):
            start = f"{self._place(series)} + {self.time('0')} * {self._step_bytes(series)}"
            self.let(f"{series.name}_at", start, "l")
        for ahead, stage in enumerate(self._stages):
            self._fetch(stage, f"left * ({ahead} < steps)")
        for constant in job.constants:
            self._load_constant(constant)
        self._run(job.plan.setup + job.plan.start)
        if self._ring:
            self._ring.begin()
        self._exchange.begin()

    def _find_elements(self) -> None:
        tiling, over = self.tiling, self.quotient
        self.run(ptx.THREAD, "thread")
        self.run(ptx.BLOCK, "block")
        self.find_shared_memory("shared")
        for name in ("steps", "batch"):
            self.run(ptx.LOW_WORD, name, f"{name}_value")
        self.let("zero", "thread * 0")
        self.run(ptx.widen(torch.float32), "nothing", "zero")
        self.let("group", f"block {over} {tiling.ranks}")
        self.let("rank", f"block % {tiling.ranks}")
        self.let("neuron", f"rank * {tiling.neurons} + (thread & {tiling.neurons - 1})")
        self.let("slot", f"thread {over} {tiling.neurons}")
        first = f"{self._find_member()} * {tiling.samples}"
        self.let("sample", f"{first} + slot")
        self.run(ptx.SMALLER, "live", f"batch - {first}", f"zero + {tiling.samples}")
        # `left` counts the samples from this thread's first to the end of its group.
        self.let("left", f"(live - slot) * (neuron < {self.job.row})")

    def _find_member(self) -> str:
        """Moves each address on to this group's member. Returns the group's index in that one."""
        if not self.job.member_strides:
            return "group"
        self.run(ptx.LOW_WORD, "groups", self.size("groups", self.tiling.groups_in_member))
        self.let("member", f"group {self.quotient} groups")
        for argument, stride in zip(self.job.arguments, self.job.member_strides, strict=True):
            if not isinstance(argument, Number):
                distance = self.size(f"{argument.name}_member", stride * argument.dtype.itemsize)
                self.assign(name := self.parameter(argument), f"{name} + member * {distance}")
        return self.let("own_group", "group - member * groups")

    def advance(self) -> None:
        job = self.job
        self.let("side", f"(i & 1) * {self.tiling.values_bytes}")
        for element in self._elements:
            for series in self._reads:
                name = _of_element(element, series.name)
                self.run(ptx.widen(series.dtype), name, f"{name}_now")
            for name, integer in self.indices(f"sample + {self._index(element)}", "neuron").items():
                self.let(_of_element(element, name), f"zero + {integer}")
        self._run(job.plan.step)
        self._exchange.start_sending()
        for element in self._elements:
            for part, series in enumerate(job.sent):
                self._send(element, part, series)
        self._exchange.arrive()
        # Nothing waits for these stores, so they fill the time until other blocks' values arrive.
        for series in job.writes:
            self._store(series, f"{series.name}_at")
            self._move_on(series)
        self._fetch_ahead()
        if self._ring:
            self._ring.turn()
        self._exchange.wait()

    def multiply(self) -> None:
        self._product.multiply(self._exchange.kind)
        for element in self._elements:
            for part, variable in enumerate(self.job.received):
                name = _of_element(element, variable)
                self._product.collect(name, part, self._index(element))
                if self.job.matrix.dtype.itemsize == 2:
                    self.round_to(self.job.matrix.dtype, name, name)
                if self._ring and self.job.plan.backward:
                    self.assign(name, self._ring.filter(element, name))

    def end(self) -> None:
        self._run(self.job.plan.finish)
        for result in self.job.results:
            series = self.as_series(result)
            self._store(series, self._place(series))
        self._exchange.end()

    def _run(self, block: Block) -> None:
        for element in self._elements:
            self.code(block, functools.partial(_of_element, element))

    def _index(self, element: int) -> int:
        return element * self.tiling.abreast

    def _send(self, element: int, part: int, series: Series) -> None:
        tiling, value = self.tiling, _of_element(element, series.name)
        ring = None if self.job.plan.backward else self._ring
        # Sending rounds to the matrix's dtype anyway.
        is_same = series.dtype == self.job.matrix.dtype and not ring
        if series.dtype != torch.float32 and not is_same:
            self.round_to(series.dtype, "stored", value)
            value = "stored"
        if ring:
            value = self.let("filtered", ring.filter(element, value), "f")
        tile, sample = divmod(self._index(element), TILE)
        within = part * tiling.slabs_per_value * SLAB_BYTES + sample * SLAB_BYTES // TILE
        planes = tiling.problem.value_planes
        for plane in range(planes):
            self.run(ptx.narrow(self.plane_dtype), "bits", value)
            offset = (tile * planes + plane) * tiling.plane_bytes + within
            self._exchange.send("bits", offset, self._index(element))
            if plane + 1 < planes:
                self.run(ptx.widen(self.plane_dtype), "taken", "bits")
                value = self.let("rest", f"{value} - taken", "f")

    # Addresses, in bytes.

    def _step_bytes(self, series: Series) -> str:
        return self.size(f"{series.name}_step", series.step_stride * series.dtype.itemsize)

    def _row_bytes(self, series: Series) -> str:
        return self.size(f"{series.name}_row", series.row_stride * series.dtype.itemsize)

    def _place(self, series: Series) -> str:
        place = f"{self.parameter(series)} + sample * {self._row_bytes(series)}"
        return f"{place} + neuron * {series.neuron_stride * series.dtype.itemsize}"

    def _addresses(self, series: Series, first: str) -> Iterator[tuple[str, str, int, int]]:
        """Yields each element's variable, base address, constant offset and index."""
        for element in self._elements:
            name, index = _of_element(element, series.name), self._index(element)
            if series.row_stride in (0, self.job.row) or not index:
                yield name, first, index * series.row_stride * series.dtype.itemsize, index
            else:
                yield name, f"{first} + {index} * {self._row_bytes(series)}", 0, index

    def _ahead(self, series: Series, steps: int) -> str:
        sign = "-" if self.job.plan.backward else "+"
        return f"{series.name}_at {sign} {steps} * {self._step_bytes(series)}"

    def _move_on(self, series: Series) -> None:
        self.assign(f"{series.name}_at", self._ahead(series, 1))

    # Loads and stores.

    def _load_constant(self, constant: Number | Spread) -> None:
        if isinstance(constant, Number):
            for element in self._elements:
                self.run(
                    ptx.TO_FLOAT, _of_element(element, constant.name), self.parameter(constant)
                )
            return
        series = self.as_series(constant)
        for name, address, offset, index in self._addresses(series, self._place(series)):
            if index and not series.row_stride:  # One register then serves all elements.
                self.let(name, _of_element(0, constant.name), "f")
            elif constant.dtype == torch.float64:
                self.run(ptx.load_double(offset, index), name, address, "left")
            else:
                self.run(ptx.load(constant.dtype, offset, index), "bits", address, "left")
                self.run(ptx.widen(constant.dtype), name, "bits")

    def _fetch(self, stage: str, left: str) -> None:
        self.let("wanted", left)
        for series in self._reads:
            for name, address, *place in self._addresses(series, f"{series.name}_at"):
                self.run(ptx.load(series.dtype, *place), f"{name}_{stage}", address, "wanted")
            self._move_on(series)

    def _fetch_ahead(self) -> None:
        stages = self._stages
        for series in self._reads if len(stages) > 1 else ():
            left = f"left * (i + {len(stages) + _PREFETCH_STEPS} < steps)"
            for name, address, *place in self._addresses(
                series, self._ahead(series, _PREFETCH_STEPS)
            ):
                self.assign(f"{name}_now", f"{name}_next")
                self.run(ptx.prefetch(*place), address, left)
        self._fetch(stages[-1], f"left * (i + {len(stages)} < steps)")

    def _store(self, series: Series, first: str) -> None:
        for name, address, *place in self._addresses(series, first):
            self.run(ptx.narrow(series.dtype), "bits", name)
            self.run(ptx.store(series.dtype, *place), address, "bits", "left")
