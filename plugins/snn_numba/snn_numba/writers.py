"""Writes a job's kernel as Python for Numba: for a CUDA thread, or for a CPU's tile of neurons."""

import contextlib
import math
import os
from collections.abc import Iterator

import torch

from snn_numba.expressions import printer
from snncore.plugin import (
    CHUNK,
    Block,
    Broadcast,
    GpuWriter,
    Job,
    KernelWriter,
    Number,
    Series,
    Spread,
    Tiling,
    tile_for_gpu,
    with_inverted_divisors,
)

# Numba has no 16-bit floats on the CPU, so those travel as uint16.
STORED_AS_BITS = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
# A tile's arrays live on the stack. This fits any thread's stack, and a core's second-level cache.
_TILE_BYTES = 192 << 10
# Longer runs of memory are prefetched better. Shorter ones leave a loop no time to gain by SIMD.
_MIN_TILE, _MAX_TILE = 256, 8192
CACHE_LINE_BYTES = 64


def widened(stored: str, dtype: torch.dtype) -> str:
    if dtype in STORED_AS_BITS:
        stored = f"from_{STORED_AS_BITS[dtype]}({stored})"
    return f"real({stored})"


def narrowed(value: str, dtype: torch.dtype) -> str:
    return f"to_{STORED_AS_BITS[dtype]}({value})" if dtype in STORED_AS_BITS else value


class _NumbaWriter(KernelWriter):
    def frame(self, body: str) -> str:
        return f"def {self.name}({', '.join(self.parameters)}):\n{body}\n"

    def spell(self, name: str) -> str:
        return name

    def per_neuron(self, *lines: str) -> None:
        self.emit(*lines)

    def element(self, argument: Spread | Series | Broadcast, offset: str) -> str:
        return f"{self.parameter(argument)}[{offset}]"

    def slot(self, name: str, index: str) -> str:
        return f"{name}_chunk[{index}]"

    def code(self, block: Block) -> None:
        self.per_neuron(*printer(self.job.device.type, self.job.dtype).lines(block, self.spell))

    def set_index(self, name: str, integer: str) -> None:
        self.per_neuron(f"{name} = {integer}")

    def load_number(self, number: Number) -> None:
        self.emit(f"{number.name} = real({self.parameter(number)})")

    def load(self, argument: Spread | Series | Broadcast, offset: str) -> None:
        value = widened(self.element(argument, offset), argument.dtype)
        self.per_neuron(f"{self.spell(argument.name)} = {value}")

    def store(self, argument: Spread | Series, offset: str) -> None:
        value = narrowed(self.spell(argument.name), argument.dtype)
        self.per_neuron(f"{self.element(argument, offset)} = {value}")

    def fetch(self, series: Series | Broadcast, offset: str, exists: str | None) -> None:
        # Bits stay as they are, since converting them here would wait for the load.
        value, kind = self.element(series, offset), "uint16"
        if series.dtype not in STORED_AS_BITS:
            value, kind = widened(value, series.dtype), "real"
        otherwise = f" if {exists} else {kind}(0)" if exists else ""
        self.per_neuron(f"{self.slot(series.name, 'i')} = {value}{otherwise}")

    def keep(self, name: str, index: str) -> None:
        self.per_neuron(f"{self.slot(name, index)} = {self.spell(name)}")

    def recall(self, name: str, index: str) -> None:
        self.per_neuron(f"{self.spell(name)} = {self.slot(name, index)}")


class CudaWriter(_NumbaWriter, GpuWriter):
    """Writes a kernel with one neuron in each thread, which starts a chunk's loads together."""

    barrier = "cuda.syncwarp()"

    def __init__(self, job: Job) -> None:
        tiling = tile_for_gpu(job, max_lanes=1, fit_steps=True)
        tiling = tiling._replace(threads=max(tiling.threads, 128))
        super().__init__(with_inverted_divisors(job), tiling)

    def begin(self) -> None:
        self.emit("n = cuda.grid(1)")
        with self.under(self.branch(f"n >= {self.size('neurons', self.job.neurons)}")):
            self.emit("return")

    def open_buffer(self, name: str, dtype: torch.dtype) -> None:
        stack = "stack_of_bits" if dtype in STORED_AS_BITS else "stack"
        self.emit(f"{name}_chunk = {stack}({self.tiling.unroll})")

    def read(self, series: Series | Broadcast) -> None:
        self.emit(f"{series.name} = {widened(self.slot(series.name, 'i'), series.dtype)}")

    def copy_buffer(self, target: str, source: str) -> None:
        with self.each_slot():
            self.emit(f"{self.slot(target, 'i')} = {self.slot(source, 'i')}")


