"""Runs a task on the preferred backend's kernel, or with torch if the backend has none."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from snncore.backends import selection
from snncore.backends.contract import STEPS, Backend, Request
from snncore.backends.devices import on_device
from snncore.backends.failures import summarize, warn_of_fallback
from snncore.backends.layout import is_aligned, is_in_memory
from snncore.backends.lock import one_at_a_time
from snncore.backends.selection import Preference
from snncore.backends.tasks import Task
from snncore.backends.torch_tasks import torch_kernel
from snncore.errors import BackendError


@functools.lru_cache(maxsize=1024)
def task_kernel(task: Task, preference: Preference) -> Callable[..., object]:
    return on_device(task.device, _build(task, preference))


def addressable(tensor: Tensor) -> Tensor:
    """The dense tensor, or a copy of it where a task's kernel could not read it."""
    return tensor if is_aligned(tensor) and is_in_memory(tensor) else tensor.clone()


def backend_for(task: Task, preference: Preference) -> Backend | None:
    """The preferred backend, if it takes such tasks."""
    request = Request(task.device, getattr(task, "dtype", torch.float32), frozenset())
    backend = selection.first_accepting(preference, request)
    needed = {task.operation, *[STEPS] * (getattr(task, "steps", 1) > 1)}
    return backend if backend and needed.issubset(backend.operations) else None


def _build(task: Task, preference: Preference) -> Callable[..., object]:
    device = task.device
    if (backend := backend_for(task, preference)) is None:
        return torch_kernel(task)
    try:
        with one_at_a_time, torch.cuda.device(device if device.type == "cuda" else -1):
            return backend.build_task(task) or torch_kernel(task)
    except Exception as error:
        failure = {backend.name: [f"its {task.operation} failed to compile: {summarize(error)}"]}
        if not {"auto", "reference"}.intersection(preference.names):
            raise BackendError(selection.cannot_run(preference, failure)) from error
        warn_of_fallback("torch", failure)
        return torch_kernel(task)
