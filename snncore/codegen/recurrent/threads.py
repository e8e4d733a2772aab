"""Code for one GPU thread, whose variables are plain numbers. A plugin supplies the spelling."""

import abc
from collections.abc import Callable, Iterable

import torch

from snncore.backends.contract import RecurrentJob
from snncore.codegen.recurrent import ptx
from snncore.codegen.recurrent.ptx import Assembly
from snncore.codegen.recurrent.tiling import Tiling
from snncore.codegen.recurrent.writer import RecurrentWriter
from snncore.program.plan import Block


class ThreadWriter(RecurrentWriter):
    """Writes a kernel that takes numbers as doubles, and addresses and sizes as 64-bit integers."""

    def __init__(self, job: RecurrentJob, tiling: Tiling) -> None:
        super().__init__(job)
        self.tiling = tiling
        # The letter of each variable, as in `Assembly`. A plan's own temporaries are not in it.
        self.variables: dict[str, str] = {}
        # What the tensor cores multiply.
        self.plane_dtype = job.matrix.dtype if job.matrix.dtype.itemsize == 2 else torch.bfloat16

    @abc.abstractmethod
    def assign(self, name: str, expression: str) -> None:
        """Set a variable. The expression reads the same in C and in Python."""

    @abc.abstractmethod
    def assemble(self, piece: Assembly, results: list[str], operands: list[str]) -> None:
        """Run a piece of PTX. Unless it is pure, it keeps its place among the others."""

    @abc.abstractmethod
    def code(self, block: Block, spell: Callable[[str], str]) -> None:
        """Run the plan's statements. `spell` gives each variable's name."""

    @abc.abstractmethod
    def find_shared_memory(self, name: str) -> None:
        """Declare a variable, as the 32-bit address of the block's dynamic shared memory."""

    def let(self, name: str, expression: str, kind: str = "r") -> str:
        """Declare a variable, and set it."""
        self.variables[name] = kind
        self.assign(name, expression)
        return name

    def run(self, piece: Assembly, *names: str) -> None:
        """Run a piece of PTX. `names` has its results, which this declares, then its operands."""
        results, operands = names[: len(piece.results)], names[len(piece.results) :]
        self.variables.update(zip(results, piece.results, strict=True))
        self.assemble(piece, list(results), list(operands))

    def run_together(self, uses: Iterable[ptx.Use]) -> None:
        """Run several pieces as one, since Triton's time to compile grows with their number."""
        piece, names = ptx.joined(uses)
        self.run(piece, *names)

    def round_to(self, dtype: torch.dtype, target: str, value: str) -> None:
        """Set the float `target` to the nearest number of that dtype."""
        self.run(ptx.narrow(dtype), "bits", value)
        self.run(ptx.widen(dtype), target, "bits")
