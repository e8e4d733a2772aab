"""The Triton backend of snncore. Importing this module does not import Triton."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import torch

from snn_triton.recurrent import TritonRecurrentWriter
from snn_triton.writer import TritonWriter
from snncore.plugin import (
    BITS,
    CONVERSIONS,
    FOLD,
    INPUTS,
    OPERATIONS,
    Backend,
    Cubin,
    Job,
    Kernel,
    MatMul,
    MaxPool,
    MaxPoolBits,
    MaxUnpool,
    Moments,
    Pack,
    RecurrentJob,
    Request,
    Task,
    Unpack,
    architecture,
    cuda_launcher,
    cuda_task_launcher,
    describe,
    gpu_problems,
    hookimpl,
    persistent_launcher,
    persistent_refusals,
)

_FLOAT8 = {"to_float8_e4m3fn", "to_float8_e5m2"}
_FIRST_WITH_FLOAT8 = 89
_TASKS = (Pack, Unpack, Moments, MaxPool, MaxPoolBits, MaxUnpool, MatMul)


class TritonBackend(Backend):
    name = "triton"
    api_version = 1
    priority = 30
    operations = OPERATIONS.union(
        CONVERSIONS, (BITS, FOLD, INPUTS), (task.operation for task in _TASKS)
    )

    def __init__(self) -> None:
        # Triton's interpreter runs the kernels with NumPy, for tests and debugging.
        flag = os.environ.get("TRITON_INTERPRET", "").lower()
        self._interpreted = flag in ("1", "true", "on", "yes", "y")
        self.devices = ("cuda", "cpu") if self._interpreted else ("cuda",)

    def problems(self, device_type: str) -> list[str]:
        problems = gpu_problems() if device_type == "cuda" else []
        if device_type == "cuda" and torch.version.hip:
            problems.append("its kernels are for NVIDIA GPUs: use the reference backend on ROCm")
        try:
            import triton  # noqa: F401
        except Exception as error:
            problems.append(
                f"Triton does not import ({describe(error)}): install the version "
                "that your torch asks for"
            )
        return problems

    def refusals(self, request: Request) -> list[str]:
        reasons = super().refusals(request)
        needs_float8 = request.device.type == "cuda" and request.operations & _FLOAT8
        if needs_float8 and (found := architecture(request.device)) < _FIRST_WITH_FLOAT8:
            reasons.append(
                f"float8 needs a GPU of sm_{_FIRST_WITH_FLOAT8} or later, and this is sm_{found}"
            )
        return reasons

    def recurrent_refusals(self, job: RecurrentJob) -> list[str]:
        if self._interpreted and torch.cuda.is_available():
            return ["its interpreter cannot run blocks side by side"]
        return persistent_refusals(job)

    def source(self, job: Job) -> str:
        if isinstance(job, RecurrentJob):
            return TritonRecurrentWriter(job).write().text
        return TritonWriter(job).write().text

    def build(self, job: Job) -> Kernel:
        if isinstance(job, RecurrentJob):
            return _build_recurrent(job)
        writer = TritonWriter(job)
        source, tiling = writer.write(), writer.tiling
        if self._interpreted:
            from snn_triton.interpreter import interpret

            return Kernel(interpret(source, tiling.blocks(job)), sum_width=tiling.block)
        signature, target = writer.signature(), architecture(job.device)

        def compile_kernel() -> Cubin:
            from snn_triton.compiler import compile_cubin

            return compile_cubin(source, signature, tiling, target)

        key = (_toolchain(), target, signature)
        run = cuda_launcher(job, source, tiling, key, compile_kernel)
        return Kernel(run, sum_width=tiling.block)

    def build_task(self, task: Task) -> Callable[..., object] | None:
        from snn_triton import tasks

        def prepare(launch: tasks.Launch) -> Callable[..., object]:
            if self._interpreted:
                from snn_triton.interpreter import interpreted

                return interpreted(
                    launch.kernel, launch.grid.blocks, launch.grid.sizes, launch.constants
                )
            given = (
                launch.signature,
                launch.constants,
                launch.grid.threads,
                architecture(task.device),
            )

            def compile_kernel() -> Cubin:
                from snn_triton.compiler import as_cubin, compile_written

                return as_cubin(compile_written(launch.kernel, *given))

            key = (_toolchain(), repr(given))
            return cuda_task_launcher(task, launch.kernel.src, launch.grid, key, compile_kernel)

        run = tasks.build(task, prepare)
        if run and self._interpreted and isinstance(task, Pack | Unpack):
            from snn_triton.interpreter import on_words

            return on_words(task, run)
        return run


def _build_recurrent(job: RecurrentJob) -> Kernel:
    writer = TritonRecurrentWriter(job)
    source = writer.write()
    given = (writer.signature(), writer.tiling.threads, architecture(job.device))

    def compile_kernel() -> Cubin:
        from snn_triton.compiler import as_cubin, compile_for_threads

        return as_cubin(compile_for_threads(source, *given))

    return Kernel(persistent_launcher(job, writer, source, (_toolchain(), given), compile_kernel))


@functools.cache
def _toolchain() -> tuple[str, ...]:
    """A binary depends on these files as much as on its own source."""
    import triton

    paths = (Path(__file__).with_name(name) for name in ("compiler.py", "helpers.py", "kernels.py"))
    return (
        "triton",
        triton.__version__,
        hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest(),
    )


@hookimpl
def snncore_backends() -> list[Backend]:
    return [TritonBackend()]
