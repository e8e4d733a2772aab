"""The product in a CPU's recurrent kernel, which keeps its sums in SIMD registers.

It computes a few outputs of a few samples at a time. Those outputs' weights are a panel.
"""

import itertools
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from snn_numba.recurrent import REGISTER_BYTES


def in_panels(matrix: torch.Tensor, width: int) -> torch.Tensor:
    """Lays out `[outputs, inputs]` as `[panels, inputs, width]`, with zeros after its end.

    NumPy copies it. After a copy by torch, its threads would spin beside those of the kernel.
    """
    values, (outputs, inputs) = matrix.numpy(force=True), matrix.shape
    panels = matrix.new_empty(-(-outputs // width), inputs, width)  # torch aligns it for SIMD.
    whole, rest = divmod(outputs, width)
    rows = panels.numpy().swapaxes(1, 2)
    rows[:whole] = values[: whole * width].reshape(whole, width, inputs)
    if rest:
        rows[whole, :rest], rows[whole, rest:] = values[-rest:], 0
    return panels


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def multiply_panel(
    context: Any, sums: Any, sent: Any, panels: Any, index: Any, a: Any, b: Any, c: Any, d: Any
) -> Any:
    """Sets one panel of `sums[k, :] = sum(sent[k, c] * weights[:, c])`.

    The last four are constants: the samples, the inputs, a panel's width, and the sums in a row.
    """
    samples, inputs, width, row = (each.literal_value for each in (a, b, c, d))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, sent, panels, index = arguments[:4]
        real = context.get_value_type(signature.args[0].dtype)
        itemsize = context.get_abi_sizeof(real)
        lanes = REGISTER_BYTES // itemsize
        vector, starts = ir.VectorType(real, lanes), range(0, width, lanes)
        name, kind = f"llvm.fmuladd.v{lanes}f{8 * itemsize}", ir.FunctionType(vector, [vector] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)

        def at(pointer: Any, place: Any, stride: int, start: int, kind: Any) -> Any:
            offset = builder.add(builder.mul(place, place.type(stride)), place.type(start))
            return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())

        def spread(value: Any) -> Any:
            zeros = ir.VectorType(ir.IntType(32), lanes)(None)
            first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, zeros)

        places = itertools.product(range(samples), starts)
        totals = {place: cgutils.alloca_once_value(builder, vector(None)) for place in places}
        panel = at(panels, index, inputs * width, 0, real)
        with cgutils.for_range(builder, index.type(inputs)) as column:
            for (sample, start), total in totals.items():  # LLVM merges the repeated loads.
                value = builder.load(at(sent, column.index, 1, sample * inputs, real))
                weights = builder.load(
                    at(panel, column.index, width, start, vector), align=itemsize
                )
                terms = spread(value), weights, builder.load(total)
                builder.store(builder.call(multiply_add, terms), total)
        for (sample, start), total in totals.items():
            builder.store(builder.load(total), at(sums, index, width, sample * row + start, vector))
        return index

    return index(sums, sent, panels, index, a, b, c, d), generate
