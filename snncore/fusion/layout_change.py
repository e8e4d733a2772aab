"""Moves one call of a model to channels-last, and keeps its `view`s working."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.fusion import calls, layouts
from snncore.memory import origin, saved

_Function = Callable[..., Any]


class LayoutChange:
    def __init__(self) -> None:
        self.has_converted = False
        # For each `view` that had to copy: the copy's memory, and the original to write back to.
        self.copied_views: dict[weakref.ref[Any], Tensor] = {}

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
            if not calls.is_refused_for_its_layout(func, error):
                raise
            result = calls.STRICT_VIEWS[func](x, *args, *kwargs.values())
            copies = self.copied_views
            copies[weakref.ref(result.untyped_storage(), lambda dead: copies.pop(dead, None))] = x
        is_copy = type(x) is Tensor and result is not x and _torch.view_base(result) is None
        return (
            origin.pass_on(x, result) if is_copy and not _torch.share_memory(x, result) else result
        )

    def write_back(self, written: Any) -> None:
        for storage, original in list(self.copied_views.items()):
            if type(written) is Tensor and written.untyped_storage() is storage():
                base = _torch.view_base(written)
                whole = written if base is None else base
                original.copy_(whole.reshape(original.shape))
