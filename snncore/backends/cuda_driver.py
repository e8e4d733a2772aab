"""Loads and launches a compiled CUDA kernel through the driver.

Each library's own launch inspects every argument on every call, and Triton's first builds itself
with a C compiler. Both cost more than a small kernel.
"""

import ctypes
import functools
import hashlib
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from snncore import _torch
from snncore.backends.script import Script

# CUlaunchConfig: the grid, the block and the shared memory, then the stream and no attributes.
_SHAPE, _STREAM = "7I4x", "Q16x"
_INVALID_VALUE = 1
# A kernel's parameters may take 4,096 bytes on any driver that cannot count them for us.
_MAX_PARAMETERS_BEFORE_12_4 = 4096 // 8


class Function(NamedTuple):
    """A kernel that is loaded on a GPU."""

    handle: ctypes.c_void_p
    shared_bytes: int
    parameters: int  # At least as many as it has.


def launcher(
    device: torch.device,
    kernel: Function,
    blocks: int,
    threads: int,
    numbers: Sequence[bool],
    sizes: tuple[int, ...],
) -> Callable[..., Any]:
    """A function of the kernel's first parameters. `numbers` says which are doubles, not tensors.

    `sizes` come after those. Any further parameter is null, such as the pointers to scratch memory
    that Triton appends.
    """
    index, launch, function = device.index, _driver().cuLaunchKernelEx, kernel.handle
    shape = (blocks, 1, 1, threads, 1, 1, kernel.shared_bytes)
    values = [*[0] * len(numbers), *sizes]
    new_buffer = functools.partial(
        _new_buffer, shape, values + [0] * (kernel.parameters - len(values))
    )

    def launch_again(buffer: Any, addresses: Any) -> None:
        # A thread on which torch has launched nothing yet, such as autograd's, has no context.
        _enter_context(index)
        _check(launch(buffer, function, addresses, None))

    is_number = {f"a{i}": flag for i, flag in enumerate(numbers)}
    layout = struct.Struct(_STREAM + "".join("d" if flag else "Q" for flag in is_number.values()))
    given = (name if flag else f"{name}.data_ptr()" for name, flag in is_number.items())
    script = Script(is_number)
    idle = script.name([])  # A call takes a buffer out, so that no two threads share one.
    stream = script.call(_torch.current_cuda_stream, script.name(index))
    script.add(
        "try:",
        f"    buffer, addresses = taken = {idle}.pop()",
        "except IndexError:",
        f"    buffer, addresses = taken = {script.call(new_buffer)}",
        script.call(layout.pack_into, "buffer", str(struct.calcsize(_SHAPE)), stream, *given),
        f"if {script.call(launch, 'buffer', script.name(function), 'addresses', 'None')}:",
        f"    {script.call(launch_again, 'buffer', 'addresses')}",
        f"{idle}.append(taken)",
    )
    return script.returning([])


def _new_buffer(shape: tuple[int, ...], values: Sequence[int]) -> tuple[Any, Any]:
    """A launch's configuration, followed by 8 bytes for each parameter, and their addresses."""
    content = struct.pack(f"{_SHAPE}{_STREAM}{len(values)}q", *shape, 0, *values)
    buffer = (ctypes.c_uint64 * (len(content) // 8)).from_buffer_copy(content)
    end = ctypes.addressof(buffer) + len(content)
    return buffer, (ctypes.c_void_p * len(values))(*range(end - 8 * len(values), end, 8))


# Never unloaded, since a CUDA graph may replay a kernel long after its layer is gone.
_functions: dict[tuple[bytes, int], Function] = {}


def load(code: bytes, name: str, shared_bytes: int, index: int) -> Function:
    """The kernel `name` of a cubin, on the GPU `index`."""
    key = (hashlib.sha256(code).digest(), index)
    if key not in _functions:
        module, handle = ctypes.c_void_p(), ctypes.c_void_p()
        _enter_context(index)
        _check(_driver().cuModuleLoadData(ctypes.byref(module), code))
        _check(_driver().cuModuleGetFunction(ctypes.byref(handle), module, name.encode()))
        _functions[key] = Function(handle, shared_bytes, _count_parameters(handle))
    return _functions[key]


def _count_parameters(handle: ctypes.c_void_p) -> int:
    """The driver reads an address for each, so too few would crash the process."""
    if not hasattr(_driver(), "cuFuncGetParamInfo"):
        return _MAX_PARAMETERS_BEFORE_12_4
    count, offset, size = 0, ctypes.byref(ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t())
    while not (
        status := _driver().cuFuncGetParamInfo(handle, ctypes.c_size_t(count), offset, size)
    ):
        count += 1
    if status != _INVALID_VALUE:  # That is its answer for an index past the last.
        _check(status)
    return count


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
