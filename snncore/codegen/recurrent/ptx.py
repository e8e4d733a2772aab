"""The pieces of PTX that a persistent kernel is made of. Only the cluster's need more than sm_80.

A piece that touches global memory takes `left` last, and acts only if that is above its `index`.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

_SHORT = {torch.bfloat16: "bf16", torch.float16: "f16"}
# A wait that lasts this many polls, which is many seconds, stops the kernel with an error.
_MAX_POLLS = 1 << 25


class Assembly(NamedTuple):
    """A piece of inline PTX.

    Attributes:
        text: Its operands are `$0`, `$1` and so on, with the results first.
        results: A letter for each: r, l, f or d for an integer of 32 or 64 bits, a float or a
            double.
        operands: Likewise.
        is_pure: Whether the compiler may move it, or leave it out.

    Example:
        >>> smaller = snncore.plugin.Assembly("min.s32 $0, $1, $2;", "r", "rr", is_pure=True)
    """

    text: str
    results: str
    operands: str
    is_pure: bool = False


# A piece, with the names of its results and then those of its operands.
Use = tuple[Assembly, list[str]]


def joined(uses: Iterable[Use]) -> Use:
    """Joins pieces into one. A name that an earlier piece has set means that piece's result."""
    written: dict[str, str] = {}
    read: dict[str, str] = {}
    lines = []
    for piece, names in uses:
        count = len(piece.results)
        inner = [name in written for name in names[count:]]
        operands = zip(names[count:], piece.operands, strict=True)
        read |= {name: kind for name, kind in operands if name not in written}
        written |= zip(names, piece.results, strict=False)
        lines.append((piece.text, list(zip(names, [True] * count + inner, strict=True))))
    order = [*((name, True) for name in written), *((name, False) for name in read)]
    text = " ".join(_renumbered(text, [*map(order.index, used)]) for text, used in lines)
    return Assembly(text, "".join(written.values()), "".join(read.values())), [*written, *read]


def _renumbered(text: str, numbers: Sequence[int]) -> str:
    return re.sub(r"\$(\d+)", lambda found: f"${numbers[int(found[1])]}", text)


def _scoped(*lines: str) -> str:
    return "{ " + " ".join(line if line.endswith(":") else f"{line};" for line in lines) + " }"


def _vector(first: int, count: int = 4) -> str:
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def _if_left(operand: int, index: int, *lines: str) -> str:
    return _scoped(".reg .pred p", f"setp.gt.s32 p, ${operand}, {index}", *lines)


THREAD = Assembly("mov.u32 $0, %tid.x;", "r", "", True)
BLOCK = Assembly("mov.u32 $0, %ctaid.x;", "r", "", True)
LOW_WORD = Assembly("cvt.u32.u64 $0, $1;", "r", "l", True)
SMALLER = Assembly("min.s32 $0, $1, $2;", "r", "rr", True)
TO_FLOAT = Assembly("cvt.rn.f32.f64 $0, $1;", "f", "d", True)
BARRIER = Assembly("bar.sync 0;", "", "")


# Values in memory. A load gives bits, since converting them at once would wait for them.


def load(dtype: torch.dtype, offset: int, index: int) -> Assembly:
    lines = ("mov.b32 $0, 0", f"@p ld.global.u{8 * dtype.itemsize} $0, [$1+{offset}]")
    return Assembly(_if_left(2, index, *lines), "r", "lr")


def load_double(offset: int, index: int) -> Assembly:
    lines = (".reg .f64 d", "mov.b64 d, 0", f"@p ld.global.f64 d, [$1+{offset}]")
    return Assembly(_if_left(2, index, *lines, "cvt.rn.f32.f64 $0, d"), "f", "lr")


def prefetch(offset: int, index: int) -> Assembly:
    return Assembly(_if_left(1, index, f"@p prefetch.global.L2 [$0+{offset}]"), "", "lr")


def store(dtype: torch.dtype, offset: int, index: int) -> Assembly:
    line = f"@p st.global.u{8 * dtype.itemsize} [$0+{offset}], $1"
    return Assembly(_if_left(2, index, line), "", "lrr")


