"""The Numba backend of snncore. Importing this module does not import Numba."""

import functools
from collections.abc import Callable
from importlib import metadata

from snn_numba.recurrent import CpuRecurrentWriter, refusals
from snn_numba.writers import CpuWriter, CudaWriter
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
    cuda_major,
    describe,
    driver_problems,
    gpu_problems,
    hookimpl,
    install_command,
    platform_problems,
)


class NumbaBackend(Backend):
    name = "numba"
    api_version = 1
    priority = 10
    devices: tuple[str, ...] = ("cpu", "cuda")
    operations = OPERATIONS | {INPUTS, MEMBERS, NOISE, TAPS, Pack.operation, Unpack.operation}

    def problems(self, device_type: str) -> list[str]:
        if device_type != "cuda":
            return _cpu_problems()
        return platform_problems() or gpu_problems() or _cuda_problems()

    def recurrent_refusals(self, job: RecurrentJob) -> list[str]:
        return refusals(job)

    def source(self, job: Job) -> str:
        if isinstance(job, RecurrentJob):
            return CpuRecurrentWriter(job).write().text
        return (CudaWriter if job.device.type == "cuda" else CpuWriter)(job).write().text

    def build(self, job: Job) -> Kernel:
        if job.device.type == "cuda":
            from snn_numba.gpu import build
        else:
            from snn_numba.cpu import build
        return build(job)

    def build_task(self, task: Task) -> Callable[..., object] | None:
        if task.device.type == "cuda":
            from snn_numba.gpu import build_packing
        else:
            from snn_numba.cpu import build_packing
        return build_packing(task) if isinstance(task, Pack | Unpack) else None


@functools.cache
def _cpu_problems() -> list[str]:
    try:
        import snn_numba.cpu  # noqa: F401
    except Exception as error:
        return [f"Numba does not import ({describe(error)}): run {install_command('numba-cpu')}"]
    return []


@functools.cache
def _cuda_problems() -> list[str]:
    try:
        from snn_numba.gpu import compiler_versions

        *_, (linker, _) = compiler_versions()
    except Exception as error:
        install = install_command("numba-cuda12" if cuda_major() == 12 else "numba")
        return [
            f"numba-cuda does not load ({describe(error)}): run {install}, which also brings the "
            "NumPy below 2.5 that it needs"
        ]
    # Only CUDA 13 has a package of this name, and numba-cuda prefers its NVVM to any other.
    cure = f"run pip uninstall nvidia-nvvm, then {install_command('numba-cuda12')}"
    if linker == 12 and any(True for _ in metadata.distributions(name="nvidia-nvvm")):
        return [f"its NVVM is of CUDA 13, and its linker of CUDA 12: {cure}"]
    return driver_problems("its linker", linker, cure)


@hookimpl
def snncore_backends() -> list[Backend]:
    return [NumbaBackend()]
