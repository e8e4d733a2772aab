"""The CuPy backend of snncore. Importing this module does not import CuPy."""

import functools
from collections.abc import Callable

from snn_cupy.diagnosis import installation_problems
from snn_cupy.settings import Settings
from snn_cupy.writer import CudaWriter
from snncore.plugin import (
    INPUTS,
    OPERATIONS,
    Backend,
    Job,
    Kernel,
    Pack,
    Task,
    Unpack,
    gpu_problems,
    hookimpl,
)


class CupyBackend(Backend):
    name = "cupy"
    api_version = 1
    priority = 20
    devices: tuple[str, ...] = ("cuda",)
    operations = OPERATIONS | {INPUTS, Pack.operation, Unpack.operation}
    source_suffix = ".cu"

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.from_environment()

    def problems(self, device_type: str) -> list[str]:
        return installation_problems(self.settings) + gpu_problems()

    def source(self, job: Job) -> str:
        return CudaWriter(job, self.settings.threads).write().text

    def build(self, job: Job) -> Kernel:
        from snn_cupy.compiler import build

        return build(job, self.settings)

    def build_task(self, task: Task) -> Callable[..., object] | None:
        from snn_cupy.compiler import build_packing

        return build_packing(task, self.settings) if isinstance(task, Pack | Unpack) else None


@hookimpl
def snncore_backends() -> list[Backend]:
    return [CupyBackend()]
