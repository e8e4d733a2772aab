"""Writes a job's kernel in Triton, where each variable is a block of neurons."""

import math

import torch

from snn_triton.expressions import PRINTERS, TYPES, narrowed, widened
from snncore.plugin import (
    CHUNK,
    Bits,
    Block,
    Broadcast,
    GpuWriter,
    Job,
    Number,
    Series,
    Source,
    Spread,
    Tiling,
    tile_for_gpu,
    with_inverted_divisors,
)

WARP = 32
_MAX_LANES = 4  # More seldom gain anything, and take longer to compile.
_SECTOR = 16  # The 16-bit elements in a sector of memory.
_LARGE = 1 << 23  # In neuron-steps.
Signature = tuple[tuple[str, int], ...]


def _in_eights(block: str) -> str:
    return f"tl.reshape({block}, [BLOCK // 8, 8])"


def _tiling(job: Job) -> Tiling:
    # With 8 lanes, a thread has a whole byte of bits. On wider data that gains nothing.
    packs = any(isinstance(write, Bits) for write in job.writes)
    is_narrow = all(read.dtype.itemsize <= 2 for read in job.reads)
    lanes = 8 if packs and is_narrow and job.steps < CHUNK else _MAX_LANES
    tiling = tile_for_gpu(job, lanes, fit_steps=job.steps < 2 * CHUNK and job.steps != CHUNK)
    if not _is_uneven(job):
        return tiling
    if job.plan.backward:
        lanes = min(tiling.lanes, 2 if job.steps > CHUNK else 1)
        return tiling._replace(lanes=lanes, threads=256 // lanes)
    return tiling._replace(threads=128)


def _is_uneven(job: Job) -> bool:
    """Whether it is a large job in 16 bits, whose steps start inside sectors of memory."""
    is_narrow = job.writes and all(write.dtype.itemsize == 2 for write in job.writes)
    is_short = job.row == job.neurons and job.steps < 2 * CHUNK and not job.period
    return bool(is_narrow and is_short and job.row % _MAX_LANES and job.steps * job.row >= _LARGE)


def _cycle(spread: Spread) -> int:
    """The number of neurons after which its elements come again."""
    outermost = spread.axes[-1] if spread.axes else spread
    return outermost.repeat * outermost.length


def without_layouts(source: Source) -> Source:
    """A job's kernel in Triton's own language. Gluon adds layouts, which change no result."""
    lines = (line for line in source.text.splitlines(True) if not line.startswith("LAYOUT = "))
    return source._replace(text="".join(lines).replace(", LAYOUT)", ")"))


class TritonWriter(GpuWriter):
    """Writes source that needs the names in `helpers`."""

    keeps_later_values = True

    def __init__(self, job: Job) -> None:
        super().__init__(with_inverted_divisors(job), _tiling(job))
        self._functions: list[str] = []
        self._turns = _is_uneven(job) and not job.plan.backward
        # Left alone, the compiler keeps every value of the replay for the steps that follow it.
        # Over a long chunk, that costs more in registers than computing them again.
        self._recomputes = bool(self.kept) and self.tiling.unroll > CHUNK // 2

    def frame(self, body: str) -> str:
        # Where a thread cannot load its lanes as one vector, a warp's loads stay side by side.
        lanes = 1 if self._turns else math.gcd(self.tiling.lanes, self.job.row)
        warps = self.tiling.threads // WARP
        header = [
            f"BLOCK = tl.constexpr({self.tiling.block})",
            f"LAYOUT = tl.constexpr(tl.BlockedLayout([{lanes}], [{WARP}], [{warps}], [0]))",
            f"REAL = tl.constexpr({TYPES[self.job.dtype].in_source})",
        ]
        kernel = f"def {self.name}({', '.join(self.parameters)}):\n{body}\n"
        return "\n\n".join(["\n".join(header), *self._functions, kernel])

    def signature(self) -> Signature:
        """Lists each parameter's type, and a number that divides it. Call this after `write`."""
        signature = [
            ("fp64", 1)
            if isinstance(argument, Number)
            else ("*" + TYPES[argument.dtype].in_signature, 16 if argument.aligned else 1)
            for argument in self.job.arguments
        ]
        lanes = self.tiling.lanes
        for name, size in self.sizes.items():
            # Triton emits a vector load only where it knows that sizes and strides are multiples.
            is_multiple = name != "steps" and size % lanes == 0
            signature.append(("i64" if self.wide else "i32", lanes if is_multiple else 1))
        return tuple(signature)

    def begin(self) -> None:
        # The kernel before this one ended at the end of memory, and left that in the cache.
        block = (
            "tl.program_id(0)" if self.job.period else "tl.num_programs(0) - 1 - tl.program_id(0)"
        )
        self.emit(
            f"block = ({block}){'.to(tl.int64)' if self.wide else ''}",
            "n = block * BLOCK + tl.arange(0, BLOCK, LAYOUT)",
            f"inside = n < {self.size('neurons', self.job.neurons)}",
        )
        if self._recomputes:
            self.emit("unknown_one = tl.where(neurons > 0, 1.0, 2.0).to(REAL)")

    def write_body(self) -> None:
        """Emits the body. With a `period`, each thread sums one neuron of every period itself."""
        job, period = self.job, self.job.period
        if period is None:
            super().write_body()
            return
        shared = [
            constant
            for constant in job.constants
            if isinstance(constant, Number) or period % _cycle(constant) == 0
        ]
        summed = [result for result in job.results if result.length == period]
        self.begin()
        self.emit("first = n", f"in_period = n < {self.size('period', period)}")
        self._load_constants(shared)
        for result in summed:
            self._splat(f"{result.name}_total", "0.0")
        with self.under("for fold in range((neurons + period - 1) // period):"):
            self.emit("n = first + fold * period", "inside = in_period & (n < neurons)")
            self._write_group(
                (constant for constant in job.constants if constant not in shared),
                (result for result in job.results if result not in summed),
            )
            self.emit(*(f"{r.name}_total += tl.where(inside, {r.name}, 0.0)" for r in summed))
        for result in summed:
            self.emit(f"tl.store({self.parameter(result)} + first, {result.name}_total, in_period)")

    def loop(self, variable: str, count: str, *, reverse: bool, unrolled: bool) -> str:
        header = super().loop(variable, count, reverse=reverse, unrolled=unrolled)
        unrolled |= count == "1"
        return header.replace("range", "tl.static_range") if unrolled else header

    def define(self, name: str, integer: str) -> str:
        """Gluon in Triton 3.6 cannot compile a branch on a constant that is no constexpr."""
        return super().define(name, f"tl.constexpr({integer})" if integer == "1" else integer)

    def code(self, block: Block) -> None:
        lines, plan = PRINTERS[self.job.dtype].lines(block), self.job.plan
        if not block or not (block is plan.step or block is plan.replay):
            self.emit(*lines)
            return
        # Triton translates a function once, and a loop's own lines again for each unrolled step.
        given: dict[str, bool] = {}
        for line in block:
            given = dict.fromkeys(line.args, True) | given
            given.setdefault(line.target, False)
        name = "step" if block is plan.step else "replay"
        call = f"{name}({', '.join(sorted(filter(given.get, given)))})"
        results = "".join(f"{line.target}, " for line in block if line.op == "copy").rstrip()
        self._functions.append("\n    ".join([f"@jit\ndef {call}:", *lines, f"return {results}"]))
        self.emit(f"{results} = {call}")

    def _splat(self, name: str, scalar: str) -> None:
        self.emit(f"{name} = tl.full([BLOCK], {scalar}, REAL, LAYOUT)")

    def load_number(self, number: Number) -> None:
        self._splat(number.name, self.parameter(number))

    def load(self, argument: Spread | Series | Broadcast, offset: str) -> None:
        pointer = self.parameter(argument)
        if offset == "0":
            self._splat(argument.name, f"tl.load({pointer}).to(REAL)")
        else:
            self.emit(f"{argument.name} = tl.load({pointer} + {offset}, inside).to(REAL)")

    def store(self, argument: Spread | Series, offset: str) -> None:
        if isinstance(argument, Bits):
            self._store_bits(argument)
            return
        value = argument.name
        if argument.dtype != self.job.dtype:
            value = narrowed(value, argument.dtype)
        if self._turns and argument in self.job.writes:
            self._store_turned(argument, value)
            return
        self.emit(f"tl.store({self.parameter(argument)} + {offset}, {value}, inside)")

    def _store_turned(self, series: Series, value: str) -> None:
        """Turns the block's values, so that each warp's store fills whole sectors of memory."""
        self.emit(
            f"start = ({self._time}) * {self.size(f'{series.name}_step', series.step_stride)}",
            f"turned = (tl.arange(0, BLOCK, LAYOUT) + (-start & {_SECTOR - 1})) & (BLOCK - 1)",
            "place = block * BLOCK + turned",
        )
        pointer = f"{self.parameter(series)} + (start + place)"
        self.emit(f"tl.store({pointer}, tl.gather({value}, turned, 0), place < neurons)")

    def offset(self, series: Series | Broadcast, index: str | None = None) -> str:
        if not isinstance(series, Bits) or series in self.job.writes:
            return f"({super().offset(series, index)})"  # One sum is cheaper than two on a pointer.
        # Triton sees that lanes share a quotient, and loads it once. It misses that of a shift.
        stride = self.size(f"{series.name}_step", series.step_stride // 8)
        return f"({series.name}_at // 8 + ({index or self._time}) * {stride})"

    def _before_setup(self) -> None:
        super()._before_setup()
        for bits in (write for write in self.job.writes if isinstance(write, Bits)):
            self.emit(
                f"byte_at = tl.max({_in_eights(f'{bits.name}_at')}, 1) >> 3",
                f"byte_inside = tl.max({_in_eights('n')}, 1) < neurons",
                "bit = 1 << (n & 7).to(tl.int32)",
            )

    def _store_bits(self, bits: Bits) -> None:
        byte = f"tl.sum({_in_eights('tl.where(y != 0, bit, 0)')}, 1).to(tl.uint8)"
        place = f"byte_at + ({self._time}) * {self.size('byte_step', bits.step_stride // 8)}"
        self.emit(f"tl.store({self.parameter(bits)} + {place}, {byte}, byte_inside)")

    def store_sum(self, result: Spread) -> None:
        total = f"tl.sum(tl.where(inside, {result.name}, 0.0), 0)"
        self.emit(f"tl.store({self.parameter(result)} + block, {total})")

    def _chunk(self, name: str) -> str:
        """A loop's variables must keep their type, and a tail's tuples have another length."""
        return f"{name}_{'tail' if self.is_in_tail else 'chunk'}"

    def open_buffer(self, name: str, dtype: torch.dtype) -> None:
        self.empty_buffer(name)

    def empty_buffer(self, name: str) -> None:
        self.emit(f"{self._chunk(name)} = ()")

    def copy_buffer(self, target: str, source: str) -> None:
        self.emit(f"{self._chunk(target)} = {self._chunk(source)}")

    def fetch(self, series: Series | Broadcast, offset: str, exists: str | None) -> None:
        mask = f"inside & ({exists})" if exists else "inside"
        self.emit(
            f"{self._chunk(series.name)} += (tl.load({self.parameter(series)} + {offset}, {mask}),)"
        )

    def keep(self, name: str, index: str) -> None:
        self.emit(f"{self._chunk(name)} += ({name},)")

    def recall(self, name: str, index: str) -> None:
        self.emit(f"{name} = {self._chunk(name)}[{index}]{' * unknown_one' * self._recomputes}")

    def read(self, series: Series | Broadcast) -> None:
        value = f"{self._chunk(series.name)}[i]"
        if isinstance(series, Bits):
            value = f"({value}.to(tl.int32) & (1 << (n & 7).to(tl.int32)) != 0)"
        elif self.tiling.lanes > 1 and not series.neuron_stride and series.dtype.itemsize > 1:
            # Triton keeps one load for equal lanes only if an operation on integers follows.
            word, kind = f"tl.int{8 * series.dtype.itemsize}", TYPES[series.dtype].in_source
            value = f"{value}.to({word}, bitcast=True) | (neurons < 0).to({word})"
            value = f"({value}).to({kind}, bitcast=True)"
        self.emit(f"{series.name} = {widened(value, series.dtype)}")