class CpuWriter(_NumbaWriter):
    """Writes a kernel that runs the tiles `first` to `last`. Its loop over `j` becomes SIMD.

    Values that outlive that loop are arrays on the stack, which LLVM knows alias nothing.
    """

    each_neuron = "(n + j)"

    def __init__(self, job: Job) -> None:
        self._arrays = _array_variables(job)
        self._flags = self._arrays & {line.target for line in job.plan.setup if line.is_boolean}
        kept = len(job.plan.states) * CHUNK if job.plan.backward else 0
        fitting = _TILE_BYTES // (job.dtype.itemsize * max(1, len(self._arrays) + kept))
        room = min(_MAX_TILE, 1 << (max(fitting, 1).bit_length() - 1))
        super().__init__(job, Tiling(CHUNK, looped=True, ragged=False, lanes=room, threads=1))
        share = math.ceil(job.neurons / (os.cpu_count() or 1) / _MIN_TILE) * _MIN_TILE
        self._tile = min(room, share)
        # Arrays that lie a power of two apart would evict each other from the cache.
        self._array_length = room + CACHE_LINE_BYTES // job.dtype.itemsize
        # Over this many neighbouring neurons, each series is either contiguous or constant.
        spread = (read for read in job.reads if isinstance(read, Broadcast) and read.length > 1)
        self._run = math.gcd(job.row, *(r.length if r.neuron_stride else r.repeat for r in spread))
        self._pending: list[str] = []

    @property
    def tiles(self) -> int:
        return self.job.neurons // self._run * math.ceil(self._run / self._tile)

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*super().parameters, "first", "last")

    def spell(self, name: str) -> str:
        if name in self._flags:
            return f"{name}_flag"
        return f"{name}[j]" if name in self._arrays else name

    def code(self, block: Block) -> None:
        # Arrays hold real numbers, so a boolean is converted on its way in and out.
        written = self._flags & {line.target for line in block}
        read = self._flags & {name for line in block for name in line.args} - written
        self.per_neuron(*(f"{name}_flag = {name}[j] != real(0)" for name in sorted(read)))
        super().code(block)
        self.per_neuron(*(f"{name}[j] = real({name}_flag)" for name in sorted(written)))

    def slot(self, name: str, index: str) -> str:
        return f"{name}_chunk[({index}) * {self._array_length} + j]"

    def element(self, argument: Spread | Series | Broadcast, offset: str) -> str:
        moves = isinstance(argument, Spread) or argument.neuron_stride
        return super().element(argument, f"{offset} + j" if moves else offset)

    def per_neuron(self, *lines: str) -> None:
        """Queues lines for the loop over neurons. Consecutive lines share one loop."""
        self._pending += lines

    def emit(self, *lines: str) -> None:
        pending, self._pending = self._pending, []
        if pending:
            super().emit("for j in range(width):", *(f"    {line}" for line in pending))
        super().emit(*lines)

    @contextlib.contextmanager
    def under(self, header: str | None) -> Iterator[None]:
        with super().under(header):
            if header and header.startswith("for i "):
                # If LLVM sees time run backward, its test for overlap always picks the scalar loop.
                self.emit("i = opaque(i)")
            yield
            self.emit()

    def write_body(self) -> None:
        self.emit(*(f"{name} = stack({self._array_length})" for name in sorted(self._arrays)))
        self.open_chunk()
        with self.under("for tile in range(first, last):"):
            super().write_body()

    def open_chunk(self) -> None:
        self.emit(*(f"{name}_chunk = stack({CHUNK * self._array_length})" for name in self.kept))

    def begin(self) -> None:
        # A tile stays within one run, so that one offset finds its neurons in each series.
        tile, run = self.size("tile_width", self._tile), self.size("run", self._run)
        self.emit(
            f"tiles_in_run = ({run} + {tile} - 1) // {tile}",
            f"column = tile % tiles_in_run * {tile}",
            f"n = tile // tiles_in_run * {run} + column",
            f"width = min({tile}, {run} - column)",
        )

    def start_chunk(self) -> str:
        self.emit(f"length = min({CHUNK}, steps - chunk * {CHUNK})")
        return "length"

    def read(self, series: Series | Broadcast) -> None:
        self.load(series, self.offset(series))

    def load(self, argument: Spread | Series | Broadcast, offset: str) -> None:
        if not isinstance(argument, Spread) or offset == "n":
            super().load(argument, offset)
        elif argument.length == 1:
            value = widened(f"{self.parameter(argument)}[0]", argument.dtype)
            self.emit(f"{argument.name} = {value}")
        else:
            self._load_spread(argument)

    def _load_spread(self, spread: Spread) -> None:
        """Counts along, since a division for each neuron would cost more than several steps."""
        repeat = self.size(f"{spread.name}_repeat", spread.repeat)
        length = self.size(f"{spread.name}_length", spread.length)
        value = widened(f"{self.parameter(spread)}[at]", spread.dtype)
        self.emit(f"at = n // {repeat} % {length}", f"phase = n % {repeat}")
        self.per_neuron(
            f"{spread.name}[j] = {value}",
            f"phase = select(phase + 1 == {repeat}, 0, phase + 1)",
            f"at = select(phase == 0, select(at + 1 == {length}, 0, at + 1), at)",
        )
        self.emit()


def _array_variables(job: Job) -> set[str]:
    """The variables that differ between neurons, and that one loop sets and another reads."""
    plan = job.plan
    varying = {c.name for c in job.constants if isinstance(c, Spread) and c.length > 1}
    arrays = varying | set(plan.states)
    varying |= {statement.target for statement in plan.start + plan.step}
    for statement in plan.setup:
        if varying.intersection(statement.args):
            varying.add(statement.target)
    return arrays | varying.intersection(statement.target for statement in plan.setup)
