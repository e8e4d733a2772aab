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
