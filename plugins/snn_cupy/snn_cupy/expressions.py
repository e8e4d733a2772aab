"""How CUDA C spells each operation."""

import math

import torch

from snncore.plugin import Printer

# C++ picks the float or the double function by its argument.
_EXACT = {
    **{
        name: f"{name}({{0}})"
        for name in ("sqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos", "floor")
    },
    "pow": "pow({0}, {1})",
    "round": "rint({0})",
    "abs": "fabs({0})",
    # fmin and fmax would drop a NaN, which torch passes on.
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "single": "to_single({0})",
    "invert": "1 / (double){0}",
    "times_inverse": "(real)({0} * {1})",
    "sigmoid": "1 / (1 + exp(-{0}))",
    "word": "{0}u",
    "to_word": "(unsigned){0}",
    "from_word": "(real)(int){0}",
    "bits_of": "to_bits({0})",
    "multiply_add": "fmaf({0}, {1}, {2})",
}
_FAST_FLOAT32 = {
    "fma": "fmaf({0}, {1}, {2})",
    "fnma": "fmaf(-{0}, {1}, {2})",
    "div": "{0} * fast_reciprocal({1})",
    "exp": "fast_exp({0})",
    "sigmoid": "fast_reciprocal(1 + fast_exp(-{0}))",
}


def _constant(value: float) -> str:
    if math.isinf(value):
        return f"{'-' if value < 0 else ''}from_bits(0x7f800000)"
    return f"(real){value!r}"


PRINTERS = {
    torch.float32: Printer(_EXACT, _constant, _FAST_FLOAT32, assignment="{0} = {1};"),
    torch.float64: Printer(
        _EXACT | {"bits_of": "to_bits(to_single({0}))"}, _constant, assignment="{0} = {1};"
    ),
}
