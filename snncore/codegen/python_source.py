"""Turns generated Python source into a function that a JIT compiler can inspect."""

import contextlib
import linecache
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from snncore.codegen.source import Source


@contextlib.contextmanager
def python_function(source: Source, names: Mapping[str, object]) -> Iterator[Callable[..., Any]]:
    """Run generated Python `source`, and yield its kernel, with `names` as its globals.

    Inside the block, a JIT compiler can find the function's text with `inspect`.

    Example:
        >>> source = snncore.plugin.Source("def f(x): return x * k", "f", ("x",), (), False)
        >>> with snncore.plugin.python_function(source, {"k": 2}) as f:
        ...     f(3)
        6
    """
    filename = f"<snncore {source.name} {uuid.uuid4().hex}>"
    namespace: dict[str, Any] = {"__name__": __name__, **names}
    lines = source.text.splitlines(keepends=True)
    linecache.cache[filename] = (len(source.text), None, lines, filename)
    try:
        exec(compile(source.text, filename, "exec"), namespace)
        yield namespace[source.name]
    finally:
        linecache.cache.pop(filename, None)
