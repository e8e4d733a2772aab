"""Writes a job's kernel in CUDA C, where each variable is an array of a thread's neurons."""

import math
import textwrap
from importlib import resources

import torch

from snn_cupy.expressions import PRINTERS
from snncore.plugin import (
    Block,
    Broadcast,
    GpuWriter,
    Job,
    Number,
    Series,
    Spread,
    Statement,
    tile_for_gpu,
    with_inverted_divisors,
)

PRELUDE = resources.files("snn_cupy").joinpath("prelude.cuh").read_text()


def result_type(line: Statement) -> str:
    if line.is_word:
        return "unsigned"
    return "bool" if line.is_boolean else "double" if line.op == "invert" else "real"


def _type(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_repeated(argument: Spread | Series | Broadcast) -> bool:
    """Whether a thread's neurons share one element."""
    if isinstance(argument, Series):
        return argument.neuron_stride == 0
    return argument.repeat > 1 or argument.length == 1


def _aligned_lanes(job: Job) -> int:
    """The most neurons that a thread can own, with every access aligned and none cut short."""
    sizes = [16, job.row]
    for argument in job.arguments:
        if isinstance(argument, Number):
            continue
        if isinstance(argument, Series):
            sizes += [argument.step_stride, argument.row_stride] if argument.neuron_stride else []
        elif argument.length > 1:
            sizes.append(argument.repeat if argument.repeat > 1 else argument.length)
        if isinstance(argument, Broadcast) and argument.neuron_stride:
            sizes.append(argument.step_stride)
        if not argument.aligned and not _is_repeated(argument):
            return 1
    return math.gcd(*sizes)


class CSyntax:
    quotient = "/"
    closer = "}"

    def loop(self, variable: str, count: str, *, reverse: bool, unrolled: bool) -> str:
        v = variable
        bounds = f"{count} - 1; {v} >= 0; --{v}" if reverse else f"0; {v} < {count}; ++{v}"
        return f"{'UNROLLED ' if unrolled else ''}for (index_t {v} = {bounds}) {{"

    def branch(self, condition: str) -> str:
        return f"if ({condition}) {{"

    def define(self, name: str, integer: str) -> str:
        return f"const index_t {name} = {integer};"


class CudaWriter(CSyntax, GpuWriter):
    barrier = "__syncwarp();"
    each_neuron = "(n + j)"

    def __init__(self, job: Job, threads: int | None = None) -> None:
        tiling = tile_for_gpu(job, _aligned_lanes(job), fit_steps=True)
        tiling = tiling._replace(threads=threads or tiling.threads)
        super().__init__(with_inverted_divisors(job), tiling)

    def frame(self, body: str) -> str:
        job, bounds = self.job, str(self.tiling.threads)
        if self.tiling.looped and self.tiling.threads >= 512:
            # One block on a multiprocessor is enough. ptxas would otherwise fit four, with so few
            # registers for each thread that the kernel is slower.
            bounds += ", 1"
        parameters = [
            f"double {self.parameter(argument)}"
            if isinstance(argument, Number)
            else f"{'' if argument in job.outputs else 'const '}{_type(argument.dtype)}* "
            f"__restrict__ {self.parameter(argument)}"
            for argument in job.arguments
        ] + [f"long long {name}_value" for name in self.sizes]
        sizes = ", ".join(f"{name} = {name}_value" for name in self.sizes)
        return "\n".join(
            [
                f"typedef {'double' if job.dtype == torch.float64 else 'float'} real;",
                f"typedef {'long long' if self.wide else 'int'} index_t;",
                f"#define LANES {self.tiling.lanes}\n",
                PRELUDE,
                f'extern "C" __global__ void __launch_bounds__({bounds}) {self.name}(',
                textwrap.indent(",\n".join(parameters), "    "),
                f") {{\n    const index_t {sizes};\n{body}\n}}\n",
            ]
        )

    def begin(self) -> None:
        job, plan = self.job, self.job.plan
        self.emit(
            self.define(
                "n", f"((index_t)blockIdx.x * {self.tiling.threads} + threadIdx.x) * LANES"
            ),
            f"if (n >= {self.size('neurons', job.neurons)}) return;",
        )
        kinds = {argument.name: "real" for argument in (*job.arguments, *self.saved_ahead)}
        for line in plan.statements:
            kinds[line.target] = result_type(line)
        for kind in dict.fromkeys(kinds.values()):
            arrays = [f"{name}[LANES]" for name in kinds if kinds[name] == kind]
            self.emit(*textwrap.wrap(f"{kind} {', '.join(arrays)};", 96))

    def code(self, block: Block) -> None:
        with self.under("EACH {" if block else None):
            self.emit(*PRINTERS[self.job.dtype].lines(block, "{}[j]".format))

    def set_index(self, name: str, integer: str) -> None:
        self.emit(f"index_t {name}[LANES];", f"EACH {name}[j] = {integer};")

    def load_number(self, number: Number) -> None:
        self.emit(f"EACH {number.name}[j] = (real){self.parameter(number)};")

    def _pack(self, argument: Spread | Series | Broadcast, offset: str) -> str:
        function = "repeated" if _is_repeated(argument) else "neighbours"
        return f"{function}({self.parameter(argument)} + ({offset}))"

    def load(self, argument: Spread | Series | Broadcast, offset: str) -> None:
        self.emit(f"unpack({argument.name}, {self._pack(argument, offset)});")

    def store(self, argument: Spread | Series, offset: str) -> None:
        self.emit(f"store({self.parameter(argument)} + ({offset}), {argument.name});")

    def store_sum(self, result: Spread) -> None:
        self.emit(f"{self.parameter(result)}[n / LANES] = total({result.name});")

    def open_buffer(self, name: str, dtype: torch.dtype) -> None:
        self.emit(f"Pack<{_type(dtype)}> {name}_chunk[{self.tiling.unroll}] = {{}};")

    def copy_buffer(self, target: str, source: str) -> None:
        with self.each_slot():
            self.emit(f"{target}_chunk[i] = {source}_chunk[i];")

    def fetch(self, series: Series | Broadcast, offset: str, exists: str | None) -> None:
        guard = f"if ({exists}) " if exists else ""
        self.emit(f"{guard}{series.name}_chunk[i] = {self._pack(series, offset)};")

    def keep(self, name: str, index: str) -> None:
        self.emit(f"EACH {name}_chunk[{index}].lane[j] = {name}[j];")

    def recall(self, name: str, index: str) -> None:
        self.emit(f"unpack({name}, {name}_chunk[{index}]);")
