"""Compiles a job's kernel for this CPU, and runs it."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import torch
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from snn_numba import memory
from snn_numba.intrinsics import FINGERPRINT, Work, arithmetic_dtype, names_for, parameter_types
from snn_numba.packing import byte_count, packing_source
from snn_numba.panels import in_panels, multiply_panel
from snn_numba.recurrent import CpuRecurrentWriter
from snn_numba.threads import is_small, run_tiles
from snn_numba.writers import CpuWriter
from snncore.plugin import (
    Job,
    Kernel,
    Number,
    Pack,
    RecurrentJob,
    Source,
    Unpack,
    cached_kernel,
    python_function,
    raw_arguments,
)

_SYMBOL = "snn_kernel"


@functools.cache
def _processor() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _machine() -> Any:
    triple, name, features = _processor()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)


def optimized_ir(job: Work, source: Source) -> Any:
    signature = numba.types.void(*parameter_types(numba.types, job, source))
    names = names_for(intrinsic, numba.types, "cpu", arithmetic_dtype(job))
    with python_function(source, names | {"multiply_panel": multiply_panel}) as function:
        compiled = numba.cfunc(signature, error_model="numpy")(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = _SYMBOL
    return module


def build(job: Job) -> Kernel:
    stored = {argument.dtype for argument in job.arguments if not isinstance(argument, Number)}
    if torch.float16 in stored and "-f16c" in _processor()[2]:
        raise RuntimeError("this CPU cannot convert float16: use bfloat16 or float32")
    if isinstance(job, RecurrentJob):
        return _build_recurrent(job)
    writer, work = CpuWriter(job), job.neurons * job.steps
    function = _load(job, source := writer.write())
    if not is_small(work):
        return Kernel(_in_threads(function, source, writer.tiles, work), empty=memory.empty)
    last = (*source.sizes, 0, writer.tiles)

    def bind(*arguments: Any) -> Callable[[], object]:
        bound: Any = functools.partial(function, *raw_arguments(arguments), *last)
        bound.tensors = arguments
        return bound  # type: ignore[no-any-return]

    # Straight-line code, since a loop over the arguments would outlast so small a kernel.
    names = source.parameters[: len(job.arguments)]
    pairs = zip(names, job.arguments, strict=True)
    raw = [name if isinstance(each, Number) else f"{name}.data_ptr()" for name, each in pairs]
    text = f"def run({', '.join(names)}): function({', '.join([*raw, *map(str, last)])})"
    with python_function(source._replace(text=text, name="run"), {"function": function}) as run:
        return Kernel(run, bind=bind)


def _build_recurrent(job: RecurrentJob) -> Kernel:
    writer = CpuRecurrentWriter(job)
    widened = dataclasses.replace(job, matrix=job.matrix._replace(dtype=job.dtype))
    function = _load(widened, source := writer.write())
    tiles, work = writer.tiles, job.neurons * job.steps * (1 + job.row // 32)

    def with_panels(arguments: Sequence[Any]) -> list[Any]:
        matrix = in_panels(arguments[-1].to(job.dtype), writer.panel)
        ring = [matrix.new_empty(job.taps.count * job.neurons)] if job.taps else []
        return [*arguments[:-1], matrix, *ring]

    if not job.member_strides:
        run = _in_threads(function, source, tiles, work)
        return Kernel(lambda *arguments: run(*with_panels(arguments)), empty=memory.empty)

    def run_members(*arguments: Any) -> None:
        columns = [[x] * job.members if isinstance(x, float) else x.unbind() for x in arguments]
        members = [with_panels(own) for own in zip(*columns, strict=True)]

        def run_range(first: int, last: int) -> None:
            for member in range(first // tiles, -(-last // tiles)):
                own = max(first - member * tiles, 0), min(last - member * tiles, tiles)
                function(*raw_arguments(members[member]), *source.sizes, *own)

        run_tiles(run_range, job.members * tiles, job.members * work)

    return Kernel(run_members, empty=memory.empty)


def build_packing(task: Pack | Unpack) -> Callable[..., None]:
    source = packing_source(task)
    return _in_threads(_load(task, source), source, byte_count(task), task.count)


def _load(job: Work, source: Source) -> Any:
    """The compiled kernel. It takes addresses and numbers, the sizes, and a range of tiles."""
    types = parameter_types(numba.types, job, source)
    scalars: dict[Any, Any] = {
        numba.types.float64: ctypes.c_double,
        numba.types.int64: ctypes.c_int64,
    }
    prototype = ctypes.CFUNCTYPE(None, *(scalars.get(kind, ctypes.c_void_p) for kind in types))

    # We cache the machine code ourselves, since Numba's cache does not notice a damaged file.
    def compile_kernel() -> bytes:
        return bytes(_machine().emit_object(optimized_ir(job, source)))

    def load(machine_code: bytes) -> Any:
        cpu_target.target_context  # noqa: B018 - Making it registers the helpers that kernels link to.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        function: Any = prototype(engine.get_function_address(_SYMBOL))
        function.owner = engine
        return function

    key = ("numba", numba.__version__, FINGERPRINT, _processor(), arithmetic_dtype(job), str(types))
    return cached_kernel(job, source.text, key, compile_kernel, load)


def _in_threads(function: Any, source: Source, tiles: int, work: int) -> Callable[..., None]:
    def run(*arguments: Any) -> None:
        raw = raw_arguments(arguments)

        # `held` keeps the tensors alive for a thread that an interrupt leaves running.
        def run_range(first: int, last: int, held: object = arguments) -> None:
            function(*raw, *source.sizes, first, last)

        run_tiles(run_range, tiles, work)

    return run
