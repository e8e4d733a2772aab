"""One check of a backend."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from snncore.backends.selection import use_backend
from snncore.errors import RefusedError, SnnError


class Declined(SnnError):
    """The backend says that it cannot run this case, for example because of its dtype.

    Example:
        >>> import contextlib
        >>> with contextlib.suppress(snncore.testing.Declined):
        ...     snncore.testing.cases()[0].run("reference")
    """


@dataclass(frozen=True)
class Case:
    """One comparison of a backend with autograd on the step. `cases` makes them.

    Attributes:
        name: The check and its settings, such as `odd_sizes[17]`.
        _check: The function that `run` calls with the device.

    Example:
        >>> case = next(case for case in snncore.testing.cases() if case.name == "odd_sizes[3]")
        >>> case.run("reference", "cpu")
    """

    name: str
    _check: Callable[[torch.device], None] = field(repr=False)

    def run(self, backend: str, device: torch.device | str = "cpu") -> None:
        """Run the case. Raises AssertionError for a wrong result, and Declined for a refusal."""
        with torch.random.fork_rng(devices=[]), use_backend(backend):
            # Inputs are drawn on the CPU, so a case has the same ones on every device.
            torch.default_generator.manual_seed(0)
            try:
                self._check(torch.device(device))
            except RefusedError as error:
                raise Declined(str(error)) from error


def case(check: Callable[..., None], *arguments: Any, label: str | None = None) -> Case:
    """Makes a case of `check`, which takes the arguments and then the device."""
    label = ", ".join(map(str, arguments)) if label is None else label
    name = f"{check.__name__.lstrip('_')}[{label.replace('torch.', '')}]".removesuffix("[]")
    return Case(name, functools.partial(check, *arguments))
