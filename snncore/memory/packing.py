"""`pack` and `unpack`: eight spikes to a byte."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from snncore.backends.selection import Preference
from snncore.backends.task_launch import addressable, run_task
from snncore.backends.tasks import Pack, Unpack

_PICKLE_VERSION = 1


class _Encoding(NamedTuple):
    """A dtype's values, read as integers."""

    word: torch.dtype
    one: int
    magnitude: int  # Every bit but the sign, so that -0.0 is no spike.


_ENCODINGS = {
    torch.float64: _Encoding(torch.int64, 0x3FF << 52, 2**63 - 1),
    torch.float32: _Encoding(torch.int32, 0x3F800000, 2**31 - 1),
    torch.bfloat16: _Encoding(torch.int16, 0x3F80, 2**15 - 1),
    torch.float16: _Encoding(torch.int16, 0x3C00, 2**15 - 1),
    torch.float8_e4m3fn: _Encoding(torch.int8, 0x38, 2**7 - 1),
    torch.float8_e5m2: _Encoding(torch.int8, 0x3C, 2**7 - 1),
    **dict.fromkeys((torch.bool, torch.uint8), _Encoding(torch.int8, 1, -1)),
}


@dataclass(frozen=True, eq=False)
class PackedSpikes:
    """Spikes of this `shape` and `dtype`, at one bit each.

    `bits` is a uint8 vector with eight spikes a byte in row-major order, the first spike in the
    lowest bit, and zeros after the last.
    """

    bits: Tensor
    shape: torch.Size
    dtype: torch.dtype

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", torch.Size(self.shape))
        _check_dtype(self.dtype)
        bits, length = self.bits, _byte_count(math.prod(self.shape))
        if not isinstance(bits, Tensor) or bits.dtype != torch.uint8:
            found = getattr(bits, "dtype", type(bits).__name__)
            raise TypeError(f"bits must be a uint8 tensor, as pack makes, but got {found}")
        if bits.shape != (length,) or min(self.shape, default=0) < 0:
            raise ValueError(
                f"spikes of the shape {list(self.shape)} take a vector of {length} bytes, but bits "
                f"has the shape {list(bits.shape)}"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "shape": tuple(self.shape), "version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"these spikes were saved in format {state['version']}, and this snncore reads "
                f"formats up to {_PICKLE_VERSION}. Upgrade snncore."
            )
        PackedSpikes.__init__(self, state["bits"], state["shape"], state["dtype"])


@_disable_dynamo  # Unlike torch.compiler.disable, it imports no compiler yet.
def pack(spikes: Tensor, *, check: bool = True) -> PackedSpikes:
    """Store a float, bool or uint8 tensor of 0s and 1s at one bit each, without its gradient.

    Any other value raises. That check waits for the GPU. Without it, all but 0 becomes 1.
    """
    if not isinstance(spikes, Tensor) or spikes.layout != torch.strided:
        found = getattr(spikes, "layout", type(spikes).__name__)
        raise TypeError(f"spikes must be a dense tensor, but got {found}")
    _check_dtype(spikes.dtype)
    flat = spikes.detach().contiguous().view(-1)
    check = check and spikes.dtype != torch.bool and not spikes.is_meta
    invalid = flat.new_zeros(1, dtype=torch.uint8) if check else None
    bits = pack_vector(flat, Preference.current(), invalid)
    if invalid is not None and invalid.item():
        values = flat if flat.itemsize > 1 else flat.float()
        raise ValueError(
            f"spikes must hold only 0 and 1, but holds {values[(values != 0) & (values != 1)][0]}. "
            "Counts do not fit in a bit. To store all but 0 as 1, pass check=False."
        )
    return PackedSpikes(bits, spikes.shape, spikes.dtype)


@_disable_dynamo
def unpack(packed: PackedSpikes) -> Tensor:
    """The spikes that `pack` was given, as a contiguous tensor on the device of `packed.bits`."""
    if not isinstance(packed, PackedSpikes):
        raise TypeError(f"packed must be what pack returns, but got a {type(packed).__name__}")
    bits, count = packed.bits.contiguous(), packed.shape.numel()
    return unpack_vector(bits, count, packed.dtype, Preference.current()).view(packed.shape)


def pack_vector(spikes: Tensor, preference: Preference, invalid: Tensor | None = None) -> Tensor:
    encoding, count = _ENCODINGS[spikes.dtype], len(spikes)
    bits = spikes.new_empty(_byte_count(count), dtype=torch.uint8)
    if count:
        task = Pack(spikes.device, count, *encoding, checked=invalid is not None)
        words = addressable(spikes).view(encoding.word)
        run_task(task, preference, words, bits, bits if invalid is None else invalid)
    return bits


def unpack_vector(bits: Tensor, count: int, dtype: torch.dtype, preference: Preference) -> Tensor:
    word, one, _ = _ENCODINGS[dtype]
    spikes = bits.new_empty(count, dtype=dtype)
    if count:
        task = Unpack(bits.device, count, word, one)
        run_task(task, preference, addressable(bits), spikes.view(word))
    return spikes


def _byte_count(count: int) -> int:
    return (count + 7) // 8


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in _ENCODINGS:
        raise TypeError(
            f"spikes must be one of {', '.join(map(str, _ENCODINGS)).replace('torch.', '')}, but "
            f"got {dtype}. Convert them with .float()."
        )
