"""Finds a BatchNorm's statistics. A later kernel applies them, so its output is never stored."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.devices import allocator, on_device
from snncore.backends.layout import geometry
from snncore.backends.selection import Preference
from snncore.backends.task_launch import addressable, task_kernel
from snncore.backends.tasks import Moments
from snncore.backends.torch_tasks import along
from snncore.runtime.call_cache import PLAIN_TYPES

_PLAIN_OR_NONE = PLAIN_TYPES | {type(None)}
_MAX_MEASURERS = 1024


class Normalization(NamedTuple):
    """A BatchNorm with known statistics. Its vectors are dense, aligned, and float32 or wider.

    If each time step has its own statistics, all four are `[steps, channels]`.
    """

    mean: Tensor
    invstd: Tensor
    weight: Tensor
    bias: Tensor
    follows_batch: bool  # The statistics are those of the input, and so pass a gradient to it.
    axis: int = 1  # Of the channels.

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self.mean, self.invstd, self.weight, self.bias

    @property
    def has_steps(self) -> bool:
        return self.mean.dim() > 1

    @property
    def key(self) -> Hashable:
        """All that a kernel depends on, apart from the input."""
        return self.follows_batch, self.axis, self.weight.requires_grad, self.bias.requires_grad


class RunningNorm(NamedTuple):
    """A BatchNorm in inference. A neuron's kernel reads the layer's own vectors, in any dtype."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    shift: Tensor | None  # A bias that the input lacks.
    axis: int  # Of the channels.

    def params(self, x: Tensor) -> list[Tensor | float]:
        """The parameters that `after_running_norm` adds, for input like `x`."""
        given = (self.mean, self.variance, self.weight, self.bias, self.shift)
        pairs = zip(given, (0.0, 1.0, 1.0, 0.0, 0.0), strict=True)
        vectors = [n if v is None else along(self.axis, x, v)[0] for v, n in pairs]
        return [*vectors, float(self.eps)]


class BatchNormCall(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm`."""

    input: Tensor
    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @staticmethod
    def of(norm: Any, x: Tensor) -> "BatchNormCall":
        """What that layer would call. Where its momentum is None, this has 0."""
        has_running = norm.track_running_stats or not norm.training
        mean, var = (norm.running_mean, norm.running_var) if has_running else (None, None)
        training, momentum = norm.training or mean is None, norm.momentum or 0.0
        return BatchNormCall(x, mean, var, norm.weight, norm.bias, training, momentum, norm.eps)

    def counted(self, norm: Any) -> "BatchNormCall":
        """Counts this batch as that layer would, which may decide the momentum."""
        batches = norm.num_batches_tracked
        if not (norm.training and norm.track_running_stats) or batches is None:
            return self
        batches.add_(1)
        # Reading the count waits for the GPU, as torch's BatchNorm does.
        return self._replace(momentum=1 / float(batches)) if norm.momentum is None else self

    def affine_like(self, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and the bias, as a kernel takes them."""
        weight, bias, dtype = self.weight, self.bias, mean.dtype
        return (
            torch.ones_like(mean) if weight is None else addressable(weight.to(dtype)),
            torch.zeros_like(mean) if bias is None else addressable(bias.to(dtype)),
        )

    def with_dense_input(self) -> "BatchNormCall":
        return self if is_dense(self.input) else self._replace(input=self.input.contiguous())

    def has_usual_arguments(self) -> bool:
        """False for what torch would refuse, and for vectors that a kernel cannot read in place."""
        x, running = self.input, (self.running_mean, self.running_var)
        if x.dim() < 2 or not x.numel() or getattr(running[0], "requires_grad", False):
            return False
        given = [vector for vector in (*running, self.weight, self.bias) if vector is not None]
        dtypes = {vector.dtype for vector in given}
        return (
            all(
                (vector.shape, vector.device) == (x.shape[1:2], x.device) and vector.is_contiguous()
                for vector in given
            )
            and (dtypes <= {x.dtype} or dtypes == {arithmetic_dtype(x.dtype)})
            and (running[0] is None) == (running[1] is None)
            and (x.numel() > x.shape[1] if self.training else running[0] is not None)
            and isinstance(self.momentum, (int, float))
            and self.eps > 0
        )

    def measurer(self, preference: Preference) -> "Measure | None":
        """A function that finds the statistics of calls like this one, or None if torch must."""
        tensors = self[:5]
        types = tuple(map(type, tensors))
        if not _PLAIN_OR_NONE.issuperset(types) or getattr(tensors[1], "requires_grad", False):
            return None
        devices = [tensor.device for tensor in tensors if tensor is not None]
        settings = (self.training, type(self.momentum), self.eps, preference)
        key: Any = (*map(geometry, tensors), *devices, *settings)
        try:
            return _measurers[key]
        except KeyError:
            if len(_measurers) >= _MAX_MEASURERS:
                _measurers.clear()
            is_usual = self.has_usual_arguments() and is_dense(self.input)
            found = _measurers[key] = _measurer(self, preference) if is_usual else None
            return found


Measure = Callable[[BatchNormCall], Normalization]
_measurers: dict[Hashable, Measure | None] = {}


def _measurer(like: BatchNormCall, preference: Preference) -> Measure:
    """Builds a function that finds the statistics, and updates the running ones as torch would."""
    x = like.input
    dtype, channels, empty = arithmetic_dtype(x.dtype), x.shape[1], allocator(x.device)
    running, kernel = getattr(like.running_mean, "dtype", None), None
    if like.training:
        kernel = task_kernel(Moments(*task_fields(x), running), preference)
    is_addressable = addressable(x) is x
    affine_is_ready = all(
        vector is not None and vector.dtype == dtype and addressable(vector) is vector
        for vector in (like.weight, like.bias)
    )

    def measure(call: BatchNormCall) -> Normalization:
        x, running_mean, running_var, weight, bias, _, momentum, eps = call
        if kernel:
            mean, invstd = empty((channels,), (1,), dtype), empty((channels,), (1,), dtype)
            updated = (running_mean, running_var) if running else (mean, invstd)
            kernel(
                x if is_addressable else x.clone(),
                mean,
                invstd,
                *updated,
                float(eps),
                float(momentum),
            )
        else:
            mean, invstd = running_mean.to(dtype, copy=True), (running_var.to(dtype) + eps).rsqrt_()
        if not affine_is_ready:
            weight, bias = call.affine_like(mean)
        return Normalization(mean, invstd, weight, bias, kernel is not None)

    return on_device(x.device, measure)


@has_side_effect
def add_to_counts(*counts: tuple[Tensor, Sequence[int]]) -> list[Tensor]:
    """Adds its amounts to each count. Returns nothing."""
    groups = defaultdict(list)
    for count, amounts in counts:
        groups[sum(amounts), count.device].append(count)
    for (amount, _), group in groups.items():
        _torch.add_each(group, amount)
    return []


def task_fields(x: Tensor, steps: int = 1) -> tuple[torch.device, torch.dtype, int, int, int]:
    """The first fields of a task on a dense `x`: its device, dtype, outer, channels and inner."""
    channels = x.shape[1]
    inner = x.stride(1) if channels > 1 else 1
    return x.device, x.dtype, x.numel() // (steps * channels * inner), channels, inner


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense.default(x))
