"""Keeps compiled kernels: loaded ones with their plan, and binaries on disk."""

import contextlib
import hashlib
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from snncore.backends.contract import Job
from snncore.backends.lock import compiling
from snncore.backends.tasks import Task
from snncore.program.plan import Plan

_T = TypeVar("_T")
_DIGEST_BYTES = 32

_loaded: weakref.WeakKeyDictionary[Plan, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_loaded_for_tasks: dict[Hashable, Any] = {}


def cache_folder() -> Path:
    if chosen := os.environ.get("SNN_CACHE_DIR"):
        return Path(chosen).expanduser()
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.path.expanduser(os.environ.get(variable) or default), "snncore")


def cached_kernel(
    job: Job | Task,
    source: str,
    options: Hashable,
    compile: Callable[[], bytes],
    load: Callable[[bytes], _T],
) -> _T:
    """Return `load(compile())`, from memory or from the disk cache where it can.

    Args:
        job: A job or a task. A loaded kernel lives as long as its job's plan.
        source: The text that is compiled.
        options: All else that the binary depends on, such as the compiler's version and flags and
            the target. Its repr must be the same in every process.
        compile: Makes the binary.
        load: Makes a kernel from the binary.

    Example:
        >>> task = snncore.plugin.Task(torch.device("cpu"))
        >>> snncore.plugin.cached_kernel(task, "text", ("demo", 1), lambda: b"binary", bytes.decode)
        'binary'
    """
    key = (source, options, job.device)
    with compiling:  # Two threads that want the same kernel then compile it once.
        kernels = _loaded_for_tasks if isinstance(job, Task) else _loaded.setdefault(job.plan, {})
        if key not in kernels:
            kernels[key] = load(_from_disk(source, options, compile))
        kernel: _T = kernels[key]
        return kernel


def _from_disk(source: str, options: Hashable, compile: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(repr((source, options)).encode()).hexdigest()
    path = cache_folder() / f"{name}.bin"

    def digest(binary: bytes) -> bytes:
        return hashlib.sha256(name.encode() + binary).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == digest(stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    binary = compile()
    with contextlib.suppress(OSError):  # A read-only or full disk only costs the next compilation.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _replace(path, digest(binary) + binary)
        _replace(path.with_suffix(".txt"), source.encode())
    return binary


def _replace(path: Path, content: bytes) -> None:
    """Writes a file atomically, so that other processes never see a part of it."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
