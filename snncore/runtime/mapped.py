"""Runs a call on kernels under `torch.func`'s `vmap`, `grad` and `vjp`.

Each tensor gets a first axis of members, into which every `vmap` folds its own. Kernels give the
results and the first derivative. Any higher derivative comes from the Python loop.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.program.fields import Results
from snncore.runtime.bound_kernel import BoundKernel
from snncore.runtime.call import Call, Values, split
from snncore.runtime.call_cache import CallTemplate, call_key
from snncore.runtime.launch_spec import Variant

_Tensors = Sequence[Any]


def kernels_can_follow() -> bool:
    """Whether the running transforms are all `vmap`, but for at most one reverse derivative."""
    others = [name for name in _torch.transforms() if name != "Vmap"]
    return others in ([], ["Grad"]) and _torch.forward_mode_level() < 0


@dataclasses.dataclass(frozen=True)
class Scan:
    """A call's results, as a function of its tensors. Any lengths are as a kernel takes them."""

    template: CallTemplate
    variant: Variant
    make_kernel: Callable[[Variant, Call], BoundKernel]
    loop: Callable[[Values], Results[Tensor]]  # For one member.

    def run(self, operands: Values) -> Results[Tensor]:
        tensors, count = split(operands)[0], len(operands.inputs)
        # A model may change its states and parameters before backward, as in a plain loop.
        last = len(tensors) - bool(self.template.options.into)
        tensors[count:last] = map(Tensor.clone, tensors[count:last])
        output, *rest = (x.squeeze(0) for x in _apply(self, [x.unsqueeze(0) for x in tensors]))
        traces = len(self.variant.program.step.traces)
        return Results(output, rest[:traces], rest[traces:])

    def plain(self, *tensors: Tensor) -> _Tensors:
        results: _Tensors = torch.vmap(self._of_one_member)(*tensors)
        return results

    def _of_one_member(self, *tensors: Tensor) -> _Tensors:
        return tuple(self.loop(self.template.fill(tensors).operands).flat())

    def fast(self, *tensors: Tensor) -> _Tensors:
        step = self.variant.program.step
        if step.into:
            return self._launch(self.variant._replace(has_members=True), tensors)
        # To an elementwise kernel, the members are just more neurons.
        rank, count, series = tensors[0].dim(), step.input_count, 1 + len(step.traces)
        first = tensors[0]  # The results get its layout, in which each member should be whole.
        first = first if first.stride(0) * len(first) == first.numel() else first.contiguous()
        inputs = [x.transpose(0, 1) for x in (first, *tensors[1:count])]
        others = [
            x.view(len(x), *[1] * (rank - 1 - x.dim()), *x.shape[1:]) for x in tensors[count:]
        ]
        results = self._launch(self.variant, [*inputs, *others])
        return *(y.transpose(0, 1) for y in results[:series]), *results[series:]

    def _launch(self, variant: Variant, tensors: _Tensors) -> _Tensors:
        template, key = self.template, (call_key(self.template, tensors), *variant[1:])
        assert template.cache is not None
        kernel = template.cache.get(key)
        if kernel is None:
            kernel = template.cache.add(key, self.make_kernel(variant, template.fill(tensors)))
        return tuple(kernel.run(template, tensors).flat())

    def can_launch(self, tensors: _Tensors) -> bool:
        return call_key(self.template, tensors) is not None and tensors[0].numel() > 0


@dataclasses.dataclass(frozen=True)
class _Gradients:
    """The `wanted` gradients of `work`, as a function of its tensors and of those that arrive."""

    work: "Scan | _Gradients"
    wanted: Sequence[bool]
    arrives: Sequence[bool]

    def plain(self, *given: Tensor) -> _Tensors:
        tensors, incoming = given[: len(self.wanted)], given[len(self.wanted) :]

        def run(*varying: Tensor) -> _Tensors:
            rest = iter(varying)
            pairs = zip(tensors, self.wanted, strict=True)
            results = self.work.plain(*(next(rest) if is_wanted else x for x, is_wanted in pairs))
            return tuple(itertools.compress(results, self.arrives))

        gradients: _Tensors = torch.func.vjp(run, *itertools.compress(tensors, self.wanted))[1](
            incoming
        )
        return gradients

    def fast(self, *given: Tensor) -> _Tensors:
        """Runs forward again, since a transform keeps nothing of what a kernel has saved."""
        with torch.inference_mode(False), torch.enable_grad():
            own = [x.clone() if x.is_inference() else x.detach() for x in given]
            tensors = [*map(Tensor.requires_grad_, own, self.wanted)]
            results = [*itertools.compress(self.work.fast(*tensors), self.arrives)]
            leaves = [*itertools.compress(tensors, self.wanted)]
            return torch.autograd.grad(results, leaves, own[len(tensors) :])

    def can_launch(self, tensors: _Tensors) -> bool:
        return isinstance(self.work, Scan) and self.work.can_launch(tensors)


def _apply(work: Scan | _Gradients, tensors: _Tensors) -> _Tensors:
    is_high = isinstance(work, _Gradients) and not isinstance(work.work, Scan)
    is_innermost = not _torch.in_functorch_transform()
    if is_high or not kernels_can_follow() or (is_innermost and not work.can_launch(tensors)):
        return work.plain(*tensors)
    found: _Tensors
    if is_innermost and isinstance(work, Scan):
        found = _BesideKernel.apply((work, len(tensors)), *tensors, *work.fast(*tensors))
    else:
        found = _Node.apply(work, *tensors)
    return found


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    tensors, arriving = ctx.saved_tensors, [each for each in incoming if each is not None]
    wanted = ctx.needs_input_grad[1 : 1 + len(tensors)]
    work = _Gradients(ctx.work, wanted, [each is not None for each in incoming])
    found = iter(_apply(work, [*tensors, *arriving]) if arriving else ())
    return [next(found, None) if is_wanted else None for is_wanted in wanted]


class _Node(torch.autograd.Function):
    """torch takes its transforms off, one after the other, until it can call `forward`."""

    @staticmethod
    def forward(work: Scan | _Gradients, *tensors: Tensor) -> Any:
        run = work.fast if work.can_launch(tensors) else work.plain
        return tuple(each.detach() for each in run(*tensors))  # No view could change in place.

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        ctx.work, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return None, *_differentiate(ctx, incoming)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], work: Any, *tensors: Tensor) -> Any:
        fold = functools.partial(_folded, info.batch_size)
        results = _apply(work, [*map(fold, tensors, axes[1:])])
        members = tensors[0].shape[axes[1] == 0]
        return tuple(y.unflatten(0, (info.batch_size, members)) for y in results), 0


def _folded(size: int, tensor: Tensor, axis: int | None) -> Tensor:
    whole = tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
    return whole.flatten(0, 1)


class _BesideKernel(torch.autograd.Function):
    """Passes gradients on to the kernel's own node, unless autograd is to differentiate them."""

    @staticmethod
    def forward(ctx: Any, about: tuple[Scan, int], *given: Tensor) -> Any:
        """`given` has that number of the scan's tensors, and then its results."""
        ctx.work, count = about
        ctx.save_for_backward(*given[:count])
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in given[count:])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            return None, *_differentiate(ctx, incoming), *[None] * len(incoming)
        return *[None] * (len(ctx.needs_input_grad) - len(incoming)), *incoming
