"""`packed_spikes`: saved-tensor hooks that keep spikes compact, and all else as it is."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snncore.backends.selection import Preference
from snncore.memory import origin
from snncore.memory.packing import pack_vector, unpack_vector

# A restored view keeps its offset modulo this. Libraries choose their kernels by alignment, and
# another kernel may round differently.
_ALIGNED_ELEMENTS = 512
_Restore = Callable[[], Tensor]
_Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def _current_hooks() -> _Hooks | None:
    hooks: _Hooks | None = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


class packed_spikes:
    """While this is active, the spikes that layers save for backward take one bit each.

    It holds for the spikes that this thread's neurons fire inside it, and for their views. No
    result changes. With `as_bool`, they take a byte each.
    """

    def __init__(self, *, as_bool: bool = False) -> None:
        if not isinstance(as_bool, bool):
            raise TypeError(f"as_bool must be True or False, but got {as_bool!r:.80}")
        self._kept_as = "bool" if as_bool else "bits"

    def __enter__(self) -> None:
        if not torch.compiler.is_compiling():  # The compiler decides for itself what to save.
            saver = _Saver(self._kept_as, origin.scope.kept_as, _current_hooks())
            torch._C._autograd._push_saved_tensors_default_hooks(saver, _restore)
            origin.scope.kept_as = self._kept_as

    def __exit__(self, *error: object) -> None:
        if not torch.compiler.is_compiling():
            hooks: Any = _current_hooks()
            origin.scope.kept_as = hooks[0].kept_outside
            torch._C._autograd._pop_saved_tensors_default_hooks()


def foreign_hook() -> object:
    """The innermost hook for saving tensors that is not `packed_spikes`, if there is one."""
    hooks = _current_hooks()
    while hooks and isinstance(hooks[0], _Saver):
        hooks = hooks[0].outer
    return hooks and hooks[0]


def _restore(restore: _Restore) -> Tensor:
    return restore()


class _Saver:
    """torch calls only the innermost hooks, so it hands what it keeps to those outside it."""

    def __init__(self, kept_as: str, kept_outside: str | None, outer: _Hooks | None) -> None:
        self.kept_as, self.kept_outside, self.outer = kept_as, kept_outside, outer

    def __call__(self, tensor: Tensor) -> _Restore:
        # torch may save from inside a function that an optimized model's mode has not seen.
        with torch._C.DisableTorchFunction():
            spikes = origin.identify(tensor)
            return self._keep(tensor) if spikes is None else self._keep_spikes(tensor, spikes)

    def _keep(self, tensor: Tensor) -> _Restore:
        if self.outer:
            return functools.partial(self.outer[1], self.outer[0](tensor))
        # Detached, or an op that saves its own result would hold itself alive.
        return functools.partial(_unchanged, tensor.detach(), tensor._version)

    def _keep_spikes(self, tensor: Tensor, spikes: origin.Spikes) -> _Restore:
        preference, is_bits, dtype = Preference.current(), self.kept_as == "bits", tensor.dtype

        def compact() -> Tensor:
            whole = tensor.detach().as_strided((spikes.count,), (1,), 0)
            return pack_vector(whole, preference) if is_bits else whole.bool()

        kept = spikes.shared_copy(self.kept_as, compact)
        fetch = self._keep(kept) if self.outer else lambda: kept
        shape, strides, end = tensor.shape, tensor.stride(), origin.end_of(tensor)
        offset = int(tensor.storage_offset()) % _ALIGNED_ELEMENTS
        start = int(tensor.storage_offset()) - offset

        def restore() -> Tensor:
            if is_bits:
                bits = fetch()[start // 8 : (end + 7) // 8]
                part = unpack_vector(bits, end - start, dtype, preference)
            else:
                part = fetch()[start:end].to(dtype)
            return part.as_strided(shape, strides, offset)

        return restore


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """torch skips this check for a tensor that went through hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor is at version {tensor._version}, and was saved at "
            f"version {version}. Write that operation out of place."
        )
    return tensor
