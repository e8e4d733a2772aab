"""Copies and sums small tensors on a GPU, with kernels in PTX that the driver compiles.

Between two of our kernels, a `clone` or a `sum` costs the host twice as much as such a launch.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snncore.backends import cuda_driver
from snncore.backends.devices import allocator
from snncore.backends.layout import is_in_memory
from snncore.backends.script import Script

_THREADS = 256
_MAX_BYTES = 1 << 18  # A thread copies one byte, which is too slow for a larger tensor.
_MAX_TENSORS = 32
_WARP, _MAX_TERMS = 32, 1024  # One warp sums a row.
_HEADER = ".version 6.0\n.target sm_50\n.address_size 64"


def can_copy(tensors: Sequence[Tensor]) -> bool:
    return (
        0 < len(tensors) <= _MAX_TENSORS
        and torch.version.cuda is not None
        and all(t.is_cuda and t.is_contiguous() and is_in_memory(t) for t in tensors)
        and all(0 < t.nbytes <= _MAX_BYTES for t in tensors)
    )


def write_copies(script: Script, names: Sequence[str], like: Sequence[Tensor]) -> list[str]:
    """Adds the copying of the named tensors to a script, and returns the names of the copies.

    The tensors are laid out as `like`, and their GPU is the current one.
    """
    device, sizes = like[0].device, tuple(each.nbytes for each in like)
    # torch's fast allocator refuses a torch.Size, so each shape is a plain tuple.
    forms = ((tuple(each.shape), each.stride(), each.dtype) for each in like)
    copies = [script.assign(script.call(allocator(device), *map(script.name, f))) for f in forms]
    kernel = _load(_copy_source(len(like)), device)
    blocks, numbers = math.ceil(max(sizes) / _THREADS), [False] * 2 * len(like)
    launch = cuda_driver.KernelLaunch(device, kernel, blocks, _THREADS, numbers, sizes)
    launch.write(script, [*names, *copies])
    return copies


def can_sum(device: torch.device, dtype: torch.dtype, terms: int) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and dtype == torch.float32 and 0 < terms <= _MAX_TERMS


def write_sums(
    script: Script, name: str, device: torch.device, terms: int, pitch: int, shape: tuple[int, ...]
) -> str:
    """Adds the summing of each row of the named tensor, and returns the name of the sums.

    Those have `shape`. The rows are `pitch` elements apart, and their GPU is the current one.
    """
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    form = map(script.name, (shape, strides, torch.float32))
    sums = script.assign(script.call(allocator(device), *form))
    kernel = _load(_sum_source(), device)
    launch = cuda_driver.KernelLaunch(
        device, kernel, math.prod(shape), _WARP, [False, False], (terms, pitch)
    )
    launch.write(script, [name, sums])
    return sums


def _load(source: str, device: torch.device) -> cuda_driver.Function:
    with torch.cuda.device(device):
        return cuda_driver.load(source.encode(), "run", 0, device.index)


@functools.cache
def _copy_source(count: int) -> str:
    """PTX that copies `count` tensors, given the sources, the targets and their sizes in bytes."""
    names = [f"{group}{at}" for group in ("source", "target", "size") for at in range(count)]
    copies = (
        f"""
    ld.param.u64 address, [size{at}];
    setp.lt.u64 inside, place, address;
    ld.param.u64 address, [source{at}];
    add.u64 address, address, place;
    @inside ld.u8 value, [address];
    ld.param.u64 address, [target{at}];
    add.u64 address, address, place;
    @inside st.u8 [address], value;"""
        for at in range(count)
    )
    return f"""{_HEADER}
.visible .entry run({", ".join(f".param .u64 {name}" for name in names)}) {{
    .reg .pred inside;
    .reg .u16 value;
    .reg .u32 block, thread;
    .reg .u64 place, address;
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, {_THREADS}, thread;
    cvt.u64.u32 place, thread;{"".join(copies)}
    ret;
}}
"""


@functools.cache
def _sum_source() -> str:
    """PTX that sums rows in a fixed order: a lane adds every 32nd term, and the warp adds those."""
    terms = (
        f"""
    setp.gt.s32 inside, left, {first};
    mov.f32 value, 0.0;
    @inside ld.f32 value, [address + {4 * first}];
    add.f32 total, total, value;"""
        for first in range(0, _MAX_TERMS, _WARP)
    )
    lanes = (
        f"""
    shfl.sync.bfly.b32 value, total, {distance}, 31, -1;
    add.f32 total, total, value;"""
        for distance in (16, 8, 4, 2, 1)
    )
    names = ("source", "target", "terms", "pitch")
    return f"""{_HEADER}
.visible .entry run({", ".join(f".param .u64 {name}" for name in names)}) {{
    .reg .pred inside;
    .reg .f32 value, total;
    .reg .b32 row, lane, left, place;
    .reg .u64 address;
    mov.u32 row, %ctaid.x;
    mov.u32 lane, %tid.x;
    ld.param.u32 left, [terms];
    sub.s32 left, left, lane;
    ld.param.u32 place, [pitch];
    mad.lo.u32 place, row, place, lane;
    ld.param.u64 address, [source];
    mad.wide.u32 address, place, 4, address;
    mov.f32 total, 0.0;{"".join(terms)}{"".join(lanes)}
    ld.param.u64 address, [target];
    mad.wide.u32 address, row, 4, address;
    setp.eq.u32 inside, lane, 0;
    @inside st.f32 [address], total;
    ret;
}}
"""
