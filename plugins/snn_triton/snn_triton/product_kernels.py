# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""The kernels of a `SpikeProduct`. `products` chooses their constants.

A float32 is exactly the sum of three bfloat16 numbers, its planes, which tensor cores can multiply.
"""

import triton
import triton.language as tl

from snn_triton.kernels import _INTERPRETED, _block

_LEAST = tl.constexpr(-3e38)


@triton.jit
def _leading(value):
    """The first 8 bits of each number. Rounding could turn the largest ones into infinity."""
    return (value.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _planes(value):
    high = _leading(value)
    middle = _leading(value - high)
    return high, middle, value - high - middle


@triton.jit
def _factor(plane):
    return plane.to(tl.float32 if _INTERPRETED else tl.bfloat16)  # It has no bfloat16 arithmetic.


@triton.jit
def split(x, planes, count, EXACT: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    place = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)
    high, middle, low = _planes(tl.load(x + place, place < count))
    tl.store(planes + place, high, place < count)
    if not EXACT:
        tl.store(planes + count + place, middle, place < count)
        tl.store(planes + 2 * count + place, low, place < count)


@triton.jit
def _load(pointers, inside, plane_size, EXACT: tl.constexpr):
    """The planes of a tile. Memory has the float32 numbers, or what `split` has made of them."""
    high = tl.load(pointers, inside, 0)
    middle, low = high, high
    if not EXACT:
        if high.dtype == tl.float32:
            high, middle, low = _planes(high)
        else:
            middle = tl.load(pointers + plane_size, inside, 0)
            low = tl.load(pointers + 2 * plane_size, inside, 0)
    return _factor(high), _factor(middle), _factor(low)


@triton.jit
def _place(row, column, stride, BY_ROWS: tl.constexpr):
    return row * stride + column if BY_ROWS else row + column * stride


@triton.jit
def product(
    a, b, c, bias, rows, columns, depth, span, a_stride, b_stride, c_stride, plane_size,
    a0, a1, a2, b0, b1, b2, c0, c1, c2, size1, size2, matrices, part_size,
    A_EXACT: tl.constexpr, B_EXACT: tl.constexpr, BIAS_AXIS: tl.constexpr,
    A_BY_ROWS: tl.constexpr, B_BY_ROWS: tl.constexpr, C_BY_ROWS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    WIDE: tl.constexpr,
):  # fmt: skip
    """Writes a partial product for each `span` of the depth. There are three batch axes.

    Tensor cores truncate each sum, so the error of a long one would grow with its length. Here
    they sum only one tile, the small terms first, and the tiles are added with proper rounding.
    """
    block, across, down = _block(WIDE), tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)
    column = block % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = block // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    matrix, part = block // (across * down) % matrices, block // (across * down * matrices)
    i, j, k = matrix // (size1 * size2), matrix // size2 % size1, matrix % size2
    a += i * a0 + j * a1 + k * a2
    b += i * b0 + j * b1 + k * b2
    c += i * c0 + j * c1 + k * c2 + part * part_size
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Where the loop could be empty, ptxas would wait for each of the tensor cores' instructions.
    steps = tl.maximum(tl.cdiv(tl.minimum(span, depth - part * span), DEPTH), 1)
    for step in tl.range(steps, num_stages=STAGES):
        inner = part * span + step * DEPTH + tl.arange(0, DEPTH)
        left = a + _place(row, inner[None, :], a_stride, A_BY_ROWS)
        right = b + _place(inner[:, None], column, b_stride, B_BY_ROWS)
        in_a, in_b = (row < rows) & (inner < depth)[None, :], (inner < depth)[:, None]
        a_high, a_middle, a_low = _load(left, in_a, plane_size, A_EXACT)
        b_high, b_middle, b_low = _load(right, in_b & (column < columns), plane_size, B_EXACT)
        small = tl.zeros_like(total)
        if not A_EXACT and not B_EXACT:
            small = tl.dot(a_middle, b_middle, small)
        if not A_EXACT:
            small = tl.dot(a_low, b_high, tl.dot(a_middle, b_high, small))
        if not B_EXACT:
            small = tl.dot(a_high, b_low, tl.dot(a_high, b_middle, small))
        if not A_EXACT or not B_EXACT:
            # An infinity makes these NaN. The last product then decides between the two.
            small = tl.where(small > _LEAST, small, _LEAST)
        total += tl.dot(a_high, b_high, small)
    if BIAS_AXIS == 0:
        total += tl.load(bias + row, (row < rows) & (part == 0), 0)
    if BIAS_AXIS == 1:
        total += tl.load(bias + column, (column < columns) & (part == 0), 0)
    tl.store(c + _place(row, column, c_stride, C_BY_ROWS), total, (row < rows) & (column < columns))
