"""A pytest plugin that cuts the time spent on managing memory and on results that nobody reads."""

import ctypes
import dataclasses
import functools
import gc
import logging
import platform
import sys
import traceback

import pytest
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def pytest_configure():
    if platform.libc_ver()[0] == "glibc":
        # The C library then reuses a freed tensor's pages, and does not fault in new ones.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)
    # Dynamo prints each graph and guard if this logger has any handler.
    # pytest would add its own to a logger that does not propagate.
    trace = logging.getLogger("torch.__trace")
    trace.handlers.clear()
    trace.propagate = True


def pytest_runtest_setup():
    """A run that needs neither library should not have to import it."""
    for name, trim in {"torch._dynamo": _dynamo, "triton.runtime.interpreter": _triton}.items():
        if name in sys.modules:
            trim(sys.modules[name])


@functools.cache
def _dynamo(dynamo):
    """Only for its logs, Dynamo flushes the CPU's cache to time its guards, and walks the stack."""
    dynamo.guards.profile_guard_manager = lambda *_: 0.0
    dynamo.side_effects.get_stack_above_dynamo = traceback.StackSummary


@functools.cache
def _triton(interpreter):
    # It tests each integer result for overflow, but only its debug mode reads the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # It builds a table of all dtypes for each look-up. A pointer's type cannot be a cache's key.
    find = interpreter._get_np_dtype
    cached = functools.cache(find)
    interpreter._get_np_dtype = lambda kind: (find if kind.scalar.is_ptr() else cached)(kind.scalar)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Calls the test as usual, from a frame so large that Python maps a big block for it.

    Python keeps frames in blocks of 16 KiB, and maps and unmaps one whenever a call crosses the
    end of the last. Dynamo's deep calls do that all the time. Now they all fit in the big block.
    """
    plugins = pyfuncitem.config.pluginmanager
    usual = plugins.subset_hook_caller("pytest_pyfunc_call", [sys.modules[__name__]])
    return usual(pyfuncitem=pyfuncitem)


pytest_pyfunc_call.__code__ = pytest_pyfunc_call.__code__.replace(co_stacksize=2**16)


def pytest_collection_finish():
    """The collector would spend a tenth of the run on walking the libraries' objects."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def _freeze_survivors():
    """Later imports and caches are frozen too. On a GPU, that could keep a tensor's memory."""
    yield
    if not torch.cuda.is_available():
        gc.collect()
        gc.freeze()
