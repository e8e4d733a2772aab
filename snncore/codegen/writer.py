"""The loops and addressing of a kernel, in any language. A plugin supplies the spelling."""

import abc
from collections.abc import Callable, Iterable

from snncore.backends.contract import Axis, Broadcast, Job, Number, Series, Spread, all_axes
from snncore.codegen.source import SourceWriter
from snncore.codegen.tiling import Tiling
from snncore.program.plan import Block
from snncore.program.variables import NEURON_INDEX, TIME_INDEX


class KernelWriter(SourceWriter):
    """Writes the loops and addressing of a `job`, in the shape of a `tiling`. Call `write`.

    The code is for a group of neighbouring neurons that starts at neuron `n`. Each of the plan's
    variables stands for that whole group.

    Example:
        >>> sorted(snncore.plugin.KernelWriter.__abstractmethods__)  # what a subclass defines
        ['begin', 'code', 'fetch', 'frame', 'keep', 'load', 'load_number', 'open_chunk', ...]
    """

    each_neuron = "n"  # The index of a neuron of the group, in an expression for `set_index`.

    def __init__(self, job: Job, tiling: Tiling) -> None:
        super().__init__(job)
        self.tiling = tiling
        self._series = (*job.reads, *job.checkpoints, *job.writes)
        # Steps and neurons past the end may still have their offsets computed.
        overshoot = job.neurons + (job.period or 0) + tiling.block
        extents = [
            (job.steps + 2 * tiling.unroll) * series.step_stride
            + (overshoot // job.row * series.row_stride if isinstance(series, Series) else 0)
            for series in self._series
        ]
        spreads = [each for each in job.arguments if isinstance(each, Spread | Broadcast)]
        # An outermost axis does not wrap around, so neurons past the end lie past its end.
        reaches = [
            sum(
                (length + (overshoot - job.neurons) // repeat + 1) * stride
                for repeat, length, stride in each.axes
            )
            for each in spreads
        ]
        self.wide = max(extents, default=0) + max(reaches, default=0) + overshoot >= 1 << 31
        # Axes that lie alike share their sizes, and so the compiler divides only once.
        self._axis_names: dict[tuple[int, int], str] = {}
        for each in spreads:
            for index, axis in enumerate(all_axes(each)):
                self._axis_names.setdefault(
                    axis[:2], f"{each.name}_{index}" if index else each.name
                )

    @abc.abstractmethod
    def begin(self) -> None:
        """Define `n`, and whatever the other methods rely on."""

    @abc.abstractmethod
    def code(self, block: Block) -> None:
        """Run the plan's statements."""

    @abc.abstractmethod
    def load_number(self, number: Number) -> None:
        """Set the variable from its parameter."""

    @abc.abstractmethod
    def load(self, argument: Spread | Series | Broadcast, offset: str) -> None:
        """Set the variable from memory. `offset` is that of neuron `n`."""

    @abc.abstractmethod
    def store(self, argument: Spread | Series, offset: str) -> None:
        """Write the variable to memory."""

    @abc.abstractmethod
    def open_chunk(self) -> None:
        """Make room for a chunk of each series in `job.reads`, and of each of `kept`."""

    @abc.abstractmethod
    def fetch(self, series: Series | Broadcast, offset: str, exists: str | None) -> None:
        """Load step `i` into the series' chunk, if the condition `exists` holds or is None."""

    @abc.abstractmethod
    def keep(self, name: str, index: str) -> None:
        """Put the variable into its chunk. Indices arrive in order."""

    @abc.abstractmethod
    def recall(self, name: str, index: str) -> None:
        """Set the variable from its chunk."""

    def store_sum(self, result: Spread) -> None:
        """Write a result whose length is 1. By default each neuron writes its own share."""
        self.store(result, "n")

    def set_index(self, name: str, integer: str) -> None:
        """Set a variable to an integer for each neuron. Only a plan with `NOISE` has one."""
        self.emit(self.define(name, integer))

    def _set_indices(self) -> None:
        if NEURON_INDEX not in self.job.plan.inputs:
            return
        neuron, terms = self.each_neuron, []
        for index, axis in enumerate(self.job.numbering):
            named = zip(axis._fields, axis, strict=True)
            repeat, length, stride = (self.size(f"index_{key}{index}", size) for key, size in named)
            terms.append(f"{neuron} {self.quotient} {repeat} % {length} * {stride}")
        self.set_index(NEURON_INDEX, " + ".join(terms) or neuron)
        self.set_index(TIME_INDEX, f"n * 0 + {self._time}")

    @property
    def kept(self) -> tuple[str, ...]:
        """The states that backward holds for every step of a chunk."""
        return self.job.plan.states if self.job.plan.backward else ()

    def write_body(self) -> None:
        """Emit all that goes inside the frame."""
        self.begin()
        self._write_group(self.job.constants, self.job.results)

    def _load_constants(self, constants: Iterable[Number | Spread]) -> None:
        for constant in constants:
            if isinstance(constant, Number):
                self.load_number(constant)
            else:
                self.load(constant, self._place_in_spread(constant))

    def _write_group(self, constants: Iterable[Number | Spread], results: Iterable[Spread]) -> None:
        plan = self.job.plan
        for series in self._series:
            self.emit(self.define(f"{series.name}_at", self._place_in_step(series)))
        self._load_constants(constants)
        self._before_setup()
        self.code(plan.setup)
        if not plan.backward:
            self.code(plan.start)
        self._write_chunks(self._backward_chunk if plan.backward else self._forward_chunk)
        self.code(plan.finish)
        for result in results:
            if result.length == 1:
                self.store_sum(result)
            else:
                self.store(result, "n")

    def _place_in_step(self, series: Series | Broadcast) -> str:
        if isinstance(series, Broadcast):
            return self._place_in_spread(series) if all_axes(series) else "n * 0"
        if self.job.row == self.job.neurons:
            return "n" if series.neuron_stride else "n * 0"
        row = self.size("row", self.job.row)
        start = f"n {self.quotient} {row} * {self.size(f'{series.name}_row', series.row_stride)}"
        return f"{start} + n % {row}" if series.neuron_stride else start

    def _place_in_spread(self, spread: Spread | Broadcast) -> str:
        terms = []
        for index, axis in enumerate(all_axes(spread)):
            term = self._place_on_axis(axis)
            if axis.stride != 1:
                term += f" * {self.size(f'{spread.name}_stride{index}', axis.stride)}"
            terms.append(term)
        return " + ".join(terms) or "0"

    def _place_on_axis(self, axis: Axis) -> str:
        name, place = self._axis_names[axis[:2]], "n"
        if axis.repeat > 1:
            place += f" {self.quotient} {self.size(f'{name}_repeat', axis.repeat)}"
        if axis.repeat * axis.length < self.job.neurons:
            place += f" % {self.size(f'{name}_length', axis.length)}"
        return place

    def offset(self, series: Series | Broadcast, index: str | None = None) -> str:
        """Where neuron `n` is in entry `index` of the series, or else at the chunk's step `i`."""
        stride = self.size(f"{series.name}_step", series.step_stride)
        return f"{series.name}_at + ({index or self._time}) * {stride}"

    @property
    def _time(self) -> str:
        return f"chunk * {self.tiling.unroll} + i" if self.tiling.looped else "i"

    def _exists(self) -> str | None:
        return (
            f"{self._time} < {self.size('steps', self.job.steps)}" if self.tiling.ragged else None
        )

    def _write_chunks(self, write_chunk: Callable[[], None]) -> None:
        if not self.tiling.looped:
            write_chunk()
            return
        steps, unroll = self.size("steps", self.job.steps), self.tiling.unroll
        self.emit(self.define("chunks", f"({steps} + {unroll - 1}) {self.quotient} {unroll}"))
        self._before_chunks()
        reverse = self.job.plan.backward
        with self.under(self.loop("chunk", "chunks", reverse=reverse, unrolled=False)):
            write_chunk()

    def _before_setup(self) -> None:
        """A hook to start loads early, before the plan's `setup`."""

    def _before_chunks(self) -> None:
        """A hook to start loads before the loop over chunks, once `chunks` is defined."""

    @property
    def _chunk_length(self) -> int:
        return self.tiling.unroll

    def start_chunk(self) -> str:
        """Issue all of a chunk's loads, so that they are in flight together. Return its length."""
        length = str(self._chunk_length)
        self.open_chunk()
        if self.job.reads:
            with self.under(self.loop("i", length, reverse=False, unrolled=True)):
                for series in self.job.reads:
                    self.fetch(series, self.offset(series), self._exists())
        return length

    def read(self, series: Series | Broadcast) -> None:
        """Set the variable to its value at step `i`."""
        self.recall(series.name, "i")

    def _move_checkpoints(self) -> None:
        if self.job.checkpoints and self.tiling.looped:
            move = self.load if self.job.plan.backward else self.store
            with self.under(self.branch("chunk > 0")):
                for saved in self.job.checkpoints:
                    move(saved, self.offset(saved, "chunk - 1"))

    def _each_step(self, length: str) -> None:
        job, exists = self.job, self._exists()
        with (
            self.under(self.loop("i", length, reverse=job.plan.backward, unrolled=True)),
            self.under(exists and self.branch(exists)),
        ):
            for state in self.kept:
                self.recall(state, "i")
            for series in job.reads:
                self.read(series)
            self._set_indices()
            self.code(job.plan.step)
            for series in job.writes:
                self.store(series, self.offset(series))

    def _forward_chunk(self) -> None:
        length = self.start_chunk()
        self._move_checkpoints()
        self._each_step(length)

    def _backward_chunk(self) -> None:
        self.code(self.job.plan.start)
        self._move_checkpoints()
        length = self.start_chunk()
        if self.kept:
            self._fill_chunks(length)
        self._each_step(length)

    def _fill_chunks(self, length: str) -> None:
        for state in self.kept:
            self.keep(state, "0")
        self._replay(f"{length} - 1", "i + 1")

    def _replay(self, count: str, index: str) -> None:
        """In a ragged chunk this runs past the last step, and nothing uses the result."""
        replayed = {name for line in self.job.plan.replay for name in line.args}
        with self.under(self.loop("i", count, reverse=False, unrolled=True)):
            for series in self.job.reads:
                if series.name in replayed:
                    self.read(series)
            self._set_indices()
            self.code(self.job.plan.replay)
            for name in self.kept:
                self.keep(name, index)
