"""Runs another library's module on snncore, while the module keeps its own class.

A converted module gets a companion: an instance of a generated subclass, with our methods ahead of
the library's, that shares the module's `__dict__`. A few methods that are set on the module itself,
such as `forward`, hand their calls to the companion. Whatever it cannot fuse runs the library's own
code on the module.
"""

import copy
import functools
import operator
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils import parametrize

from snncore import _torch
from snncore.compat.methods.module import CACHES
from snncore.errors import SnnError
from snncore.nn.layer import COMPANION, companion_of
from snncore.runtime.fx import as_leaf, has_proxy
from snncore.runtime.onnx import is_exporting_onnx

_Method = Callable[..., Any]
# What a companion keeps in the shared `__dict__`, besides what it has installed.
_PRIVATE = ("_snncore_installed", "_snncore_memories", "_was_counted")


class Companion:
    """The first of our bases in a companion's class."""

    # The module's methods that run neurons, each with the companion's method that tries the call.
    # That returns None to leave the call to the library.
    _calls: ClassVar[Mapping[str, str]] = {}
    # The module's other methods that the companion answers.
    _services: ClassVar[Mapping[str, str]] = {
        "__getstate__": "_pickled_state",
        "__setstate__": "_restore",
        "__reduce_ex__": "__reduce_ex__",
        "__deepcopy__": "_deep_copy",
        "_replicate_for_data_parallel": "_replica",
    }
    # The plain attributes that those calls read from the companion.
    _switches: ClassVar[tuple[str, ...]] = ()
    _has_products = False  # Whether its kernels take over a layer with weights.

    # The converter sets these on each generated class.
    _theirs: ClassVar[Any]  # The library's class that we have a version of.
    _methods: ClassVar[Mapping[str, _Method]]  # The functions to bind to a module.
    _read_methods: ClassVar[Any]
    _methods_when_converted: ClassVar[tuple[Any, ...]]

    _owner: Any
    _snncore_installed: Mapping[str, Any] = types.MappingProxyType({})
    _was_counted = False

    @classmethod
    def _attach(cls, module: nn.Module) -> Any:
        """Converts the module, and returns its companion."""
        companion = object.__new__(cls)
        object.__setattr__(companion, "__dict__", vars(module))
        vars(module)["_snncore_installed"] = {}
        handle = _Handle(module, companion)
        companion._install(**{n: types.MethodType(m, handle) for n, m in cls._methods.items()})
        companion._install(**{COMPANION: companion}, _snncore_owner=weakref.ref(module))
        companion._watch_states()
        return companion

    def _install(self, **attributes: Any) -> None:
        """Sets attributes that `revert` and copies leave out. One that the user has set stays."""
        vars(self)["_snncore_installed"].update(attributes)
        vars(self).update(attributes | vars(self))

    def _watch_states(self) -> None:
        """Arranges to hear when code outside snncore reads or assigns a state."""

    def _without_ours(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        installed = self._snncore_installed
        return {
            name: value
            for name, value in attributes.items()
            if name not in _PRIVATE and not (name in installed and installed[name] is value)
        }

    def _plain_attributes(self) -> dict[str, Any]:
        """The module's `__dict__`, as it would be if it were not converted."""
        return self._without_ours(vars(self))

    def _detach(self) -> None:
        """Takes all of ours out of the module's `__dict__`."""
        plain = self._plain_attributes()
        vars(self).clear()
        vars(self).update({name: plain[name] for name in plain if name not in CACHES})

    def _state(self) -> dict[str, Any]:
        cls: Any = type(self)
        return self._without_ours(cls.__getstate__(self))

    def _pickled_state(self) -> Any:
        if parametrize.is_parametrized(self._owner):
            return self._owner.__class__.__getstate__(self._owner)  # torch refuses to pickle it.
        return self._state()

    def _restore(self, state: dict[str, Any]) -> None:
        cls: Any = type(self)
        cls.__setstate__(self, state)
        self._watch_states()

    def _deep_copy(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self._owner)] = object.__new__(type(self._owner))
        self._attach(twin)._restore(copy.deepcopy(self._state(), memo))
        return twin

    def _replica(self) -> Any:
        cls: Any = type(self)
        replica = object.__new__(type(self._owner))
        vars(replica).update(self._without_ours(vars(cls._replicate_for_data_parallel(self))))
        self._attach(replica)
        return replica

    @_torch.constant_under_compile
    def _is_patched(self, needs_guard: bool) -> bool:
        """Whether a method of the module's class has been replaced since `convert`."""
        holds = functools.partial(_is_as_converted, type(self), type(self._owner))
        if needs_guard and holds() and _torch.is_new_in_capture(holds.args):
            _torch.guard_compiled_code(holds)
        return not holds()

    def _is_counted(self) -> bool:
        """Whether a tool watches torch's ops, and so needs those of the library's own code."""
        is_watched = _torch.dispatch_mode_count() or _torch.has_function_mode()
        # Checkpointing's second pass must run as the first did.
        if (is_watched or self._was_counted or self._has_products) and not _torch.in_backward():
            is_counted = not is_compiling() and _has_counter(self._has_products)
            if is_counted != self._was_counted:  # torch 2.8's export refuses a new attribute.
                vars(self)["_was_counted"] = is_counted
        return self._was_counted

    def _is_out_of_date(self) -> bool:
        """Whether the code that Dynamo is tracing has changed one of the module's switches.

        Dynamo does not know that the two share their attributes, and shows us the old value.
        """
        module = self._owner
        names = [name for name in self._switches if name in module.__dict__]
        return any([getattr(module, name) != getattr(self, name) for name in names])  # noqa: C419


