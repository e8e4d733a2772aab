"""All that a replay needs of CUDA."""

import contextlib
import functools
import gc
import operator
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends import cuda_driver
from snncore.compiler.cuda_graphs.graph import CudaGraph

_T = TypeVar("_T")
_one_at_a_time = threading.RLock()
_SETTINGS = [
    *(
        _torch.flag_reader(f"cudnn_{name}", f"cudnn.{name}")
        for name in ("enabled", "benchmark", "deterministic")
    ),
    *_torch.REDUCTIONS,
    *(
        getattr(torch.backends.cuda, f"{name}_sdp_enabled")
        for name in ("flash", "mem_efficient", "cudnn")
    ),
]


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def is_recording() -> bool:
    """Whether the caller is recording a graph of their own."""
    return bool(torch.cuda.is_current_stream_capturing())


def stream(device: torch.device) -> Hashable:
    return torch.cuda.current_stream(device)


def stream_key(device: torch.device) -> int:
    """As `stream`, for a key that each call makes."""
    return _torch.current_cuda_stream(device.index) if device.type == "cuda" else 0


def settings() -> Hashable:
    """Those of torch's that choose kernels, and that Dynamo does not guard."""
    return *map(operator.call, _SETTINGS), _torch.precisions()


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Call `record` only inside it. It keeps cuBLAS's workspaces out of the recordings' pools.

    torch allocates one at a thread's first product on a stream, and all later graphs write to it.
    So a small graph makes them first, in a pool that never holds a tensor of the model. If torch
    frees them later, they stay in that pool, where the graphs can go on using them.
    """
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise RuntimeError(f"the {allocator} allocator has no pools for graphs")
    with _one_at_a_time, _no_collection():
        _multiply_in_both_passes(device)  # cuBLAS cannot start up during a recording.
        pool, first_graph = _workspace_pool(stream(device))
        _, graph = record(lambda: _multiply_in_both_passes(device), device, pool)
        first_graph[:] = first_graph or [graph]
        # A pool can give nothing back, so its freed blocks must merge to serve larger tensors.
        with _torch.expandable_segments():
            yield  # `graph` lives until here, since torch may free the workspaces with it.


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Stops the collector from freeing a graph, which would spoil a recording."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_collecting:
            gc.enable()


@functools.cache
def _workspace_pool(replaying: Hashable) -> tuple[Any, list[object]]:
    """The pool for the graphs of one stream, and a place for the graph that keeps it allocated."""
    return new_pool(), []


@functools.cache
def start_cublas(device: torch.device, stream: Hashable) -> None:
    """Has torch allocate that stream's workspaces. Later they would pin a large, freed block."""
    _multiply_in_both_passes(device)


def _multiply_in_both_passes(device: torch.device) -> None:
    """Uses cuBLAS and cuBLASLt, on this thread and on the one that runs backward."""

    def multiply(_: object = None) -> None:
        square = torch.ones(16, 16, dtype=torch.float32, device=device)
        torch.addmm(square[0], square, square @ square)

    multiply()
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones((), device=device, requires_grad=True)
        leaf.register_hook(multiply)
        leaf.clone().backward()


def record(
    work: Callable[[], _T], device: torch.device, pool: Any
) -> tuple[_T, Callable[[], Tensor | None]]:
    """Runs nothing. It returns what `work` does, and `CudaGraph.replay` to fill those tensors."""
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(stream(device))):
        graph = CudaGraph(device)
        return graph.record(work, pool), graph.replay


@functools.cache
def _side_stream(replaying: Any) -> torch.cuda.Stream:
    """The stream that records the graphs which another replays.

    Graphs that one stream has recorded share its workspaces, so they must never run at once.
    """
    return cuda_driver.new_stream(replaying.device_index)


def reserved_bytes(device: torch.device) -> int:
    """What torch holds, once it has given back all that it can."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def free_bytes(device: torch.device) -> int:
    """What neither torch nor another process holds."""
    return torch.cuda.mem_get_info(device)[0]


def unallocated_bytes(device: torch.device) -> int:
    """What no tensor takes. That includes the idle memory of the pools."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_bytes(device) + cached
