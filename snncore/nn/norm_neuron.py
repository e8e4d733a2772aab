"""`NormNeuron`: a BatchNorm and a neuron as one layer."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.fx import Proxy

from snncore import _torch
from snncore.memory.watching import current_mode
from snncore.nn.neuron import Neuron
from snncore.ops import statistics
from snncore.ops.batch_norm import BatchNormCall, Normalization
from snncore.ops.block import Block
from snncore.ops.conditions import must_run_plain
from snncore.runtime.call_cache import PLAIN_TYPES, as_template
from snncore.runtime.checks import check_carried, check_input
from snncore.runtime.fx import as_leaf
from snncore.runtime.seeding import seeded

# For each BatchNorm and each number of input axes, the names of the axes after the channels.
_FORMS: dict[type, dict[int, str]] = {
    nn.BatchNorm1d: {3: "", 4: ", L"},
    nn.BatchNorm2d: {5: ", H, W"},
    nn.BatchNorm3d: {6: ", D, H, W"},
}
_PLAIN_FORWARDS = (_torch.BatchNorm.forward, nn.SyncBatchNorm.forward)


class NormNeuron(nn.Module):
    """BatchNorm over time and batch, and then a neuron, as one layer.

    Where the backend can, the two run in one kernel, which keeps only the input for backward.

    Args:
        norm: A `BatchNorm1d`, `BatchNorm2d`, `BatchNorm3d` or `SyncBatchNorm`, with any options.
        neuron: Any `Neuron`. If it is `batch_first`, so is this layer.

    Example:
        >>> layer = snncore.NormNeuron(nn.BatchNorm2d(3), snncore.LIF())
        >>> layer(torch.randn(4, 2, 3, 5, 5)).shape  # [T, batch, channels, H, W]
        torch.Size([4, 2, 3, 5, 5])
    """

    def __init__(self, norm: _torch.BatchNorm, neuron: Neuron) -> None:
        super().__init__()
        if not isinstance(norm, _torch.BatchNorm):
            raise TypeError(
                "norm must be a BatchNorm1d, BatchNorm2d or BatchNorm3d, but got a "
                f"{type(norm).__name__}. Put any other layer before the neuron in an nn.Sequential."
            )
        if not isinstance(neuron, Neuron):
            raise TypeError(
                f"neuron must be a snncore.Neuron, such as snncore.LIF(), but got {neuron!r:.80}"
            )
        self.norm, self.neuron = norm, neuron

    def forward(self, x: Tensor, *inputs: Tensor) -> Tensor:
        """Normalise `x`, and run the neuron on it.

        Args:
            x: `[T, batch, channels, ...]`, in any dense layout.
            inputs: The neuron's later inputs, which skip the norm.

        Returns:
            The spikes, with the shape and dtype of `x`.
        """
        if isinstance(x, Proxy):
            return as_leaf(NormNeuron.forward, self, x)(*inputs)
        self._check(x)
        # The neuron would check these only once the running statistics had moved.
        if inputs or self.neuron._input_count > 1:
            self.neuron._check_inputs((x, *inputs))
        for state in self.neuron._carried.values() if self.neuron.stateful else ():
            check_carried(state, x, int(self.neuron.batch_first))
        spikes = None
        if self._has_plain_layers():
            mode = current_mode()
            spikes = mode.run_unseen(self._fused, x, inputs) if mode else self._fused(x, inputs)
        if spikes is None:
            spikes = self.neuron(_unmerged(self.norm(_merged(x)), x), *inputs)
        return spikes

    def _has_plain_layers(self) -> bool:
        """Whether both layers' `forward` can be skipped: no override, hook or tracer needs it."""
        norm, neuron = self.norm, self.neuron
        return (
            not must_run_plain()
            and getattr(norm.forward, "__func__", None) in _PLAIN_FORWARDS
            and getattr(neuron.forward, "__func__", None) is Neuron.forward
            and not _torch.is_hooked(norm, neuron)
        )

    def _fused(self, x: Tensor, inputs: Sequence[Tensor]) -> Tensor | None:
        """Runs both layers as one block. Returns None, with nothing changed, if that cannot be."""
        norm, neuron, preference = self.norm, self.neuron, self.neuron._preference()
        template, tensors = neuron._prepare_call((x, *inputs), None, {}, (), neuron.stateful)
        step, is_plain = template.step, PLAIN_TYPES.issuperset(map(type, tensors))
        if step.loop_reason or step.program is None or neuron._precision or not is_plain:
            return None
        block, call = Block(step.program, x.dtype), BatchNormCall.of(norm, _merged(x.detach()))
        if block.refusal(preference, x.device) or not (measure := call.measurer(preference)):
            return None
        call = call.counted(norm)
        if (group := statistics.group_of(norm)) is None:
            found = measure(call)
        else:
            merged, found = statistics.shared(call._replace(input=_merged(x)), preference, group)
            tensors[0] = _unmerged(merged, x)
        if step.program.step.needs_seed:
            block = block._replace(neuron=step.program.with_seed())
            template, tensors = as_template(*seeded(template.fill(tensors)))
        results = block.run(template, tensors, Normalization(*found[:5], axis=2))
        if neuron.stateful:
            neuron._carry(results.states)
        if neuron._snncore_probe is not None:
            neuron._observe(template.fill(tensors), results.output)
        return results.output

    @_torch.outside_jit_trace
    def _check(self, x: Tensor) -> None:
        check_input(x, time_axis=int(self.neuron.batch_first))
        norm, channels = self.norm, self.norm.num_features
        forms = _FORMS.get(type(norm))
        has_axes = x.dim() in forms if forms else x.dim() >= 3
        # A lazy BatchNorm has no channels yet.
        if not has_axes or (channels != 0 and x.shape[2] != channels):
            first = "batch, T" if self.neuron.batch_first else "T, batch"
            shapes = " or ".join(
                f"[{first}, {channels}{form}]" for form in (forms or {0: ", ..."}).values()
            )
            raise ValueError(
                f"x must have the shape {shapes} for this {type(norm).__name__}, but got "
                f"{list(x.shape)}. For channels-last, keep that shape and change only the strides."
            )


def _is_swapped(x: Tensor) -> bool:
    return 0 < x.stride(0) < x.stride(1)


def _in_memory_order(x: Tensor) -> Tensor:
    return x.transpose(0, 1) if _is_swapped(x) else x


def _merged(x: Tensor) -> Tensor:
    """Time and batch as one axis, in the order that needs no copy."""
    return _in_memory_order(x).flatten(0, 1)


def _unmerged(merged: Tensor, x: Tensor) -> Tensor:
    """Undoes `_merged(x)`."""
    apart: Tensor = merged.unflatten(0, _in_memory_order(x).shape[:2])
    return apart.transpose(0, 1) if _is_swapped(x) else apart
