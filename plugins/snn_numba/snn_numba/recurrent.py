"""Writes the persistent recurrent kernel for a CPU, where a tile is a few whole samples."""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch

from snn_numba.expressions import printer
from snn_numba.writers import narrowed, widened
from snncore.plugin import Block, Number, RecurrentJob, RecurrentWriter, Series, Spread, Taps

# The product takes this many samples at once, so that each load of a weight serves several sums.
_SAMPLES = 4
# Its sums fill this many AVX registers. With fewer, each multiplication would wait for the last.
_REGISTERS, REGISTER_BYTES = 8, 32
# A larger matrix does not stay in a core's cache, and torch's matmul is then faster.
_MAX_MATRIX_BYTES = 1 << 20
_MAX_STACK_BYTES = 256 << 10


def refusals(job: RecurrentJob) -> list[str]:
    if job.device.type != "cpu":
        return ["its persistent kernel is for the CPU: on a GPU, triton and cupy have one"]
    if len(job.sent) * len(job.received) * job.row**2 * job.dtype.itemsize > _MAX_MATRIX_BYTES:
        return [f"the weights of {job.row} neurons do not fit in a core's cache"]
    arrays = len(_arrays(job)) + len(job.sent) + len(job.received)
    if arrays * _SAMPLES * job.row * job.dtype.itemsize > _MAX_STACK_BYTES:
        return [f"the states and parameters of {job.row} neurons do not fit on a thread's stack"]
    return []


def _arrays(job: RecurrentJob) -> set[str]:
    """The variables that differ between neurons, and outlive the loop that sets them."""
    plan = job.plan
    varying = {c.name for c in job.constants if isinstance(c, Spread) and c.length > 1}
    varying |= {line.target for line in plan.step if line.op == "copy"}.union(job.received)
    for line in plan.setup:
        if varying.intersection(line.args):
            varying.add(line.target)
    first = {c.name for c in job.constants} | {line.target for line in plan.setup + plan.start}
    later = {name for line in plan.step + plan.finish for name in (line.target, *line.args)}
    return varying & first & later.union(job.received)


