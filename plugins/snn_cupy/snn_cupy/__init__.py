"""The CuPy backend of snncore. Importing this module does not import CuPy."""

import functools
from collections.abc import Callable

from snn_cupy.diagnosis import installation_problems
from snn_cupy.recurrent import CudaRecurrentWriter
from snn_cupy.settings import Settings
from snn_cupy.writer import CudaWriter
from snncore.plugin import (
    INPUTS,
    MEMBERS,
    NOISE,
    OPERATIONS,
    TAPS,
    Backend,
    Job,
    Kernel,
    Pack,
    RecurrentJob,
    Task,
    Unpack,
    gpu_problems,
    hookimpl,
    persistent_refusals,
    platform_problems,
)


class CupyBackend(Backend):
    name = "cupy"
    api_version = 1
    priority = 20
    devices: tuple[str, ...] = ("cuda",)
    operations = OPERATIONS | {INPUTS, MEMBERS, NOISE, TAPS, Pack.operation, Unpack.operation}
    source_suffix = ".cu"

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.from_environment()

    def problems(self, device_type: str) -> list[str]:
        return platform_problems() or installation_problems(self.settings) + gpu_problems()

    def recurrent_refusals(self, job: RecurrentJob) -> list[str]:
        return persistent_refusals(job)

    def source(self, job: Job) -> str:
        if isinstance(job, RecurrentJob):
            return CudaRecurrentWriter(job).write().text
        return CudaWriter(job, self.settings.threads).write().text

    def build(self, job: Job) -> Kernel:
        from snn_cupy.compiler import build, build_recurrent

        if isinstance(job, RecurrentJob):
            return build_recurrent(job, self.settings)
        return build(job, self.settings)

    def build_task(self, task: Task) -> Callable[..., object] | None:
        from snn_cupy.compiler import build_packing

        return build_packing(task, self.settings) if isinstance(task, Pack | Unpack) else None


@hookimpl
def snncore_backends() -> list[Backend]:
    return [CupyBackend()]
