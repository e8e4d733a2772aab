"""Counts the values other than 0 at each place of a tensor's last axes, in one pass over it."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import DTYPES, Request
from snncore.backends.layout import geometry, memory_order
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference, first_accepting
from snncore.program import counting, text
from snncore.program.fields import Operands
from snncore.program.program import Program
from snncore.runtime.call import Values
from snncore.runtime.call_cache import PLAIN_TYPES, CallCache
from snncore.runtime.launch_spec import Variant
from snncore.runtime.passes import forward_pass

# The kernel takes rows as time steps. With fewer than four, its results would outweigh its input.
_STEPS = range(32, 3, -1)
_MIN_ELEMENTS = 1 << 18  # Below this, torch's five passes take less than building a kernel.
_EXACT = 1 << 24  # float32 counts up to here.


class Columns(NamedTuple):
    # For each place, the number of values that are not 0. Any earlier axes are still to be summed.
    active: Tensor
    graded: Tensor  # A vector with an element above 0 if a value is not -1, 0 or 1.


class _Rows(NamedTuple):
    """A dense tensor as a matrix, whose rows are those outer axes in memory that are summed."""

    order: tuple[int, ...]
    outer: int  # The number of those axes.
    inner: tuple[int, ...]  # The other sizes, in the order of memory.

    @staticmethod
    def of(x: Tensor, kept: int) -> "_Rows | None":
        order = memory_order(x.stride())
        if not (x.numel() and x.permute(order).is_contiguous()):
            return None
        is_summed = [axis < x.dim() - kept or x.shape[axis] == 1 for axis in order]
        outer = [*is_summed, False].index(False)
        return _Rows(order, outer, tuple(x.shape[axis] for axis in order[outer:]))

    def by_place(self, partial: Tensor) -> Tensor:
        """Views any number of rows of partial sums with the kept axes last."""
        rows = partial.view(-1, *[1] * self.outer, *self.inner)
        return rows.permute(0, *(1 + self.order.index(axis) for axis in range(len(self.order))))


def count_columns(x: Tensor, kept: int) -> Columns:
    """Counts the values other than 0 at each place. The last `kept` axes make up a place."""
    dtype, rows = _exact_dtype(x, kept), _Rows.of(x, kept)
    if rows and (partial := _in_a_kernel(x, rows)):
        counts, graded = rows.by_place(partial[0]), partial[1].amax()
    else:
        counts, graded = (x != 0)[None], _is_graded(x).any()
    return Columns(counts.sum([*range(1 + x.dim() - kept)], dtype=dtype), graded[None].float())


def count_each_step(series: Tensor) -> Columns:
    """Counts each step of `[T, batch, size]` alone, so the results keep the time axis."""
    graded = _is_graded(series).flatten(1).any(1)
    return Columns((series != 0).sum(1, dtype=torch.float32), graded.float())


def count_from_spikes(x: Tensor, kept: int, spikes: Tensor, per_neuron: Tensor) -> Columns:
    """Counts `x` with no pass over it if it is a view of `spikes`, whose sums are `per_neuron`."""
    rows, own = _Rows.of(x, kept), _Rows.of(spikes, per_neuron.dim())
    is_view = x.data_ptr() == spikes.data_ptr() and x.numel() == spikes.numel()
    if not (is_view and rows and own) or math.prod(own.inner) != per_neuron.numel():
        return count_columns(x, kept)
    if per_neuron.numel() % math.prod(rows.inner):
        return count_columns(x, kept)
    in_memory = per_neuron.permute(memory_order(spikes.stride()[spikes.dim() - per_neuron.dim() :]))
    return Columns(rows.by_place(in_memory.contiguous()), per_neuron.new_empty(0))


def _is_graded(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.dtype == torch.bool else x != x.sign()


def _exact_dtype(x: Tensor, kept: int) -> torch.dtype:
    return torch.float32 if math.prod(x.shape[: x.dim() - kept]) <= _EXACT else torch.float64


def _in_a_kernel(x: Tensor, rows: _Rows) -> tuple[Tensor, Tensor] | None:
    count = x.numel() // math.prod(rows.inner)
    steps = next((steps for steps in _STEPS if count % steps == 0), None)
    is_watched = _torch.is_transformed() or _torch.dispatch_mode_count() > 0
    is_plain = type(x) in PLAIN_TYPES and x.dtype in DTYPES and not (x.is_meta or is_watched)
    if not (steps and is_plain) or x.numel() < _MIN_ELEMENTS:
        return None
    program, preference = _program(), Preference.current()
    backend = first_accepting(preference, Request(x.device, x.dtype, program.operations))
    if backend is None or type(backend) is ReferenceBackend:
        return None
    series = x.permute(rows.order).view(steps, -1)
    cache, key = CallCache.of(program, preference), (x.device, geometry(series))
    if (launch := cache.get(key)) is None:
        operands: Values = Operands([series], None, [0.0, 0.0], [])
        variant = Variant(program, preference, x.dtype)
        launch = cache.add(key, forward_pass(variant, operands, program.step.final_states))
    active, graded = launch([series], (0.0, 0.0))
    return active, graded


@functools.cache
def _program() -> Program:
    return Program.load(text.dump(counting.tally()))
