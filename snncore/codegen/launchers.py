"""Turns a compiled CUDA kernel into a `Kernel.run`, or into a task's function."""

import json
from collections.abc import Callable, Hashable
from typing import NamedTuple

from snncore.backends import cuda_driver
from snncore.backends.cache import cached_kernel
from snncore.backends.contract import Job, Number
from snncore.backends.tasks import Task
from snncore.codegen.source import Source
from snncore.codegen.tiling import Tiling


class Cubin(NamedTuple):
    """Machine code for one GPU architecture, and the kernel in it."""

    code: bytes
    name: str
    shared_bytes: int = 0


class Grid(NamedTuple):
    """How a task's kernel is launched. It takes pointers, then doubles, and then `sizes`."""

    blocks: int
    threads: int
    tensors: int
    numbers: int
    sizes: tuple[int, ...]


def cuda_launcher(
    job: Job, source: Source, tiling: Tiling, options: Hashable, compile: Callable[[], Cubin]
) -> Callable[..., object]:
    """A `Kernel.run` for a kernel that takes numbers as doubles and sizes as integers.

    `options` and `compile` are as in `cached_kernel`.
    """
    kernel = load_cubin(job, source.text, options, compile)
    shape = (tiling.blocks(job), tiling.threads)
    numbers = [isinstance(argument, Number) for argument in job.arguments]
    return cuda_driver.KernelLaunch(job.device, kernel, *shape, numbers, source.sizes)


def cuda_task_launcher(
    task: Task, source: str, grid: Grid, options: Hashable, compile: Callable[[], Cubin]
) -> Callable[..., object]:
    """A launcher for a task's kernel. It takes the tensors and numbers that `grid` counts."""
    kernel = load_cubin(task, source, options, compile)
    numbers = [False] * grid.tensors + [True] * grid.numbers
    shape = (grid.blocks, grid.threads)
    return cuda_driver.KernelLaunch(task.device, kernel, *shape, numbers, grid.sizes).function


def load_cubin(
    job: Job | Task, source: str, options: Hashable, compile: Callable[[], Cubin]
) -> cuda_driver.Function:
    def serialised() -> bytes:
        code, *about = compile()
        return json.dumps(about).encode() + b"\0" + code

    def load(stored: bytes) -> cuda_driver.Function:
        about, code = stored.split(b"\0", 1)
        name, shared_bytes = json.loads(about)
        return cuda_driver.load(code, name, shared_bytes, job.device.index)

    return cached_kernel(job, source, ("cubin", options), serialised, load)
