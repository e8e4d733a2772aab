"""Chooses the backend for a call."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from snncore.backends.advice import advice_for, advice_for_backend
from snncore.backends.contract import Backend, Request
from snncore.backends.discovery import Installed, installed
from snncore.errors import RefusedError, UnknownBackendError

_AUTO = "auto"
# os.environ.get takes as long as a kernel's launch to report that a variable is not set.
_ENVIRONMENT = getattr(os.environ, "_data", os.environ)
_VARIABLE = getattr(os.environ, "encodekey", str)("SNN_BACKEND")


class Choice(NamedTuple):
    """The backend that a call gets (None if it would raise), and why others refuse it."""

    backend: str | None
    refused: dict[str, list[str]]


class Preference(NamedTuple):
    """Backend names as the user wrote them, and the argument or variable that they came from."""

    text: str
    source: str

    @staticmethod
    def resolve(in_code: str | None) -> "Preference":
        if in_code is None:
            return _from_environment(_ENVIRONMENT.get(_VARIABLE))
        return Preference(in_code, "backend")

    @staticmethod
    def current(argument: str | None = None) -> "Preference":
        """The preference in force on this thread, for a call with `backend=argument`."""
        return Preference.resolve(preference_in_code(argument))

    @staticmethod
    def of(ambient: tuple[Any, Any]) -> "Preference":
        """The preference that was in force when `ambient_preference` returned `ambient`."""
        return (
            _from_environment(ambient[1]) if ambient[0] is None else Preference.resolve(ambient[0])
        )

    @property
    def names(self) -> list[str]:
        return [name for name in "".join(self.text.lower().split()).split(",") if name] or [_AUTO]


@functools.lru_cache(maxsize=16)
def _from_environment(value: str | bytes | None) -> Preference:
    return Preference(os.fsdecode(value or ""), "SNN_BACKEND")


_scope = threading.local()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's neurons on a backend, unless they have a `backend=` of their own.

    Args:
        name: A backend's name, or several in order of preference, separated by commas.

    Raises:
        BackendError: No installed plugin has that name.

    Example:
        >>> with snncore.use_backend("reference"):
        ...     spikes = snncore.LIF()(torch.rand(4, 2, 8))
    """
    check_preference(name, "use_backend")
    outer = preference_in_code(None)
    _scope.name = name
    try:
        yield
    finally:
        _scope.name = outer


def available_backends() -> list[str]:
    """List the backends that can run on this machine. `snncore info` says why others cannot.

    Returns:
        Their names, in the order that `auto` tries them.

    Example:
        >>> "reference" in snncore.available_backends()
        True
    """
    return [name for name, entry in installed().items() if entry.is_usable()]


def preference_in_code(argument: str | None) -> str | None:
    """The `backend=` argument, or else `use_backend`'s name. None leaves it to SNN_BACKEND."""
    if argument is not None:
        return argument
    return getattr(_scope, "name", None)


def ambient_preference() -> tuple[object, object]:
    """The raw settings of `use_backend` and SNN_BACKEND, which decide if `backend=` does not."""
    return _scope.__dict__.get("name"), _ENVIRONMENT.get(_VARIABLE)


def check_preference(preference: object, source: str) -> None:
    if not isinstance(preference, str):
        raise TypeError(
            f"{source} takes a backend's name, such as 'reference', but got {preference!r}"
        )
    if not torch.compiler.is_compiling():
        _named(Preference(preference, source))


def find(name: str, source: str = "the command") -> Installed:
    if name.lower() not in installed():
        raise UnknownBackendError(
            f"{source} names {name!r}, but the installed backends are {', '.join(installed())}. "
            + advice_for_backend(name.lower())
        )
    return installed()[name.lower()]


def _named(preference: Preference) -> list[Installed]:
    entries: dict[str, Installed] = {}
    for name in preference.names:
        entries |= installed() if name == _AUTO else {name: find(name, preference.source)}
    return list(entries.values())


def accepting(preference: Preference, request: Request) -> Iterator[Backend]:
    """The backends that accept the request, best first.

    Looking for problems may import a large library, so it is done last, and lazily.
    """
    return (
        entry.backend
        for entry in _named(preference)
        if entry.backend
        and not entry.refusals(request)
        and not entry.problems_on(request.device.type)
    )


@functools.lru_cache(maxsize=1024)
def first_accepting(preference: Preference, request: Request) -> Backend | None:
    return next(accepting(preference, request), None)


def explain_request(preference: Preference, request: Request) -> Choice:
    best = next(accepting(preference, request), None)
    reasons = {
        name: entry.refusals(request) + entry.problems_on(request.device.type)
        for name, entry in installed().items()
    }
    refused = {name: given for name, given in reasons.items() if given}
    return Choice(best.name.lower() if best else None, refused)


@functools.lru_cache(maxsize=1024)
def choose(preference: Preference, request: Request) -> Backend:
    """The best backend that accepts the request. Raises if there is none."""
    best = first_accepting(preference, request)
    if best is None:
        refused = explain_request(preference, request).refused
        asked = {entry.name: refused[entry.name] for entry in _named(preference)}
        raise RefusedError(cannot_run(preference, asked))
    fell = best.name == "reference" and "reference" not in preference.names
    if fell and request.device.type not in ("cpu", "meta"):
        refused = explain_request(preference, request).refused
        warn_once(
            "snncore is running its slow reference backend on a GPU, since no kernel backend "
            f"accepts the call.{list_reasons(refused)}\n{advice_for(request.device.type)}\n"
            "To choose the loop without this warning, set SNN_BACKEND=reference."
        )
    return best


def list_reasons(refused: Mapping[str, list[str]]) -> str:
    return "".join(f"\n  {name}: {why}" for name, reasons in refused.items() for why in reasons)


def cannot_run(preference: Preference, refused: Mapping[str, list[str]]) -> str:
    text, source = preference
    return (
        f"{source}={text!r} cannot run this call:{list_reasons(refused)}\nRemove the cause, "
        f"or set {source} to 'auto' or 'reference'. `snncore info` lists every backend."
    )


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
