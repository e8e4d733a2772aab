"""Shares a `Staging` out among GPU threads."""

import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from snn_triton import staging_kernels
from snn_triton.products import _multiple
from snn_triton.tasks import Launch, _launch, _pointers
from snncore.plugin import Staging

_BLOCK = 2048
_MOST_PARTIALS = 1024
_Run = Callable[..., object]


def build(task: Staging, prepare: Callable[[Launch], _Run]) -> _Run:
    (steps, rows, size), (length, height, width) = task.shape, task.padded
    step_stride, row_stride, stride = task.source.strides
    elements = math.prod(task.padded)
    reach = elements + sum(map(operator.mul, task.padded, task.source.strides))
    source = _pointers(task.dtype) if task.source.is_aligned else _pointers(task.dtype, alignment=1)
    sizes = (size, step_stride, row_stride, width, steps, rows, stride)
    multiples = [*map(_multiple, sizes[:4])]
    constants = {"IS_DENSE": stride == 1, "BLOCK": _BLOCK}
    # A power of two, and one of few, so that most sizes share a kernel.
    partials = min(_MOST_PARTIALS, max(next_power_of_2(cdiv(elements, 4 * _BLOCK)), 64))
    stage = prepare(
        _launch(
            staging_kernels.stage,
            cdiv(elements, _BLOCK),
            reach,
            [*source, *_pointers(torch.float32, torch.float32, task.target, task.target)],
            (*sizes, length, height, task.before),
            {
                **constants,
                "IS_REVERSED": task.is_reversed,
                "ROWS_FIRST": task.rows_first,
                "PARTIALS": partials * task.is_scaled,
            },
            multiples=multiples,
        )
    )
    if not task.is_scaled:
        return lambda source, unit, *copies: stage(source, unit, unit, copies[0], copies[-1])
    given = (partials, reach, [*source, *_pointers(torch.float32)], sizes, constants)
    largest = prepare(_launch(staging_kernels.largest, *given, multiples=multiples))

    def run(source: Tensor, unit: Tensor, *copies: Tensor) -> None:
        largest(source, found := unit.new_empty(partials))
        stage(source, found, unit, copies[0], copies[-1])

    return run
