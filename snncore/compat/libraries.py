"""Recognises SpikingJelly's code, also where a project keeps its own copy under another name."""

import re
from typing import Any

_MODULE = re.compile(r"((?:.+\.)?(?:clock_driven|activation_based))\.([^.]+)")


def package_of(module: str) -> str | None:
    """For a module of SpikingJelly's, its package, such as "spikingjelly.activation_based"."""
    found = _MODULE.match(module)
    return found and found[1]


def is_spikingjelly(value: Any, part: str) -> bool:
    """Whether it is defined in that part of SpikingJelly, such as "neuron"."""
    found = _MODULE.match(value.__module__)
    return bool(found and found[2] == part)
