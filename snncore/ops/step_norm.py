"""BatchNorm inside a loop over time, for all steps at once. Each step has its own statistics.

Training takes eight passes over the tensor. One finds the statistics, and two normalise. Two sum
the gradients of the weight and the bias, and three write that of the input. A neuron after it
normalises as it fires, and so adds only the three passes of its own backward.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.backends.contract import DTYPES, arithmetic_dtype
from snncore.backends.layout import memory_order
from snncore.backends.selection import Preference
from snncore.backends.task_launch import addressable, task_kernel
from snncore.backends.tasks import Moments, Normalize, NormGradient
from snncore.backends.torch_tasks import along, moments_of, norm_gradients, update_running
from snncore.ops.batch_norm import BatchNormCall, Normalization, is_dense, task_fields
from snncore.ops.conditions import must_run_plain
from snncore.ops.layouts import in_order
from snncore.program.normalized import normalize
from snncore.runtime.autograd import last_derivative
from snncore.runtime.call_cache import PLAIN_TYPES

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
    """Equals `batch_norm` on each step of `[steps * batch, C, ...]`, in order."""
    call = StepNormCall(
        input, running_mean, running_var, weight, bias, training, momentum, eps, steps
    )
    if not call.has_usual_arguments():
        return _in_a_loop(call)
    if must_run_plain() or input.is_meta or not PLAIN_TYPES.issuperset(map(type, call.tensors())):
        return _in_torch(call.with_dense_input())
    x, norm = measure(call, None)
    output: Tensor = _StepNorm.apply(x, norm.weight, norm.bias, (norm, call.eps, None, False))
    return output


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

    def tensors(self) -> Iterator[Tensor]:
        for each in (self.input, *self.vectors):
            yield from [each] if isinstance(each, Tensor) else each or ()

    def at(self, step: int) -> BatchNormCall:
        """The call that the loop makes at that step."""
        x = self.input.unflatten(0, (self.steps, self.input.shape[0] // self.steps))[step]
        mean, var, weight, bias = (each[step] if _varies(each) else each for each in self.vectors)
        return BatchNormCall(x, mean, var, weight, bias, self.training, self.momentum, self.eps)

    def with_dense_input(self) -> "StepNormCall":
        x = self.input
        has_steps_apart = x.is_contiguous() or x.movedim(1, -1).is_contiguous()
        is_readable = has_steps_apart or (self.steps == 1 and is_dense(x))
        return self if is_readable else self._replace(input=x.contiguous())

    def has_usual_arguments(self) -> bool:
        """As for a `BatchNormCall`. It raises if the arguments do not have `steps` steps."""
        if self.steps < 1 or self.input.shape[0] % self.steps:
            raise ValueError(f"{self.input.shape[0]} samples do not make {self.steps} equal steps")
        for each in filter(_varies, self.vectors):
            if (count := each.shape[0] if isinstance(each, Tensor) else len(each)) != self.steps:
                raise ValueError(f"a BatchNorm of {self.steps} steps got {count} vectors")
        lists = [each for each in self.vectors if isinstance(each, Sequence)]
        running = [each for each in self.vectors[:2] if isinstance(each, Sequence)]
        return (
            self.input.dtype in DTYPES
            and all(len({*map(id, each)}) == len(each) for each in running)
            and all(_kind(vector) == _kind(each[0]) for each in lists for vector in each)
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
    if call.training:
        mean, variance = moments_of(x, call.steps)
    else:
        mean, variance = (_rows(each, call, 0) for each in call.vectors[:2])
    if call.training and call.running_mean is not None:
        stacks, count = [*map(stacked, call.vectors[:2])], x.numel() // mean.numel()
        update_running(stacks[0], stacks[1], mean.detach(), variance.detach(), count, call.momentum)
        _unstack_running(call, stacks)
    vectors = (mean, (variance + call.eps).rsqrt(), *_affine(call))
    output: Tensor = normalize(x, *along(1, x, *vectors))
    return output.to(call.input.dtype)


def measure(arguments: Sequence[Any], backend: str | None) -> tuple[Tensor, Normalization]:
    """Takes a `StepNormCall`'s fields. Returns its input, and the normalisation still to apply."""
    call = StepNormCall(*arguments).with_dense_input()
    x, steps = addressable(call.input), call.steps
    if call.training:
        shape, dtype = (steps, x.shape[1]), arithmetic_dtype(x.dtype)
        mean, invstd = x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)
        stacks = [*map(stacked, call.vectors[:2])]
        running = getattr(stacks[0], "dtype", None)
        is_shared = running is not None and steps > 1 and not _varies(stacks[0])
        task = Moments(*task_fields(x, steps), running, steps, is_shared)
        updated = [each.contiguous() for each in stacks] if running else [mean, invstd]
        numbers = float(call.eps), float(call.momentum)
        task_kernel(task, Preference.current(backend))(x, mean, invstd, *updated, *numbers)
        _unstack_running(call, updated if running else stacks)
    else:
        mean, variance = (_rows(each, call, 0) for each in call.vectors[:2])
        invstd = variance.add_(call.eps).rsqrt_()
    return x, Normalization(mean, invstd, *_affine(call), follows_batch=call.training)