class CpuRecurrentWriter(RecurrentWriter):
    """Writes a kernel that runs the tiles `first` to `last`. Each loop over `j` becomes SIMD.

    It takes the matrix in panels, and in the arithmetic's dtype. With taps, it then takes room
    for a ring of each sample's latest values, `[batch, taps, size]`.
    """

    def __init__(self, job: RecurrentJob) -> None:
        super().__init__(job)
        batch, self._arrays = job.neurons // job.row, sorted(_arrays(job))
        self._samples = _SAMPLES if batch >= _SAMPLES else 1
        self.tiles = -(-batch // self._samples)
        self._flags = {line.target for line in job.plan.setup if line.is_boolean}
        self._inputs = len(job.sent) * job.row
        outputs, lanes = len(job.received) * job.row, REGISTER_BYTES // job.dtype.itemsize
        panels = math.ceil(outputs / (_REGISTERS // self._samples * lanes))
        self.panel = math.ceil(outputs / (panels * lanes)) * lanes
        self._outputs = math.ceil(outputs / self.panel) * self.panel

    @property
    def parameters(self) -> tuple[str, ...]:
        arguments = map(self.parameter, self.job.arguments)
        return (*arguments, *["ring"] * bool(self.job.taps), *self.sizes, "first", "last")

    def frame(self, body: str) -> str:
        return f"def {self.name}({', '.join(self.parameters)}):\n{body}\n"

    def write_body(self) -> None:
        for name in self._arrays:
            self.emit(f"{name}_all = stack({self._samples * self.job.row})")
        self.emit(f"sent = stack({self._samples * self._inputs})")
        self.emit(f"sums = stack({self._samples * self._outputs})")
        with self.under("for tile in range(first, last):"):
            super().write_body()

    def begin(self) -> None:
        job = self.job
        self.emit(f"live = min({self._samples}, batch - tile * {self._samples})")
        with self.under(f"for j in range({self._samples * self._inputs}):"):
            self.emit("sent[j] = real(0)")
        # What all neurons share is in no array, and keeps the value that this loop gives it.
        with self._each_neuron(loaded=(), stored=self._arrays):
            self._load_constants(job.constants)
            self._code(job.plan.setup + job.plan.start)

    def advance(self) -> None:
        job, plan = self.job, self.job.plan
        # If LLVM sees time run backward, its test for overlap always picks the scalar loop.
        self.emit(f"time = opaque({self.time('i')})")
        changed = {line.target for line in plan.step}.intersection(self._arrays)
        with self._each_neuron(loaded=self._arrays, stored=sorted(changed)):
            for name in () if job.taps and plan.backward else job.received:
                self.emit(f"{name} = {_rounded(name, job.matrix.dtype)}")
            for series in job.reads:
                assert isinstance(series, Series)
                self.emit(f"{series.name} = {widened(self._element(series), series.dtype)}")
            self.emit(*(f"{name} = {index}" for name, index in self.indices("sample", "j").items()))
            self._code(plan.step)
            for series in job.writes:
                self.emit(f"{self._element(series)} = {narrowed(series.name, series.dtype)}")
            for part, series in enumerate(job.sent):
                value = _rounded(series.name, series.dtype)
                if plan.backward or not job.taps:
                    value = _rounded(value, job.matrix.dtype)
                self.emit(f"sent[k * {self._inputs} + {part * job.row} + j] = {value}")
        if job.taps and not plan.backward:
            self._filter(job.taps, "sent", before=job.dtype, after=job.matrix.dtype)

    def multiply(self) -> None:
        size = self.job.row
        sizes = f"{self._samples}, {self._inputs}, {self.panel}, {self._outputs}"
        with self.under(f"for panel in range({self._outputs // self.panel}):"):
            self.emit(f"multiply_panel(sums, sent, weight_ptr, panel, {sizes})")
        for part, name in enumerate(self.job.received):
            with self.under("for k in range(live):"), self.under(f"for j in range({size}):"):
                total = f"sums[k * {self._outputs} + {part * size} + j]"
                self.emit(f"{name}_all[k * {size} + j] = {total}")
            if self.job.taps and self.job.plan.backward:
                self._filter(self.job.taps, f"{name}_all", self.job.matrix.dtype, self.job.dtype)

    def _filter(self, taps: Taps, array: str, before: torch.dtype, after: torch.dtype) -> None:
        """Filters the array in place. Its values are rounded to a dtype before that, and after."""
        size, count = self.job.row, self.size("tap_count", taps.count)
        value, neurons = f"{array}[k * {size} + j]", f"for j in range({size}):"
        with self.under("for k in range(live):"):
            self.emit(f"sample = tile * {self._samples} + k", f"slot = i % {count}")
            self.emit(f"tap_at = sample * {self.size('taps_row', taps.row_stride)}")
            place = f"ring[(sample * {count} + slot) * {size} + j]"
            with self.under(neurons):
                self.emit(f"{place} = {_rounded(value, before)}", f"{value} = real(0)")
            with self.under(f"for age in range(min({count}, i + 1)):"):
                with self.under(neurons):
                    self.emit(f"{value} = multiply_add(taps_ptr[tap_at + j], {place}, {value})")
                self.emit(f"slot = select(slot == 0, {count}, slot) - 1")
                self.emit(f"tap_at += {self.size('taps_step', taps.tap_stride)}")
            if after.itemsize == 2:
                with self.under(neurons):
                    self.emit(f"{value} = {_rounded(value, after)}")

    def end(self) -> None:
        with self._each_neuron(loaded=self._arrays, stored=()):
            self._code(self.job.plan.finish)
            for result in self.job.results:
                self.emit(f"{self._element(result)} = {result.name}")

    @contextlib.contextmanager
    def _each_neuron(self, loaded: Iterable[str], stored: Iterable[str]) -> Iterator[None]:
        """Opens loops over the samples `k` and the neurons `j`, and loads and stores variables."""
        place = f"k * {self.job.row} + j"
        with self.under("for k in range(live):"):
            self.emit(f"sample = tile * {self._samples} + k")
            with self.under(f"for j in range({self.job.row}):"):
                for name in loaded:
                    test = " != real(0)" * (name in self._flags)
                    self.emit(f"{name} = {name}_all[{place}]{test}")
                yield
                self.emit(*(f"{name}_all[{place}] = real({name})" for name in stored))

    def _code(self, block: Block) -> None:
        self.emit(*printer("cpu", self.job.dtype).lines(block))

    def _load_constants(self, constants: Iterable[Number | Spread]) -> None:
        for constant in constants:
            if isinstance(constant, Number):
                self.emit(f"{constant.name} = real({self.parameter(constant)})")
            else:
                self.emit(f"{constant.name} = {widened(self._element(constant), constant.dtype)}")

    def _element(self, argument: Spread | Series) -> str:
        series = argument if isinstance(argument, Series) else self.as_series(argument)
        place = f"sample * {self.size(f'{series.name}_row', series.row_stride)}"
        if series is argument:
            place += f" + time * {self.size(f'{series.name}_step', series.step_stride)}"
        return f"{self.parameter(series)}[{place}{' + j' * series.neuron_stride}]"


def _rounded(value: str, dtype: torch.dtype) -> str:
    return widened(narrowed(value, dtype), dtype) if dtype.itemsize == 2 else value
