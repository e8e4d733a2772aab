"""A kernel's loops on a GPU, where the next chunk can be loaded while this one is computed."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from snncore.backends.contract import Argument, Broadcast, Job, Series
from snncore.codegen.kept_values import keeping_later_values
from snncore.codegen.tiling import Tiling, should_prefetch
from snncore.codegen.writer import KernelWriter
from snncore.program.plan import CHUNK, Statement

_AHEAD = "_ahead"
_Read = TypeVar("_Read", bound=Series | Broadcast)


def _ahead(series: _Read) -> _Read:
    """The same tensor, read into variables of its own."""
    return cast("_Read", series._replace(name=series.name + _AHEAD))


class GpuWriter(KernelWriter):
    """A `KernelWriter` that starts loads early, and loads the next chunk during this one.

    Example:
        >>> sorted(snncore.plugin.GpuWriter.__abstractmethods__)  # what a subclass defines
        ['begin', 'code', 'copy_buffer', 'fetch', 'frame', 'keep', 'load', 'load_number', ...]
    """

    barrier = ""  # A statement that the compiler moves no load past, if the language has one.
    # Whether `kept` may name values that `replay` computes, in the place of the states.
    keeps_later_values = False

    def __init__(self, job: Job, tiling: Tiling) -> None:
        super().__init__(job, tiling)
        # The steps after the last whole chunk, if they have code of their own.
        self._tail = job.steps % tiling.unroll if tiling.looped and not tiling.ragged else 0
        self.is_in_tail = False  # Whether that code is being written.
        self.prefetches = should_prefetch(job, tiling) and not self._tail
        self._later: tuple[str, ...] | None = None
        if self.keeps_later_values and self.kept:
            plan, self._later = keeping_later_values(job.plan, [read.name for read in job.reads])
            self.job = dataclasses.replace(job, plan=plan)

    @property
    def kept(self) -> tuple[str, ...]:
        return super().kept if self._later is None else self._later

    def _fill_chunks(self, length: str) -> None:
        if self._later is None:
            super()._fill_chunks(length)
        else:
            self._replay(length, "i")

    @abc.abstractmethod
    def open_buffer(self, name: str, dtype: torch.dtype) -> None:
        """Make room for a chunk of this variable, for `fetch` or `keep` to fill."""

    @abc.abstractmethod
    def copy_buffer(self, target: str, source: str) -> None:
        """Fill one variable's open chunk from another's."""

    def each_slot(self) -> contextlib.AbstractContextManager[None]:
        """Emit under an unrolled loop of `i` over a whole chunk."""
        return self.under(self.loop("i", str(self.tiling.unroll), reverse=False, unrolled=True))

    def empty_buffer(self, name: str) -> None:
        """Prepare a full chunk to be filled again."""

    @property
    def saved_ahead(self) -> list[Series]:
        """The checkpoints that are loaded a chunk early."""
        is_early = self.prefetches and self.job.plan.backward
        return [_ahead(saved) for saved in self.job.checkpoints if is_early]

    @staticmethod
    def parameter(argument: Argument) -> str:
        """The kernel's name for an argument. A chunk that is loaded ahead uses the same name."""
        return KernelWriter.parameter(argument).replace(_AHEAD, "")

    def open_chunk(self) -> None:
        for series in self.job.reads:
            self.open_buffer(series.name, series.dtype)
        for state in self.kept:
            self.open_buffer(state, self.job.dtype)

    @property
    def _chunk_length(self) -> int:
        return self._tail if self.is_in_tail else self.tiling.unroll

    def _write_chunks(self, write_chunk: Callable[[], None]) -> None:
        if not self._tail:
            super()._write_chunks(write_chunk)
            return
        is_backward = self.job.plan.backward
        count = self.job.steps // self.tiling.unroll
        whole = "1" if count == 1 else self.size("whole_chunks", count)  # One needs no loop.
        for self.is_in_tail in (is_backward, not is_backward):
            loop = self.loop("chunk", whole, reverse=is_backward, unrolled=False)
            # The branch is always taken. It gives the tail's variables a scope.
            with self.under(self.branch(f"{whole} > 0") if self.is_in_tail else loop):
                self.emit(*[self.define("chunk", whole)] * self.is_in_tail)
                write_chunk()

    def _before_setup(self) -> None:
        # The compiler will not move a load above the branches of setup's divisions.
        if not self.tiling.looped:
            super().start_chunk()
        # In a long chunk, ptxas would delay some loads to save registers, and then wait for each.
        if self.tiling.unroll > CHUNK and self.barrier:
            self.emit(self.barrier)

    def _before_chunks(self) -> None:
        if self.prefetches:
            for series in map(_ahead, self.job.reads):
                self.open_buffer(series.name, series.dtype)
            if self.job.plan.backward:
                self._load_checkpoints_ahead("chunks - 2")
                self._fetch_ahead("(chunks - 1)", "{} < steps" if self.tiling.ragged else None)
            else:
                self._fetch_ahead("0", None)

    def start_chunk(self) -> str:
        if not self.tiling.looped:
            return str(self.tiling.unroll)
        if not self.prefetches:
            return super().start_chunk()
        self.open_chunk()
        for series in self.job.reads:
            self.copy_buffer(series.name, _ahead(series).name)
            self.empty_buffer(_ahead(series).name)
        if self.job.plan.backward:
            self._fetch_ahead("(chunk - 1)", "chunk > 0")
        else:
            self._fetch_ahead("(chunk + 1)", "{} < steps")
        return str(self.tiling.unroll)

    def _move_checkpoints(self) -> None:
        if not self.saved_ahead:
            super()._move_checkpoints()
            return
        pairs = zip(self.job.checkpoints, self.saved_ahead, strict=True)
        with self.under(self.branch("chunk > 0")):
            self.code(tuple(Statement(saved.name, "copy", (early.name,)) for saved, early in pairs))
        with self.under(self.branch("chunk > 1")):
            self._load_checkpoints_ahead("chunk - 2")

    def _load_checkpoints_ahead(self, index: str) -> None:
        for saved in self.job.checkpoints:
            self.load(_ahead(saved), self.offset(saved, index))

    def _fetch_ahead(self, chunk: str, exists: str | None) -> None:
        """Load a chunk early, where the condition `exists` holds. Its `{}` is the time step."""
        time = f"{chunk} * {self.tiling.unroll} + i"
        with self.each_slot():
            for series in self.job.reads:
                self.fetch(
                    _ahead(series), self.offset(series, time), exists and exists.format(time)
                )
