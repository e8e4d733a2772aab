# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""The kernels of a `Staging`. `staging` chooses their constants."""

import triton
import triton.language as tl

from snn_triton.kernels import _block, _narrow, _widen


@triton.jit
def _values(source, step, row, column, steps, rows, size, step_stride, row_stride, stride):
    """0 outside the source."""
    inside = (step >= 0) & (step < steps) & (row < rows) & (column < size)
    return _widen(
        tl.load(source + step * step_stride + row * row_stride + column * stride, inside, 0)
    )


@triton.jit
def largest(
    source, partials, size, step_stride, row_stride, width, steps, rows, stride,
    IS_DENSE: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Each block stores the largest finite magnitude in its share."""
    found, blocks = tl.zeros([BLOCK], tl.float32), tl.num_programs(0)
    for turn in range(tl.cdiv(tl.cdiv(steps * rows * width, BLOCK), blocks)):
        place = (turn * blocks + _block(WIDE)) * BLOCK + tl.arange(0, BLOCK)
        line, column, apart = place // width, place % width, 1 if IS_DENSE else stride
        step, row = line // rows, line % rows
        value = _values(
            source, step, row, column, steps, rows, size, step_stride, row_stride, apart
        )
        found = tl.maximum(found, tl.where(tl.abs(value) < float("inf"), tl.abs(value), 0.0))
    tl.store(partials + tl.program_id(0), tl.max(found, 0))


@triton.jit
def stage(
    source, partials, unit, first, second, size, step_stride, row_stride, width, steps, rows,
    stride, length, height, before, IS_DENSE: tl.constexpr, IS_REVERSED: tl.constexpr,
    ROWS_FIRST: tl.constexpr, PARTIALS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """A copy is `[length, height, width]`. With no `PARTIALS`, the values are not scaled."""
    place = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)
    line, column, apart = place // width, place % width, 1 if IS_DENSE else stride
    time, row = line // height, line % height
    step = steps - 1 - (time - before) if IS_REVERSED else time - before
    value = _values(source, step, row, column, steps, rows, size, step_stride, row_stride, apart)
    if PARTIALS:
        bits = tl.max(tl.load(partials + tl.arange(0, PARTIALS)), 0).to(tl.int32, bitcast=True)
        exponent = tl.maximum((bits >> 23) - 14, 1)
        value *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        tl.store(unit, (exponent << 23).to(tl.float32, bitcast=True), tl.program_id(0) == 0)
    value = _narrow(value, first.dtype.element_ty)
    for index in tl.static_range(len(ROWS_FIRST)):
        to = (row * length + time) * width + column if ROWS_FIRST[index] else place
        tl.store((second if index else first) + to, value, time < length)
