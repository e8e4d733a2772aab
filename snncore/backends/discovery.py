"""Loads the installed plugins. A broken one is recorded with its reason and harms no other."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import metadata

import pluggy

from snncore.backends import reference
from snncore.backends.contract import API_VERSION, CONVERSIONS, INPUTS, Backend, Request
from snncore.backends.lock import one_at_a_time

_GROUP = "snncore"


class _Hooks:
    @pluggy.HookspecMarker(_GROUP)
    def snncore_backends(self) -> Iterable[Backend]:
        """Return the backends that this plugin provides."""
        return ()


@dataclass
class Installed:
    """A backend, or in its place the reason why a plugin gave none."""

    name: str
    origin: str
    backend: Backend | None = None
    failures: list[str] = field(default_factory=list)

    def problems(self) -> dict[str, list[str]]:
        """Why the backend cannot run, for each device type that it declares, or for "any"."""
        devices = (self.backend.devices if self.backend else None) or ()
        return {device: self.problems_on(device) for device in devices} or {
            "any": self.problems_on("cpu")
        }

    def is_usable(self) -> bool:
        return not all(self.problems().values())

    def problems_on(self, device_type: str) -> list[str]:
        if self.backend is None:
            return self.failures
        if self.backend.devices is not None and device_type not in self.backend.devices:
            return []
        with one_at_a_time:
            return _ask(functools.partial(self.backend.problems, device_type))

    def refusals(self, request: Request) -> list[str]:
        if self.backend is None:
            return []
        reasons = _ask(functools.partial(self.backend.refusals, request))
        return reasons + missing_capabilities(self.backend, request.operations)


def missing_capabilities(backend: Backend, operations: frozenset[str]) -> list[str]:
    """Refuses the optional capabilities that a backend lacks, even if it overrides `refusals`."""
    missing, reasons = operations.difference(backend.operations), []
    if formats := sorted(op.removeprefix("to_") for op in missing.intersection(CONVERSIONS)):
        reasons.append(f"it lacks what the Precision asks for: {', '.join(formats)}")
    if INPUTS in missing:
        reasons.append(
            f"it lacks the capability {INPUTS!r}, which a neuron with several inputs needs: "
            "upgrade its plugin"
        )
    return reasons


def describe(error: BaseException) -> str:
    """Return the type and message of an `error`, for a list of reasons.

    Example:
        >>> snncore.plugin.describe(ImportError("no cupy"))
        'ImportError: no cupy'
    """
    return f"{type(error).__name__}: {error}"


def _ask(question: Callable[[], list[str]]) -> list[str]:
    try:
        return list(question())
    except Exception as error:
        return [describe(error)]


@functools.cache
def installed() -> dict[str, Installed]:
    """Every backend by name, from the highest priority to the lowest, and then the broken ones."""
    found = _load("reference", "built in", lambda: reference)
    for point in sorted(metadata.entry_points(group=_GROUP), key=lambda point: point.name):
        origin = f"{point.dist.name} {point.dist.version}" if point.dist else point.value
        found += _load(point.name, origin, point.load)

    by_name: dict[str, Installed] = {}
    for entry in sorted(found, key=lambda entry: entry.backend is None):
        if owner := by_name.get(entry.name):
            taken = f"{owner.origin} already has the name {entry.name!r}: uninstall one of the two"
            entry.name = f"{entry.name} ({entry.origin})"
            entry.backend, entry.failures = None, entry.failures or [taken]
        by_name[entry.name] = entry
    ranked = sorted(
        by_name.values(), key=lambda e: -e.backend.priority if e.backend else float("inf")
    )
    return {entry.name: entry for entry in ranked}


def _load(name: str, origin: str, load: Callable[[], object]) -> list[Installed]:
    # A manager of its own, so that one plugin's bad hook cannot fail the call to another's.
    manager = pluggy.PluginManager(_GROUP)
    manager.add_hookspecs(_Hooks)
    try:
        manager.register(load(), name)
        manager.check_pending()
        backends = [backend for given in manager.hook.snncore_backends() for backend in given]
        entries = [_admit(backend, origin) for backend in backends]
    except Exception as error:
        return [Installed(name.lower(), origin, failures=[f"it failed to load: {describe(error)}"])]
    empty = "it provides no backend: it needs a function snncore_backends, marked with hookimpl"
    return entries or [Installed(name.lower(), origin, failures=[empty])]


def _admit(backend: Backend, origin: str) -> Installed:
    if not isinstance(backend, Backend) or not isinstance(backend.priority, int | float):
        raise TypeError(f"{backend!r} is not a snncore.plugin.Backend with a numeric priority")
    name = backend.name.lower()
    if backend.api_version != API_VERSION:
        reason = (
            f"it is written for plugin API {backend.api_version}, and this snncore has "
            f"{API_VERSION}: upgrade the older of the two"
        )
        return Installed(name, origin, failures=[reason])
    return Installed(name, origin, backend)
