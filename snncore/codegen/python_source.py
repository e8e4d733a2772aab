"""Turns generated Python source into a function that a JIT compiler can inspect."""

import contextlib
import linecache
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from snncore.codegen.source import Source


@contextlib.contextmanager
def python_function(source: Source, names: Mapping[str, object]) -> Iterator[Callable[..., Any]]:
    """The kernel, with `names` as its globals. `inspect` finds its source inside the block."""
    filename = f"<snncore {source.name} {uuid.uuid4().hex}>"
    namespace: dict[str, Any] = {"__name__": __name__, **names}
    lines = source.text.splitlines(keepends=True)
    linecache.cache[filename] = (len(source.text), None, lines, filename)
    try:
        exec(compile(source.text, filename, "exec"), namespace)
        yield namespace[source.name]
    finally:
        linecache.cache.pop(filename, None)
