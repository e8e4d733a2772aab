"""Memory for a CPU kernel's large outputs, on Linux.

The C library takes a large block from the system each time, and faulting in its pages outlasts the
kernel. So these blocks use huge pages, and the last few that were freed are used again.
"""

import contextlib
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 << 20
# Linux's own numbers. A Python that was built on old headers, as conda's is, lacks their names.
_MADV_FREE, _MADV_HUGEPAGE = 8, 14
# No lock: a tensor can be freed at any moment, and each operation on a deque is atomic.
_spare: deque[mmap.mmap] = deque(maxlen=8)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < 2 * _HUGE_PAGE or sys.platform != "linux":
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    block = _take(math.ceil(size / _HUGE_PAGE) * _HUGE_PAGE)
    view = memoryview(block)[:size]  # The storage holds it for as long as any tensor needs it.
    weakref.finalize(view, _give_back, block).atexit = False
    storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def _take(size: int) -> mmap.mmap:
    for block in reversed(_spare.copy()):
        if len(block) == size:
            with contextlib.suppress(ValueError, IndexError):  # Another thread got there first.
                _spare.remove(block)
                return block
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    _advise(block, _MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    _advise(block, _MADV_FREE)  # The system may take its pages whenever memory runs short.
    _spare.append(block)


def _advise(block: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # A kernel that lacks the feature.
        block.madvise(advice)
