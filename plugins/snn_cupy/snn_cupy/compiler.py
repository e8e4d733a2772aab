"""Compiles a job's kernel through CuPy."""

import functools
import shlex
import subprocess

import cupy
from cupy.cuda import compiler, nvrtc

from snn_cupy.settings import Settings
from snn_cupy.writer import CudaWriter
from snncore.plugin import Cubin, Job, Kernel, architecture, cuda_launcher

# A fused multiply-add rounds once where torch rounds twice, which flips spikes.
_OPTIONS = ("--fmad=false", "--std=c++17")


@functools.cache
def compiler_version(name: str) -> str:
    """Raises if that compiler is missing."""
    if name == "nvrtc":
        return str(nvrtc.getVersion())
    if not (command := cupy.cuda.get_nvcc_path()):
        raise FileNotFoundError("it is not on PATH or in CUDA_PATH")
    return subprocess.check_output([*shlex.split(command), "--version"], text=True)


def compile_cubin(text: str, settings: Settings, target: int) -> bytes:
    """Needs no GPU. CuPy's RawModule would, and it would flush subnormal numbers to zero."""
    options = (*_OPTIONS, *settings.options)
    if settings.compiler == "nvcc":
        return bytes(compiler.compile_using_nvcc(text, options, arch=target))
    program = nvrtc.createProgram(text, "snn_cupy.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options, f"--gpu-architecture=sm_{target}"))
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, as of a string.
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def build(job: Job, settings: Settings) -> Kernel:
    writer = CudaWriter(job, settings.threads)
    source, target = writer.write(), architecture(job.device)

    def compile_kernel() -> Cubin:
        return Cubin(compile_cubin(source.text, settings, target), source.name)

    key = ("cupy", compiler_version(settings.compiler), target, *_OPTIONS, *settings.options)
    run = cuda_launcher(job, source, writer.tiling, key, compile_kernel)
    return Kernel(run, sum_width=writer.tiling.lanes)
