"""Spells the persistent recurrent kernel in Triton.

Triton gives each thread its own copy of a scalar. So code with nothing but scalars is code for one
thread, as in CUDA C, and inline PTX gives it all that Triton's language lacks.
"""

import re
from collections.abc import Callable

from snn_triton.expressions import SCALAR_PRINTER
from snn_triton.writer import Signature
from snncore.plugin import Assembly, Block, Number, PtxWriter

_TYPES = {"r": "tl.int32", "l": "tl.int64", "f": "tl.float32"}
DYNAMIC = "dynamic"  # The name of the shared memory.


def as_persistent(ptx: str) -> str:
    # PTX allows this only outside a kernel, where inline assembly cannot put it.
    declaration = f".extern .shared .align 128 .b8 {DYNAMIC}[];"
    ptx = ptx.replace(".visible .entry", f"{declaration}\n.visible .entry", 1)
    # Unless ptxas knows that one block will do, it saves registers by running products in turn.
    return ptx.replace(".reqntid", ".minnctapersm 1\n.reqntid", 1)


class TritonRecurrentWriter(PtxWriter):
    """Writes source that needs the names in `helpers`, and whose PTX needs `as_persistent`."""

    def frame(self, body: str) -> str:
        header = "REAL = tl.constexpr(tl.float32)"
        return f"{header}\n\ndef {self.name}({', '.join(self.parameters)}):\n{body}\n"

    def signature(self) -> Signature:
        """Lists each parameter's type, and a number that divides it. Call this after `write`."""
        numbers = [self.parameter(a) for a in self.job.arguments if isinstance(a, Number)]
        return tuple(("fp64" if name in numbers else "i64", 1) for name in self.parameters)

    def find_shared_memory(self, name: str) -> None:
        self.run(Assembly(f"mov.u32 $0, {DYNAMIC};", "r", "", True), name)

    def assign(self, name: str, expression: str) -> None:
        self.emit(f"{name} = {expression}")

    def assemble(self, piece: Assembly, results: list[str], operands: list[str]) -> None:
        text, kinds = piece.text, piece.results
        if not results:  # Triton wants one, which comes first and so renumbers the operands.
            text = re.sub(r"\$(\d+)", lambda found: f"${int(found[1]) + 1}", text)
            kinds, results = "r", ["unused"]
        constraints = ",".join([*(f"={kind}" for kind in kinds), *piece.operands])
        types = "".join(f"{_TYPES[kind]}, " for kind in kinds)
        given = f'"{text}", "{constraints}", [{", ".join(operands)}], ({types})'
        self.emit(f"{', '.join(results)}, = tl.inline_asm_elementwise({given}, {piece.is_pure}, 1)")

    def code(self, block: Block, spell: Callable[[str], str]) -> None:
        self.emit(*SCALAR_PRINTER.lines(block, spell))
