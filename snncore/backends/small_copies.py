"""Copies a few small tensors on a GPU in one launch.

Between two of our kernels, each `clone` costs the host several times as much as that launch.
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
    forms = ((tuple(each.shape), each.stride(), each.dtype) for each in like)  # It takes no Size.
    copies = [script.assign(script.call(allocator(device), *map(script.name, f))) for f in forms]
    with torch.cuda.device(device):
        kernel = cuda_driver.load(source(len(like)).encode(), "copy", 0, device.index)
    blocks, numbers = math.ceil(max(sizes) / _THREADS), [False] * 2 * len(like)
    launch = cuda_driver.KernelLaunch(device, kernel, blocks, _THREADS, numbers, sizes)
    launch.write(script, [*names, *copies])
    return copies


@functools.cache
def source(count: int) -> str:
    """The kernel as PTX, which the driver compiles. It takes the sources, targets and sizes."""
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
    return f""".version 6.0
.target sm_50
.address_size 64
.visible .entry copy({", ".join(f".param .u64 {name}" for name in names)}) {{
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
