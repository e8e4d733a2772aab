"""Loads and launches a compiled CUDA kernel through the driver.

Each library's own launch inspects every argument on every call, and Triton's first builds itself
with a C compiler. Both cost more than a small kernel.
"""

import ctypes
import functools
import hashlib
import json
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from snncore import _torch
from snncore.backends.cache import cached_kernel
from snncore.backends.contract import Job, Number
from snncore.backends.script import Script
from snncore.backends.tasks import Task
from snncore.codegen.tiling import Tiling
from snncore.codegen.writer import Source

# CUlaunchConfig: the grid, the block and the shared memory, then the stream and no attributes.
_SHAPE, _STREAM = "7I4x", "Q16x"
# Triton appends pointers to scratch memory that these kernels never use. They are given as null.
_SPARE_PARAMETERS = 4
_Loaded = tuple[ctypes.c_void_p, int]  # A function, and the bytes of shared memory that it needs.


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
    kernel, shape = _load(job, source.text, options, compile), (tiling.blocks(job), tiling.threads)
    numbers = [isinstance(argument, Number) for argument in job.arguments]
    return _write_run(job.device, kernel, *shape, numbers, source.sizes)


def cuda_task_launcher(
    task: Task, source: str, grid: Grid, options: Hashable, compile: Callable[[], Cubin]
) -> Callable[..., object]:
    """The same for a task. It is called with the tensors and numbers that `grid` counts."""
    kernel = _load(task, source, options, compile)
    numbers = [False] * grid.tensors + [True] * grid.numbers
    return _write_run(task.device, kernel, grid.blocks, grid.threads, numbers, grid.sizes)


def _load(job: Job | Task, source: str, options: Hashable, compile: Callable[[], Cubin]) -> _Loaded:
    def serialised() -> bytes:
        code, *about = compile()
        return json.dumps(about).encode() + b"\0" + code

    def load(stored: bytes) -> _Loaded:
        about, code = stored.split(b"\0", 1)
        name, shared_bytes = json.loads(about)
        return _function(code, name, job.device.index), shared_bytes

    return cached_kernel(job, source, ("cubin", options), serialised, load)


def _write_run(
    device: torch.device,
    kernel: _Loaded,
    blocks: int,
    threads: int,
    numbers: Sequence[bool],
    sizes: tuple[int, ...],
) -> Callable[..., Any]:
    index, launch, (function, shared_bytes) = device.index, _driver().cuLaunchKernelEx, kernel
    shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
    new_buffer = functools.partial(_new_buffer, shape, len(numbers), sizes)

    def launch_again(buffer: Any, addresses: Any) -> None:
        # A thread on which torch has launched nothing yet, such as autograd's, has no context.
        _enter_context(index)
        _check(launch(buffer, function, addresses, None))

    is_number = {f"a{i}": flag for i, flag in enumerate(numbers)}
    layout = struct.Struct(_STREAM + "".join("d" if flag else "Q" for flag in is_number.values()))
    values = (name if flag else f"{name}.data_ptr()" for name, flag in is_number.items())
    script = Script(is_number)
    idle = script.name([])  # A call takes a buffer out, so that no two threads share one.
    stream = script.call(_torch.current_cuda_stream, script.name(index))
    script.add(
        "try:",
        f"    buffer, addresses = taken = {idle}.pop()",
        "except IndexError:",
        f"    buffer, addresses = taken = {script.call(new_buffer)}",
        script.call(layout.pack_into, "buffer", str(struct.calcsize(_SHAPE)), stream, *values),
        f"if {script.call(launch, 'buffer', script.name(function), 'addresses', 'None')}:",
        f"    {script.call(launch_again, 'buffer', 'addresses')}",
        f"{idle}.append(taken)",
    )
    return script.returning([])


def _new_buffer(shape: tuple[int, ...], arguments: int, sizes: tuple[int, ...]) -> tuple[Any, Any]:
    """A launch's configuration, followed by 8 bytes for each parameter, and their addresses."""
    values = [*[0] * arguments, *sizes, *[0] * _SPARE_PARAMETERS]
    content = struct.pack(f"{_SHAPE}{_STREAM}{len(values)}q", *shape, 0, *values)
    buffer = (ctypes.c_uint64 * (len(content) // 8)).from_buffer_copy(content)
    end = ctypes.addressof(buffer) + len(content)
    return buffer, (ctypes.c_void_p * len(values))(*range(end - 8 * len(values), end, 8))


# Never unloaded, since a CUDA graph may replay a kernel long after its layer is gone.
_functions: dict[tuple[bytes, int], ctypes.c_void_p] = {}


def _function(code: bytes, name: str, index: int) -> ctypes.c_void_p:
    key = (hashlib.sha256(code).digest(), index)
    if key not in _functions:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        _enter_context(index)
        _check(_driver().cuModuleLoadData(ctypes.byref(module), code))
        _check(_driver().cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
        _functions[key] = function
    return _functions[key]


def _enter_context(index: int) -> None:
    _check(_driver().cuCtxSetCurrent(_context(index)))


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """The one that torch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(device), index))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"the CUDA driver reports {(name.value or b'').decode() or status}")
