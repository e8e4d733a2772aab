"""Spells the persistent recurrent kernel in CUDA C."""

import textwrap
from collections.abc import Callable

import torch

from snn_cupy.expressions import PRINTERS
from snn_cupy.writer import PRELUDE, CSyntax, result_type
from snncore.plugin import Assembly, Block, Number, PtxWriter

_TYPES = {"r": "int", "l": "long long", "f": "float"}


class CudaRecurrentWriter(CSyntax, PtxWriter):
    def frame(self, body: str) -> str:
        numbers = [self.parameter(a) for a in self.job.arguments if isinstance(a, Number)]
        parameters = [f"{'double' if p in numbers else 'long long'} {p}" for p in self.parameters]
        types = {name: _TYPES.get(kind, kind) for name, kind in self.variables.items()}
        declarations = [
            f"{kind} {', '.join(name for name in types if types[name] == kind)};"
            for kind in dict.fromkeys(types.values())
        ]
        return "\n".join(
            [
                "typedef float real;\ntypedef int index_t;\n#define LANES 1\n",
                PRELUDE,
                f'extern "C" __global__ void __launch_bounds__({self.tiling.threads}, 1) '
                f"{self.name}(",
                textwrap.indent(",\n".join(parameters), "    "),
                ") {",
                *(textwrap.indent(textwrap.fill(line, 96), "    ") for line in declarations),
                f"{body}\n}}\n",
            ]
        )

    def find_shared_memory(self, name: str) -> None:
        self.emit("extern __shared__ __align__(128) char dynamic[];")
        self.let(name, "(int)__cvta_generic_to_shared(dynamic)")

    def assign(self, name: str, expression: str) -> None:
        self.emit(f"{name} = {expression};")

    def assemble(self, piece: Assembly, results: list[str], operands: list[str]) -> None:
        written = (f'"={kind}"({name})' for kind, name in zip(piece.results, results, strict=True))
        read = (f'"{kind}"({value})' for kind, value in zip(piece.operands, operands, strict=True))
        text = piece.text.replace("%", "%%").replace("$", "%")
        parts = f'"{text}" : {", ".join(written)} : {", ".join(read)}'
        self.emit(f"asm({parts});" if piece.is_pure else f'asm volatile({parts} : "memory");')

    def code(self, block: Block, spell: Callable[[str], str]) -> None:
        self.variables.update((spell(line.target), result_type(line)) for line in block)
        self.emit(*PRINTERS[torch.float32].lines(block, spell))
