"""How Triton spells each operation."""

import functools
import math
from typing import NamedTuple

import torch

from snncore.plugin import CONVERSIONS, Printer


class Type(NamedTuple):
    in_source: str
    in_signature: str


TYPES = {
    torch.float64: Type("tl.float64", "fp64"),
    torch.float32: Type("tl.float32", "fp32"),
    torch.bfloat16: Type("tl.bfloat16", "bf16"),
    torch.float16: Type("tl.float16", "fp16"),
    torch.float8_e4m3fn: Type("tl.float8e4nv", "fp8e4nv"),
    torch.float8_e5m2: Type("tl.float8e5", "fp8e5"),
    **dict.fromkeys((torch.uint8, torch.bool), Type("tl.uint8", "u8")),
}


def narrowed(value: str, dtype: torch.dtype) -> str:
    """`value` as that dtype. torch goes from float64 to a narrower one through float32."""
    if dtype == torch.bool:
        return f"({value} != 0).to(tl.uint8)"
    single = f"to_single({value})"
    if dtype.itemsize >= 4:
        return single if dtype == torch.float32 else f"{value}.to(tl.float64)"
    if dtype == torch.uint8:
        return f"tl.minimum(tl.where({single} > 0, {single}, 0.0), 255.0).to(tl.uint8)"
    return f"convert({single}, {TYPES[dtype].in_source})"


def widened(value: str, dtype: torch.dtype) -> str:
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    return f"convert({value}, tl.float32).to(REAL)" if is_float8 else f"{value}.to(REAL)"


def _rounded(dtype: torch.dtype) -> str:
    if dtype.is_floating_point and dtype.itemsize <= 2:
        return f"rounded(to_single({{0}}), {TYPES[dtype].in_source}).to(REAL)"
    return f"{narrowed('{0}', dtype)}.to(REAL)"


# Triton's own exp and log are approximate. torch's CUDA kernels use libdevice too.
LIBDEVICE = ("sqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos", "floor", "rint", "pow")

_EXACT = {
    **{name: f"libdevice.{name}({{0}})" for name in LIBDEVICE},
    "pow": "libdevice.pow({0}, {1})",
    "round": "libdevice.rint({0})",
    "neg": "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero.
    "abs": "tl.abs({0})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "single": "to_single({0}).to(tl.float64)",
    "sigmoid": "1.0 / (1.0 + libdevice.exp(-{0}))",
    "word": "tl.full([BLOCK], {0}, tl.uint32, LAYOUT)",
    "to_word": "{0}.to(tl.uint32)",
    "from_word": "{0}.to(tl.int32).to(REAL)",
    "bits_of": "to_single({0}).to(tl.uint32, bitcast=True)",
    "multiply_add": "multiply_add({0}, {1}, {2})",
    **{op: _rounded(dtype) for op, dtype in CONVERSIONS.items()},
}
# In float32, `/` is approximate too.
_SIGMOID = "tl.div_rn({}, 1.0 + libdevice.exp(-{{0}}))"
_EXACT_FLOAT32 = {
    "div": "tl.div_rn({0}, {1})",
    "invert": "1.0 / {0}.to(tl.float64)",
    "times_inverse": "({0}.to(tl.float64) * {1}).to(REAL)",
    "sqrt": "tl.sqrt_rn({0})",
    "sigmoid": _SIGMOID.format("tl.full([BLOCK], 1.0, REAL, LAYOUT)"),
}
# Triton's own forms spend more instructions on subnormal numbers than on the function.
RECIPROCAL, EXP2 = "rcp.approx.ftz.f32 $0, $1;", "ex2.approx.ftz.f32 $0, $1;"
_LOG2_E = math.log2(math.e)
_FAST_FLOAT32 = {
    "fma": "tl.fma({0}, {1}, {2})",
    "fnma": "tl.fma({0} * -1.0, {1}, {2})",
    "div": f'{{0}} * approximate("{RECIPROCAL}", {{1}})',
    "exp": f'approximate("{EXP2}", {{0}} * {_LOG2_E})',
    "sigmoid": f'approximate("{RECIPROCAL}", 1.0 + approximate("{EXP2}", {{0}} * {-_LOG2_E}))',
}


def _constant(value: float, template: str = "tl.full([BLOCK], {}, REAL, LAYOUT)") -> str:
    return template.format(repr(value) if math.isfinite(value) else f'float("{value}")')


PRINTERS = {
    torch.float32: Printer(_EXACT | _EXACT_FLOAT32, _constant, _FAST_FLOAT32),
    torch.float64: Printer(_EXACT, _constant),
}
_SCALAR = "tl.full([], {}, REAL)"
SCALAR_PRINTER = Printer(
    _EXACT
    | _EXACT_FLOAT32
    | {"sigmoid": _SIGMOID.format(_SCALAR.format(1.0)), "word": "tl.full([], {0}, tl.uint32)"},
    functools.partial(_constant, template=_SCALAR),
    _FAST_FLOAT32,
)