def widen(dtype: torch.dtype) -> Assembly:
    lines = {
        torch.bool: ["cvt.rn.f32.u32 $0, $1"],
        torch.bfloat16: [".reg .b32 w", "shl.b32 w, $1, 16", "mov.b32 $0, w"],
        torch.float16: [".reg .b16 h", "cvt.u16.u32 h, $1", "cvt.f32.f16 $0, h"],
        torch.float32: ["mov.b32 $0, $1"],
    }
    return Assembly(_scoped(*lines[dtype]), "f", "r", True)


def narrow(dtype: torch.dtype) -> Assembly:
    if dtype == torch.float32:
        return Assembly("mov.b32 $0, $1;", "r", "f", True)
    return Assembly(f"cvt.rn.{_SHORT[dtype]}x2.f32 $0, 0f00000000, $1;", "r", "f", True)


# The product.


def load_weights(dtype: torch.dtype, planes: int, stride: int, is_vector: bool) -> Assembly:
    """Loads up to `left` of 8 neighbours in a row of the matrix, as 4 words for each plane.

    Each plane of a float32 is the bfloat16 nearest to what those before it have left over.
    """
    address, left, size = f"${4 * planes}", 4 * planes + 1, dtype.itemsize
    lines = [".reg .pred p", ".reg .b32 v<8>, w", *(f"mov.b32 v{k}, 0" for k in range(8))]
    run = 16 // size if is_vector else 1
    for k in range(0, 8, run):
        first = k * size // 4
        words = "{" + ", ".join(f"v{first + word}" for word in range(4)) + "}"
        read = f"v4.b32 {words}" if is_vector else f"u{8 * size} v{k}"
        lines += [f"setp.gt.s32 p, ${left}, {k}"]
        lines += [f"@p ld.global.nc.{read}, [{address}+{k * stride * size}]"]
    for word in range(4):
        low, high = f"v{2 * word}", f"v{2 * word + 1}"
        if size == 2 and is_vector:
            lines += [f"mov.b32 ${word}, v{word}"]
        elif size == 2:
            lines += [f"shl.b32 w, {high}, 16", f"or.b32 ${word}, {low}, w"]
        for plane in range(planes if size == 4 else 0):
            pair = f"${4 * plane + word}"
            lines += [f"cvt.rn.bf16x2.f32 {pair}, {high}, {low}"]
            lines += [f"shl.b32 w, {pair}, 16", f"sub.f32 {low}, {low}, w"]
            lines += [f"and.b32 w, {pair}, 0xffff0000", f"sub.f32 {high}, {high}, w"]
    return Assembly(_scoped(*lines), "rrrr" * planes, "lr")


def multiply(dtype: torch.dtype) -> Assembly:
    """Multiplies 16 rows by 16 values of 8 samples, and adds that to the first four operands."""
    kind, operands = _SHORT[dtype], (_vector(0), _vector(8), _vector(12, 2), _vector(4))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {', '.join(operands)};"
    return Assembly(text, "ffff", "ffffrrrrrr")


def load_words(offset: int, is_global: bool = False) -> Assembly:
    # The first-level cache would not see what other blocks have written.
    space, address = ("global.cg", "l") if is_global else ("shared", "r")
    return Assembly(f"ld.{space}.v4.b32 {_vector(0)}, [$4+{offset}];", "rrrr", address)


def store_words(offset: int) -> Assembly:
    return Assembly(f"st.shared.v4.b32 [$0+{offset}], {_vector(1)};", "", "rrrrr")


def load_sum(offset: int) -> Assembly:
    return Assembly(f"ld.shared.f32 $0, [$1+{offset}];", "f", "r")


def store_sum(offset: int) -> Assembly:
    return Assembly(f"st.shared.f32 [$0+{offset}], $1;", "", "rf")


def send_in_block(offset: int, index: int) -> Assembly:
    return Assembly(_if_left(2, index, f"@p st.shared.u16 [$0+{offset}], $1"), "", "rrr")


# The filter on the feedback.


def store_word(offset: int) -> Assembly:
    return Assembly(_if_left(2, 0, f"@p st.shared.u32 [$0+{offset}], $1"), "", "rrr")


