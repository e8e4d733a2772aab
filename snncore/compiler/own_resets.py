"""Refuses a stateless call that reads a state which only a module's own `reset()` clears.

We cannot call such a method, since it may as well clear weights or a metric.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snncore import _torch
from snncore.errors import SnnError
from snncore.nn.resetting import reset_of

_Stamp = tuple[int, int]  # A tensor's identity and version.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# These overwrite a tensor, or read only its shape. `__get__` is that of a property.
_NOT_READING = (
    *("__get__", "size", "dim", "numel", "is_floating_point", "detach", "detach_"),
    *("zero_", "fill_", "new_zeros", "new_ones", "new_full", "new_empty"),
)


class Held(NamedTuple):
    """A tensor that the last call has left on a module."""

    module: nn.Module
    name: str
    tensor: Tensor


class OwnResets:
    def __init__(self, held: Iterable[Held] = ()) -> None:
        self._left = weakref.WeakKeyDictionary[nn.Module, dict[str, _Stamp]]()
        self._clearing = weakref.WeakSet[nn.Module]()  # A call has replaced their states unread.
        for module, name, tensor in held:
            self._left.setdefault(module, {})[name] = _stamp(tensor)

    def held(self) -> list[Held]:
        """The states of the modules that nobody has reset since their last call."""
        return [
            Held(module, name, _tensors(module)[name])
            for module, left in self._left.items()
            if module not in self._clearing and left.items() <= _stamps(module).items()
            for name in left
        ]

    @contextlib.contextmanager
    def checking(self, modules: Sequence[nn.Module]) -> Iterator[bool]:
        """For one call of the model. It says whether that call is watched, and so not compiled."""
        classes: Any = tuple(map(type, modules))
        own = [modules[place] for place in _with_reset(classes)]
        before = {module: _stamps(module) for module in own if not reset_of(module)}
        stale = [each for each in self.held() if _is_away_from_rest(each.tensor)] if before else []
        with _RefusingReads(stale) if stale else contextlib.nullcontext():
            yield bool(stale)
        for module, stamps in before.items():
            if changed := dict(_stamps(module).items() - stamps.items()):
                self._left[module] = changed
                self._clearing.update(each.module for each in stale if each.module is module)


class _RefusingReads(TorchFunctionMode):
    def __init__(self, stale: Sequence[Held]) -> None:
        super().__init__()
        self._stale = [(each, _stamp(each.tensor)) for each in stale]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _NOT_READING and not name.endswith("_like"):
            read = args[1:] if name == "copy_" else args  # It overwrites its first argument.
            for value in _torch.tree_leaves((read, kwargs)):
                if isinstance(value, Tensor):
                    self._check(value)
        return func(*args, **kwargs or {})

    def _check(self, read: Tensor) -> None:
        for (module, name, tensor), stamp in self._stale:
            is_stale = _torch.share_memory(read, tensor) and _stamp(tensor) == stamp
            if is_stale and _is_away_from_rest(tensor):
                raise SnnError(
                    f"this {type(module).__name__} still holds the {name} of the last call, and "
                    "stateless=True does not call a reset() of your own. Call it, or reset_net, "
                    "between calls. If it should go on, compile with stateless=False."
                )


def _is_away_from_rest(tensor: Tensor) -> bool:
    """A reset through `.data` shows only in the values."""
    return _torch.has_values(tensor) and bool(tensor.any())


@functools.lru_cache(maxsize=16)
def _with_reset(classes: Sequence[Any]) -> list[int]:
    return [place for place, cls in enumerate(classes) if callable(getattr(cls, "reset", None))]


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    values = vars(module) | _torch.own_buffers(module)
    return {k: v for k, v in values.items() if isinstance(v, Tensor) and k not in _STATISTICS}


def _stamps(module: nn.Module) -> dict[str, _Stamp]:
    return {name: _stamp(tensor) for name, tensor in _tensors(module).items()}


def _stamp(tensor: Tensor) -> _Stamp:
    return id(tensor), _torch.known_version(tensor)
