"""BatchNorm split in two: its statistics, which cannot wait, and its output, which can."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.backends.passes import PLAIN_TYPES
from snncore.backends.selection import Preference
from snncore.backends.task_launch import addressable, run_task
from snncore.backends.tasks import Moments
from snncore.backends.torch_tasks import along
from snncore.normalization import Normalization
from snncore.program.normalized import normalize, through_statistics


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

    def is_ordinary(self) -> bool:
        """False for what torch would refuse, and for tensors that a kernel cannot read in place."""
        x, running = self.input, (self.running_mean, self.running_var)
        if x.dim() < 2 or not x.numel() or not _is_dense(x):
            return False
        given = [vector for vector in (*running, self.weight, self.bias) if vector is not None]
        dtypes = {vector.dtype for vector in given}
        return (
            all(
                type(vector) in PLAIN_TYPES
                and (vector.shape, vector.device) == (x.shape[1:2], x.device)
                and vector.is_contiguous()
                for vector in given
            )
            and (dtypes <= {x.dtype} or dtypes == {arithmetic_dtype(x.dtype)})
            and (running[0] is None) == (running[1] is None)
            and not any(vector is not None and vector.requires_grad for vector in running)
            and (x.numel() > x.shape[1] if self.training else running[0] is not None)
            and isinstance(self.momentum, int | float)
            and self.eps > 0
        )

    def measure(self, preference: Preference) -> Normalization:
        """Finds the statistics, and updates the running ones as torch would."""
        x, running_mean, running_var, weight, bias, training, momentum, eps = self
        dtype, channels = arithmetic_dtype(x.dtype), x.shape[1]
        if training:
            mean, invstd = (x.new_empty(channels, dtype=dtype) for _ in range(2))
            inner = x.stride(1) if channels > 1 else 1
            outer, running = x.numel() // (channels * inner), getattr(running_mean, "dtype", None)
            updated = (running_mean, running_var) if running else (mean, invstd)
            task = Moments(x.device, x.dtype, outer, channels, inner, running)
            numbers = float(eps), float(momentum)
            run_task(task, preference, addressable(x.detach()), mean, invstd, *updated, *numbers)
        else:
            mean, invstd = running_mean.to(dtype, copy=True), (running_var.to(dtype) + eps).rsqrt_()
        weight = torch.ones_like(mean) if weight is None else addressable(weight.to(dtype))
        bias = torch.zeros_like(mean) if bias is None else addressable(bias.to(dtype))
        return Normalization(mean, invstd, weight, bias, bool(training))


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense.default(x))


def output(x: Tensor, norm: Normalization) -> Tensor:
    """What a fused kernel gives its neuron, bit for bit."""
    normalized: Tensor = normalize(x, *along(norm.axis, x, *norm.vectors))
    return normalized.to(x.dtype)


def gradients(x: Tensor, norm: Normalization, incoming: Tensor) -> Sequence[Tensor]:
    """Those of `x`, the weight and the bias."""
    mean, invstd, weight, _ = along(norm.axis, x, *norm.vectors)
    others = [axis for axis in range(x.dim()) if axis != norm.axis]
    incoming = incoming.to(mean.dtype)
    sums = (incoming * (x - mean)).sum(others) * norm.invstd, incoming.sum(others)
    dx = incoming * (invstd * weight)
    if norm.follows_batch:
        dweight, dbias = along(norm.axis, x, *sums)
        dx += through_statistics(x, mean, invstd, weight, dweight, dbias, len(mean) / x.numel())
    return dx.to(x.dtype), *sums
