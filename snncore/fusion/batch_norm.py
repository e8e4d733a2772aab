"""BatchNorm split in two: its statistics, which cannot wait, and its output, which can."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.backends.script import Script
from snncore.backends.selection import Preference
from snncore.backends.task_launch import addressable, task_kernel
from snncore.backends.tasks import Moments
from snncore.backends.torch_tasks import along
from snncore.program.normalized import normalize, through_statistics
from snncore.runtime.launch import allocator, write_device_guard
from snncore.runtime.normalization import Normalization
from snncore.runtime.passes import PLAIN_TYPES, geometry_reader

_PLAIN_OR_NONE = PLAIN_TYPES | {type(None)}
_MAX_MEASURERS = 1024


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

    def _is_ordinary(self) -> bool:
        """False for what torch would refuse, and for tensors that a kernel cannot read in place."""
        x, running = self.input, (self.running_mean, self.running_var)
        if x.dim() < 2 or not x.numel() or not _is_dense(x):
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
            and isinstance(self.momentum, int | float)
            and self.eps > 0
        )

    def measurer(self, preference: Preference) -> "Measure | None":
        """What finds the statistics of any call like this one. None unless it is ordinary."""
        tensors = self[:5]
        types = tuple(map(type, tensors))
        if not _PLAIN_OR_NONE.issuperset(types) or getattr(
            self.running_mean, "requires_grad", False
        ):
            return None
        devices = [tensor.device for tensor in tensors if tensor is not None]
        settings = (self.training, type(self.momentum), self.eps, preference)
        key: Any = (_geometry(tensors), *devices, *settings)
        try:
            return _measurers[key]
        except KeyError:
            if len(_measurers) >= _MAX_MEASURERS:
                _measurers.clear()
            found = _measurers[key] = _write(self, preference) if self._is_ordinary() else None
            return found


Measure = Callable[[BatchNormCall], tuple[Normalization]]
_measurers: dict[Hashable, Measure | None] = {}
_geometry = geometry_reader(5)


def _write(call: BatchNormCall, preference: Preference) -> Measure:
    """It also updates the running statistics, as torch would."""
    x, script = call.input, Script(["call"])
    dtype, channels = arithmetic_dtype(x.dtype), x.shape[1]
    real = script.name(dtype)
    write_device_guard(script, x.device, "call")
    script.add("x, running_mean, running_var, weight, bias, _, momentum, eps = call")

    def prepared(name: str, tensor: Tensor) -> str:
        is_ready = addressable(tensor) is tensor and (name == "x" or tensor.dtype == dtype)
        return name if is_ready else "x.clone()" if name == "x" else f"{name}.to({real}, copy=True)"

    if call.training:
        inner, running = (
            x.stride(1) if channels > 1 else 1,
            getattr(call.running_mean, "dtype", None),
        )
        task = Moments(x.device, x.dtype, x.numel() // (channels * inner), channels, inner, running)
        vector = script.call(allocator(x.device), *map(script.name, ((channels,), (1,), dtype)))
        updated = "running_mean, running_var" if running else "mean, invstd"
        given = (prepared("x", x), "mean, invstd", updated, "float(eps), float(momentum)")
        script.add(
            f"mean, invstd = {vector}, {vector}", script.call(task_kernel(task, preference), *given)
        )
    else:
        script.add(f"mean = running_mean.to({real}, copy=True)")
        script.add(f"invstd = (running_var.to({real}) + eps).rsqrt_()")
    affine = [
        script.call(default, "mean") if tensor is None else prepared(name, tensor)
        for name, tensor, default in (
            ("weight", call.weight, torch.ones_like),
            ("bias", call.bias, torch.zeros_like),
        )
    ]
    return script.returning(
        [script.call(Normalization, "mean, invstd", *affine, str(bool(call.training)))]
    )


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense.default(x))


def output(x: Tensor, norm: Normalization) -> Tensor:
    """What a fused kernel gives its neuron, bit for bit, with the strides of `x`."""
    normalized = normalize(x, *along(norm.axis, x, *norm.vectors))
    return x.new_empty_strided(x.shape, x.stride()).copy_(normalized)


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
