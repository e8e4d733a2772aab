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
    """Machine `code` for one GPU architecture, and the `name` of the kernel in it.

    A block of that kernel needs `shared_bytes` of dynamic shared memory.

    Example:
        >>> cubin = snncore.plugin.Cubin(b"...", "forward")
    """

    code: bytes
    name: str
    shared_bytes: int = 0


class Grid(NamedTuple):
    """How a task's kernel is launched: as `blocks` blocks of `threads` threads.

    It takes `tensors` pointers, then `numbers` doubles, and then the integers in `sizes`.

    Example:
        >>> grid = snncore.plugin.Grid(blocks=8, threads=128, tensors=3, numbers=0, sizes=(8192,))
    """

    blocks: int
    threads: int
    tensors: int
    numbers: int
    sizes: tuple[int, ...]


def cuda_launcher(
    job: Job, source: Source, tiling: Tiling, options: Hashable, compile: Callable[[], Cubin]
) -> Callable[..., object]:
    """Return a `Kernel.run` for the `job`, whose kernel takes doubles for numbers.

    `source` and `tiling` are its writer's. `options` and `compile` are as in `cached_kernel`.

    Example:
        >>> run = snncore.plugin.cuda_launcher(job, source, tiling, key, build)  # doctest: +SKIP
    """
    kernel = load_cubin(job, source.text, options, compile)
    shape = (tiling.blocks(job), tiling.threads)
    numbers = [isinstance(argument, Number) for argument in job.arguments]
    return cuda_driver.KernelLaunch(job.device, kernel, *shape, numbers, source.sizes)


def cuda_task_launcher(
    task: Task, source: str, grid: Grid, options: Hashable, compile: Callable[[], Cubin]
) -> Callable[..., object]:
    """Return the function of a `task`, which launches the kernel of `source` as `grid` says.

    `options` and `compile` are as in `cached_kernel`.

    Example:
        >>> run = snncore.plugin.cuda_task_launcher(task, text, grid, key, build)  # doctest: +SKIP
    """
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
