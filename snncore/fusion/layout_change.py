"""Moves one call of a model to channels-last, and notices where that could change a result.

The layout decides whether `view`, `reshape` and `contiguous` share memory or copy it. That only
matters once something is changed in place.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.fusion import calls, escapes, layouts
from snncore.fusion.deferred import Deferred
from snncore.memory import origin, saved

_Function = Callable[..., Any]


def memory_of(tensor: Tensor) -> Any:
    if type(tensor) is Deferred:
        return tensor.pending
    return tensor.untyped_storage() if _torch.has_storage(tensor) else type(tensor)


class LayoutChange:
    def __init__(self, mode: Any) -> None:
        self._mode = mode  # The `FusionMode` to report to.
        self.has_converted = False
        # Once a converted tensor's axes are reordered, the plain model's layout is unknown.
        self.has_permuted = False
        # For each `view` that had to copy: the copy's memory, and the original to write back to.
        self.copied_views: dict[weakref.ref[Any], Tensor] = {}
        # Pairs of memories that the plain model may share, and whether it surely does.
        self._copies: list[tuple[weakref.ref[Any], weakref.ref[Any], bool]] = []
        self._shared: set[weakref.ref[Any]] = set()  # What the plain model may have copied.
        # What has missed a change that it would have seen in the plain model.
        self.stale: dict[weakref.ref[Any], bool] = {}

    def convolve(self, func: _Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_flat = func is functional.conv1d
        self.has_converted |= is_flat or x.stride(1) != 1
        x = layouts.to_channels_last(x.unsqueeze(2) if is_flat else x)
        return saved.saving_only(x, layouts.conv1d if is_flat else func, x, *args, **kwargs)

    def view(self, func: _Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Rearranges `x`, and copies where a `view` relied on a layout that has changed."""
        try:
            result = func(x, *args, **kwargs)
        except RuntimeError as error:
            if not (self.has_converted and calls.is_refused_for_its_layout(func, error)):
                raise
            result = calls.STRICT_VIEWS[func](x, *args, *kwargs.values())
            copies = self.copied_views
            copies[weakref.ref(result.untyped_storage(), lambda dead: copies.pop(dead, None))] = x
        is_copy = type(x) is Tensor and result is not x and _torch.view_base(result) is None
        return (
            origin.pass_on(x, result) if is_copy and not _torch.share_memory(x, result) else result
        )

    def note(self, func: _Function, x: Any, result: Any, kwargs: Mapping[str, Any]) -> None:
        """Remembers how a rearranged tensor's sharing may differ from the plain model's."""
        if func in calls.PERMUTING:
            self.has_permuted = self.has_permuted or layouts.is_channels_last(x)
        elif isinstance(x, Tensor) and isinstance(result, Tensor):
            before, after = memory_of(x), memory_of(result)
            if before is not after and func in calls.MAY_COPY:
                is_sure = func in calls.STRICT_VIEWS or (
                    not self.has_permuted and layouts.is_dense_channels_last(x)
                )
                self._copies.append((weakref.ref(before), weakref.ref(after), is_sure))
            elif (
                before is after
                and func not in calls.STRICT_VIEWS
                and (self.has_permuted or "memory_format" in kwargs)
            ):
                self._shared.add(weakref.ref(before))

    def after_write(self, written: Tensor, is_seen: bool = True) -> None:
        """Without `is_seen`, code has only gained a way to write later."""
        if not (self._copies or self._shared):
            return
        memory = weakref.ref(memory_of(written))
        group, current = self._group_of(memory), {memory}
        if is_seen and (original := self.copied_views.get(memory)) is not None:
            base = _torch.view_base(written)
            original.copy_((written if base is None else base).reshape(original.shape))
            current.add(weakref.ref(memory_of(original)))
        if not self._shared.isdisjoint(current):
            self._mode.relies_on_layout(
                "it changes a reshaped tensor in place, which may or may not be a copy", False
            )
        self.stale |= {
            other: is_sure and is_seen for other, is_sure in group.items() if other not in current
        }

    def _group_of(self, memory: weakref.ref[Any]) -> dict[weakref.ref[Any], bool]:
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
            if (is_sure := self.stale.pop(weakref.ref(memory_of(tensor)), None)) is not None:
                self._mode.relies_on_layout(
                    "it changes a tensor in place, and reads a view of it", is_sure
                )
