"""The exceptions that snncore raises, beside ValueError and TypeError for bad arguments."""

import importlib
from typing import Any


class SnnError(Exception):
    """The base class of snncore's own errors. Bad arguments raise ValueError or TypeError.

    Example:
        >>> issubclass(snncore.TraceError, snncore.SnnError)
        True
    """


class TraceError(SnnError):
    """A step function or a surrogate does something that a kernel cannot.

    The message names the line, and says what to write instead.

    Example:
        >>> snncore.scan(lambda x: x if x > 0 else -x, torch.rand(4, 8))
        Traceback (most recent call last):
        snncore.errors.TraceError: cannot trace the step <lambda>: Python's `if`, ...
    """


class BackendError(SnnError):
    """The backend that was asked for cannot run this call. The message lists every reason.

    Example:
        >>> snncore.LIF(backend="tritn")(torch.rand(4, 8))
        Traceback (most recent call last):
        snncore.errors.UnknownBackendError: backend names 'tritn', but the installed ...
    """


class RefusedError(BackendError):
    """The backend declined the call, so its kernels were never tried."""


class UnknownBackendError(BackendError, ValueError):
    """No installed plugin has this name: a bad argument, and a backend that cannot run."""


class NirError(SnnError, ValueError):
    """A model that NIR cannot express, or a graph or file that cannot be imported."""


def check_format(what: str, version: int, newest: int, other_cure: str = "") -> None:
    """Refuses data that a newer snncore stored."""
    if version > newest:
        raise ValueError(
            f"{what} in format {version}, and this snncore reads formats up to {newest}. Upgrade "
            f"snncore{other_cure}."
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r:.80}")


def optional(module: str, extra: str) -> Any:
    """Imports a module that only that extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {error.name}. Install it with: pip install "snncore[{extra}]"',
            name=error.name,
        ) from None
