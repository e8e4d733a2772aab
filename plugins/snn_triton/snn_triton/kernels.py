# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""The kernels of the tasks. `tasks` chooses their constants, and the core's `Task`s define them."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _block(WIDE: tl.constexpr):
    return tl.program_id(0).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def _widen(value):
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def _narrow(value, dtype: tl.constexpr):
    if _INTERPRETED and dtype == tl.bfloat16:  # It would truncate.
        bits = value.to(tl.uint32, bitcast=True)
        rounded = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return rounded.to(tl.uint16).to(dtype, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def _pack_bytes(
    words, bits, invalid, byte, is_byte, is_word,
    ONE: tl.constexpr, MAGNITUDE: tl.constexpr, CHECKED: tl.constexpr,
):  # fmt: skip
    place = tl.arange(0, 8)[None, :]
    word = tl.load(words + byte[:, None] * 8 + place, is_word, 0)
    share = tl.where(word == ONE, 1 << place, 1 << 8) if CHECKED else 1 << place
    total = tl.sum(tl.where((word & MAGNITUDE) != 0, share, 0), 1)
    tl.store(bits + byte, total.to(tl.uint8), is_byte)
    if CHECKED:
        tl.store(invalid + byte * 0, 1, total >= 1 << 8)


@triton.jit
def pack(
    words, bits, invalid, count,
    ONE: tl.constexpr, MAGNITUDE: tl.constexpr, CHECKED: tl.constexpr,
    BYTES: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Packs spikes. A partial last byte is done apart, since its mask rules out vector loads."""
    byte = _block(WIDE) * BYTES + tl.arange(0, BYTES)
    is_whole = byte < count // 8
    _pack_bytes(words, bits, invalid, byte, is_whole, is_whole[:, None], ONE, MAGNITUDE, CHECKED)
    if _block(WIDE) == 0:
        last, in_last = count // 8 + tl.arange(0, 1), tl.arange(0, 8)[None, :] < count % 8
        _pack_bytes(words, bits, invalid, last, count % 8 > 0, in_last, ONE, MAGNITUDE, CHECKED)


@triton.jit
def _unpack_bytes(bits, words, byte, is_byte, is_word, ONE: tl.constexpr):
    place = tl.arange(0, 8)[None, :]
    kind: tl.constexpr = words.dtype.element_ty
    fired = tl.load(bits + byte, is_byte).to(tl.int32) & (1 << place) != 0
    word = tl.where(fired, tl.full([], ONE, kind), tl.full([], 0, kind))
    tl.store(words + byte * 8 + place, word, is_word)


@triton.jit
def unpack(bits, words, count, ONE: tl.constexpr, BYTES: tl.constexpr, WIDE: tl.constexpr):
    byte = _block(WIDE) * BYTES + tl.arange(0, BYTES)[:, None]
    _unpack_bytes(bits, words, byte, byte < count // 8, byte < count // 8, ONE)
    if _block(WIDE) == 0:
        last, in_last = count // 8 + tl.arange(0, 1)[:, None], tl.arange(0, 8)[None, :] < count % 8
        _unpack_bytes(bits, words, last, count % 8 > 0, in_last, ONE)


@triton.jit
def partial_moments(
    x, partials, rows, columns, inner, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Finds the mean of each `span` rows of a column, and their squared distances from it.

    The mean is relative to the channel's first element. All sums are of distances from a nearby
    element, so a large mean cancels no digits.
    """
    tiles = tl.cdiv(columns, COLUMNS)
    group = _block(WIDE) // tiles
    column = _block(WIDE) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    in_row, end = column < columns, tl.minimum(rows, (group + 1) * span)
    row = group * span + tl.arange(0, ROWS)[:, None]
    pointers = x + row * columns + column[None, :]
    nearby = _widen(tl.load(pointers, (row < end) & in_row[None, :], 0))
    total, squares = tl.zeros_like(nearby), tl.zeros_like(nearby)
    for start in range(0, end - group * span, ROWS * UNROLL):
        for step in tl.static_range(UNROLL):
            ahead = start + step * ROWS
            inside = (row + ahead < end) & in_row[None, :]
            distance = _widen(tl.load(pointers + ahead * columns, inside)) - nearby
            distance = tl.where(inside, distance, 0)
            total += distance
            squares = tl.fma(distance, distance, squares)
    count = ((tl.maximum(end - row, 0) + ROWS - 1) // ROWS).to(total.dtype)
    shift = total / tl.maximum(count, 1)
    first = _widen(tl.load(x + column // inner * inner, in_row))
    own_mean = tl.where(count > 0, nearby - first[None, :] + shift, 0)
    mean = tl.sum(own_mean * count, 0) / (end - group * span).to(total.dtype)
    apart = own_mean - mean[None, :]
    spread = tl.sum(squares - total * shift + count * apart * apart, 0)
    tl.store(partials + 2 * group * columns + column, mean, in_row)
    tl.store(partials + (2 * group + 1) * columns + column, spread, in_row)


@triton.jit
def _partials(partials, at, rows, columns, inner, span, WIDE: tl.constexpr):
    """Where some of this channel's partial moments are, and how many elements each stands for."""
    group = at // inner
    count = tl.maximum(tl.minimum(rows - group * span, span), 0)
    return partials + 2 * group * columns + _block(WIDE) * inner + at % inner, count


@triton.jit
def moments(
    x, partials, mean, invstd, running_mean, running_var, eps, momentum, rows, columns, inner, span,
    UPDATES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    channel, length = _block(WIDE), tl.cdiv(rows, span) * inner
    real: tl.constexpr = mean.dtype.element_ty
    elements = rows * tl.full([], 1, real) * inner
    total, spread = tl.zeros([BLOCK], real), tl.zeros([BLOCK], real)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        pointers, count = _partials(
            partials, tl.minimum(at, length), rows, columns, inner, span, WIDE
        )
        total += tl.load(pointers, at < length, 0) * count.to(real)
    shift = tl.sum(total, 0) / elements
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        pointers, count = _partials(
            partials, tl.minimum(at, length), rows, columns, inner, span, WIDE
        )
        apart = tl.load(pointers, at < length, 0) - shift
        spread += tl.load(pointers + columns, at < length, 0) + count.to(real) * apart * apart
    average = _widen(tl.load(x + channel * inner)) + shift
    variance = tl.maximum(tl.sum(spread, 0) / elements, 0, tl.PropagateNan.ALL)
    tl.store(mean + channel, average)
    padded = variance.to(tl.float64) + tl.full([], eps, tl.float64)
    tl.store(invstd + channel, (1 / tl.sqrt(padded)).to(real))
    if UPDATES:
        share = tl.full([], momentum, real)
        _update(running_mean + channel, average, share)
        _update(running_var + channel, variance * elements / (elements - 1), share)


@triton.jit
def _update(running, new, share):
    mixed = (1 - share) * _widen(tl.load(running)) + share * new
    tl.store(running, _narrow(mixed, running.dtype.element_ty))


@triton.jit
def _locate(vector, depth, height, width, channels, LAST: tl.constexpr, LANES: tl.constexpr):
    """The image, place and channels of each group of `LANES` elements, and a pixel's groups."""
    groups = channels // LANES if LAST else 1
    pixel = vector // groups
    line = pixel // width
    plane = line // height
    image = plane if depth is None else plane // depth
    d = 0 if depth is None else plane - image * depth
    group = vector - pixel * groups
    channel = (group if LAST else image % channels) * LANES + tl.arange(0, LANES)[None, :]
    return image, d, line - plane * height, pixel - line * width, group, groups, channel


@triton.jit
def max_pool(
    x, pooled, taps, pooled_bits, mean, invstd, weight, bias,
    vectors, channels, depth, height, width, pooled_depth, pooled_height, pooled_width,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    PACKED: tl.constexpr, FLAT: tl.constexpr, LAST: tl.constexpr, NORMALIZED: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    vector = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane, inside = tl.arange(0, LANES)[None, :], vector < vectors
    image, d, h, w, group, groups, channel = _locate(
        tl.minimum(vector, vectors - 1),
        None if FLAT else pooled_depth, pooled_height, pooled_width, channels, LAST, LANES,
    )  # fmt: skip
    if NORMALIZED:
        centre, shift = tl.load(mean + channel), tl.load(bias + channel)
        scale = tl.load(invstd + channel) * tl.load(weight + channel)
    for i in tl.static_range(KERNEL[0]):
        plane, tap_d = image, 0
        if not FLAT:
            at_d, tap_d = _tap(d, i, depth, STRIDE[0], PADDING[0], DILATION[0])
            plane = image * depth + at_d
        for j in tl.static_range(KERNEL[1]):
            at_h, tap_h = _tap(h, j, height, STRIDE[1], PADDING[1], DILATION[1])
            for k in tl.static_range(KERNEL[2]):
                at_w, tap_w = _tap(w, k, width, STRIDE[2], PADDING[2], DILATION[2])
                pixel = (plane * height + at_h) * width + at_w
                if PACKED:
                    value = tl.load(x + pixel * groups + group).to(tl.int32)
                else:
                    value = _widen(tl.load(x + (pixel * groups + group) * LANES + lane))
                compared, here = value, (tap_d * KERNEL[1] + tap_h) * KERNEL[2] + tap_w
                if NORMALIZED:
                    compared = _widen(_narrow((value - centre) * scale + shift, x.dtype.element_ty))
                if i + j + k == 0:
                    largest, picked, tap = compared, value, tl.broadcast_to(here, (BLOCK, LANES))
                elif PACKED:  # Each channel's first spike wins.
                    tap = tl.where((value & ~picked) & (1 << lane) != 0, here, tap)
                    picked |= value
                else:  # As in torch, the first of equal values wins, and the last NaN.
                    wins = (compared > largest) | (compared != compared)
                    largest, tap = tl.where(wins, compared, largest), tl.where(wins, here, tap)
                    picked = tl.where(wins, value, picked) if NORMALIZED else largest
    if PACKED:
        tl.store(pooled_bits + vector, picked.to(tl.uint8), inside)
        picked = tl.where(picked & (1 << lane) != 0, 1.0, 0.0)
    tl.store(pooled + vector * LANES + lane, _narrow(picked, pooled.dtype.element_ty), inside)
    tl.store(taps + vector * LANES + lane, tap.to(tl.uint8), inside)


@triton.jit
def _tap(window, tap, size, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr):
    """Returns a tap's place and number. A tap in the padding repeats its neighbour instead."""
    start = window * STRIDE - PADDING
    first, last = (tl.maximum(-start, 0) + DILATION - 1) // DILATION, (size - 1 - start) // DILATION
    nearest = tl.minimum(tl.maximum(first, tap), last)
    return start + nearest * DILATION, nearest


@triton.jit
def _window(
    place, back, pooled,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
):  # fmt: skip
    """Finds the window `back` before the last at `place`, its tap there, and whether it exists."""
    window = (place + PADDING) // STRIDE - back
    distance = place + PADDING - window * STRIDE
    tap = distance // DILATION
    exists = (window >= 0) & (window < pooled) & (tap < KERNEL) & (tap * DILATION == distance)
    return window, tap, exists


@triton.jit
def max_unpool(
    dpooled, taps, dx, x, mean, invstd, weight, dweight, dbias, share,
    vectors, channels, depth, height, width, pooled_depth, pooled_height, pooled_width,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    OVERLAP: tl.constexpr, FLAT: tl.constexpr, LAST: tl.constexpr, NORMALIZED: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Finds a pooling's gradient. Each element reads its own windows, so no writes collide."""
    vector = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane, inside = tl.arange(0, LANES)[None, :], vector < vectors
    if NORMALIZED:
        value = tl.load(x + vector * LANES + lane, inside)
    image, d, h, w, group, groups, channel = _locate(
        vector, None if FLAT else depth, height, width, channels, LAST, LANES
    )
    total = _widen(tl.zeros([BLOCK, LANES], dx.dtype.element_ty))
    for i in tl.static_range(OVERLAP[0] - 1, -1, -1):
        plane, tap_d, in_d = image, 0, inside
        if not FLAT:
            at_d, tap_d, in_d = _window(
                d, i, pooled_depth, KERNEL[0], STRIDE[0], PADDING[0], DILATION[0]
            )
            plane, in_d = image * pooled_depth + at_d, in_d & inside
        for j in tl.static_range(OVERLAP[1] - 1, -1, -1):
            at_h, tap_h, in_h = _window(
                h, j, pooled_height, KERNEL[1], STRIDE[1], PADDING[1], DILATION[1]
            )
            for k in tl.static_range(OVERLAP[2] - 1, -1, -1):
                at_w, tap_w, in_w = _window(
                    w, k, pooled_width, KERNEL[2], STRIDE[2], PADDING[2], DILATION[2]
                )
                exists, tap = in_d & in_h & in_w, (tap_d * KERNEL[1] + tap_h) * KERNEL[2] + tap_w
                pixel = (plane * pooled_height + at_h) * pooled_width + at_w
                at = (pixel * groups + group) * LANES + lane
                is_picked = tl.load(taps + at, exists).to(tl.int32) == tl.where(exists, tap, -1)
                total = tl.where(is_picked, total + _widen(tl.load(dpooled + at, exists)), total)
    if NORMALIZED:
        inverse = tl.load(invstd + channel)
        factor = inverse * tl.load(weight + channel) * tl.full([], -share, total.dtype)
        slope = factor * inverse * tl.load(dweight + channel)
        offset = tl.fma(factor, tl.load(dbias + channel), total)
        total = tl.fma(_widen(value) - tl.load(mean + channel), slope, offset)
    tl.store(dx + vector * LANES + lane, _narrow(total, dx.dtype.element_ty), inside)


@triton.jit
def matmul(
    a, b, c,
    BATCH: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """`A`, `B` and `C` have the strides: one for each axis of `BATCH`, and two for the matrix."""
    AXES: tl.constexpr = len(BATCH)
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    DOWN: tl.constexpr = (M + ROWS - 1) // ROWS
    block = _block(WIDE)
    column = block % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = block // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)[:, None]
    matrix = block // (ACROSS * DOWN)
    for axis in tl.static_range(AXES - 1, -1, -1):
        index = matrix % BATCH[axis]
        matrix //= BATCH[axis]
        a += index * A[axis]
        b += index * B[axis]
        c += index * C[axis]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        depth = start + tl.arange(0, DEPTH).to(block.dtype)
        across, down = depth[None, :], depth[:, None]
        left = tl.load(a + row * A[AXES] + across * A[AXES + 1], (row < M) & (across < K), 0)
        right = tl.load(b + down * B[AXES] + column * B[AXES + 1], (down < K) & (column < N), 0)
        if _INTERPRETED:  # It cannot multiply bfloat16.
            left, right = _widen(left), _widen(right)
        total = tl.dot(left, right, total)
    place = c + row * C[AXES] + column * C[AXES + 1]
    tl.store(place, _narrow(total, c.dtype.element_ty), (row < M) & (column < N))
