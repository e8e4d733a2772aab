"""BatchNorm inside a loop over time, for all steps at once. Each step has its own statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.torch_tasks import along, moments_of, update_running
from snncore.ops.batch_norm import BatchNormCall
from snncore.program.normalized import normalize

# `[C]` for all steps, or one for each step, as a list or as `[steps, C]`.
Vectors = Tensor | Sequence[Tensor] | None


def batch_norm_each_step(
    input: Tensor,
    running_mean: Vectors,
    running_var: Vectors,
    weight: Vectors,
    bias: Vectors,
    training: bool,
    momentum: float,
    eps: float,
    steps: int,
) -> Tensor:
    """Equals `batch_norm` on each step of `[steps * batch, C, ...]`, in order.

    The tensors in a list of running statistics must be distinct.
    """
    call = StepNormCall(
        input, running_mean, running_var, weight, bias, training, momentum, eps, steps
    )
    if not call.has_usual_arguments():
        return _in_a_loop(call)
    return _in_torch(call.with_dense_input())


class StepNormCall(NamedTuple):
    """The arguments of `batch_norm_each_step`."""

    input: Tensor
    running_mean: Any
    running_var: Any
    weight: Any
    bias: Any
    training: bool
    momentum: float
    eps: float
    steps: int

    @property
    def vectors(self) -> tuple[Any, ...]:
        return self[1:5]

    def at(self, step: int) -> BatchNormCall:
        """The call that the loop makes at that step."""
        x = self.input.unflatten(0, (self.steps, self.input.shape[0] // self.steps))[step]
        vectors = [each[step] if _varies(each) else each for each in self.vectors]
        return BatchNormCall(x, *vectors, *self[5:8])

    def with_dense_input(self) -> "StepNormCall":
        x = self.input
        is_dense = x.is_contiguous() or x.movedim(1, -1).is_contiguous()
        return self if is_dense else self._replace(input=x.contiguous())

    def has_usual_arguments(self) -> bool:
        """As for a `BatchNormCall`. It raises if the arguments do not have `steps` steps."""
        if self.steps < 1 or self.input.shape[0] % self.steps:
            raise ValueError(f"{self.input.shape[0]} samples do not make {self.steps} equal steps")
        for each in filter(_varies, self.vectors):
            if (count := each.shape[0] if isinstance(each, Tensor) else len(each)) != self.steps:
                raise ValueError(f"a BatchNorm of {self.steps} steps got {count} vectors")
        lists = [each for each in self.vectors if isinstance(each, Sequence)]
        return (
            all(_kind(vector) == _kind(each[0]) for each in lists for vector in each)
            and _varies(self.running_mean) == _varies(self.running_var)
            and self.at(0).has_usual_arguments()
        )


def _varies(vectors: Vectors) -> bool:
    return vectors.dim() == 2 if isinstance(vectors, Tensor) else vectors is not None


def _kind(vector: Tensor) -> tuple[object, ...]:
    return vector.shape, vector.dtype, vector.device


def _in_a_loop(call: StepNormCall) -> Tensor:
    """Leaves it to torch to compute the result, or to say what is wrong."""
    return torch.cat([functional.batch_norm(*call.at(step)) for step in range(call.steps)])


def _in_torch(call: StepNormCall) -> Tensor:
    """The definition, which any tracer or transform can follow."""
    x = call.input.to(arithmetic_dtype(call.input.dtype))
    mean, variance, weight, bias = vectors = [*map(_stacked, call.vectors)]
    if call.training:
        mean, variance = moments_of(x, call.steps)
        if call.running_mean is not None:
            count = x.numel() // mean.numel()
            update_running(*vectors[:2], mean.detach(), variance.detach(), count, call.momentum)
            _unstack_running(call, vectors[:2])
    invstd = (variance.to(x.dtype) + call.eps).rsqrt()
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    output: Tensor = normalize(x, *along(1, x, mean, invstd, weight, bias))
    return output.to(call.input.dtype)


def _stacked(vectors: Vectors) -> Any:
    return torch.stack([*vectors]) if isinstance(vectors, Sequence) else vectors


def _unstack_running(call: StepNormCall, stacks: Sequence[Tensor]) -> None:
    """Copies the updated stacks back into the lists. `.data` keeps each tensor's version."""
    pairs = [
        (vector.data, row)
        for given, stack in zip(call.vectors[:2], stacks, strict=True)
        if given is not stack
        for vector, row in zip(given, stack.unbind(), strict=True)
    ]
    if pairs:
        _torch.copy_each(*zip(*pairs, strict=True))
