"""How Numba source spells each operation. `snn_numba.intrinsics` defines the names it calls."""

import math

import torch

from snncore.plugin import Printer

LIBM = ("sqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos", "floor", "rint", "fabs", "pow")

_ON_WORDS = {"word_add": "+", "word_mul": "*", "word_and": "&", "xor": "^", "shift_right": ">>"}

# No bare literal appears, since Numba would widen the whole expression to float64.
_EXACT = {
    **{name: f"{name}({{0}})" for name in LIBM},
    "pow": "pow({0}, {1})",
    "round": "rint({0})",
    "abs": "fabs({0})",
    "div": "divide({0}, {1})",  # Python's `/` would test for zero.
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "not": "not {0}",
    "where": "select({0}, {1}, {2})",
    "single": "real(float32({0}))",
    "sigmoid": "divide(real(1), real(1) + exp(-{0}))",
    # Numba widens each integer result to 64 bits.
    **dict.fromkeys(("word", "to_word"), "uint32({0})"),
    **{op: f"uint32({{0}} {sign} {{1}})" for op, sign in _ON_WORDS.items()},
    "from_word": "real(int32({0}))",
    "bits_of": "bits_of(float32({0}))",
    "multiply_add": "exact_multiply_add({0}, {1}, {2})",
}
_FAST_FLOAT32 = {
    "div": "fast_divide({0}, {1})",
    "exp": "fast_exp({0})",
    "sigmoid": "fast_divide(real(1), real(1) + fast_exp(-{0}))",
}
# NVVM would fuse a plain product into the next sum, which rounds once where torch rounds twice.
_ON_CUDA = {
    "mul": "multiply({0}, {1})",
    "single": "real(float32(rewritten({0})))",
    "invert": "invert({0})",
    "times_inverse": "real({0} * {1})",
}


def _constant(value: float) -> str:
    return f"real({value!r})" if math.isfinite(value) else f"real({'-' if value < 0 else ''}inf)"


def printer(device_type: str, dtype: torch.dtype) -> Printer:
    fast = _FAST_FLOAT32 if dtype == torch.float32 else {}
    if device_type == "cuda":
        return Printer(_EXACT | _ON_CUDA, _constant, fast | {"mul": "{0} * {1}"})
    return Printer(_EXACT, _constant, fast)
