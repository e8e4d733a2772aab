"""Classes made at run time, for `optimize` and `convert` to give a module in place."""

import copyreg
from collections.abc import Callable
from typing import Any


class _Blank:
    """Unpickles as an instance of the class with no state yet."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg._reconstructor, (self.cls, object, None)  # type: ignore[attr-defined]


def unwrapped(module: Any) -> Any:
    """copy.copy does not rebuild its arguments, and hands a remaker the wrapper itself."""
    return object.__new__(module.cls) if isinstance(module, _Blank) else module


def subclass(
    plain: Any, bases: tuple[type, ...], remake: Callable[[Any], Any], **members: Any
) -> Any:
    """A class named like `plain`. A pickle calls `remake` on a `plain` with no state yet."""

    def reduce(self: Any, protocol: int) -> Any:
        reduced: Any = plain.__reduce_ex__(self, max(protocol, 2))
        is_default = reduced[0] is copyreg.__newobj__  # type: ignore[attr-defined]
        return (remake, (_Blank(plain),), *reduced[2:]) if is_default else reduced

    named = {"__module__": plain.__module__, "__doc__": plain.__doc__, "__reduce_ex__": reduce}
    return type(plain.__name__, bases, named | members)
