"""The Triton backend of snncore. Importing this module does not import Triton."""

import functools
import hashlib
import os
from pathlib import Path

import torch

from snn_triton.writer import TritonWriter
from snncore.plugin import (
    CONVERSIONS,
    OPERATIONS,
    Backend,
    Cubin,
    Job,
    Kernel,
    Request,
    architecture,
    cuda_launcher,
    gpu_problems,
    hookimpl,
)

_FLOAT8 = {"to_float8_e4m3fn", "to_float8_e5m2"}
_FIRST_WITH_FLOAT8 = 89


class TritonBackend(Backend):
    name = "triton"
    api_version = 1
    priority = 30
    operations = OPERATIONS.union(CONVERSIONS)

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
                f"Triton does not import ({type(error).__name__}: {error}): install the version "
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

    def source(self, job: Job) -> str:
        return TritonWriter(job).write().text

    def build(self, job: Job) -> Kernel:
        import triton

        writer = TritonWriter(job)
        source, tiling = writer.write(), writer.tiling
        if self._interpreted:
            from snn_triton.interpreter import interpret

            return Kernel(interpret(source, tiling.blocks(job)), sum_width=tiling.block)
        signature, target = writer.signature(), architecture(job.device)

        def compile_kernel() -> Cubin:
            from snn_triton.compiler import compile_cubin

            return compile_cubin(source, signature, tiling, target)

        key = ("triton", triton.__version__, _fingerprint(), target, signature)
        run = cuda_launcher(job, source, tiling, key, compile_kernel)
        return Kernel(run, sum_width=tiling.block)


@functools.cache
def _fingerprint() -> str:
    """A binary depends on these files as much as on its own source."""
    paths = (Path(__file__).with_name(name) for name in ("compiler.py", "helpers.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


@hookimpl
def snncore_backends() -> list[Backend]:
    return [TritonBackend()]
