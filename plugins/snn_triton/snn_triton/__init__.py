"""The Triton backend of snncore. Importing this module does not import Triton."""

import os
from collections.abc import Callable, Hashable
from typing import Any

import torch

from snn_triton.recurrent import TritonRecurrentWriter
from snn_triton.writer import TritonWriter
from snncore.plugin import (
    BITS,
    CONVERSIONS,
    FOLD,
    INPUTS,
    MEMBERS,
    NOISE,
    OPERATIONS,
    PACKED,
    STEPS,
    STRIDES,
    TAPS,
    Backend,
    ColumnSums,
    Cubin,
    Job,
    Kernel,
    MatMul,
    MaxPool,
    MaxPoolBits,
    MaxUnpool,
    Moments,
    Normalize,
    NormGradient,
    Pack,
    PackCounts,
    PoolBits,
    RecurrentJob,
    Request,
    SpikeProduct,
    Staging,
    Task,
    Unpack,
    UnpackCounts,
    architecture,
    cuda_launcher,
    cuda_major,
    cuda_task_launcher,
    describe,
    driver_problems,
    gpu_problems,
    hookimpl,
    install_command,
    persistent_launcher,
    persistent_refusals,
    platform_problems,
)

_FLOAT8 = {"to_float8_e4m3fn", "to_float8_e5m2"}
_FIRST_WITH_FLOAT8 = 89
_TASKS = (
    Pack,
    Unpack,
    PackCounts,
    UnpackCounts,
    Moments,
    Normalize,
    NormGradient,
    ColumnSums,
    MaxPool,
    MaxPoolBits,
    PoolBits,
    MaxUnpool,
    MatMul,
    SpikeProduct,
    Staging,
)


class TritonBackend(Backend):
    name = "triton"
    api_version = 1
    priority = 30
    operations = OPERATIONS.union(
        CONVERSIONS,
        (BITS, FOLD, INPUTS, MEMBERS, NOISE, PACKED, STEPS, STRIDES, TAPS),
        (task.operation for task in _TASKS),
    )

    def __init__(self) -> None:
        # Triton's interpreter runs the kernels with NumPy, for tests and debugging.
        flag = os.environ.get("TRITON_INTERPRET", "").lower()
        self._interpreted = flag in ("1", "true", "on", "yes", "y")
        self.devices = ("cuda", "cpu") if self._interpreted else ("cuda",)

    def problems(self, device_type: str) -> list[str]:
        if device_type == "cuda" and (problems := platform_problems() or gpu_problems()):
            return problems
        use_cupy = f"use CuPy: {install_command(f'cupy-cuda{cuda_major()}')}"
        try:
            import triton  # noqa: F401
        except Exception as error:
            cure = "run pip install triton" if self._interpreted else use_cupy
            return [
                f"Triton does not import ({describe(error)}). Only torch's CUDA builds for Linux "
                f"bring it, so {cure}"
            ]
        if self._interpreted:
            return []
        from snn_triton.toolchain import ptxas

        version = ptxas(architecture(torch.device("cuda"))).version
        cure = f"update the driver, or {use_cupy}"
        return driver_problems("Triton's ptxas", int(version.partition(".")[0]), cure)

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
        recipe = _recipe("compile_job", source, job, writer.signature(), tiling.threads)
        run: Any = cuda_launcher(job, source, tiling, *recipe)
        processors = torch.cuda.get_device_properties(job.device).multi_processor_count
        at_once = run.resident_blocks() * processors * tiling.block if job.period else 0
        return Kernel(run, sum_width=tiling.block, at_once=at_once)

    def build_task(self, task: Task) -> Callable[..., object] | None:
        from snn_triton import products, staging, tasks

        def prepare(launch: tasks.Launch) -> Callable[..., object]:
            if self._interpreted:
                from snn_triton.interpreter import interpreted

                return interpreted(
                    launch.kernel, launch.grid.blocks, launch.grid.sizes, launch.constants
                )
            given = (launch.signature, launch.constants, launch.grid.threads)
            recipe = _recipe("compile_written", launch.kernel, task, *given)
            return cuda_task_launcher(task, launch.kernel.src, launch.grid, *recipe)

        if isinstance(task, SpikeProduct):
            return products.build(task, prepare)
        if isinstance(task, Staging):
            return staging.build(task, prepare)
        run = tasks.build(task, prepare)
        if run and self._interpreted and isinstance(task, Pack | Unpack):
            from snn_triton.interpreter import on_words

            return on_words(task, run)
        return run


def _build_recurrent(job: RecurrentJob) -> Kernel:
    writer = TritonRecurrentWriter(job)
    source = writer.write()
    recipe = _recipe("compile_for_threads", source, job, writer.signature(), writer.tiling.threads)
    return Kernel(persistent_launcher(job, writer, source, *recipe))


def _recipe(
    function: str, kernel: object, work: Job | Task, *settings: object
) -> tuple[Hashable, Callable[[], Cubin]]:
    """A kernel's key in the cache, and how that function of `compiler` makes it."""
    from snn_triton import compiler, toolchain

    given = (*settings, target := architecture(work.device))
    key = (toolchain.cache_key(target), repr(given))
    return key, lambda: getattr(compiler, function)(kernel, *given).as_cubin()


@hookimpl
def snncore_backends() -> list[Backend]:
    return [TritonBackend()]
