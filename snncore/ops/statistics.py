"""BatchNorm's statistics as an autograd node of their own, which processes may share.

The layers after it take the statistics as fixed. They give back the sums that are the weight's and
the bias's gradients, and from those the node adds the gradient through the statistics.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.selection import Preference
from snncore.backends.torch_tasks import along, other_axes
from snncore.ops.batch_norm import BatchNormCall, Normalization
from snncore.program import text
from snncore.program.fields import Operands
from snncore.program.normalized import adding_through_statistics, normalize, through_statistics
from snncore.program.program import Program
from snncore.runtime.autograd import last_derivative
from snncore.runtime.call import Options, TracedStep
from snncore.runtime.dispatch import run_once
from snncore.runtime.snapshots import snapshot

Group = Any  # A process group.


class _Shift(NamedTuple):
    """A bias that the input lacks. Only the whole group's gradients of it add up to 0."""

    bias: Tensor
    own_mean: Tensor  # Of this process's input.


def group_of(norm: nn.Module) -> Group | None:
    """The processes that this layer's next call shares its statistics with, if any."""
    if not (isinstance(norm, nn.SyncBatchNorm) and norm.training and distributed.is_available()):
        return None
    group = norm.process_group or distributed.group.WORLD
    return group if distributed.is_initialized() and group and group.size() > 1 else None


def with_own_node(
    x: Tensor,
    norm: Normalization,
    preference: Preference,
    group: Group = None,
    count: Tensor | None = None,
    shift: _Shift | None = None,
) -> tuple[Tensor, Normalization]:
    """Moves the statistics' gradient to a node of its own, so that `norm` can take them as fixed.

    Returns `x` and `norm` as they come out of that node. A `group` has `count` values a channel.
    """
    lacking = shift.bias if shift else None
    is_tracked = x.requires_grad or (lacking is not None and lacking.requires_grad)
    if not (norm.follows_batch and is_tracked and torch.is_grad_enabled()):
        return x, norm._replace(follows_batch=False)
    share = len(norm.mean) / x.numel() if count is None else count.reciprocal()
    settings = (norm.mean, norm.invstd, share, preference, group, shift and shift.own_mean)
    x, weight, bias = _Statistics.apply(x, norm.weight, norm.bias, lacking, settings)
    return x, norm._replace(weight=weight, bias=bias, follows_batch=False)


def shared(
    call: BatchNormCall, preference: Preference, group: Group, shift: Tensor | None = None
) -> tuple[Tensor, Normalization]:
    """`with_own_node`, with the statistics of the whole group's batch. It updates the running ones.

    It sends what torch's SyncBatchNorm sends, so other processes may run that in its place.
    `shift` is a bias that the input lacks.
    """
    x, dtype = call.input, arithmetic_dtype(call.input.dtype)
    with torch.no_grad():
        own = _own_statistics(call, preference)
        lacking = None if shift is None else _Shift(shift, own[: len(shift)].clone())
        if shift is not None:
            own[: len(shift)].add_(shift)
        rows = [torch.empty_like(own) for _ in range(group.size())]
        distributed.all_gather(rows, own, group)
        means, invstds, counts = torch.stack(rows).double().split(x.shape[1], 1)
        count = counts.sum()
        mean = (means * counts).sum(0) / count
        spreads = torch.where(counts > 0, invstds**-2 + (means - mean).square(), 0)
        widened = (spreads * counts).sum(0) / count  # The variance, plus eps.
        if call.running_mean is not None:
            unbiased = (widened - call.eps).clamp(min=0) * count / (count - 1)
            for running, new in ((call.running_mean, mean), (call.running_var, unbiased)):
                running.data.copy_(running.double().lerp(new, call.momentum))
        mean, invstd = (
            (mean if shift is None else mean - shift).to(dtype),
            widened.rsqrt().to(dtype),
        )
    norm = Normalization(mean, invstd, *call.affine_like(mean), follows_batch=True)
    return with_own_node(x, norm, preference, group, count.to(dtype), lacking)


def _own_statistics(call: BatchNormCall, preference: Preference) -> Tensor:
    """This process's means, its inverse standard deviations, and its count."""
    x, dtype = call.input, arithmetic_dtype(call.input.dtype)
    count = x.new_full((1,), x.numel() // x.shape[1], dtype=dtype)
    local = BatchNormCall(x, None, None, training=True, eps=call.eps)
    if measurer := local.measurer(preference):
        return torch.cat([*measurer(local)[:2], count])
    if not x.numel():
        return count.new_zeros(2 * x.shape[1] + 1)
    variance, mean = torch.var_mean(x.to(dtype), other_axes(x), correction=0)
    return torch.cat([mean, (variance + call.eps).rsqrt(), count])


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, _: Any, settings: Any) -> Any:
        ctx.save_for_backward(x, snapshot(weight))
        ctx.settings = settings
        return x, weight, bias

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dweight: Tensor, dbias: Tensor) -> Any:
        mean, invstd, share, preference, group, own_mean = ctx.settings

        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
            x, weight, dx, dweight, dbias = tensors
            own_sum = dbias
            if group is not None:
                distributed.all_reduce(sums := torch.cat([dbias, dweight / invstd]), group=group)
                dbias, dweight = sums[: len(mean)], sums[len(mean) :] * invstd
            params = [*along(1, x, mean, invstd, weight, dweight, dbias), share]
            options = Options(False, f"{preference.text or 'auto'},reference")
            operands: Any = Operands([x[None], dx[None]], None, (), params)
            corrected = run_once(_correction(), operands, options).output[0]
            if own_mean is None:
                return (corrected,)
            through = through_statistics(own_mean, mean, invstd, weight, dweight, dbias, share)
            return corrected, invstd * weight * own_sum + through * (x.numel() // len(mean))

        corrected, *dshift = last_derivative(launch, (*ctx.saved_tensors, dx, dweight, dbias))
        return corrected, dweight, dbias, dshift[0] if dshift else None, None


@functools.cache
def _correction() -> TracedStep:
    program = Program.load(text.dump(adding_through_statistics()))
    return TracedStep(program.text, program, program.step.operands, ())


def measure(
    arguments: Sequence[Any],
    backend: str | None,
    group: str | None,
    is_first_input: bool,
    shift: Tensor | None = None,
) -> tuple[Tensor, Normalization]:
    """Takes a `BatchNormCall`'s fields. Returns its input, and the normalisation still to apply.

    A block's kernel adds the gradient through the statistics for its first input alone. With a
    `group`, `shift` may be a bias that the input lacks.
    """
    call, preference = BatchNormCall(*arguments).with_dense_input(), Preference.resolve(backend)
    if group is not None:
        return shared(call, preference, _torch.process_group(group), shift)
    measurer = call.measurer(preference)
    assert measurer is not None
    x, norm = call.input, measurer(call)
    return (x, norm) if is_first_input else with_own_node(x, norm, preference)


def on_axis(norm: Normalization, axis: int) -> Normalization:
    return norm._replace(axis=axis)


def synchronized_batch_norm(*arguments: Any) -> Tensor:
    """SyncBatchNorm's output. Takes a `BatchNormCall`'s fields, and a process group's name."""
    return synchronized_after_bias(*arguments, None)


def synchronized_after_bias(*arguments: Any) -> Tensor:
    """`synchronized_batch_norm`, with a bias that its input lacks as one more argument."""
    *call, name, shift = arguments
    x, norm = shared(BatchNormCall(*call), Preference.current(), _torch.process_group(name), shift)
    output: Tensor = normalize(x, *along(1, x, *norm.vectors)).to(x.dtype)
    return output
