# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""The functions that generated source calls."""

import functools
import types
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice

# Two numbers to float8 and back. On sm_89, Triton's own cast rounds twice, through float16.
_THROUGH_FLOAT8 = """{
.reg .b16 bytes, low, high; .reg .b32 halves;
cvt.rn.satfinite.FORMATx2.f32 bytes, $3, $2; cvt.rn.f16x2.FORMATx2 halves, bytes;
mov.b32 {low, high}, halves; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;
}"""
_E4M3, _E5M2 = (tl.constexpr(_THROUGH_FLOAT8.replace("FORMAT", name)) for name in ("e4m3", "e5m2"))
_TO_SINGLE = tl.constexpr(
    "{ .reg .f64 copy; mul.rn.f64 copy, $1, 0d3FF0000000000000; cvt.rn.f32.f64 $0, copy; }"
)
# This rounds into the upper half of a word, and so gives a float32. Triton's cast is far slower.
_THROUGH_BFLOAT16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")
_FIRST_WITH_BFLOAT16 = 80
_HAS_BFLOAT16 = tl.constexpr(False)  # `names_for` sets it.


def to_single(value):
    """Rounds to float32. A float64 is first multiplied by 1, which writes both its halves anew.

    ptxas 12.8 to 13.1 reuses a conversion whose operand has the same lower half, as 0 and 1 do.
    """
    if value.dtype == tl.float64:
        result = tl.inline_asm_elementwise(_TO_SINGLE, "=r,d", [value], tl.float32, True, 1)
    else:
        result = value
    return result


def rounded(value, dtype: tl.constexpr):
    """The nearest number of a narrower type, still as a float32."""
    if dtype == tl.float8e4nv:
        result = tl.inline_asm_elementwise(_E4M3, "=r,=r,r,r", [value], tl.float32, True, 2)
    elif dtype == tl.float8e5:
        result = tl.inline_asm_elementwise(_E5M2, "=r,=r,r,r", [value], tl.float32, True, 2)
        # The instruction stops at the largest finite number.
        result = tl.where(tl.abs(value) >= 61440.0, value * float("inf"), result)
    elif dtype == tl.bfloat16 and _HAS_BFLOAT16:
        result = tl.inline_asm_elementwise(_THROUGH_BFLOAT16, "=r,r", [value], tl.float32, True, 1)
    else:
        result = value.to(dtype).to(tl.float32)
    return result


def convert(value, dtype: tl.constexpr):
    """Converts between float32 and a narrower type."""
    if dtype == tl.float8e5:
        # This format is the upper half of a float16. Do not patch the instruction's bytes instead:
        # ptxas 12.8 miscompiles arithmetic on them.
        half = rounded(value, dtype).to(tl.float16).to(tl.uint16, bitcast=True)
        result = (half >> 8).to(tl.uint8).to(dtype, bitcast=True)
    elif dtype == tl.float8e4nv:
        result = rounded(value, dtype).to(dtype)
    else:
        result = value.to(dtype)
    return result


def multiply_add(a, b, c):
    """The interpreter has its own, since its `fma` rounds twice."""
    return tl.fma(a, b, c)


def approximate(instruction: tl.constexpr, value):
    return tl.inline_asm_elementwise(instruction, "=r,r", [value], tl.float32, True, 1)


@functools.cache
def names_for(language: Any, jit: Any, architecture: int = 0) -> dict[str, Any]:
    """The globals of generated source, in Triton's own language or in Gluon."""
    names = {**globals(), "tl": language, "jit": jit, "libdevice": libdevice}
    names["_HAS_BFLOAT16"] = tl.constexpr(architecture >= _FIRST_WITH_BFLOAT16)
    for function in (to_single, rounded, convert, multiply_add, approximate):
        copy = types.FunctionType(function.__code__, names)
        copy.__annotations__ = function.__annotations__
        names[function.__name__] = jit(copy)
    return {name: value for name, value in names.items() if not name.startswith("_")}
