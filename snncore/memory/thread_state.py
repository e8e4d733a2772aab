"""Puts our modes and hooks back as they were, after an exception.

Ctrl-C can strike between any two instructions, also between a push and the `try` that undoes it.
"""

import contextlib
import traceback

import torch

from snncore import _torch
from snncore.memory import origin
from snncore.memory.watching import WatchingMode


class ThreadState:
    def __init__(self) -> None:
        self._modes, self._hooks = _torch.function_modes(), _torch.saved_tensor_hooks()
        self._kept_as, self._grad_mode = origin.scope.kept_as, torch.is_grad_enabled()

    def restore(self, error: BaseException) -> None:
        _finish_context_managers(error)
        current = _torch.function_modes()
        for _ in current:
            _torch.pop_function_mode()
        # Only our own modes are put back. The user's stay as they are now.
        kept = [m for m in self._modes if isinstance(m, WatchingMode) or m in current]
        for mode in kept + [m for m in current if m not in kept and not _is_ours(m)]:
            _torch.push_function_mode(mode)
        while _torch.saved_tensor_hooks() not in (None, self._hooks):
            _torch.pop_saved_tensor_hooks()
        origin.scope.kept_as = self._kept_as
        torch.set_grad_enabled(self._grad_mode)


def _is_ours(mode: object) -> bool:
    return type(mode).__module__.startswith("snncore.")


def _finish_context_managers(error: BaseException) -> None:
    """torch takes a mode off for a while in a generator, which puts it back when it is closed.

    If the exception left one suspended, that would happen only when the traceback is freed.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == contextlib.__file__:
            with contextlib.suppress(RuntimeError):  # The frame is still running.
                frame.clear()
    if error.__context__ is not None:
        _finish_context_managers(error.__context__)
