"""A block's rows of the matrix times its group's values, on the tensor cores.

Warps share out the rows and the columns. Their partial sums meet in shared memory, where the thread
that has a neuron adds them up, always in the same order.

A product's order of columns is free, as long as both factors agree. So a thread takes 8 neighbours
of each slab, which is one 16-byte load, and uses them for two instructions.
"""

import itertools
from collections.abc import Iterator

from snncore.codegen.recurrent import ptx
from snncore.codegen.recurrent.threads import ThreadWriter
from snncore.codegen.recurrent.tiling import SLAB, SLAB_BYTES, TILE


def _four(name: str) -> list[str]:
    return [f"{name}_{index}" for index in range(4)]


class Product:
    def __init__(self, writer: ThreadWriter) -> None:
        self.writer, self.tiling, self.problem = writer, writer.tiling, writer.tiling.problem
        tiling = self.tiling
        sizes = (self.problem.weight_planes, tiling.slabs, tiling.strips)
        # The last planes take part in the fewest products, so those go to shared memory first.
        fragments = list(itertools.product(*map(range, sizes)))
        spilled = fragments[len(fragments) - tiling.spilled :]
        self._spilled = {key: 32 * tiling.threads * index for index, key in enumerate(spilled)}

    def begin(self) -> None:
        """Loads this thread's part of the matrix, which it keeps for all steps."""
        writer, tiling = self.writer, self.tiling
        writer.let("first_row", f"((thread >> 5) & {tiling.row_warps - 1}) * {16 * tiling.strips}")
        writer.let("column_warp", f"thread {writer.quotient} {32 * tiling.row_warps}")
        writer.let("line", "(thread & 31) >> 2")
        writer.let("spill", f"shared + {tiling.spilled_start} + thread * 16")
        for slab, strip in itertools.product(range(tiling.slabs), range(tiling.strips)):
            self._load_fragments(slab, strip)

    def _load_fragments(self, slab: int, strip: int) -> None:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        matrix, size, planes = writer.job.matrix, problem.size, range(problem.weight_planes)
        itemsize, over, count = matrix.dtype.itemsize, writer.quotient, tiling.slabs_per_value
        is_whole = size % 8 == 0 and matrix.row_stride * itemsize % 16 == 0
        is_vector = matrix.aligned and matrix.column_stride == 1 and is_whole
        piece = ptx.load_weights(matrix.dtype, len(planes), matrix.column_stride, is_vector)
        row_bytes = writer.size("weight_row", matrix.row_stride * itemsize)
        column_bytes = writer.size("weight_column", matrix.column_stride * itemsize)
        writer.let("slab", f"column_warp * {tiling.slabs} + {slab}")
        writer.let("column", f"slab % {count} * {SLAB} + (thread & 3) * 8")
        writer.let("columns", f"({size} - column) * (slab < {problem.sent * count})")
        start = f"weight_ptr + (slab {over} {count} * {size} + column) * {column_bytes}"
        for lower in range(2):
            writer.let("row", f"first_row + line + {16 * strip + 8 * lower}")
            writer.let("owner", f"rank * {tiling.neurons} + row % {tiling.neurons}")
            address = f"{start} + (row {over} {tiling.neurons} * {size} + owner) * {row_bytes}"
            # An instruction's four words alternate between a row and the one 8 below it.
            names = [
                f"w{plane}_{slab}_{strip}_{word // 2}_{word % 2 * 2 + lower}"
                for plane in planes
                for word in range(4)
            ]
            writer.run(piece, *names, address, f"columns * (owner < {size})")
        for plane, half in itertools.product(planes, range(2)):
            if (offset := self._spilled.get((plane, slab, strip))) is not None:
                words = _four(f"w{plane}_{slab}_{strip}_{half}")
                writer.run(ptx.store_words(offset + half * 16 * tiling.threads), "spill", *words)

    def multiply(self, kind: str) -> None:
        """Writes one step's product. `kind` is the `Assembly` letter of the address `values`."""
        writer, tiling, planes = self.writer, self.tiling, range(self.problem.value_planes)
        # Lanes that have no sample read another's, which costs no more memory traffic.
        lanes = 4 << (min(tiling.samples, TILE) - 1).bit_length()
        start = f"column_warp * {tiling.slabs * SLAB_BYTES} + (thread & {lanes - 1}) * 16"
        writer.let("source", f"values + {start} + side", kind)
        is_doubled = tiling.exchange == "cluster"
        writer.let(
            "sums",
            f"shared + {tiling.sums_start}" + f" + (i & 1) * {tiling.sums_bytes}" * is_doubled,
        )
        loads = list(itertools.product(range(tiling.tiles), range(tiling.slabs), planes))

        def load(index: int) -> None:
            for tile, slab, plane in loads[index : index + 1]:
                offset = (tile * len(planes) + plane) * tiling.plane_bytes + slab * SLAB_BYTES
                writer.run(ptx.load_words(offset, kind == "l"), *_four(f"b{index}"), "source")

        for index in range(tiling.loads_ahead):
            load(index)
        for tile, slab in itertools.product(range(tiling.tiles), range(tiling.slabs)):
            if slab == 0:
                started: set[tuple[int, int]] = set()
            first = (tile * tiling.slabs + slab) * len(planes)
            writer.run_together(self._multiply_slab(slab, first, started))
            for plane in planes:
                load(first + plane + tiling.loads_ahead)
            if slab == tiling.slabs - 1:
                self._store_sums(tile)
        writer.run(ptx.BARRIER)

    def _multiply_slab(
        self, slab: int, first_load: int, started: set[tuple[int, int]]
    ) -> Iterator[ptx.Use]:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        levels = min(problem.weight_planes, 2)
        order = (range(problem.weight_planes), range(2), range(tiling.strips))
        for weight_plane, half, strip in itertools.product(*order):
            fragment = _four(f"w{weight_plane}_{slab}_{strip}_{half}")
            if (offset := self._spilled.get((weight_plane, slab, strip))) is not None:
                fragment = _four("spilled")
                yield ptx.load_words(offset + half * 16 * tiling.threads), [*fragment, "spill"]
            for value_plane in (value for weight, value in problem.terms if weight == weight_plane):
                level = min(weight_plane + value_plane, 1)
                key = strip, level * (tiling.sums // levels) + half % (tiling.sums // levels)
                total = _four("sum{}_{}".format(*key))
                values = _four(f"b{first_load + value_plane}")[2 * half : 2 * half + 2]
                before = total if key in started else ["nothing"] * 4
                yield ptx.multiply(writer.plane_dtype), [*total, *before, *fragment, *values]
                started.add(key)

    def _store_sums(self, tile: int) -> None:
        writer, tiling = self.writer, self.tiling
        sample = f"column_warp * {tiling.tiles * TILE} + (thread & 3) * 2"
        writer.let(
            "sums_out", f"sums + ({sample}) * {tiling.sample_bytes} + (first_row + line) * 4"
        )
        for strip, index in itertools.product(range(tiling.strips), range(4)):
            lower, odd = divmod(index, 2)
            if tile * TILE + odd < tiling.samples:
                total = " + ".join(f"sum{strip}_{k}_{index}" for k in reversed(range(tiling.sums)))
                offset = (tile * TILE + odd) * tiling.sample_bytes + 4 * (16 * strip + 8 * lower)
                writer.run(ptx.store_sum(offset), "sums_out", total)

    def collect(self, target: str, part: int, slot: int) -> None:
        """Sets `target` to the result for this thread's neuron, `slot` samples past its first."""
        writer, tiling = self.writer, self.tiling
        place = f"sums + slot * {tiling.sample_bytes} + (thread & {tiling.neurons - 1}) * 4"
        terms = [f"part{warp}" for warp in range(tiling.column_warps)]
        first = slot * tiling.sample_bytes + 4 * part * tiling.neurons
        stride = tiling.tiles * TILE * tiling.sample_bytes
        writer.run_together(
            (ptx.load_sum(first + warp * stride), [term, place]) for warp, term in enumerate(terms)
        )
        while len(terms) > 1:
            terms = [f"({a} + {b})" for a, b in zip(terms[::2], terms[1::2], strict=True)]
        writer.let(target, terms[0], "f")
