# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""The kernels of the tasks. `tasks` chooses their constants, and the core's `Task`s define them."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# In one piece, or the compiler makes a window's comparisons first, and runs out of predicates.
_BETTER = tl.constexpr("""{
.reg .pred wins; setp.nan.f32 wins, $3, $3; setp.gt.or.f32 wins, $3, $4, wins;
selp.b32 $0, $3, $4, wins; selp.b32 $1, $5, $6, wins; selp.b32 $2, $7, $8, wins;
}""")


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
def _tile(rows, columns, span, COLUMNS: tl.constexpr, WIDE: tl.constexpr):
    """This block's step, its columns, and its first row and the one past its last.

    Each step has `rows` rows, of which a block takes `span`.
    """
    tiles, groups = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, span)
    group = _block(WIDE) // tiles
    step = group // groups
    column = _block(WIDE) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    begin = step * rows + (group - step * groups) * span
    return step, column, begin, tl.minimum((step + 1) * rows, begin + span)


@triton.jit
def _joined(values, COLUMNS: tl.constexpr, JOIN: tl.constexpr):
    """Puts each `JOIN` neighbouring columns in a row. They belong to one channel."""
    return tl.reshape(values, [COLUMNS // JOIN, JOIN])


@triton.jit
def _store_partials(
    partials, first, second, columns, COLUMNS: tl.constexpr, JOIN: tl.constexpr, WIDE: tl.constexpr
):
    tiles, width = tl.cdiv(columns, COLUMNS), columns // JOIN if JOIN > 1 else columns
    group = _block(WIDE) // tiles
    place = _block(WIDE) % tiles * (COLUMNS // JOIN) + tl.arange(0, COLUMNS // JOIN)
    tl.store(partials + 2 * group * width + place, first, place < width)
    tl.store(partials + (2 * group + 1) * width + place, second, place < width)


@triton.jit
def partial_moments(
    x, partials, rows, columns, inner, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr, JOIN: tl.constexpr,
    WIDE: tl.constexpr,
):  # fmt: skip
    """Finds the mean of each `span` rows of `JOIN` columns, and their squared distances from it.

    The mean is relative to the channel's first element. All sums are of distances from a nearby
    element, so a large mean cancels no digits.
    """
    step, column, begin, end = _tile(rows, columns, span, COLUMNS, WIDE)
    in_row, row = column < columns, begin + tl.arange(0, ROWS)[:, None]
    pointers = x + row * columns + column[None, :]
    nearby = _widen(tl.load(pointers, (row < end) & in_row[None, :], 0))
    total, squares = tl.zeros_like(nearby), tl.zeros_like(nearby)
    for start in range(0, end - begin, ROWS * UNROLL):
        for index in tl.static_range(UNROLL):
            ahead = start + index * ROWS
            inside = (row + ahead < end) & in_row[None, :]
            distance = _widen(tl.load(pointers + ahead * columns, inside)) - nearby
            distance = tl.where(inside, distance, 0)
            total += distance
            squares = tl.fma(distance, distance, squares)
    count = ((tl.maximum(end - row, 0) + ROWS - 1) // ROWS).to(total.dtype)
    shift = total / tl.maximum(count, 1)
    first = _widen(tl.load(x + step * rows * columns + column // inner * inner, in_row))
    own_mean = tl.where(count > 0, nearby - first[None, :] + shift, 0)
    height = (end - begin).to(total.dtype)
    mean = tl.sum(own_mean * count, 0) / height
    apart = own_mean - mean[None, :]
    spread = tl.sum(squares - total * shift + count * apart * apart, 0)
    if JOIN > 1:
        means = _joined(mean, COLUMNS, JOIN)
        mean = tl.sum(means, 1) / JOIN
        between = means - mean[:, None]
        spread = tl.sum(_joined(spread, COLUMNS, JOIN) + height * between * between, 1)
    _store_partials(partials, mean, spread, columns, COLUMNS, JOIN, WIDE)


@triton.jit
def _entries(columns, inner, steps, ENTRIES: tl.constexpr, WIDE: tl.constexpr):
    """This block's places in a `[steps, channels]`, their steps and channels, and which exist."""
    channels = columns // inner
    wanted = _block(WIDE) * ENTRIES + tl.arange(0, ENTRIES)[:, None]
    entry = tl.minimum(wanted, steps * channels - 1)
    return entry, entry // channels, entry % channels, wanted == entry


@triton.jit
def _partials(
    partials, start, step, channel, rows, columns, inner, span,
    JOIN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Loads some of each entry's partial results, and says how many elements each stands for."""
    groups, width, own = tl.cdiv(rows, span), columns // JOIN, inner // JOIN
    at = tl.minimum(start + tl.arange(0, BLOCK)[None, :], groups * own)
    group = at // own
    count = tl.maximum(tl.minimum(rows - group * span, span), 0) * JOIN
    pointers = partials + 2 * (step * groups + group) * width + channel * own + at % own
    first, second = tl.load(pointers, count > 0, 0), tl.load(pointers + width, count > 0, 0)
    return first, second, count.to(first.dtype)


@triton.jit
def moments(
    x, partials, mean, invstd, running_mean, running_var, eps, momentum,
    rows, columns, inner, span, steps,
    UPDATES: tl.constexpr, KEEPS: tl.constexpr,
    JOIN: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Merges the partial moments. With `KEEPS`, `running_var` gets just the unbiased variance."""
    entry, step, channel, exists = _entries(columns, inner, steps, ENTRIES, WIDE)
    length = tl.cdiv(rows, span) * (inner // JOIN)
    real: tl.constexpr = mean.dtype.element_ty
    elements = rows * tl.full([], 1, real) * inner
    total, spread = tl.zeros([ENTRIES, BLOCK], real), tl.zeros([ENTRIES, BLOCK], real)
    for start in range(0, length, BLOCK):
        means, spreads, count = _partials(
            partials, start, step, channel, rows, columns, inner, span, JOIN, BLOCK
        )
        total += means * count
    shift = tl.sum(total, 1)[:, None] / elements
    for start in range(0, length, BLOCK):
        means, spreads, count = _partials(
            partials, start, step, channel, rows, columns, inner, span, JOIN, BLOCK
        )
        apart = means - shift
        spread += spreads + count * apart * apart
    average = _widen(tl.load(x + step * rows * columns + channel * inner)) + shift
    variance = tl.maximum(tl.sum(spread, 1)[:, None] / elements, 0, tl.PropagateNan.ALL)
    tl.store(mean + entry, average, exists)
    padded = variance.to(tl.float64) + tl.full([], eps, tl.float64)
    tl.store(invstd + entry, (1 / tl.sqrt(padded)).to(real), exists)
    unbiased = variance * elements / (elements - 1)
    if KEEPS:
        tl.store(running_var + entry, unbiased, exists)
    if UPDATES:
        share = tl.full([], momentum, real)
        _update(running_mean + entry, 1 - share, share * average, exists)
        _update(running_var + entry, 1 - share, share * unbiased, exists)


@triton.jit
def _update(running, kept, added, exists):
    mixed = kept * _widen(tl.load(running, exists)) + added
    tl.store(running, _narrow(mixed, running.dtype.element_ty), exists)


@triton.jit
def update_in_turn(
    mean, variance, running_mean, running_var, momentum, channels, steps,
    BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    channel = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)
    real: tl.constexpr = mean.dtype.element_ty
    exists, share = channel < channels, tl.full([], momentum, real)
    kept = tl.full([BLOCK], 1, real)
    means, variances = tl.zeros([BLOCK], real), tl.zeros([BLOCK], real)
    for step in range(0, steps, 1):
        entry = step * channels + channel
        kept *= 1 - share
        means = (1 - share) * means + share * tl.load(mean + entry, exists)
        variances = (1 - share) * variances + share * tl.load(variance + entry, exists)
    _update(running_mean + channel, kept, means, exists)
    _update(running_var + channel, kept, variances, exists)


@triton.jit
def _per_column(vector, step, column, columns, inner):
    """A step's row of `[steps, channels]`, with each channel's value in each of its columns."""
    entry = step * (columns // inner) + column // inner
    return tl.load(vector + entry, column < columns, 0)[None, :]


@triton.jit
def partial_sums(
    x, dy, mean, invstd, weight, dx, partials, rows, columns, inner, span,
    SCALES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr, JOIN: tl.constexpr,
    WIDE: tl.constexpr,
):  # fmt: skip
    """Sums `dy` and `dy * (x - mean)`. With `SCALES`, it also writes `dx` for fixed statistics."""
    step, column, begin, end = _tile(rows, columns, span, COLUMNS, WIDE)
    in_row, row = column < columns, begin + tl.arange(0, ROWS)[:, None]
    places, centre = (
        row * columns + column[None, :],
        _per_column(mean, step, column, columns, inner),
    )
    if SCALES:
        scale = _per_column(invstd, step, column, columns, inner)
        scale *= _per_column(weight, step, column, columns, inner)
    total, moment = tl.zeros([ROWS, COLUMNS], centre.dtype), tl.zeros([ROWS, COLUMNS], centre.dtype)
    for start in range(0, end - begin, ROWS * UNROLL):
        for index in tl.static_range(UNROLL):
            ahead = start + index * ROWS
            at, inside = places + ahead * columns, (row + ahead < end) & in_row[None, :]
            gradient, value = (
                _widen(tl.load(dy + at, inside, 0)),
                _widen(tl.load(x + at, inside, 0)),
            )
            total += gradient
            moment = tl.fma(gradient, value - centre, moment)
            if SCALES:
                tl.store(dx + at, _narrow(gradient * scale, dx.dtype.element_ty), inside)
    first, second = tl.sum(total, 0), tl.sum(moment, 0)
    if JOIN > 1:
        first = tl.sum(_joined(first, COLUMNS, JOIN), 1)
        second = tl.sum(_joined(second, COLUMNS, JOIN), 1)
    _store_partials(partials, first, second, columns, COLUMNS, JOIN, WIDE)


@triton.jit
def sums(
    partials, invstd, dweight, dbias, rows, columns, inner, span, steps,
    JOIN: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    entry, step, channel, exists = _entries(columns, inner, steps, ENTRIES, WIDE)
    real: tl.constexpr = dbias.dtype.element_ty
    total, moment = tl.zeros([ENTRIES, BLOCK], real), tl.zeros([ENTRIES, BLOCK], real)
    for start in range(0, tl.cdiv(rows, span) * (inner // JOIN), BLOCK):
        first, second, _ = _partials(
            partials, start, step, channel, rows, columns, inner, span, JOIN, BLOCK
        )
        total += first
        moment += second
    tl.store(dbias + entry, tl.sum(total, 1)[:, None], exists)
    tl.store(dweight + entry, tl.sum(moment, 1)[:, None] * tl.load(invstd + entry), exists)


@triton.jit
def column_sums(
    terms, totals, columns, pitch, rows,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(columns, COLUMNS)
    matrix, column = _block(WIDE) // tiles, _block(WIDE) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], totals.dtype.element_ty)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at = matrix * pitch + row * columns + column[None, :]
        total += tl.load(terms + at, (row < rows) & (column < columns)[None, :], 0)
    tl.store(totals + matrix * columns + column, tl.sum(total, 0), column < columns)


@triton.jit
def normalize(
    x, result, dy, mean, invstd, weight, bias, dweight, rows, columns, inner, span,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Writes BatchNorm's output. If `BACKWARD`, it writes `dx`, and gets `dbias` as `bias`."""
    step, column, begin, end = _tile(rows, columns, span, COLUMNS, WIDE)
    centre = _per_column(mean, step, column, columns, inner)
    inverse = _per_column(invstd, step, column, columns, inner)
    scale = inverse * _per_column(weight, step, column, columns, inner)
    slope, offset = scale, _per_column(bias, step, column, columns, inner)
    if BACKWARD:
        factor = scale / (rows * tl.full([], -1, scale.dtype) * inner)
        slope = factor * inverse * _per_column(dweight, step, column, columns, inner)
        offset *= factor
    for start in range(0, end - begin, ROWS):
        row = begin + start + tl.arange(0, ROWS)[:, None]
        at, inside = row * columns + column[None, :], (row < end) & (column < columns)[None, :]
        value = (_widen(tl.load(x + at, inside)) - centre) * slope + offset
        if BACKWARD:
            value += _widen(tl.load(dy + at, inside)) * scale
        tl.store(result + at, _narrow(value, result.dtype.element_ty), inside)


@triton.jit
def _locate(vector, step, depth, height, width, channels, LAST: tl.constexpr, LANES: tl.constexpr):
    """The image, place and channels of each group of `LANES` elements, and a pixel's groups.

    The channels are counted on through the steps, as in a `[steps, channels]`.
    """
    groups = channels // LANES if LAST else 1
    pixel = vector // groups
    line = pixel // width
    plane = line // height
    image = plane if depth is None else plane // depth
    d = 0 if depth is None else plane - image * depth
    group = vector - pixel * groups
    first = step * groups + group if LAST else step * channels + image % channels
    channel = first * LANES + tl.arange(0, LANES)[None, :]
    return image, d, line - plane * height, pixel - line * width, group, groups, channel


@triton.jit
def max_pool(
    x, pooled, taps, pooled_bits, mean, invstd, weight, bias,
    vectors, channels, depth, height, width, pooled_depth, pooled_height, pooled_width, per_step,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    PACKED: tl.constexpr, FINDS_TAPS: tl.constexpr,
    FLAT: tl.constexpr, LAST: tl.constexpr, NORMALIZED: tl.constexpr,
    STEPPED: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    vector = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane, inside = tl.arange(0, LANES)[None, :], vector < vectors
    nearest = tl.minimum(vector, vectors - 1)
    image, d, h, w, group, groups, channel = _locate(
        nearest, nearest // per_step if STEPPED else 0,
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
                if NORMALIZED and FINDS_TAPS:
                    compared = _as_stored((value - centre) * scale + shift, x.dtype.element_ty)
                if i + j + k == 0:
                    largest, picked, tap = compared, value, tl.broadcast_to(here, (BLOCK, LANES))
                elif PACKED:  # Each channel's first spike wins.
                    tap = tl.where((value & ~picked) & (1 << lane) != 0, here, tap)
                    picked |= value
                elif FINDS_TAPS:
                    largest, picked, tap = _better(compared, largest, value, picked, here, tap)
                else:
                    largest = tl.maximum(largest, value, tl.PropagateNan.ALL)
                    picked = tl.minimum(picked, value) if NORMALIZED else largest
    if NORMALIZED and not FINDS_TAPS:  # BatchNorm is monotonic, so one of the two extremes wins.
        low = (picked - centre) * scale + shift
        wins = (low > (largest - centre) * scale + shift) | (low != low)
        picked = tl.where(wins, picked, largest)
    if PACKED:
        tl.store(pooled_bits + vector, picked.to(tl.uint8), inside)
        picked = tl.where(picked & (1 << lane) != 0, 1.0, 0.0)
    tl.store(pooled + vector * LANES + lane, _narrow(picked, pooled.dtype.element_ty), inside)
    if FINDS_TAPS:
        tl.store(taps + vector * LANES + lane, tap.to(tl.uint8), inside)


@triton.jit
def _as_stored(value, dtype: tl.constexpr):
    return _widen(_narrow(value, dtype))


@triton.jit
def _better(new, best, new_value, value, new_tap, tap):
    """As in torch, the first of equal values wins, and the last NaN."""
    if _INTERPRETED or new.dtype == tl.float64:
        wins = (new > best) | (new != new)
        return (
            tl.where(wins, new, best),
            tl.where(wins, new_value, value),
            tl.where(wins, new_tap, tap),
        )
    else:
        given = (new, best, new_value, value, new_tap.to(tl.int32), tap.to(tl.int32))
        return tl.inline_asm_elementwise(
            _BETTER, "=r,=r,=r,r,r,r,r,r,r", given, (tl.float32, tl.float32, tl.int32), True, 1
        )


@triton.jit
def _tap(window, tap, size, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr):
    """Returns a tap's place and number. A tap in the padding repeats its neighbour instead."""
    start = window * STRIDE - PADDING
    first, last = (tl.maximum(-start, 0) + DILATION - 1) // DILATION, (size - 1 - start) // DILATION
    nearest = tl.minimum(tl.maximum(first, tap), last)
    return start + nearest * DILATION, nearest


@triton.jit
def _shifted(
    image,
    d,
    h,
    w,
    depth,
    height,
    width,
    SHIFTS: tl.constexpr,
    INDEX: tl.constexpr,
    FLAT: tl.constexpr,
):
    """The pixel at one of the `SHIFTS` from that place, and whether it lies in the image."""
    h, w = h + SHIFTS[3 * INDEX + 1], w + SHIFTS[3 * INDEX + 2]
    plane, exists = image, (h >= 0) & (h < height) & (w >= 0) & (w < width)
    if not FLAT:
        d = d + SHIFTS[3 * INDEX]
        plane, exists = image * depth + d, exists & (d >= 0) & (d < depth)
    return (plane * height + h) * width + w, exists


@triton.jit
def max_unpool(
    dpooled, taps, dx, x, mean, invstd, weight, dweight, dbias, share,
    vectors, channels, depth, height, width, pooled_depth, pooled_height, pooled_width, per_step,
    STRIDE: tl.constexpr, PLACES: tl.constexpr, WINDOWS: tl.constexpr, TAPS: tl.constexpr,
    FLAT: tl.constexpr, LAST: tl.constexpr, NORMALIZED: tl.constexpr,
    STEPPED: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Finds a pooling's gradient. A thread takes a cell that is one stride long on each axis.

    `PLACES` lists the cell's pixels, and `WINDOWS` those that may hold one, as three shifts each.
    `TAPS` has each pixel's tap in each window, or -1.
    """
    COUNT: tl.constexpr = len(WINDOWS) // 3
    vector = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane, inside = tl.arange(0, LANES)[None, :], vector < vectors
    step = tl.minimum(vector, vectors - 1) // per_step if STEPPED else 0
    image, d, h, w, group, groups, channel = _locate(
        vector, step, None if FLAT else tl.cdiv(depth, STRIDE[0]),
        tl.cdiv(height, STRIDE[1]), tl.cdiv(width, STRIDE[2]), channels, LAST, LANES,
    )  # fmt: skip
    picks = ()  # type: tuple[tl.tensor, ...]
    gradients = ()  # type: tuple[tl.tensor, ...]
    for window in tl.static_range(COUNT):
        pixel, exists = _shifted(
            image, d, h, w, pooled_depth, pooled_height, pooled_width, WINDOWS, window, FLAT
        )
        at = (pixel * groups + group) * LANES + lane
        picks += (tl.load(taps + at, exists & inside, 0),)
        gradients += (tl.load(dpooled + at, exists & inside, 0),)
    places = ()  # type: tuple[tl.tensor, ...]
    masks = ()  # type: tuple[tl.tensor, ...]
    values = ()  # type: tuple[tl.tensor, ...]
    for place in tl.static_range(len(PLACES) // 3):
        pixel, exists = _shifted(
            image, d * STRIDE[0], h * STRIDE[1], w * STRIDE[2], depth, height, width,
            PLACES, place, FLAT,
        )  # fmt: skip
        places += ((pixel * groups + group) * LANES + lane,)
        masks += (exists & inside,)
        if NORMALIZED:
            values += (tl.load(x + places[place], masks[place]),)
    if NORMALIZED:
        centre, inverse = tl.load(mean + channel), tl.load(invstd + channel)
        factor = inverse * tl.load(weight + channel) * tl.full([], -share, inverse.dtype)
        slope, offset = factor * inverse * tl.load(dweight + channel), tl.load(dbias + channel)
    for place in tl.static_range(len(PLACES) // 3):
        total = _widen(tl.zeros([BLOCK, LANES], dx.dtype.element_ty))
        for window in tl.static_range(COUNT):
            if TAPS[place * COUNT + window] >= 0:
                is_picked = picks[window].to(tl.int32) == TAPS[place * COUNT + window]
                total = tl.where(is_picked, total + _widen(gradients[window]), total)
        if NORMALIZED:
            total = tl.fma(_widen(values[place]) - centre, slope, tl.fma(factor, offset, total))
        tl.store(dx + places[place], _narrow(total, dx.dtype.element_ty), masks[place])


@triton.jit
def _mean(count, taps, dtype: tl.constexpr):
    if dtype == tl.float64:
        return count.to(dtype) / taps
    else:
        return _narrow(tl.div_rn(count.to(tl.float32), tl.full([], 1, tl.float32) * taps), dtype)


@triton.jit
def _small_mean(values, lane, TAPS: tl.constexpr, dtype: tl.constexpr):
    """The mean of each bit of those bytes."""
    low, high = _as_counts(values[0])
    for tap in tl.static_range(1, TAPS):
        more_low, more_high = _as_counts(values[tap])
        low, high = low + more_low, high + more_high
    count = tl.where(lane < 4, low, high) >> lane % 4 * 8 & 255
    if TAPS & (TAPS - 1) or dtype == tl.float64:
        return _mean(count, TAPS, dtype)
    else:
        return _narrow(count.to(tl.float32) * (1 / TAPS), dtype)


@triton.jit
def _as_counts(byte):
    """Two words with a byte for each bit. A sum of 255 of them counts eight lanes at once."""
    return (byte & 15) * 0x204081 & 0x1010101, (byte >> 4) * 0x204081 & 0x1010101


@triton.jit
def pool_bits(
    bits, pooled, winners, pooled_bits, vectors, groups, pooled_width,
    KERNEL: tl.constexpr, AVERAGE: tl.constexpr, WINNERS: tl.constexpr,
    BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Pools windows that tile the images. A vector is one byte of a pooled pixel's `groups`."""
    vector = _block(WIDE) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane, inside = tl.arange(0, 8)[None, :], vector < vectors
    pixel = vector // groups
    line = pixel // pooled_width
    corner = (pixel + line * pooled_width * (KERNEL[0] - 1)) * KERNEL[1]
    corner = (corner - pixel) * groups + vector
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1]
    places = ()  # type: tuple[tl.tensor, ...]
    values = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(TAPS):
        at = corner + (tap // KERNEL[1] * pooled_width * KERNEL[1] + tap % KERNEL[1]) * groups
        places += (at,)
        values += (tl.load(bits + at, inside).to(tl.int32),)
    if AVERAGE:
        result = _small_mean(values, lane, TAPS, pooled.dtype.element_ty)
    else:
        fired = values[0]
        for tap in tl.static_range(1, TAPS):
            if WINNERS:
                tl.store(winners + places[tap], (values[tap] & ~fired).to(tl.uint8), inside)
            fired |= values[tap]
        if WINNERS:
            tl.store(winners + corner, (values[0] | ~fired).to(tl.uint8), inside)
        tl.store(pooled_bits + vector, fired.to(tl.uint8), inside)
        result = _narrow(tl.where(fired & (1 << lane) != 0, 1.0, 0.0), pooled.dtype.element_ty)
    tl.store(pooled + vector * 8 + lane, result, inside)


@triton.jit
def mean_of_bits(
    bits, pooled, winners, pooled_bits, taps, groups,
    TAPS: tl.constexpr, GROUPS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Averages long windows, each of `taps` pixels in a row. A pixel has `groups` bytes."""
    tiles = tl.cdiv(groups, GROUPS)
    window = _block(WIDE) // tiles
    group = _block(WIDE) % tiles * GROUPS + tl.arange(0, GROUPS)
    lane, count = tl.arange(0, 8), tl.zeros([GROUPS, 8], tl.int32)
    for start in range(0, taps, 255 * TAPS):
        low, high = tl.zeros([TAPS, GROUPS], tl.int32), tl.zeros([TAPS, GROUPS], tl.int32)
        for first in range(start, tl.minimum(taps, start + 255 * TAPS), TAPS):
            tap = first + tl.arange(0, TAPS)[:, None]
            at = (window * taps + tap) * groups + group[None, :]
            byte = tl.load(bits + at, (tap < taps) & (group < groups)[None, :], 0).to(tl.int32)
            more_low, more_high = _as_counts(byte)
            low, high = low + more_low, high + more_high
        for place in tl.static_range(8):
            total = tl.sum((low if place < 4 else high) >> place % 4 * 8 & 255, 0)
            count += tl.where(lane[None, :] == place, total[:, None], 0)
    at = (window * groups + group[:, None]) * 8 + lane[None, :]
    tl.store(pooled + at, _mean(count, taps, pooled.dtype.element_ty), group[:, None] < groups)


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
