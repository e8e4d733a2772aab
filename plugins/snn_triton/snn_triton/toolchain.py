"""All that a binary depends on, beside its own source."""

import functools
import hashlib
import inspect
import subprocess
from pathlib import Path
from typing import Any

import triton


def ptxas(architecture: int) -> Any:
    """The `path` and `version` of ptxas. Triton ships two, and TRITON_PTXAS_PATH names another."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas

        return get_ptxas(*[architecture][: len(inspect.signature(get_ptxas).parameters)])
    except (ImportError, TypeError):
        return triton.knobs.nvidia.ptxas


def cache_key(architecture: int) -> tuple[object, ...]:
    return "triton", triton.__version__, _digest(), _build_of(ptxas(architecture).path)


@functools.cache
def _build_of(path: str) -> str:
    return subprocess.check_output([path, "--version"], text=True)


@functools.cache
def _digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