class _Handle:
    """What a converted module's methods are bound to, in the place of the module.

    A module that held methods bound to itself would keep its tensors until the garbage collector
    runs. The handle holds it weakly, and breaks the companion's cycles when it dies.
    """

    def __init__(self, module: nn.Module, companion: Companion) -> None:
        self._class, self._companion = type(module), companion
        self._module: Callable[[], Any] = weakref.ref(module, self._release)

    def _release(self, _: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self._companion._detach()

    def module(self) -> Any:
        """Returns the module, or a new one with its attributes if only a method was kept."""
        if (module := self._module()) is None:
            module = object.__new__(self._class)
            object.__setattr__(module, "__dict__", vars(self._companion))
            self._companion._attach(module)
            self._module = lambda: module
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of a method is bound to the module itself."""
        return operator.getitem, ([self.module()], 0)


def undo_convert(module: nn.Module) -> bool:
    """Takes the module's companion away. Returns whether it had one."""
    if isinstance(companion := companion_of(module), Companion):
        for name in vars(module).get("_memories", ()):
            getattr(companion, name)  # This computes a lazy state.
        companion._detach()
    return companion is not module


def methods_for(cls: Any) -> dict[str, _Method]:
    """Makes the methods to set on a module whose companion has that class."""
    calls = {name: _call(name, getattr(cls, ours)) for name, ours in cls._calls.items()}
    services = {name: _service(name, getattr(cls, ours)) for name, ours in cls._services.items()}
    # A subclass's own version of these must get the module itself.
    for name in services.keys() & {"reset", "detach"}:
        if not getattr(cls, name).__module__.startswith("snncore."):
            del services[name]
    return calls | services


def _call(name: str, fuse: _Method) -> _Method:
    @functools.wraps(fuse)
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = module.module() if type(module) is _Handle else module
        if has_proxy(args):
            return as_leaf(method, module, args[0])(*args[1:], **kwargs)
        if kwargs and kwargs.get("lengths") is None:
            kwargs.pop("lengths", None)
        if (companion := _current_companion(module, name)) is not None:
            is_ours_alone = name == "scan" or "lengths" in kwargs
            if is_dynamo_compiling():
                is_plain = companion._is_out_of_date()
                if is_plain and is_ours_alone:
                    return _call_outside_graphs(method, module, *args, **kwargs)
            else:
                is_plain = companion._is_counted() and not is_ours_alone
            if not is_plain and (output := fuse(companion, *args, **kwargs)) is not None:
                return output
        return getattr(type(module), name)(module, *args, **kwargs)

    method.__name__ = name
    return method


def _service(name: str, answer: _Method) -> _Method:
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = module.module() if type(module) is _Handle else module
        companion = _current_companion(module, name) if name == "reset" else companion_of(module)
        if companion is None or companion is module:
            return getattr(type(module), name)(module, *args, **kwargs)
        result = answer(companion, *args, **kwargs)
        return module if result is companion else result

    method.__name__ = name
    return method


def _current_companion(module: Any, name: str) -> Any:
    """Returns the module's companion, or None if it has lost it, as it does to a patch."""
    if COMPANION not in module.__dict__:
        return None
    companion = module._snncore_companion
    if is_dynamo_compiling():
        is_patched = companion._is_patched(True)
    else:
        is_patched = not _is_as_converted(type(companion), type(module))
    return _give_way_to_patch(module, name) if is_patched else companion


def _is_as_converted(ours: Any, cls: Any) -> bool:
    try:
        if ours._read_methods(cls) == ours._methods_when_converted:
            return True
    except AttributeError:
        return False
    # `optimize` gives a module a subclass with another `forward`.
    return "_plain_class" in vars(cls) and _is_as_converted(ours, cls._plain_class)


@_torch.outside_graphs
def _give_way_to_patch(module: Any, name: str) -> None:
    cause = f"a method of {type(module).__name__} was replaced after snncore.convert"
    if not hasattr(type(module), name):
        raise SnnError(f"{cause}, and {name} would ignore that. Call the neuron once a step.")
    undo_convert(module)
    warnings.warn(f"{cause}, so this neuron runs its own code again.", RuntimeWarning, stacklevel=2)


@_torch.outside_graphs
def _call_outside_graphs(method: _Method, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _has_counter(has_products: bool) -> bool:
    """Whether a mode is on that is neither ours nor torch's.

    torch's own counter and the counters that use `torch.jit.trace` see only products.
    """
    modes = [*_torch.function_modes()] if _torch.has_function_mode() else []
    if _torch.dispatch_mode_count():
        with _torch.no_dispatch_modes() as suspended:
            modes += suspended or ()
    homes = [type(mode).__module__ for mode in modes]
    if has_products and ("torch.utils.flop_counter" in homes or _torch.is_tracing()):
        return not is_exporting_onnx()
    return not all(home.startswith(("torch.", "snncore.")) for home in homes)