def defer(
    measured: tuple[Tensor, Normalization], backend: str | None
) -> tuple[Tensor, Normalization]:
    """For a block that normalises the tensor, and gives it the gradient of its normalised value."""
    x, norm = measured
    return _StepNorm.apply(x, norm.weight, norm.bias, (norm, None, backend, True)), norm


class _StepNorm(torch.autograd.Function):
    """Normalises `x`, unless that is deferred. The backward pass is the same either way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, settings: Any) -> Tensor:
        norm, ctx.eps, backend, is_deferred = settings
        ctx.save_for_backward(x, norm.mean, norm.invstd, weight)
        fields = (*task_fields(x, len(weight)), len(weight))
        ctx.task, ctx.order = NormGradient(*fields, norm.follows_batch), memory_order(x.stride())
        ctx.preference = Preference.current(backend)
        if is_deferred:
            return x
        y = torch.empty_like(x)
        task_kernel(Normalize(*fields), ctx.preference)(x, y, *norm.vectors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, *vectors = ctx.saved_tensors
        if torch.is_grad_enabled() and ctx.eps is not None:
            return *_differentiable_gradients(ctx, x, dy, *vectors), None

        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
            x, dy = (addressable(in_order(each, ctx.order)) for each in tensors[:2])
            vectors = [addressable(each.contiguous()) for each in tensors[2:]]
            gradients = tuple(map(torch.empty_like, (x, *vectors[:2])))
            task_kernel(ctx.task, ctx.preference)(x, dy, *vectors, *gradients)
            return gradients

        return *last_derivative(launch, (x, dy, *vectors)), None


def _differentiable_gradients(
    ctx: Any, x: Tensor, dy: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward pass under create_graph=True."""
    if ctx.task.follows_batch:
        mean, variance = moments_of(x, len(mean))
        invstd = (variance + ctx.eps).rsqrt()
    return norm_gradients(x, dy, mean, invstd, weight, ctx.task.follows_batch)


def _affine(call: StepNormCall) -> tuple[Tensor, Tensor]:
    return _rows(call.weight, call, 1), _rows(call.bias, call, 0)


def _rows(vectors: Vectors, call: StepNormCall, default: float) -> Tensor:
    """A new `[steps, C]` in the dtype of the arithmetic. Nothing else can change it."""
    x = call.input
    shape, dtype = (call.steps, x.shape[1]), arithmetic_dtype(x.dtype)
    if vectors is None:
        return x.new_full(shape, default, dtype=dtype)
    # With a first axis of its own, a single step's gradient needs no sum.
    rows: Tensor = stacked(vectors).reshape(-1, shape[1]).expand(shape)
    return rows.to(dtype, copy=isinstance(vectors, Tensor), memory_format=torch.contiguous_format)


def stacked(vectors: Vectors) -> Any:
    return torch.stack([*vectors]) if isinstance(vectors, Sequence) else vectors


def _unstack_running(call: StepNormCall, stacks: Sequence[Any]) -> None:
    """Copies the updated stacks back into the lists. `.data` keeps each tensor's version."""
    pairs = [
        (vector, row)
        for given, stack in zip(call.vectors[:2], stacks, strict=True)
        if given is not stack
        for vector, row in zip([each.data for each in given], stack.unbind(), strict=True)
    ]
    if pairs:
        _torch.copy_each(*zip(*pairs, strict=True))
