"""Makes code under `torch.compile` run uncompiled while any monitor is on.

Such code would miss the hooks that a monitor has added. Our own backend follows them.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock = threading.Lock()
_monitors: list[object] = []
_override: list[Any] = []  # Our stance, while a monitor is on. Its exit restores the user's.


@contextlib.contextmanager
def other_compilers_off() -> Iterator[None]:
    with _lock:
        if not _monitors:
            _override[:] = [torch.compiler.set_stance("force_eager")]
        _monitors.append(token := object())
    try:
        yield
    finally:
        with _lock:
            _monitors.remove(token)
            if not _monitors:
                _override.pop().__exit__(None, None, None)


def is_monitored() -> bool:
    return bool(_monitors)


@contextlib.contextmanager
def our_compiler_on() -> Iterator[None]:
    with _lock:
        for override in _override:
            override.__exit__(None, None, None)
    try:
        yield
    finally:
        with _lock:
            for override in _override:
                override.__enter__()
