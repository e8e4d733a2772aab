"""Recognises SpikingJelly's code, also where a project keeps its own copy under another name."""

import ast
import functools
import hashlib
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MODULE = re.compile(r"((?:.+\.)?(?:clock_driven|activation_based))\.([^.]+)")
# The files that decide what a converted module does, within such a package.
_FILES = {
    "neuron": ("neuron.py", "neuron/*.py", "functional/neuron.py", "base.py", "surrogate.py"),
    "layer": ("layer.py", "layer/container.py", "base.py"),
}
RELEASES = "0.0.0.0.12, 0.0.0.0.14 and 2.0.0"
# `_fingerprint` of each part in those.
_RELEASED = {
    "0f36d12aba65e6c0",
    "bdf6675f5b1a8219",
    "4c4b5a8b4e1b923f",
    "e5b9a0cc7e685a6c",
    "58cb85b8243eec63",
}


def package_of(module: str) -> str | None:
    """Names the package of a module of SpikingJelly's, such as "spikingjelly.clock_driven"."""
    found = _MODULE.match(module)
    return found and found[1]


def is_spikingjelly(value: Any, part: str) -> bool:
    """Whether it is defined in that part of SpikingJelly, such as "neuron"."""
    found = _MODULE.match(value.__module__)
    return bool(found and found[2] == part)


def edited_copy(cls: type) -> str | None:
    """Names the package, if the class comes from a SpikingJelly that differs from each release.

    A converted module runs our code, and comparing the two on samples could miss an edit.
    """
    found = _MODULE.match(cls.__module__)
    if found is None:
        return None
    folder = Path(next(iter(sys.modules[found[1]].__path__)))
    return None if _fingerprint(folder, found[2]) in _RELEASED else found[1]


@functools.cache
def _fingerprint(folder: Path, part: str) -> str:
    paths = (path for pattern in _FILES[part] for path in sorted(folder.glob(pattern)))
    with warnings.catch_warnings(action="ignore"):  # Its docstrings have invalid escapes.
        words = [word for path in paths for word in _words(ast.parse(path.read_bytes()))]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def _words(node: Any) -> Iterator[str]:
    """The code's structure, names and numbers. Moving it changes only imports and prose."""
    if isinstance(node, list):
        yield from (word for each in node for word in _words(each))
    elif isinstance(node, ast.AST):
        if not isinstance(node, ast.Import | ast.ImportFrom | ast.JoinedStr):
            yield type(node).__name__
            yield from _words([value for _, value in ast.iter_fields(node)])
            yield ")"
    elif node is not None and (not isinstance(node, str) or node.isidentifier()):
        yield repr(node)
