"""A neuron's two passes with BatchNorm applied inside the kernels, once its statistics are known.

Training takes eight passes over the tensor. One finds the statistics, and two fire. Two recompute
the neuron and sum the gradients of BatchNorm's weight and bias. The input's gradient depends on
those sums, so three more recompute it again and write that.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import FOLD, Backend
from snncore.backends.reference import ReferenceBackend
from snncore.backends.torch_tasks import along
from snncore.runtime.autograd import BoundKernel, chosen_backend
from snncore.runtime.launch import Launch
from snncore.runtime.launch_spec import Call
from snncore.runtime.passes import backward_pass

# BatchNorm's output is rounded as if it were stored, so that the neuron gets what it would unfused.
_ROUNDING = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class NotFused(Exception):
    """The call cannot go to a kernel that normalises. Nothing has run."""


class Normalization(NamedTuple):
    """Its vectors are dense and aligned, and have the dtype of the arithmetic."""

    mean: Tensor
    invstd: Tensor
    weight: Tensor
    bias: Tensor
    follows_batch: bool  # The statistics are those of the input, and so pass a gradient to it.
    axis: int = 1  # Of the channels.

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self[:4]

    @property
    def key(self) -> Hashable:
        """All that a route depends on, beside the input."""
        return self.follows_batch, self.axis, self.weight.requires_grad, self.bias.requires_grad


def unfused_reason(backend: Backend, dtype: torch.dtype, has_precision: bool) -> str | None:
    if type(backend) is ReferenceBackend:
        return "the reference backend has no kernels"
    if dtype in _ROUNDING and f"to_{_ROUNDING[dtype]}" not in backend.operations:
        return f"the {backend.name} backend fuses only float32 and float64"
    return "the neuron has a Precision" if has_precision else None


class NormKernel(BoundKernel):
    """Its tensors end with the normalisation's vectors.

    A kernel reads only their memory, so they get their broadcasting shape only to describe a job.
    """

    def __init__(
        self, call: Call, tensors: Sequence[Tensor], final_state: bool, norm: Normalization
    ) -> None:
        self._axis, self._follows_batch, self._count = norm.axis, norm.follows_batch, len(tensors)
        self._neuron, self._rounding = call.program, _ROUNDING.get(call.dtype)
        shaped = self._shaped(tensors)
        program = call.program.after_batch_norm(self._rounding, corrected=False)
        affine = (self._count - 2, self._count - 1)
        call = call._replace(program=program, kinds=call.kinds + "tttt", flat=affine)
        if FOLD in chosen_backend(call, tensors[0].device).operations:
            call = call._replace(folded=tuple(shaped[-1].shape))
        super().__init__(call, shaped, final_state)

    def _shaped(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        shaped, vectors = list(tensors), slice(self._count - 4, self._count)
        shaped[vectors] = along(self._axis, tensors[0], *tensors[vectors])
        return shaped

    def backward(
        self, saved: Sequence[Tensor], incoming: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Launch:
        count, saved = self._count, self._shaped(saved)
        is_corrected = self._follows_batch and wanted[0]
        summed = [False, *wanted[1:-2], True, True] if is_corrected else wanted
        first = backward_pass(self.call, saved, incoming, summed)
        if not is_corrected:
            return first
        second = self._corrected_pass(saved, incoming)
        share = saved[0].shape[self._axis] / saved[0].numel()

        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
            _, *others, dweight, dbias = first(tensors, numbers)
            dx = second((*tensors[:count], dweight, dbias, *tensors[count:]), (*numbers, share))[0]
            return dx, *others, dweight if wanted[-2] else None, dbias if wanted[-1] else None

        return launch

    def _corrected_pass(self, saved: list[Tensor], incoming: Sequence[Tensor | None]) -> Launch:
        count, call = self._count, self.call
        call = call._replace(
            program=self._neuron.after_batch_norm(self._rounding, corrected=True),
            kinds=call.kinds + "ttn",
            numbers=[*call.numbers, 0.0],
        )
        # The sums are rows of one tensor, and so no better aligned than its second.
        weight = saved[count - 1]
        sums = [weight.new_empty(2, *weight.shape)[1]] * 2
        wanted = [True, *[False] * (count + 1)]
        return backward_pass(call, [*saved[:count], *sums, *saved[count:]], incoming, wanted)
