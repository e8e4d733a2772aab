"""`NormNeuron`: a BatchNorm and a neuron as one layer."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from snncore.checks import check_input
from snncore.fusion.session import Session, is_hooked, is_transformed, norm_keys
from snncore.modules import Neuron

# The axes after the channels.
_SPATIAL = {
    nn.BatchNorm1d: ("", ", L"),
    nn.BatchNorm2d: (", H, W",),
    nn.BatchNorm3d: (", D, H, W",),
}


class NormNeuron(nn.Module):
    """`norm` over time and batch, and then `neuron`, on `[T, batch, channels, ...]`.

    Where the backend can, the two run as one, which keeps only the input for backward. If `neuron`
    is `batch_first`, so is the input.
    """

    def __init__(self, norm: _BatchNorm, neuron: Neuron) -> None:
        super().__init__()
        if not isinstance(norm, _BatchNorm):
            raise TypeError(
                "norm must be a BatchNorm1d, BatchNorm2d or BatchNorm3d, but got a "
                f"{type(norm).__name__}. Put any other layer before the neuron in an nn.Sequential."
            )
        if not isinstance(neuron, Neuron):
            raise TypeError(
                f"neuron must be a snncore.Neuron, such as snncore.LIF(), but got {neuron!r:.80}"
            )
        self.norm, self.neuron = norm, neuron

    def forward(self, x: Tensor) -> Tensor:
        """Return the spikes, with the shape, dtype and layout of `x`."""
        self._check(x)
        norm, neuron = self.norm, self.neuron
        if is_transformed() or is_hooked(norm, neuron) or isinstance(norm, nn.SyncBatchNorm):
            return self._in_turn(x)
        return Session(dict.fromkeys(norm_keys(norm), neuron)).run(lambda: self._in_turn(x))

    def _in_turn(self, x: Tensor) -> Tensor:
        if 0 < x.stride(0) < x.stride(1):  # The other order needs no copy.
            normalized = self._normalize(x.transpose(0, 1)).transpose(0, 1)
        else:
            normalized = self._normalize(x)
        spikes: Tensor = self.neuron(normalized)
        return spikes

    def _normalize(self, x: Tensor) -> Tensor:
        normalized: Tensor = self.norm(x.flatten(0, 1)).view(x.shape)
        return normalized

    def _check(self, x: Tensor) -> None:
        check_input(x, time_axis=int(self.neuron.batch_first))
        norm, channels = self.norm, self.norm.num_features
        forms = next((_SPATIAL[kind] for kind in _SPATIAL if isinstance(norm, kind)), (", ...",))
        has_axes = x.dim() - 3 in [form.count(",") for form in forms] or forms == (", ...",)
        # A lazy BatchNorm has no channels yet.
        if x.dim() < 3 or not has_axes or (channels != 0 and x.shape[2] != channels):
            first = "batch, T" if self.neuron.batch_first else "T, batch"
            shapes = " or ".join(f"[{first}, {channels}{form}]" for form in forms)
            raise ValueError(
                f"x must have the shape {shapes} for this {type(norm).__name__}, but got "
                f"{list(x.shape)}. For channels-last, keep that shape and change only the strides."
            )
