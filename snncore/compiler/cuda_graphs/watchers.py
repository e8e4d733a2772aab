"""Tells whether the user's code may see the gradient of an output."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from snncore import _torch


def add_hook(tensor: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    _ = tensor.grad_fn  # Or torch crashes on a view whose base has changed in place.
    handle: RemovableHandle = tensor.register_hook(hook)
    return handle


class Watchers:
    """Those of one new tensor, which it does not keep alive. Its hooks can outlive it."""

    def __init__(self, tensor: Tensor) -> None:
        self._hooks, self._tensor = _torch.new_hook_table(tensor), weakref.ref(tensor)

    def may_exist(self) -> bool:
        """Ask during backward. torch does not say which tensors `autograd.grad` is to return."""
        is_retained = getattr(self._tensor(), "retains_grad", False)
        return bool(self._hooks or is_retained or not _torch.backward_is_for_all_leaves())
