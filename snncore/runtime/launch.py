"""Builds a recipe's kernel once. Each call then only allocates and launches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends import selection
from snncore.backends.contract import BITS, FOLD, Bits, Job, Kernel, Number, Request
from snncore.backends.discovery import describe
from snncore.backends.lock import one_at_a_time
from snncore.backends.script import Script
from snncore.backends.selection import Preference
from snncore.errors import BackendError
from snncore.runtime.launch_spec import LaunchSpec, Output

# It takes a pass's tensors and its numbers.
Launch = Callable[[Sequence[Tensor | None], Sequence[float]], Any]
_ALIGNMENT = 16


def write_launch(
    recipe: LaunchSpec, preference: Preference, request: Request
) -> tuple[Script, list[str]]:
    """The start of a `Launch`, and the variable that holds each of the recipe's outputs."""
    job, script = recipe.job, Script(["tensors", "numbers"])
    kernel = _build(job, preference, request)
    write_device_guard(script, job.device, "tensors, numbers")
    arguments = []
    for argument, (at, copy) in zip(job.arguments, recipe.inputs, strict=False):
        place = f"{'numbers' if isinstance(argument, Number) else 'tensors'}[{at}]"
        arguments.append(script.call(copy, place) if copy else place)
    outputs = [_allocate(script, job, kernel, output) for output in recipe.outputs]
    for variable, output in zip(outputs, recipe.outputs, strict=True):
        is_stack = output.stacked > 1
        arguments += (
            script.unpack(f"{variable}.unbind()", output.stacked) if is_stack else [variable]
        )
    script.add(script.call(kernel.run, *arguments))
    return script, outputs


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """It takes a shape, strides and a dtype. A GPU must be the current one when it is called."""
    if device.type == "cuda":
        return _torch.empty_on_current_gpu
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def write_device_guard(script: Script, device: torch.device, arguments: str) -> None:
    """What follows in the script runs with that device current."""
    if device.type == "cuda":
        index = script.name(device.index)
        script.add(
            f"if {script.call(_torch.current_cuda_device)} != {index}:",
            f"    with {script.call(torch.cuda.device, index)}:",
            f"        return script({arguments})",
        )


def _allocate(script: Script, job: Job, kernel: Kernel, output: Output) -> str:
    def empty(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
        sizes, dtype = map(script.name, (shape, strides)), script.name(output.dtype)
        if kernel.empty:
            return script.call(kernel.empty, *sizes, f"dtype={dtype}")
        return script.call(allocator(job.device), *sizes, dtype)

    shape, strides = output.geometry or ((math.ceil(job.neurons / kernel.sum_width),), (1,))
    if output.stacked == 1:
        return script.assign(empty(shape, strides))
    size = math.prod(shape)
    padded = max(size + -size % (_ALIGNMENT // output.dtype.itemsize), 1)
    stack = (output.stacked, *shape), (padded, *strides)
    if padded == size:
        return script.assign(empty(*stack))
    block = empty((output.stacked, padded), (padded, 1))
    return script.assign(f"{block}.as_strided(*{script.name(stack)})")


def _build(job: Job, preference: Preference, request: Request) -> Kernel:
    selection.choose(preference, request)
    if job.neurons == 0:
        return Kernel(lambda *_: None)
    failures: dict[str, list[str]] = {}
    cause = None
    optional = {FOLD} if job.period else {BITS for write in job.writes if isinstance(write, Bits)}
    for backend in selection.accepting(preference, request):
        if not optional.issubset(backend.operations):
            continue
        try:
            with one_at_a_time, torch.cuda.device(job.device if job.device.type == "cuda" else -1):
                kernel = backend.build(job)
        except Exception as error:
            failures[backend.name] = [f"its kernel failed to compile: {describe(error)}"]
            cause = error
            continue
        if failures:
            reasons = selection.list_reasons(failures)
            selection.warn_once(f"snncore fell back to the {backend.name} backend:{reasons}")
        return kernel
    raise BackendError(selection.cannot_run(preference, failures)) from cause
