"""The filter on the feedback, in a persistent GPU kernel.

Each element keeps its latest values in a ring in shared memory. The ring stays in place, and the
taps turn instead: their table holds them twice, and each step starts one entry earlier. All terms
but the newest are summed while the blocks wait for each other.
"""

from snncore.codegen.recurrent import ptx
from snncore.codegen.recurrent.threads import ThreadWriter

_LOADS_TOGETHER = 32


class Ring:
    def __init__(self, writer: ThreadWriter) -> None:
        self.writer, self.tiling = writer, writer.tiling
        self._slots = self.tiling.problem.ring_slots

    def begin(self) -> None:
        """Loads the taps, and fills the ring with zeros."""
        writer, tiling, slots = self.writer, self.tiling, self._slots
        taps, entry = writer.job.taps, 4 * tiling.neurons
        assert taps is not None
        writer.let("tap_at", "taps_ptr + neuron * 4", "l")
        writer.run(ptx.load(taps.dtype, 0, 0), "bits", "tap_at", "left")
        writer.run(ptx.widen(taps.dtype), "first_tap", "bits")
        writer.let("table", f"shared + {tiling.table_start} + (thread & {tiling.neurons - 1}) * 4")
        writer.let("ring", f"shared + {tiling.ring_start} + thread * 16")
        writer.let("is_first", "zero + 1 - slot")  # Other threads have the same neuron.
        for first in range(1, 1 + slots, _LOADS_TOGETHER):
            ages = range(first, min(first + _LOADS_TOGETHER, 1 + slots))
            words = {age: f"tap{age - first}" if age < taps.count else "zero" for age in ages}
            writer.run_together(
                (ptx.load(taps.dtype, 4 * age * taps.tap_stride, 0), [word, "tap_at", "left"])
                for age, word in words.items()
                if age < taps.count
            )
            writer.run_together(
                (ptx.store_word((end - age) * entry), ["table", word, "is_first"])
                for age, word in words.items()
                for end in (slots, 2 * slots)
            )
        for offset in range(0, tiling.ring_bytes, 16 * tiling.threads):
            writer.run(ptx.store_words(offset), "ring", *["zero"] * 4)
        for element in range(tiling.elements):
            writer.let(f"past_e{element}", "nothing", "f")
            writer.let(f"newest_e{element}", "nothing", "f")
        writer.run(ptx.BARRIER)

    def filter(self, element: int, value: str) -> str:
        """Takes the element's newest value, and returns an expression for the filter's output."""
        self.writer.assign(f"newest_e{element}", value)
        return f"first_tap * newest_e{element} + past_e{element}"

    def turn(self) -> None:
        """Puts the newest values in the ring, and sums what the ring adds to the next output."""
        writer, tiling, slots = self.writer, self.tiling, self._slots
        if not slots:
            return
        elements, row = range(tiling.elements), 16 * tiling.threads
        writer.let("position", f"(zero + i) % {slots}")
        writer.let(
            "newest_at", f"ring + (position >> 2) * {row * len(elements)} + (position & 3) * 4"
        )
        writer.run_together(
            (ptx.store_sum(e * row), ["newest_at", f"newest_e{e}"]) for e in elements
        )
        piece = ptx.filter_ring(slots, len(elements), row, 4 * tiling.neurons)
        taps = f"table + ({slots - 1} - position) * {4 * tiling.neurons}"
        writer.run(piece, *(f"past_e{element}" for element in elements), "ring", taps)
