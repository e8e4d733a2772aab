"""The steps of converting a neuron that are the same for every library."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import nn

from snncore.compat import patches
from snncore.compat.libraries import RELEASES, edited_copy
from snncore.compat.methods.validation import shallow_copy
from snncore.nn.subclassing import asks_for_its_own_class, set_class, subclass

# Members that a subclass may override, since they work the same after conversion.
_HARMLESS = {*dir(nn.Module), "reset", "detach", "supported_backends"} - {"forward", "__call__"}


class Converter(abc.ABC):
    """Converts one class of neuron. `theirs` is its nearest base that snncore has a version of."""

    _ours: ClassVar[Mapping[str, type]]

    def __init__(self, cls: type, remake: Callable[[Any], Any]) -> None:
        self.cls, self._remake = cls, remake
        known = (c for c in cls.__mro__ if self._defines(c) and c.__name__ in self._ours)
        self.theirs: Any = next(known, None)

    @staticmethod
    @abc.abstractmethod
    def _defines(cls: type) -> bool:
        """Whether it is one of the library's own classes of neuron."""

    @classmethod
    def has_neuron(cls, other: type) -> bool:
        return any(map(cls._defines, other.__mro__))

    def _bases(self) -> tuple[type, ...]:
        """Our classes, which come between a subclass of the user's and `theirs`."""
        return (self._ours[self.theirs.__name__],)

    def _overrides(self, module: nn.Module) -> list[str]:
        """The members of the library's class, or of ours, that the module overrides."""
        classes = (cls for cls in self.cls.__mro__ if cls not in self.theirs.__mro__)
        own = {name for cls in classes for name in vars(cls)}
        own |= {name for name, value in vars(module).items() if callable(value)}
        owners = (self.theirs, *self._bases())
        return sorted(name for name in own - _HARMLESS if any(hasattr(c, name) for c in owners))

    @abc.abstractmethod
    def _known_objection(self, module: Any) -> str | None:
        """Why the module cannot be converted, as far as is known without tracing it."""

    def _validate(self, candidate: Any, module: Any) -> str | None:
        failure: str | None = candidate._current_trace().failure
        return failure

    def objection(self, module: nn.Module, any_version: bool) -> str | None:
        if self.theirs is None:
            return f"snncore converts only {', '.join(self._ours)} and their subclasses."
        if not any_version and (package := edited_copy(self.theirs)):
            return (
                f"{package} is a SpikingJelly that differs from {RELEASES}, and snncore might "
                "lose its edits. If it is only another version, pass any_version=True. Otherwise "
                "import these classes from snncore.compat.spikingjelly, and edit a subclass."
            )
        if name := patches.patched_method(self.theirs):
            return f"the library's {name} has been replaced."
        if reason := self._known_objection(module):
            return reason
        self.apply(candidate := shallow_copy(module))
        return self._validate(candidate, module)

    def apply(self, module: Any) -> None:
        methods = patches.method_reader(self.theirs)(self.cls)
        key = (methods, asks_for_its_own_class(self.cls))
        set_class(module, _converted(self.cls, self.theirs, self._bases(), self._remake, key))


@functools.cache
def _converted(
    cls: Any, theirs: Any, ours: tuple[type, ...], remake: Callable[[Any], Any], key: object
) -> Any:
    """The converted class. `isinstance` still passes, and a subclass's `super()` runs our code."""
    read = patches.method_reader(theirs)
    named = {"__module__": "snncore.compat", "_theirs": theirs, "_plain_converted": cls}
    named |= {"_read_methods": read, "_methods_when_converted": read(cls)}
    entries = patches.checked_entries(ours)
    bases = (patches.Converted, *ours, theirs)
    bridge = subclass(theirs, bases, remake, __init__=theirs.__init__, **entries, **named)
    return bridge if cls is theirs else subclass(cls, (cls, bridge), remake, **named)
