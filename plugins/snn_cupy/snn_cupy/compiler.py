"""Compiles a job's kernel through CuPy."""

import functools
import shlex
import subprocess
from collections.abc import Callable, Hashable

import cupy
import torch
from cupy.cuda import compiler, nvrtc

from snn_cupy.packing import packing_grid, packing_source
from snn_cupy.recurrent import CudaRecurrentWriter
from snn_cupy.settings import Settings
from snn_cupy.writer import CudaWriter
from snncore.plugin import (
    Cubin,
    Job,
    Kernel,
    Pack,
    RecurrentJob,
    Unpack,
    architecture,
    cuda_launcher,
    cuda_task_launcher,
    persistent_launcher,
)

# A fused multiply-add rounds once where torch rounds twice, which flips spikes.
_OPTIONS = ("--fmad=false", "--std=c++17")


@functools.cache
def compiler_version(name: str) -> str:
    """Returns the compiler's version. Raises if that compiler is missing."""
    if name == "nvrtc":
        return str(nvrtc.getVersion())
    if not (command := cupy.cuda.get_nvcc_path()):
        raise FileNotFoundError("it is not on PATH or in CUDA_PATH")
    return subprocess.check_output([*shlex.split(command), "--version"], text=True)


def compile_cubin(text: str, settings: Settings, target: int) -> bytes:
    """Compiles with no GPU. CuPy's RawModule would need one, and flush subnormals to zero."""
    options = (*_OPTIONS, *settings.options)
    if settings.compiler == "nvcc":
        return bytes(compiler.compile_using_nvcc(text, options, arch=target))
    program = nvrtc.createProgram(text, "snn_cupy.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options, f"--gpu-architecture=sm_{target}"))
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, a zero.
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _recipe(
    text: str, name: str, settings: Settings, device: torch.device
) -> tuple[Hashable, Callable[[], Cubin]]:
    """A kernel's key in the cache, and how to compile it."""
    target, version = architecture(device), compiler_version(settings.compiler)
    key = ("cupy", version, target, name, *_OPTIONS, *settings.options)
    return key, lambda: Cubin(compile_cubin(text, settings, target), name)


def build(job: Job, settings: Settings) -> Kernel:
    writer = CudaWriter(job, settings.threads)
    source = writer.write()
    recipe = _recipe(source.text, source.name, settings, job.device)
    return Kernel(cuda_launcher(job, source, writer.tiling, *recipe), sum_width=writer.tiling.lanes)


def build_recurrent(job: RecurrentJob, settings: Settings) -> Kernel:
    writer = CudaRecurrentWriter(job)
    source = writer.write()
    recipe = _recipe(source.text, source.name, settings, job.device)
    return Kernel(persistent_launcher(job, writer, source, *recipe))


def build_packing(task: Pack | Unpack, settings: Settings) -> Callable[..., object]:
    text = packing_source(task)
    recipe = _recipe(text, task.operation, settings, task.device)
    return cuda_task_launcher(task, text, packing_grid(task), *recipe)
