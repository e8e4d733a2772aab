"""The error for one of SpikingJelly's many names that have no version here."""

from collections.abc import Callable
from typing import NoReturn


def explaining_absence(module: str) -> Callable[[str], NoReturn]:
    """Makes a `__getattr__` for the module of that name."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{module} has no {name}. Import it from the real SpikingJelly: both can be in use."
        )

    return refuse
