"""Loads and launches a compiled CUDA kernel through the driver.

Each library's own launch inspects every argument on every call, and Triton's first builds itself
with a C compiler. Both cost more than a small kernel.
"""

import contextlib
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

# CUlaunchConfig: the grid, the block and the shared memory, then the stream and the attributes.
_SHAPE, _STREAM = "7I4x", "3Q"
_ATTRIBUTE = "Q3I52x"  # CUlaunchAttribute: an id, and a union of 64 bytes.
_COOPERATIVE, _CLUSTER_SIZE = 2, 4
_MAX_DYNAMIC_SHARED_BYTES, _DEFAULT_SHARED_BYTES = 8, 48 << 10
_INVALID_VALUE = 1
# The launch is out of resources, too large to be cooperative, or has too large a cluster.
_REFUSALS = (701, 720, 912)
_NON_BLOCKING = _THREAD_LOCAL = 1
_CAPTURE_INVALIDATED = 2
# A kernel's parameters may take 4,096 bytes on any driver that cannot count them for us.
_MAX_PARAMETERS_BEFORE_12_4 = 4096 // 8


class LaunchRefused(RuntimeError):
    """The part of the GPU that this stream may use cannot hold the kernel. Nothing has run."""


class Function(NamedTuple):
    """A kernel that is loaded on a GPU."""

    handle: ctypes.c_void_p
    shared_bytes: int
    parameters: int  # An upper bound on the number of the kernel's parameters.


