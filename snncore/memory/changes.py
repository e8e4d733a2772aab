"""Notices a saved tensor that was changed in place, which torch does not do under hooks.

A neuron saves its input, and a recurrent layer its output. A plain loop saves neither, so
`x += lif(x)` is right there, even under checkpointing.
"""

import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.utils import checkpoint

from snncore import _torch
from snncore.memory.origin import VersionWatch
from snncore.memory.saved import changed_in_place, foreign_hook


class ChangeCheck:
    """Checks what one autograd node saves. An nn.Parameter is left to torch, as in its layers."""

    def __init__(self, tensors: Sequence[Tensor | None], is_recomputed: bool) -> None:
        """`is_recomputed` says that the hooks are those of torch's checkpointing."""
        self._is_recomputed = is_recomputed
        with _torch.no_torch_function():
            self._watches = [
                (place, VersionWatch(tensor), weakref.ref(tensor.untyped_storage()))
                for place, tensor in enumerate(tensors)
                if type(tensor) is Tensor and not (tensor.is_meta or tensor.is_inference())
            ]

    def verify(self, unpacked: Sequence[Tensor]) -> None:
        """Raises if a tensor has changed, unless a hook has given back a copy from before that."""
        with _torch.no_torch_function():
            for place, watch, storage in self._watches:
                tensor = unpacked[place]
                if watch.has_its_version() or _torch.version(tensor) <= watch.version:
                    continue
                # Checkpointing runs the call again on whatever an outside tensor holds by then.
                if not (self._is_recomputed and tensor.untyped_storage() is storage()):
                    raise changed_in_place(tensor, watch.version)


def change_check(tensors: Sequence[Tensor | None]) -> ChangeCheck | None:
    """Returns a check for those tensors, or None where torch or `packed_spikes` makes it."""
    if _torch.CHANGE_CHECK.is_off() or (hook := foreign_hook()) is None:
        return None
    return ChangeCheck(tensors, getattr(hook, "__module__", None) == checkpoint.__name__)
