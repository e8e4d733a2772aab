"""Compiles a job's kernel with numba-cuda.

This module cannot be named `cuda`: numba-cuda redirects each import with "numba.cuda" in its name.
"""

import functools
import re

import numba_cuda
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import types
from numba.cuda.cudadrv.nvvm import NVVM
from numba.cuda.extending import intrinsic

from snn_numba.intrinsics import FINGERPRINT, names_for, parameter_types
from snn_numba.writers import CudaWriter
from snncore.plugin import Cubin, Job, Kernel, Source, architecture, cuda_launcher, python_function


@functools.cache
def compiler_versions() -> tuple[object, ...]:
    """Raises if a part of the toolchain is missing, or does not work with this NumPy."""
    cuda.descriptor.cuda_target.typing_context.refresh()
    cuda.descriptor.cuda_target.target_context.refresh()
    return numba_cuda.__version__, NVVM().get_version(), nvjitlink.version()


def compile_ptx(job: Job, source: Source, target: int) -> str:
    names = {"cuda": cuda, **names_for(intrinsic, types, "cuda", job.dtype)}
    with python_function(source, names) as function:
        signature = tuple(parameter_types(types, job, source))
        ptx, _ = cuda.compile_ptx(function, signature, cc=divmod(target, 10))
    return str(ptx)


def assemble(ptx: str, target: int) -> bytes:
    """A cubin, since a driver refuses PTX from a toolkit newer than itself."""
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


def build(job: Job) -> Kernel:
    writer = CudaWriter(job)
    source, target = writer.write(), architecture(job.device)

    def compile_kernel() -> Cubin:
        ptx = compile_ptx(job, source, target)
        (name,) = re.findall(r"\.entry (\w+)", ptx)
        return Cubin(assemble(ptx, target), name)

    signature = str(parameter_types(types, job, source))
    key = ("numba-cuda", compiler_versions(), FINGERPRINT, target, job.dtype, signature)
    return Kernel(cuda_launcher(job, source, writer.tiling, key, compile_kernel))
