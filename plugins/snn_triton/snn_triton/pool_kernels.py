# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""The kernels that pool. `tasks` chooses their constants."""

import triton
import triton.language as tl

from snn_triton.kernels import _INTERPRETED, _block, _narrow, _widen

# In one piece, or the compiler makes a window's comparisons first, and runs out of predicates.
_BETTER = tl.constexpr("""{
.reg .pred wins; setp.nan.f32 wins, $3, $3; setp.gt.or.f32 wins, $3, $4, wins;
selp.b32 $0, $3, $4, wins; selp.b32 $1, $5, $6, wins; selp.b32 $2, $7, $8, wins;
}""")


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