def filter_ring(slots: int, elements: int, row: int, entry: int) -> Assembly:
    """Sums each element's ring times the taps. The operands are the addresses of those two.

    Four slots of an element lie side by side. The next element's are `row` bytes on, and the next
    tap is `entry` bytes on.
    """
    ring, taps, lanes = f"${elements}", f"${elements + 1}", range(4)
    lines = [f".reg .f32 c<4>, v<4>, s<{4 * elements}>"]
    for group in range(slots // 4):
        lines += [f"ld.shared.f32 c{k}, [{taps}+{(4 * group + k) * entry}]" for k in lanes]
        for element in range(elements):
            place = f"[{ring}+{(group * elements + element) * row}]"
            lines.append(f"ld.shared.v4.f32 {{v0, v1, v2, v3}}, {place}")
            for k in lanes:
                total = f"s{4 * element + k}"
                lines.append(f"fma.rn.f32 {total}, c{k}, v{k}, {total if group else '0f00000000'}")
    for element in range(elements):
        a, b, c, d = (f"s{4 * element + k}" for k in lanes)
        lines += [
            f"add.f32 {a}, {a}, {b}",
            f"add.f32 {c}, {c}, {d}",
            f"add.f32 ${element}, {a}, {c}",
        ]
    return Assembly(_scoped(*lines), "f" * elements, "rr")


# Blocks that meet at a counter in global memory. Only a thread whose last operand is 0 acts.


def _polling(*poll: str) -> tuple[str, ...]:
    """Repeats those lines until they set `p`."""
    retry = ("add.s32 n, n, 1", f"setp.lt.s32 p, n, {_MAX_POLLS}", "@p bra POLL", "trap")
    return (".reg .b32 n", "mov.b32 n, 0", "POLL:", *poll, "@p bra DONE", *retry, "DONE:")


def _if_first(operand: int, *lines: str) -> str:
    return _scoped(".reg .pred p", f"setp.eq.s32 p, ${operand}, 0", *lines)


COUNT = Assembly(_if_first(1, "@p red.release.gpu.global.add.u32 [$0], 1"), "", "lr")
AWAIT_COUNT = Assembly(
    _if_first(
        2,
        ".reg .b32 seen",
        "@!p bra DONE",
        # The difference stays right when the counter wraps around.
        *_polling(
            "ld.acquire.gpu.global.u32 seen, [$0]",
            "sub.s32 seen, seen, $1",
            "setp.ge.s32 p, seen, 0",
        ),
    ),
    "",
    "lrr",
)


# Blocks of a cluster, which write to each other's shared memory. An mbarrier counts the bytes.

CLUSTER_BARRIER = Assembly("barrier.cluster.arrive; barrier.cluster.wait;", "", "")
IN_BLOCK = Assembly("mapa.shared::cluster.u32 $0, $1, $2;", "r", "rr", True)
MAKE_MBARRIERS = Assembly(
    _if_first(
        1,
        "@p mbarrier.init.shared.b64 [$0+0], 1",
        "@p mbarrier.init.shared.b64 [$0+8], 1",
        "fence.mbarrier_init.release.cluster",
    ),
    "",
    "rr",
)
EXPECT_BYTES = Assembly(
    _if_first(2, "@p mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1"), "", "rrr"
)
# `st.async` releases at cluster scope, and a wait would by default acquire only within its block.
_TRY_WAIT = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [$0], $1"
AWAIT_BYTES = Assembly(_scoped(".reg .pred p", *_polling(_TRY_WAIT)), "", "rr")
# Two neighbouring threads each get both of their 16-bit values. The last operand picks the bytes:
# 0 and 1 are the thread's own, 4 and 5 its neighbour's, and the two after each are zeros.
PAIR_UP = Assembly(
    _scoped(".reg .b32 w", "shfl.sync.bfly.b32 w, $1, 1, 31, -1", "prmt.b32 $0, $1, w, $2"),
    "r",
    "rr",
)


def send_in_cluster(offset: int, index: int) -> Assembly:
    line = (
        f"@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0+{offset}], $1, [$2]"
    )
    return Assembly(_if_left(3, index, line), "", "rrrr")
