"""The names that generated source calls, as LLVM instructions.

Numba's own operators widen float32, branch, or lack 16-bit floats. These also compile much faster.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir

from snn_numba.expressions import LIBM
from snn_numba.writers import CACHE_LINE_BYTES, STORED_AS_BITS
from snncore.plugin import Job, Number, Pack, Source, Unpack

# Part of each cache key, since a binary depends on this package as much as on its own source.
_FILES = sorted(Path(__file__).parent.glob("*.py"))
FINGERPRINT = hashlib.sha256(b"".join(map(Path.read_bytes, _FILES))).hexdigest()

_F32, _F64, _I16, _I32 = ir.FloatType(), ir.DoubleType(), ir.IntType(16), ir.IntType(32)
_FIRST_WITH_BFLOAT16 = 80
Work = Job | Pack | Unpack
_Emit = Callable[..., Any]  # (builder, *arguments) -> value


def arithmetic_dtype(job: Work) -> torch.dtype:
    return job.dtype if isinstance(job, Job) else torch.float32


def parameter_types(types: Any, job: Work, source: Source) -> list[Any]:
    """The types of a kernel's parameters. Numbers are float64, and sizes int64."""
    if not isinstance(job, Job):
        words = types.CPointer(getattr(types, f"int{8 * job.word.itemsize}"))
        pointers = {
            "words": words,
            **dict.fromkeys(("bits", "invalid"), types.CPointer(types.uint8)),
        }
        return [pointers.get(name, types.int64) for name in source.parameters]
    stored = {torch.float32: types.float32, torch.float64: types.float64, torch.bool: types.uint8}
    stored |= dict.fromkeys(STORED_AS_BITS, types.uint16)
    given = [
        types.float64 if isinstance(argument, Number) else types.CPointer(stored[argument.dtype])
        for argument in job.arguments
    ]
    given += [types.CPointer(stored[job.dtype])] * ("ring" in source.parameters)
    return given + [types.int64] * (len(source.parameters) - len(given))


def _call(name: str, builder: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def _ptx(instruction: str, result: Any, constraints: str) -> _Emit:
    def emit(builder: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        operands = ", ".join(f"${index}" for index in range(1 + len(arguments)))
        return builder.asm(kind, f"{instruction} {operands};", constraints, arguments, False)

    return emit


def _divide(builder: Any, a: Any, b: Any) -> Any:
    return builder.fdiv(a, b)


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)


def _to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))  # A tie rounds to even.
    rounded = builder.lshr(builder.add(builder.add(bits, odd), _I32(0x7FFF)), _I32(16))
    is_nan = builder.fcmp_unordered("!=", value, value)
    return builder.select(is_nan, _I16(0x7FFF), builder.trunc(rounded, _I16))


