"""Builds a job's kernel once. Each call then only allocates and launches."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends import selection
from snncore.backends.contract import Job, Kernel, Request, abilities_for
from snncore.backends.cuda_driver import KernelLaunch
from snncore.backends.devices import allocator, on_device
from snncore.backends.failures import summarize, warn_of_fallback
from snncore.backends.lock import one_at_a_time
from snncore.backends.script import Script
from snncore.backends.selection import Preference
from snncore.errors import BackendError
from snncore.runtime.values import Value

# Runs a pass, given its tensors and its numbers.
Launch = Callable[[Sequence[Tensor | None], Sequence[float]], Any]
Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # A shape and strides.
_ALIGNMENT = 16


class Source(NamedTuple):
    """Where a kernel's argument comes from."""

    group: Literal["tensors", "numbers"]
    place: int
    convert: Callable[[Tensor], Value] | None  # Mostly a copy that the kernel can address.


class Output(NamedTuple):
    """A new tensor. If it holds several of the job's outputs, they lie along a first axis."""

    names: Sequence[str]
    geometry: Geometry | None  # The kernel decides that of a sum.
    dtype: torch.dtype
    is_folded: bool = False


class LaunchSpec(NamedTuple):
    job: Job
    sources: list[Source]
    outputs: list[Output]
    feedback: Sequence[Source] = ()  # A recurrent job's last arguments.


class Written(NamedTuple):
    """The variable that holds one of a spec's outputs."""

    variable: str
    size: int  # Of each of the job's outputs in it, in elements.
    pitch: int  # From one of those to the next.


def write_launch(spec: LaunchSpec, kernel: Kernel) -> tuple[Script, list[Written]]:
    """The start of a `Launch`, and where it has each of the spec's outputs."""
    job, script = spec.job, Script(["tensors", "numbers"])
    if job.device.type == "cuda":
        guarded = script.call(on_device, script.name(job.device), "script")
        script.add(
            f"if {script.call(_torch.current_cuda_device)} != {script.name(job.device.index)}:",
            f"    return {guarded}(tensors, numbers)",
        )
    arguments = [_read(script, source) for source in spec.sources]
    outputs = [_allocate(script, job, kernel, output) for output in spec.outputs]
    for (variable, _, _), output in zip(outputs, spec.outputs, strict=True):
        count = len(output.names)
        arguments += script.unpack(f"{variable}.unbind()", count) if count > 1 else [variable]
    arguments += [_read(script, source) for source in spec.feedback]
    if isinstance(kernel.run, KernelLaunch):
        kernel.run.write(script, arguments)
    else:
        script.add(script.call(kernel.run, *arguments))
    return script, outputs


def _read(script: Script, source: Source) -> str:
    value = f"{source.group}[{source.place}]"
    return script.assign(script.call(source.convert, value)) if source.convert else value


def _allocate(script: Script, job: Job, kernel: Kernel, output: Output) -> Written:
    def empty(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
        sizes, dtype = map(script.name, (shape, strides)), script.name(output.dtype)
        if kernel.empty:
            return script.call(kernel.empty, *sizes, f"dtype={dtype}")
        return script.call(allocator(job.device), *sizes, dtype)

    shape, strides = output.geometry or ((math.ceil(job.neurons / kernel.sum_width),), (1,))
    size = math.prod(shape)
    if len(output.names) == 1:
        return Written(script.assign(empty(shape, strides)), size, size)
    padded = max(size + -size % (_ALIGNMENT // output.dtype.itemsize), 1)
    stack = (len(output.names), *shape), (padded, *strides)
    if padded == size:
        return Written(script.assign(empty(*stack)), size, padded)
    block = empty((len(output.names), padded), (padded, 1))
    return Written(script.assign(f"{block}.as_strided(*{script.name(stack)})"), size, padded)


def build_kernel(job: Job, preference: Preference, request: Request) -> Kernel:
    selection.choose(preference, request)
    if job.neurons == 0:
        return Kernel(lambda *_: None)
    failures: dict[str, list[str]] = {}
    cause = None
    optional = abilities_for(job)
    for backend in selection.accepting(preference, request):
        if not optional.issubset(backend.operations):
            continue
        try:
            with one_at_a_time, torch.cuda.device(job.device if job.device.type == "cuda" else -1):
                kernel = backend.build(job)
        except Exception as error:
            failures[backend.name] = [f"its kernel failed to compile: {summarize(error)}"]
            cause = error
            continue
        if failures:
            warn_of_fallback(f"the {backend.name} backend", failures)
        return kernel
    raise BackendError(selection.cannot_run(preference, failures)) from cause
