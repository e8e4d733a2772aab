"""Compiles by the quick route, and by the public one where that fails on this Triton."""

import contextlib
import importlib
import io
import logging
from typing import Any

from snn_triton import public
from snn_triton.public import Stages
from snn_triton.writer import Signature
from snncore.plugin import Source


def compile_job(source: Source, signature: Signature, threads: int, architecture: int) -> Stages:
    return _either_way("compile_job", source, signature, threads, architecture)


def compile_written(
    kernel: Any, signature: Signature, constants: dict[str, Any], threads: int, architecture: int
) -> Stages:
    """Compiles a kernel in Triton's own language, whose last parameters are `constants`."""
    parsed = public.parse(kernel, signature, constants)
    return _either_way("compile_parsed", parsed, threads, architecture)


def compile_for_threads(
    source: Source, signature: Signature, threads: int, architecture: int
) -> Stages:
    """Compiles a persistent kernel, which has only scalars, and so no layouts to state."""
    return _either_way("compile_for_threads", source, signature, threads, architecture)


def _either_way(name: str, *arguments: Any) -> Stages:
    """Runs the compiler. What Triton prints is added to any error."""
    try:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            stages = _quick_or_public(name, *arguments)
    except Exception as error:
        error.add_note(printed.getvalue())
        raise
    print(end=printed.getvalue())  # What another thread printed meanwhile, or a dump on request.
    return stages


def _quick_or_public(name: str, *arguments: Any) -> Stages:
    try:
        stages: Stages = getattr(importlib.import_module("snn_triton.stages"), name)(*arguments)
    except Exception as error:
        logging.getLogger("snncore").info("Triton compiles by its slower route, after: %r", error)
        stages = getattr(public, name)(*arguments)
    return stages
