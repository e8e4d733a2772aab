"""The steps of converting a neuron that are the same for every library."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import nn

from snncore.compat import patches
from snncore.compat.companion import methods_for
from snncore.compat.libraries import RELEASES, edited_copy
from snncore.compat.methods.validation import shallow_copy
from snncore.nn.subclassing import asks_for_its_own_class, subclass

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
        """Whether `cls` is one of the library's own classes of neuron."""

    @classmethod
    def has_neuron(cls, other: type) -> bool:
        return any(map(cls._defines, other.__mro__))

    def _bases(self) -> tuple[type, ...]:
        """Our bases of the companion's class. They come between a user's subclass and `theirs`."""
        return (self._ours[self.theirs.__name__],)

    def _overrides(self, module: nn.Module) -> list[str]:
        """The members of the library's class, or of ours, that the module overrides."""
        classes = (cls for cls in self.cls.__mro__ if cls not in self.theirs.__mro__)
        own = {name for cls in classes for name in vars(cls)}
        own |= {name for name, value in vars(module).items() if callable(value)}
        # Its own `__copy__` would give the copy methods that are bound to the original.
        known = {"__copy__"}.union(*map(dir, (self.theirs, *self._bases())))
        return sorted(own & known - _HARMLESS)

    def _known_objection(self, module: Any) -> str | None:
        """Says why the module cannot be converted, as far as is known without tracing it."""
        return next((f"it has its own {name}." for name in self._overrides(module)), None)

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
        candidate = shallow_copy(module)
        object.__setattr__(candidate, "__class__", self._companion_class())
        return self._validate(candidate, module)

    def apply(self, module: Any) -> None:
        self._companion_class()._attach(module)

    def _companion_class(self) -> Any:
        key = (patches.method_reader(self.theirs)(self.cls), asks_for_its_own_class(self.cls))
        return _companion_class(self.cls, self.theirs, self._bases(), self._remake, key)


@functools.cache
def _companion_class(
    cls: Any, theirs: Any, ours: tuple[type, ...], remake: Callable[[Any], Any], key: object
) -> Any:
    """Puts our classes ahead of the library's, so that a subclass's `super()` runs our code."""
    read = patches.method_reader(theirs)
    named = {"__module__": "snncore.compat", "_theirs": theirs}
    named |= {"_read_methods": read, "_methods_when_converted": read(cls)}
    made = subclass(theirs, (*ours, theirs), remake, **named)
    if cls is not theirs:
        made = subclass(cls, (cls, made), remake, **named)
    made._methods = methods_for(made)
    return made
