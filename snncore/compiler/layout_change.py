"""Moves one call of a model to channels-last, and notices where that could change a result.

The layout decides whether `view`, `reshape` and `contiguous` share memory or copy it. That only
matters once something is changed in place.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.compiler import calls, escapes
from snncore.compiler.deferred import REVEALS, Deferred
from snncore.memory import origin
from snncore.ops import layouts

_Memory = weakref.ref[Any]
_Function = Callable[..., Any]


def memory_of(tensor: Tensor) -> _Memory:
    """Equal for tensors that share memory. It does not keep that alive."""
    if type(tensor) is Deferred:
        memory: _Memory = weakref.ref(tensor.pending)
    else:
        storage = tensor.untyped_storage() if _torch.has_storage(tensor) else type(tensor)
        memory = getattr(storage, REVEALS, None) or weakref.ref(storage)
    hash(memory)  # Only a reference that has been hashed can be hashed after its object is gone.
    return memory


class LayoutChange:
    def __init__(self, mode: Any) -> None:
        self._mode = mode  # The `FusionMode` to report to.
        self.has_converted = False
        # Once the last axes of a tensor are reordered, the plain model's layout is unknown.
        self.has_permuted = False
        # By the memory of each `view` that had to copy: the original to write back to, and the
        # reference that drops the entry with the copy.
        self.copied_views: dict[_Memory, tuple[Tensor, _Memory]] = {}
        # Pairs of memories that the plain model may share, and whether it surely does.
        self._copies: list[tuple[_Memory, _Memory, bool]] = []
        self._shared: set[_Memory] = set()  # What the plain model may have copied.
        # What has missed a change that it would have seen in the plain model.
        self.stale: dict[_Memory, bool] = {}

    def convolve(self, func: _Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.has_converted |= func is functional.conv1d or x.stride(1) != 1
        return layouts.convolve(func, x, *args, **kwargs)

    def view(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Rearranges `x`, and copies where a `view` relied on a layout that has changed."""
        try:
            result = func(x, *args, **kwargs)
        except RuntimeError as error:
            if not calls.is_refused_for_its_layout(func, error):
                raise
            result = calls.STRICT_VIEWS[func](x, *args, *kwargs.values())
            memory = weakref.ref(storage := result.untyped_storage())
            # A callback written in Python would swallow a Ctrl-C.
            drop = functools.partial(self.copied_views.pop, memory)
            self.copied_views[memory] = x, weakref.ref(storage, drop)
        is_copy = type(x) is Tensor and result is not x and _torch.view_base(result) is None
        return (
            origin.pass_on(x, result) if is_copy and not _torch.share_memory(x, result) else result
        )

    def note_permutation(self, x: Tensor, result: Tensor) -> None:
        if not self.has_permuted and x.dim() > 2 and x.layout is torch.strided and not x.is_nested:
            # Swapping time and batch, say, leaves the channels and the image as they were.
            self.has_permuted = x.stride()[-3:] != result.stride()[-3:]

    def note(self, func: _Function, x: Any, result: Any, kwargs: Mapping[str, Any]) -> None:
        """Remembers how a rearranged tensor's sharing may differ from the plain model's."""
        if not (isinstance(x, Tensor) and isinstance(result, Tensor)):
            return
        is_strict = func in calls.STRICT_VIEWS
        if (before := memory_of(x)) == (after := memory_of(result)):
            if not is_strict and (self.has_permuted or "memory_format" in kwargs):
                self._shared.add(before)
        elif func in calls.MAY_COPY:
            is_dense = layouts.is_dense_channels_last(x.shape, x.stride())
            self._copies.append((before, after, is_strict or (is_dense and not self.has_permuted)))

    def after_write(self, written: Tensor, is_seen: bool = True) -> None:
        """Without `is_seen`, code has only gained a way to write later."""
        if not (self._copies or self._shared):
            return
        memory = memory_of(written)
        group, current = self._group_of(memory), {memory}
        if is_seen and (copied := self.copied_views.get(memory)) is not None:
            original, base = copied[0], _torch.view_base(written)
            original.copy_((written if base is None else base).reshape(original.shape))
            current.add(memory_of(original))
        if not self._shared.isdisjoint(current):
            self._mode.relies_on_layout(
                "it changes a reshaped tensor in place, which may or may not be a copy", False
            )
        self.stale |= {
            other: is_sure and is_seen for other, is_sure in group.items() if other not in current
        }

    def has_copy(self, x: Tensor) -> bool:
        """Whether a tensor that is `x` itself in the plain model may be another here."""
        return len(self._group_of(memory_of(x))) > 1

    def _group_of(self, memory: _Memory) -> dict[_Memory, bool]:
        """All that copies link with `memory`, and whether each link on the way is sure."""
        group, size = {memory: True}, 0
        while len(group) > size:
            size = len(group)
            for first, second, is_sure in self._copies:
                for known, new in ((first, second), (second, first)):
                    if known in group:
                        group.setdefault(new, is_sure and group[known])
        return group

    def check_fresh(self, values: Iterable[object]) -> None:
        for tensor in escapes.tensors_in(values):
            if (is_sure := self.stale.pop(memory_of(tensor), None)) is not None:
                self._mode.relies_on_layout(
                    "it changes a tensor in place, and reads a view of it", is_sure
                )
