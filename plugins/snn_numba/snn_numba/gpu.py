"""Compiles a job's kernel with numba-cuda.

This module cannot be named `cuda`: numba-cuda redirects each import with "numba.cuda" in its name.
"""

import functools
import re
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba_cuda
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import types
from numba.cuda.cudadrv.nvvm import NVVM
from numba.cuda.extending import intrinsic

from snn_numba.intrinsics import FINGERPRINT, Work, arithmetic_dtype, names_for, parameter_types
from snn_numba.packing import THREADS, byte_count, packing_source
from snn_numba.writers import CudaWriter
from snncore.plugin import (
    Cubin,
    Grid,
    Job,
    Kernel,
    Pack,
    Source,
    Unpack,
    architecture,
    cuda_launcher,
    cuda_task_launcher,
    python_function,
)

_ALWAYS_FIT = 256  # Threads, each with the most registers that it can have.


@functools.cache
def compiler_versions() -> tuple[Any, ...]:
    """Raises if a part of the toolchain is missing, or does not work with this NumPy."""
    cuda.descriptor.cuda_target.typing_context.refresh()
    cuda.descriptor.cuda_target.target_context.refresh()
    return numba_cuda.__version__, NVVM().get_version(), nvjitlink.version()


def compile_ptx(job: Work, source: Source, target: int) -> str:
    names = {"cuda": cuda, **names_for(intrinsic, types, "cuda", arithmetic_dtype(job), target)}
    # The compiler leaves reference cycles through its callers' frames. On the caller's thread they
    # would keep its tensors alive, which fails torch.compile's check of a CUDA graph's pool.
    with python_function(source, names) as function, ThreadPoolExecutor(1) as thread:
        signature = tuple(parameter_types(types, job, source))
        ptx, _ = thread.submit(
            cuda.compile_ptx, function, signature, cc=divmod(target, 10)
        ).result()
    return str(ptx)


def assemble(ptx: str, target: int) -> bytes:
    """Assembles a cubin, since a driver refuses PTX from a toolkit newer than itself."""
    linker = nvjitlink.create(1, [f"-arch=sm_{target}"])
    try:
        encoded = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, encoded, len(encoded), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    finally:
        nvjitlink.destroy(linker)


def with_bound(ptx: str, threads: int) -> str:
    """States the block's size, so that ptxas fits its threads' registers and it can start."""
    if threads <= _ALWAYS_FIT:
        return ptx
    return re.sub(r"(\.entry \w+\([^)]*\))", rf"\1\n.maxntid {threads}", ptx, count=1)


def _recipe(job: Work, source: Source, threads: int) -> tuple[Hashable, Callable[[], Cubin]]:
    """A kernel's key in the cache, and how to compile it."""
    target, signature = architecture(job.device), str(parameter_types(types, job, source))

    def compile_kernel() -> Cubin:
        ptx = compile_ptx(job, source, target)
        (name,) = re.findall(r"\.entry (\w+)", ptx)
        return Cubin(assemble(with_bound(ptx, threads), target), name)

    key = ("numba-cuda", compiler_versions(), FINGERPRINT, target, arithmetic_dtype(job), signature)
    return (*key, threads), compile_kernel


def build(job: Job) -> Kernel:
    writer = CudaWriter(job)
    source = writer.write()
    return Kernel(
        cuda_launcher(job, source, writer.tiling, *_recipe(job, source, writer.tiling.threads))
    )


def build_packing(task: Pack | Unpack) -> Callable[..., object]:
    source, blocks = packing_source(task), -(-byte_count(task) // THREADS)
    grid = Grid(blocks, THREADS, len(source.parameters) - 1, 0, source.sizes)
    return cuda_task_launcher(task, source.text, grid, *_recipe(task, source, THREADS))