def _simd_exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n * exp(r), to a few ulp. A call to the C library would stop SIMD."""
    fused = functools.partial(_call, "llvm.fmuladd.f32", builder)
    n = _call("llvm.rint.f32", builder, builder.fmul(x, _F32(1 / math.log(2))))
    high = 0.693359375  # ln 2 in two parts, the first so short that n times it is exact.
    r = fused(n, _F32(high - math.log(2)), fused(n, _F32(-high), x))
    series = _F32(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = fused(series, r, _F32(1 / math.factorial(power)))
    exponent = builder.shl(builder.fptosi(n, _I32), _I32(23))
    result = builder.bitcast(builder.add(builder.bitcast(series, _I32), exponent), _F32)
    result = builder.select(builder.fcmp_ordered("<", x, _F32(-86.9)), _F32(0), result)
    result = builder.select(builder.fcmp_ordered(">", x, _F32(88.72)), _F32(math.inf), result)
    return builder.select(builder.fcmp_unordered("!=", x, x), x, result)


def _cpu_instructions(double: bool) -> dict[str, _Emit]:
    names = {name: name + ("" if double else "f") for name in LIBM}
    for name in ("sqrt", "floor", "rint", "fabs"):  # These have SIMD instructions.
        names[name] = f"llvm.{name}.f{64 if double else 32}"
    return {name: functools.partial(_call, symbol) for name, symbol in names.items()} | {
        "multiply_add": functools.partial(_call, f"llvm.fmuladd.f{64 if double else 32}"),
        "exact_multiply_add": functools.partial(_call, "llvm.fma.f32"),
        "fast_divide": _divide,
        "fast_exp": _simd_exp,
        "from_float16": lambda builder, bits: builder.fpext(
            builder.bitcast(bits, ir.HalfType()), _F32
        ),
        "to_float16": lambda builder, value: builder.bitcast(
            builder.fptrunc(value, ir.HalfType()), _I16
        ),
    }


def _cuda_instructions(double: bool) -> dict[str, _Emit]:
    names = {name: name + ("" if double else "f") for name in LIBM}
    names |= {"multiply": "dmul_rn" if double else "fmul_rn", "exact_multiply_add": "fmaf_rn"}
    # libdevice's fast forms spend more instructions on subnormal numbers than on the function.
    reciprocal, exp2 = (_ptx(f"{name}.approx.ftz.f32", _F32, "=f,f") for name in ("rcp", "ex2"))
    return {name: functools.partial(_call, f"__nv_{symbol}") for name, symbol in names.items()} | {
        "fast_divide": lambda builder, a, b: builder.fmul(a, reciprocal(builder, b)),
        "fast_exp": lambda builder, a: exp2(builder, builder.fmul(a, _F32(math.log2(math.e)))),
        "invert": lambda builder, a: builder.fdiv(_F64(1), builder.fpext(a, _F64)),
        # ptxas 12.8 to 13.1 reuses a conversion to float32 whose operand has the same lower half,
        # as 0 and 1 do. A product with 1 writes both halves anew.
        "rewritten": lambda builder, a: _ptx("mul.rn.f64", _F64, "=d,d,d")(builder, a, _F64(1)),
        "from_float16": _ptx("cvt.f32.f16", _F32, "=f,h"),
        "to_float16": _ptx("cvt.rn.f16.f32", _I16, "=h,f"),
    }


@functools.cache
def names_for(
    intrinsic: Any, types: Any, device_type: str, dtype: torch.dtype, architecture: int = 0
) -> dict[str, Any]:
    """The globals of a kernel. numba and numba-cuda each have their own `intrinsic` and `types`."""
    double = dtype == torch.float64
    real = types.float64 if double else types.float32

    def define(name: str, emit: _Emit) -> Any:
        results = {
            "from": types.float32,
            "to": types.uint16,
            "invert": types.float64,
            "bits": types.uint32,
        }
        result = results.get(name.split("_")[0], real)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *arguments)

        def unary(context: Any, a: Any) -> Any:
            return result(a), generate

        def binary(context: Any, a: Any, b: Any) -> Any:
            return result(a, b), generate

        def ternary(context: Any, a: Any, b: Any, c: Any) -> Any:
            return result(a, b, c), generate

        if name.endswith("multiply_add"):
            return intrinsic(ternary)
        return intrinsic(binary if name.endswith(("pow", "divide", "multiply")) else unary)

    def select(context: Any, condition: Any, a: Any, b: Any) -> Any:
        kind = context.unify_types(types.unliteral(a), types.unliteral(b))
        return kind(condition, kind, kind), lambda _, builder, __, given: builder.select(*given)

    def opaque(context: Any, integer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = ir.FunctionType(arguments[0].type, [arguments[0].type])
            return builder.asm(kind, "", "=r,0", arguments, False)

        return integer(integer), generate

    def stack_of(kind: Any) -> Any:
        def stack(context: Any, length: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
                element = context.get_value_type(kind)
                with builder.goto_entry_block():
                    array = builder.alloca(ir.ArrayType(element, length.literal_value))
                if device_type == "cpu":  # A SIMD access to two cache lines costs two.
                    array.align = CACHE_LINE_BYTES
                return builder.bitcast(array, element.as_pointer())

            is_constant = isinstance(length, types.IntegerLiteral)
            return (types.CPointer(kind)(length), generate) if is_constant else None

        return intrinsic(stack)

    instructions = (_cuda_instructions if device_type == "cuda" else _cpu_instructions)(double)
    instructions.update(divide=_divide, from_bfloat16=_from_bfloat16, to_bfloat16=_to_bfloat16)
    instructions["bits_of"] = lambda builder, value: builder.bitcast(value, _I32)
    if architecture >= _FIRST_WITH_BFLOAT16:
        instructions["to_bfloat16"] = _ptx("cvt.rn.bf16.f32", _I16, "=h,f")
    return {name: define(name, emit) for name, emit in instructions.items()} | {
        "select": intrinsic(select),
        "opaque": intrinsic(opaque),
        "stack": stack_of(real),
        "stack_of_bits": stack_of(types.uint16),
        "uint16": types.uint16,
        "uint32": types.uint32,
        "int32": types.int32,
        "real": real,
        "float32": types.float32,
        "inf": math.inf,
    }
