"""Finds Python objects by handle or key without keeping them alive."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

__all__ = ["register", "resolve"]

_MAX_PINNED = 256


class _Entry:
    def __init__(self, obj: object, on_death: Callable[["_Entry"], None]) -> None:
        self.address = id(obj)
        self.handle = object()  # Equal only to itself, so never to that of a later object.
        self.names: list[Hashable] = []
        self.pinned = False
        self.get: Callable[[], Any]
        try:
            self.get = weakref.ref(obj, lambda _: on_death(self))
        except TypeError:
            self.get = lambda: obj
            self.pinned = True


# Re-entrant, since a collection can start under the lock and run a __del__ that calls us.
_lock = threading.RLock()
_by_address: dict[int, _Entry] = {}
_by_name: dict[Hashable, tuple[_Entry, ...]] = {}
_pinned: OrderedDict[_Entry, None] = OrderedDict()
# Weak-reference callbacks only append here: they can fire in the middle of any update.
_dead: deque[_Entry] = deque()


def register(obj: object, key: Hashable | None = None) -> Hashable:
    """Make an object findable by `resolve`, without keeping it alive.

    Args:
        obj: One that cannot be weakly referenced is kept alive, among the 256 such used last.
        key: Another name, which stands for the first live object registered under it.

    Returns:
        An opaque handle: always the same for `obj`, and never that of another object.

    Example:
        >>> layer = snncore.LIF()
        >>> snncore.registry.register(layer) == snncore.registry.register(layer, "first")
        True
    """
    hash(key)  # Refuse an unhashable key before anything changes.
    with _lock:
        _forget_dead()
        entry = _by_address.get(id(obj))
        if entry is None or entry.get() is not obj:
            entry = _by_address[id(obj)] = _Entry(obj, _dead.append)
        for name in (entry.handle, key):
            if name is not None and name not in entry.names:
                entry.names.append(name)
                _by_name[name] = (*_by_name.get(name, ()), entry)
        _touch(entry)
        return entry.handle


def resolve(handle: Hashable) -> Any:
    """Return the object behind a `handle` or a key. Raises LookupError once it is gone.

    Example:
        >>> layer = snncore.LIF()
        >>> snncore.registry.resolve(snncore.registry.register(layer)) is layer
        True
    """
    with _lock:
        _forget_dead()
        for entry in _by_name.get(handle, ()):
            obj = entry.get()
            if obj is not None or entry.pinned:
                _touch(entry)
                return obj
    raise LookupError(
        f"no live object is registered under {handle!r:.80}: it was never registered, or it was "
        "collected or evicted. Keep a reference to it, or register it again."
    )


def _touch(entry: _Entry) -> None:
    if entry.pinned:
        _pinned[entry] = None
        _pinned.move_to_end(entry)
        if len(_pinned) > _MAX_PINNED:
            _forget(_pinned.popitem(last=False)[0])


def _forget_dead() -> None:
    while _dead:
        _forget(_dead.popleft())


def _forget(entry: _Entry) -> None:
    if _by_address.get(entry.address) is entry:
        del _by_address[entry.address]
    for name in entry.names:
        if others := tuple(e for e in _by_name.pop(name, ()) if e is not entry):
            _by_name[name] = others
