"""Turns the launch of one recurrent layer into that of several, as `vmap` stacks them.

Each tensor then has a first axis of members, and the job describes one member.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor

from snncore import _torch
from snncore.backends.contract import Kernel, Matrix, Number, RecurrentJob
from snncore.runtime.launch import LaunchSpec, Source


def for_members(spec: LaunchSpec, tensors: Sequence[Tensor]) -> LaunchSpec:
    """`spec` is for the first member of each of the launch's `tensors`."""
    count = len(tensors[0])

    def widened(source: Source) -> Source:
        return source._replace(convert=source.convert and functools.partial(_each, source.convert))

    def stride_of(source: Source) -> int:
        if source.group == "numbers":
            return 0
        tensor: Any = tensors[source.place]
        found = source.convert(tensor) if source.convert else tensor
        return found.stride(0) if isinstance(found, Tensor) else 0

    sources, feedback = [*map(widened, spec.sources)], [*map(widened, spec.feedback)]
    outputs, strides = [], [*map(stride_of, sources)]
    for output in spec.outputs:
        shape, own = output.geometry or ((), ())
        outputs.append(output._replace(geometry=((count, *shape), (math.prod(shape), *own))))
        strides += [math.prod(shape)] * len(output.names)
    job = _with_members(
        cast("RecurrentJob", spec.job), count, (*strides, *map(stride_of, feedback))
    )
    return spec._replace(job=job, sources=sources, outputs=outputs, feedback=feedback)


def _each(convert: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Converts each member, to a view of it or to a dense copy. A number serves them all."""
    if not isinstance(first := convert(tensor[0]), Tensor):
        return first
    shape = (len(tensor), *first.shape)
    if _torch.share_memory(first, tensor):
        return tensor.as_strided(shape, (tensor.stride(0), *first.stride()))
    whole: Tensor = first.new_empty_strided(shape, (first.numel(), *first.stride()))
    for copy, member in zip(whole, tensor.detach(), strict=True):
        copy.copy_(convert(member))
    return whole


def _with_members(job: RecurrentJob, count: int, strides: tuple[int, ...]) -> RecurrentJob:
    def shifted(argument: Any) -> Any:
        """A later member may start at any address. Only the matrix gains from its alignment."""
        if argument is None or isinstance(argument, Number):
            return argument
        is_even = isinstance(argument, Matrix) and strides[-1] * argument.dtype.itemsize % 16 == 0
        return argument._replace(aligned=argument.aligned and is_even)

    groups = ("constants", "reads", "writes", "results", "sent")
    fields: Any = {name: tuple(map(shifted, getattr(job, name))) for name in groups}
    fields |= {"matrix": shifted(job.matrix), "taps": shifted(job.taps)}
    return dataclasses.replace(job, **fields, members=count, member_strides=strides)


def in_turn(job: RecurrentJob, build: Callable[[RecurrentJob], Kernel]) -> Kernel:
    """Runs the kernel of one member on each, for a backend that cannot run them all at once."""
    kernel = build(dataclasses.replace(job, members=1, member_strides=()))

    def run(*arguments: Any) -> None:
        columns = [x.unbind() if isinstance(x, Tensor) else [x] * job.members for x in arguments]
        for own in zip(*columns, strict=True):
            kernel.run(*own)

    return Kernel(run, empty=kernel.empty)
