"""`packed_spikes`: saved-tensor hooks that keep spikes compact, and all else as it is."""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference
from snncore.errors import check_flag
from snncore.memory import origin
from snncore.memory.packing import pack_memory, unpack_memory
from snncore.memory.thread_state import ThreadState
from snncore.memory.watching import WatchingMode, current_mode

# A restored view keeps its offset modulo this. Libraries choose their kernels by alignment, and
# another kernel may round differently.
_ALIGNED_ELEMENTS = 512
_T = TypeVar("_T")
_Restore = Callable[[], Tensor]


class packed_spikes:
    """While this is active, the spikes that layers save for backward take one bit each.

    It applies to the spikes that this thread's neurons fire inside it, and to their views. No
    result changes.

    Args:
        as_bool: Keep a byte for each spike, and not a bit.

    Example:
        >>> net = nn.Sequential(snncore.PLIF(), nn.Linear(8, 3))
        >>> with snncore.packed_spikes():
        ...     loss = net(torch.randn(4, 2, 8)).sum()
        >>> loss.backward()
    """

    def __init__(self, *, as_bool: bool = False) -> None:
        check_flag("as_bool", as_bool)
        self._kept_as = "bool" if as_bool else "bits"

    @_torch.never_compiled
    def __enter__(self) -> None:
        if _can_pack():
            before, is_watched = ThreadState(), current_mode() is not None
            _entered.contexts.append((self, before, is_watched))
            start_packing(self._kept_as)
            if not is_watched:
                _torch.push_function_mode(WatchingMode())

    @_torch.never_compiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context = None
        while _can_pack() and context is not self:  # An interrupt may have left inner ones.
            context, before, is_watched = _entered.contexts.pop()
        if context and error is not None:
            before.restore(error)
        elif context:
            if not is_watched:
                _torch.pop_function_mode()
            stop_packing()


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[tuple[packed_spikes, ThreadState, bool]] = []


_entered = _Entered()


def start_packing(kept_as: str) -> None:
    """Starts packing on this thread. The caller must run under a `WatchingMode`."""
    if origin.scope.kept_as is None:
        origin.scope.visit = object()
    saver = _Saver(kept_as, origin.scope.kept_as, _torch.saved_tensor_hooks())
    _torch.push_saved_tensor_hooks(saver, operator.call)
    origin.scope.kept_as = kept_as


def stop_packing() -> None:
    hooks: Any = _torch.saved_tensor_hooks()
    origin.scope.kept_as = hooks[0].kept_outside
    _torch.pop_saved_tensor_hooks()


def _can_pack() -> bool:
    """Whether packing is available. Under torch.compile, the compiler decides what to save."""
    return not torch.compiler.is_compiling() and not _torch.PACKING.is_off()


def foreign_hook() -> object:
    """The innermost hook for saving tensors that is not `packed_spikes`, if there is one."""
    hooks = _torch.saved_tensor_hooks()
    while hooks and isinstance(hooks[0], _Saver):
        hooks = hooks[0].outer
    return hooks[0] if hooks else None


def saving_only(tensor: Tensor, layer: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Calls a layer whose saved tensors cannot be spikes, except perhaps for `tensor`.

    If `tensor` is not spikes either, this skips the hooks, which cost two Python calls a tensor.
    """
    hooks = _torch.saved_tensor_hooks()
    if not hooks or type(hooks[0]) is not _Saver or hooks[0].outer or origin.identify(tensor):
        return layer(*args, **kwargs)
    _torch.pop_saved_tensor_hooks()
    try:
        return layer(*args, **kwargs)
    finally:
        _torch.push_saved_tensor_hooks(*hooks)


class _Saver:
    """The hook that packs spikes. It calls any outer hooks, as torch calls only the innermost."""

    def __init__(
        self, kept_as: str, kept_outside: str | None, outer: _torch.SavedTensorHooks | None
    ) -> None:
        self.kept_as, self.kept_outside, self.outer = kept_as, kept_outside, outer

    def __call__(self, tensor: Tensor) -> _Restore:
        with _torch.no_torch_function():  # `WatchingMode` need not see this.
            if spikes := origin.identify(tensor):
                return self._keep_spikes(tensor, spikes)
            if self.outer:
                return functools.partial(self.outer[1], self.outer[0](tensor))
            # Detached, or an op that saves its own result would hold itself alive.
            kept = tensor if tensor.is_leaf else tensor.detach()
            return functools.partial(_unchanged, kept, _torch.version(tensor))

    def _keep_spikes(self, tensor: Tensor, spikes: origin.Spikes) -> _Restore:
        preference = Preference.current() if self.kept_as == "bits" else None
        offset, count = int(tensor.storage_offset()), spikes.count

        def compact() -> Tensor:
            if preference and not offset:
                return pack_memory(tensor, count, preference)
            whole = tensor.detach().as_strided((count,), (1,), 0)
            return pack_memory(whole, count, preference) if preference else whole.bool()

        kept = spikes.shared_copy(self.kept_as, compact)
        view = _View(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, count, preference)
        if self.outer is None:
            return functools.partial(view.find, spikes, kept)
        unpack, packed = self.outer[1], self.outer[0](kept)
        return lambda: view.restore(unpack(packed))


class _View(NamedTuple):
    """Where a saved tensor lay among `count` spikes. With no `preference`, they are bools."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    count: int  # type: ignore[assignment]
    preference: Preference | None

    def find(self, spikes: origin.Spikes, kept: Tensor) -> Tensor:
        if (storage := spikes.original()) is None:
            return self.restore(kept)
        empty = torch.empty(0, dtype=self.dtype, device=kept.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def restore(self, kept: Tensor) -> Tensor:
        shape, strides, offset, dtype, count, preference = self
        end = offset + 1 + sum(map(operator.mul, shape, strides)) - sum(strides)
        if preference and not offset and end == count:
            return unpack_memory(kept, count, dtype, preference, shape, strides)
        start = offset - offset % _ALIGNED_ELEMENTS
        if preference:
            bits, length = kept[start // 8 : (end + 7) // 8], end - start
            spikes = unpack_memory(bits, length, dtype, preference, (length,), (1,))
        else:
            spikes = kept[start:end].to(dtype)
        return spikes.as_strided(shape, strides, offset - start)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Raises if a saved tensor was changed in place, which torch does not check under hooks."""
    if _torch.version(tensor) != version:
        raise changed_in_place(tensor, version)
    return tensor


def changed_in_place(tensor: Tensor, version: int) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a {tensor.dtype} tensor is at version {_torch.version(tensor)}, and was saved "
        f"at version {version}. Write that operation out of place."
    )