class KernelLaunch:
    """Launches a kernel when called with its first parameters. `numbers` marks the doubles.

    The others are tensors, and `sizes` follow. Any further parameter is null, such as the pointers
    to scratch memory that Triton appends. Blocks that wait for each other must run at the same
    time: either each `cluster` of neighbours does, or all do if the launch is `cooperative`.
    """

    def __init__(
        self,
        device: torch.device,
        kernel: Function,
        blocks: int,
        threads: int,
        numbers: Sequence[bool],
        sizes: tuple[int, ...],
        *,
        cluster: int = 1,
        cooperative: bool = False,
    ) -> None:
        self._index, self._numbers = device.index, numbers
        self._function = ctypes.c_void_p.from_param(kernel.handle.value)
        self._shape = (blocks, 1, 1, threads, 1, 1, kernel.shared_bytes)
        self._values = [*[0] * len(numbers), *sizes]
        self._values += [0] * (kernel.parameters - len(self._values))
        self._attribute = None
        if cooperative or cluster > 1:
            fields = (_COOPERATIVE, 1, 0, 0) if cooperative else (_CLUSTER_SIZE, cluster, 1, 1)
            self._attribute = ctypes.create_string_buffer(struct.pack(_ATTRIBUTE, *fields))
        self._attributes = (ctypes.addressof(self._attribute), 1) if self._attribute else (0, 0)

    def resident_blocks(self) -> int:
        """How many of its blocks a multiprocessor can hold at once."""
        count, (threads, shared_bytes) = ctypes.c_int(), self._shape[3::3]
        query = _driver().cuOccupancyMaxActiveBlocksPerMultiprocessor
        _enter_context(self._index)
        _check(query(ctypes.byref(count), self._function, threads, ctypes.c_size_t(shared_bytes)))
        return count.value

    def resident_clusters(self) -> int:
        """How many of its clusters the GPU can hold at once."""
        count, (_, config, _) = ctypes.c_int(), self._new_buffer()
        _enter_context(self._index)
        _check(_driver().cuOccupancyMaxActiveClusters(ctypes.byref(count), self._function, config))
        return count.value

    def __call__(self, *arguments: torch.Tensor | float) -> None:
        self.function(*arguments)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """Returns the launch as a plain function, which is quicker to call."""
        arguments = [f"a{index}" for index in range(len(self._numbers))]
        script = Script(arguments)
        self.write(script, arguments)
        return script.returning([])

    def write(self, script: Script, arguments: Sequence[str]) -> None:
        """Adds the launch to a script. `arguments` names the variables that it passes."""
        layout = struct.Struct(_STREAM + "".join("d" if flag else "Q" for flag in self._numbers))
        pairs = zip(arguments, self._numbers, strict=True)
        values = (name if is_number else f"{name}.data_ptr()" for name, is_number in pairs)
        stream = script.call(_torch.current_cuda_stream, script.name(self._index))
        stream += ", {}, {}".format(*self._attributes)
        script.name(self._attribute)  # Keeps the buffer alive, since the script has its address.
        idle = script.name([])  # A call takes a buffer out, so that no two threads share one.
        launch = ("config", script.name(self._function), "addresses", "None")
        script.add(
            "try:",
            f"    buffer, config, addresses = taken = {idle}.pop()",
            "except IndexError:",
            f"    buffer, config, addresses = taken = {script.call(self._new_buffer)}",
            script.call(layout.pack_into, "buffer", str(struct.calcsize(_SHAPE)), stream, *values),
            f"if status := {script.call(_driver().cuLaunchKernelEx, *launch)}:",
            f"    {script.call(self._launch_again, 'status', *launch)}",
            f"{idle}.append(taken)",
        )

    def _new_buffer(self) -> tuple[Any, Any, Any]:
        """A buffer for the launch configuration and 8 bytes per parameter, and pointers to both."""
        count, config = len(self._values), (*self._shape, 0, *self._attributes)
        content = struct.pack(f"{_SHAPE}{_STREAM}{count}q", *config, *self._values)
        buffer = (ctypes.c_uint64 * (len(content) // 8)).from_buffer_copy(content)
        end = ctypes.addressof(buffer) + len(content)
        addresses = (ctypes.c_void_p * count)(*range(end - 8 * count, end, 8))
        return memoryview(buffer), ctypes.byref(buffer), ctypes.byref(addresses)

    def _launch_again(self, status: int, *arguments: Any) -> None:
        if status not in _REFUSALS:
            # A thread on which torch has launched nothing yet, such as autograd's, has no context.
            _enter_context(self._index)
            status = _driver().cuLaunchKernelEx(*arguments)
        _check(status)


# Never unloaded, since a CUDA graph may replay a kernel long after its layer is gone.
_functions: dict[tuple[bytes, str, int], Function] = {}


def load(code: bytes, name: str, shared_bytes: int, index: int) -> Function:
    """The kernel `name` of a cubin, on the GPU `index`."""
    key = (hashlib.sha256(code).digest(), name, index)
    if key not in _functions:
        module, handle = ctypes.c_void_p(), ctypes.c_void_p()
        _enter_context(index)
        _check(_driver().cuModuleLoadData(ctypes.byref(module), code))
        _check(_driver().cuModuleGetFunction(ctypes.byref(handle), module, name.encode()))
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            _check(_driver().cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
        _functions[key] = Function(handle, shared_bytes, _count_parameters(handle))
    return _functions[key]


def _count_parameters(handle: ctypes.c_void_p) -> int:
    """Counts a kernel's parameters. A launch reads an address for each, so too few would crash."""
    if not hasattr(_driver(), "cuFuncGetParamInfo"):
        return _MAX_PARAMETERS_BEFORE_12_4
    count, offset, size = 0, ctypes.byref(ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t())
    while not (
        status := _driver().cuFuncGetParamInfo(handle, ctypes.c_size_t(count), offset, size)
    ):
        count += 1
    if status != _INVALID_VALUE:  # The driver's answer for an index past the last parameter.
        _check(status)
    return count


def new_stream(index: int) -> torch.cuda.Stream:
    """A stream that nothing else uses. `torch.cuda.Stream()` hands out the same 32 in turn."""
    handle = ctypes.c_void_p()
    _enter_context(index)
    _check(_driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value, index)


def restart_spoiled_capture(stream: torch.cuda.Stream) -> None:
    """Replaces a capture with an empty one, if a forbidden call such as a wait has spoiled it."""
    handle, status = ctypes.c_void_p(stream.cuda_stream), ctypes.c_int()
    _check(_driver().cuStreamIsCapturing(handle, ctypes.byref(status)))
    if status.value == _CAPTURE_INVALIDATED:
        _driver().cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))  # Returns an error.
        _check(_driver().cuStreamBeginCapture_v2(handle, _THREAD_LOCAL))


def _enter_context(index: int) -> None:
    _check(_driver().cuCtxSetCurrent(_context(index)))


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """The GPU's primary context, which is the one that torch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(device), index))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def major_version() -> int | None:
    """The major version of the newest CUDA that the driver runs, if any. This starts no GPU."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        _driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        kind = LaunchRefused if status in _REFUSALS else RuntimeError
        raise kind(f"the CUDA driver reports {(name.value or b'').decode() or status}")
