"""How the blocks of a group give each other their neurons' values, once in each step.

The values lie as `[side, tile, plane, slab, 8 samples, 32 neurons]`, where the side alternates. No
block can be two steps ahead of another, so it never overwrites what another still reads.
"""

from snncore.codegen.recurrent import ptx
from snncore.codegen.recurrent.threads import ThreadWriter
from snncore.codegen.recurrent.tiling import HEADER_BYTES, SLAB, SLAB_BYTES, TILE


class InBlock:
    """A group of one block, which needs only its shared memory."""

    kind = "r"  # Of an address of values.

    def __init__(self, writer: ThreadWriter) -> None:
        self.writer, self.tiling = writer, writer.tiling

    def begin(self) -> None:
        """Defines `values`. Padding must be 0, so all start as zeros."""
        writer, stride = self.writer, 16 * self.tiling.threads
        writer.let("values", f"shared + {HEADER_BYTES}")
        for start in range(0, size := 2 * self.tiling.values_bytes, stride):
            is_inside = writer.branch(f"thread < {(size - start) // 16}")
            with writer.under(is_inside if start + stride > size else None):
                writer.run(ptx.store_words(start), "values + thread * 16", *["zero"] * 4)
        writer.run(ptx.BARRIER)

    def place(self, neuron: str = "neuron") -> str:
        """Where this thread's first element goes among the values."""
        return f"({neuron} >> 5) * {SLAB_BYTES} + slot * {SLAB_BYTES // TILE} + ({neuron} & 31) * 2"

    def start_sending(self) -> None:
        self.writer.let("target", f"values + {self.place()} + side", self.kind)

    def send(self, bits: str, offset: int, index: int) -> None:
        self.writer.run(ptx.send_in_block(offset, index), "target", bits, "left")

    def arrive(self) -> None:
        """Announces that this block's values are sent. All threads must run it."""
        self.writer.run(ptx.BARRIER)

    def wait(self) -> None:
        """Waits until all of the group's values can be read."""

    def end(self) -> None:
        pass


class InCluster(InBlock):
    """A group that is a cluster. Each block writes its values into the shared memory of all."""

    def begin(self) -> None:
        writer, problem = self.writer, self.tiling.problem
        super().begin()
        writer.run(ptx.MAKE_MBARRIERS, "shared", "thread")
        writer.run(ptx.CLUSTER_BARRIER)
        # A warp in which only some threads send diverges, so padding is sent too, as zeros.
        padded = self.tiling.slabs_per_value * SLAB
        writer.let("expected", f"live * {2 * padded * problem.sent * problem.value_planes}")
        writer.let("sending", f"(live - slot) * (neuron < {padded})")
        # The two threads of a pair share the work, and each writes to every second block.
        writer.let("pair_order", "0x5410 - (thread & 1) * 0x43bc")
        # For a member that is padding, add 2 to its byte numbers, so that PAIR_UP picks zeros.
        for member, to_zeros in (("neuron & -2", 0x22), ("neuron | 1", 0x2200)):
            is_padding = f"(({member}) >= {problem.size})"
            writer.assign("pair_order", f"pair_order + (zero + {to_zeros}) * {is_padding}")
        for peer in self._peers():
            writer.let("peer", f"{peer} + (thread & 1)")
            writer.let(f"left_for_{peer}", f"sending * (peer < {self.tiling.ranks})")
            writer.run(
                ptx.IN_BLOCK, f"peer_{peer}", "shared", f"peer * (peer < {self.tiling.ranks})"
            )

    def _peers(self) -> range:
        return range(0, self.tiling.ranks, 2)

    def start_sending(self) -> None:
        self.writer.let("target", f"{HEADER_BYTES} + {self.place('(neuron & -2)')} + side")

    def send(self, bits: str, offset: int, index: int) -> None:
        self.writer.run(ptx.PAIR_UP, "pair", bits, "pair_order")
        for peer in self._peers():
            operands = (f"peer_{peer} + target", "pair", f"peer_{peer} + (i & 1) * 8")
            self.writer.run(ptx.send_in_cluster(offset, index), *operands, f"left_for_{peer}")

    def arrive(self) -> None:
        self.writer.run(ptx.EXPECT_BYTES, "shared + (i & 1) * 8", "expected", "thread")

    def wait(self) -> None:
        self.writer.run(ptx.AWAIT_BYTES, "shared + (i & 1) * 8", "(i >> 1) & 1")

    def end(self) -> None:
        """Waits for the other blocks, since shared memory must outlive what is sent to it."""
        self.writer.run(ptx.CLUSTER_BARRIER)


class InGrid(InBlock):
    """A group that meets in global memory, which starts as zeros, behind a counter of arrivals."""

    kind = "l"

    def begin(self) -> None:
        self.writer.let("counter", f"workspace + group * {self.tiling.group_bytes}", "l")
        self.writer.let("values", f"counter + {HEADER_BYTES}", "l")

    def send(self, bits: str, offset: int, index: int) -> None:
        self.writer.run(ptx.store(self.writer.plane_dtype, offset, index), "target", bits, "left")

    def arrive(self) -> None:
        super().arrive()
        self.writer.run(ptx.COUNT, "counter", "thread")

    def wait(self) -> None:
        self.writer.run(ptx.AWAIT_COUNT, "counter", f"(i + 1) * {self.tiling.ranks}", "thread")
        self.writer.run(ptx.BARRIER)


EXCHANGES = {"block": InBlock, "cluster": InCluster, "grid": InGrid}
