"""SpikingJelly's layers, with its checkpoint keys. SpikingJelly's other layers work beside these.

With `step_mode="s"` a layer takes one time step, and with `"m"` it takes `[T, batch, ...]`.
These take the arguments of torch's layer of the same name, and then `step_mode`:

- `Conv1d`, `Conv2d`, `Conv3d`, `ConvTranspose1d`, `ConvTranspose2d` and `ConvTranspose3d`
- `BatchNorm1d`, `BatchNorm2d`, `BatchNorm3d` and `GroupNorm`
- `MaxPool1d`, `MaxPool2d`, `MaxPool3d`, `AvgPool1d`, `AvgPool2d` and `AvgPool3d`
- `AdaptiveAvgPool1d`, `AdaptiveAvgPool2d`, `AdaptiveAvgPool3d`, `Flatten` and `Upsample`

Example:
    >>> from snncore.compat.spikingjelly import layer
    >>> layer.Conv2d(3, 8, 3, step_mode="m")(torch.ones(4, 2, 3, 6, 6)).shape
    torch.Size([4, 2, 8, 4, 4])
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.compat.spikingjelly._missing import explaining_absence
from snncore.compat.spikingjelly._step_modes import Remembering, Stateless, StepModule, stateless
from snncore.compat.spikingjelly.functional import multi_step_forward, seq_to_ann_forward
from snncore.runtime.fx import as_leaf

__all__ = [
    *("AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d"),
    *("AvgPool1d", "AvgPool2d", "AvgPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d"),
    *("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm"),
    *("Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"),
    *("Dropout", "Dropout2d", "MultiStepDropout", "MultiStepDropout2d"),
    *("ElementWiseRecurrentContainer", "LinearRecurrentContainer"),
    *("Flatten", "Linear", "Upsample", "VotingLayer"),
    *("MultiStepContainer", "SeqToANNContainer"),
    *("ThresholdDependentBatchNorm1d", "ThresholdDependentBatchNorm2d"),
    "ThresholdDependentBatchNorm3d",
]
__getattr__ = explaining_absence(__name__)

Conv1d = stateless(nn.Conv1d, 4)
Conv2d = stateless(nn.Conv2d, 5)
Conv3d = stateless(nn.Conv3d, 6)
ConvTranspose1d = stateless(nn.ConvTranspose1d, 4)
ConvTranspose2d = stateless(nn.ConvTranspose2d, 5)
ConvTranspose3d = stateless(nn.ConvTranspose3d, 6)
BatchNorm1d = stateless(nn.BatchNorm1d, 3, 4)
BatchNorm2d = stateless(nn.BatchNorm2d, 5)
BatchNorm3d = stateless(nn.BatchNorm3d, 6)
GroupNorm = stateless(nn.GroupNorm)
MaxPool1d = stateless(nn.MaxPool1d, 4)
MaxPool2d = stateless(nn.MaxPool2d, 5)
MaxPool3d = stateless(nn.MaxPool3d, 6)
AvgPool1d = stateless(nn.AvgPool1d, 4)
AvgPool2d = stateless(nn.AvgPool2d, 5)
AvgPool3d = stateless(nn.AvgPool3d, 6)
AdaptiveAvgPool1d = stateless(nn.AdaptiveAvgPool1d, 4)
AdaptiveAvgPool2d = stateless(nn.AdaptiveAvgPool2d, 5)
AdaptiveAvgPool3d = stateless(nn.AdaptiveAvgPool3d, 6)
Flatten = stateless(nn.Flatten)
Upsample = stateless(nn.Upsample)


class Linear(StepModule, nn.Linear):
    """`nn.Linear`, with `step_mode` as one more argument. Both modes take any leading axes.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.Linear(8, 3, step_mode="m")(torch.ones(4, 2, 8)).shape
        torch.Size([4, 2, 3])
    """


class _ThresholdDependent(Stateless):
    _modes = ("m",)
    weight: Any

    def __init__(self, alpha: float, v_th: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.weight is None:
            raise ValueError("its weight starts at alpha * v_th, so it needs affine=True")
        self.alpha, self.v_th = alpha, v_th
        nn.init.constant_(self.weight, alpha * v_th)


class ThresholdDependentBatchNorm1d(_ThresholdDependent, nn.BatchNorm1d):
    """`BatchNorm1d` on `[T, batch, channels, ...]`, whose weight starts at `alpha` times `v_th`.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.ThresholdDependentBatchNorm1d(2.0, 0.25, 3).weight.tolist()
        [0.5, 0.5, 0.5]
    """


class ThresholdDependentBatchNorm2d(_ThresholdDependent, nn.BatchNorm2d):
    """`BatchNorm2d` on `[T, batch, channels, ...]`, whose weight starts at `alpha` times `v_th`.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.ThresholdDependentBatchNorm2d(2.0, 0.25, 3).weight.tolist()
        [0.5, 0.5, 0.5]
    """


class ThresholdDependentBatchNorm3d(_ThresholdDependent, nn.BatchNorm3d):
    """`BatchNorm3d` on `[T, batch, channels, ...]`, whose weight starts at `alpha` times `v_th`.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.ThresholdDependentBatchNorm3d(2.0, 0.25, 3).weight.tolist()
        [0.5, 0.5, 0.5]
    """


class _Voting(nn.Module):
    def __init__(self, voting_size: int = 10) -> None:
        super().__init__()
        self.voting_size = voting_size

    def forward(self, x: Tensor) -> Tensor:
        return self.single_step_forward(x)

    def single_step_forward(self, x: Tensor) -> Tensor:
        """Return the votes for `[batch, features]`."""
        return nn.functional.avg_pool1d(x.unsqueeze(1), self.voting_size).squeeze(1)


class VotingLayer(Stateless, _Voting):
    """Averages each `voting_size` neighbours in `[batch, features]`, in either `step_mode`.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.VotingLayer(5)(torch.ones(2, 10)).shape
        torch.Size([2, 2])
    """


class Dropout(Remembering):
    """Drops the same neurons at each time step, until `reset()`.

    Args:
        p: The chance that a neuron is dropped.
        step_mode: "s" for one time step, or "m" for `[T, ...]`.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> y = layer.Dropout(0.5, "m")(torch.ones(4, 8))
        >>> torch.equal(y[0], y[3])
        True
    """

    _memory = "mask"
    _drop: Callable[..., Tensor] = staticmethod(nn.functional.dropout)
    mask: Any

    def __init__(self, p: float = 0.5, step_mode: str | None = None) -> None:
        if not 0 <= p < 1:
            raise ValueError(f"p must be at least 0 and below 1, but got {p!r:.80}")
        super().__init__(step_mode)
        self.p = p

    def create_mask(self, x: Tensor) -> Any:
        """Assign `self.mask` for a time step like `x`. An override may return it instead."""
        self.mask = self._drop(torch.ones_like(x), self.p)

    def _rest_of(self, memory: Tensor) -> Any:
        returned = self.create_mask(memory)
        return self.mask if returned is None else returned

    def _masked(self, x: Tensor, step: Tensor) -> Tensor:
        if not self.training:
            return x
        if self.mask is None:
            self.mask = self._rest_of(step)
        masked: Tensor = x * self.mask
        return masked

    def single_step_forward(self, x: Tensor) -> Tensor:
        """Return one time step, less the dropped neurons."""
        return self._masked(x, x)

    def multi_step_forward(self, x_seq: Tensor) -> Tensor:
        """Return `[T, ...]`, less the dropped neurons."""
        return self._masked(x_seq, x_seq[0])

    def extra_repr(self) -> str:
        return f"p={self.p}, {super().extra_repr()}"


class Dropout2d(Dropout):
    """`Dropout` of whole channels, for images of `[batch, channels, H, W]`.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.Dropout2d(0.2)(torch.ones(2, 3, 5, 5)).shape
        torch.Size([2, 3, 5, 5])
    """

    _drop = staticmethod(nn.functional.dropout2d)

    def __init__(self, p: float = 0.2, step_mode: str | None = None) -> None:
        super().__init__(p, step_mode)


class MultiStepDropout(Dropout):
    """`Dropout` on `[T, ...]`, as SpikingJelly 0.0.0.0.12 names it.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.MultiStepDropout(0.5)(torch.ones(4, 2, 8)).shape
        torch.Size([4, 2, 8])
    """

    _modes = ("m",)


class MultiStepDropout2d(Dropout2d):
    """`Dropout2d` on `[T, ...]`, as SpikingJelly 0.0.0.0.12 names it.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.MultiStepDropout2d(0.5)(torch.ones(4, 2, 3, 5, 5)).shape
        torch.Size([4, 2, 3, 5, 5])
    """

    _modes = ("m",)

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)


class SeqToANNContainer(nn.Sequential):
    """An `nn.Sequential` of stateless layers on `[T, batch, ...]`, with time as more of the batch.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.SeqToANNContainer(nn.Conv1d(3, 8, 1))(torch.ones(4, 2, 3, 5)).shape
        torch.Size([4, 2, 8, 5])
    """

    def forward(self, x_seq: Tensor) -> Any:
        """Return the last layer's output, as `[T, batch, ...]`."""
        return seq_to_ann_forward(x_seq, self)


class MultiStepContainer(nn.Sequential):
    """An `nn.Sequential` of single-step layers, which runs each step of `[T, ...]` in turn.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.MultiStepContainer(nn.Linear(8, 3))(torch.ones(4, 2, 8)).shape
        torch.Size([4, 2, 3])
    """

    def forward(self, x_seq: Tensor) -> Tensor:
        """Return the last layer's output, as `[T, ...]`."""
        _check_single_step(self, *self)
        return multi_step_forward(x_seq, self)


def _check_single_step(container: nn.Module, *layers: nn.Module) -> None:
    """Raises for a multi-step layer, which SpikingJelly's own `set_step_mode` leaves in ours."""
    for layer in layers:
        if getattr(layer, "step_mode", "s") != "s":
            raise ValueError(
                f"{type(container).__name__} gives its {type(layer).__name__} one time step at a "
                "time, so that must have step_mode='s'. Use snncore's functional.set_step_mode, "
                "which leaves it so."
            )
        if type(layer) is nn.Sequential:
            _check_single_step(container, *layer)


class _Recurrent(Remembering):
    _memory = "y"
    y: Tensor | None
    sub_module: Any

    def __init__(self, sub_module: nn.Module, step_mode: str) -> None:
        super().__init__(step_mode)
        _check_single_step(self, sub_module)

    def _current(self, x: Tensor) -> Tensor:
        """Returns what `sub_module` gets, from the input and the last output."""
        raise NotImplementedError

    def single_step_forward(self, x: Tensor) -> Any:
        """Return the output for one time step, and keep it as `y`."""
        self.y = self.sub_module(self._current(x))
        return self.y

    def forward(self, x: Tensor) -> Any:
        if isinstance(x, Proxy):
            return as_leaf(_Recurrent.forward, self, x)()
        _check_single_step(self, self.sub_module)
        return super().forward(x)


class ElementWiseRecurrentContainer(_Recurrent):
    """Feeds the output back: `y = sub_module(element_wise_function(y, x))`, where `y` starts at 0.

    Args:
        sub_module: A single-step module, usually a neuron.
        element_wise_function: Joins the last output and the input.
        step_mode: "s" for one time step, or "m" for `[T, ...]`.

    Example:
        >>> from snncore.compat.spikingjelly import layer
        >>> layer.ElementWiseRecurrentContainer(nn.ReLU(), torch.add, "m")(torch.ones(3))
        tensor([1., 2., 3.])
    """

    def __init__(
        self,
        sub_module: nn.Module,
        element_wise_function: Callable[[Tensor, Tensor], Tensor],
        step_mode: str = "s",
    ) -> None:
        super().__init__(sub_module, step_mode)
        self.sub_module, self.element_wise_function = sub_module, element_wise_function

    def _current(self, x: Tensor) -> Tensor:
        return self.element_wise_function(torch.zeros_like(x) if self.y is None else self.y, x)


class LinearRecurrentContainer(FusedFeedback, _Recurrent):
    """Feeds the output back: `y = sub_module(rc(cat([x, y])))`, where `y` starts at 0.

    Args:
        sub_module: A single-step module, usually a neuron.
        in_features: The size of the last axis of `x`, and of what `sub_module` gets.
        out_features: The size of the last axis of `y`.
        bias: Whether `rc`, an `nn.Linear`, has a bias.
        step_mode: "s" for one time step, or "m" for `[T, ...]`.

    Example:
        >>> from snncore.compat.spikingjelly import layer, neuron
        >>> cell = layer.LinearRecurrentContainer(neuron.IFNode(), 8, 8, step_mode="m")
        >>> cell(torch.ones(4, 2, 8)).shape
        torch.Size([4, 2, 8])
    """

    def __init__(
        self,
        sub_module: nn.Module,
        in_features: int,
        out_features: int,
        bias: bool = True,
        step_mode: str = "s",
    ) -> None:
        super().__init__(sub_module, step_mode)
        self.rc = nn.Linear(in_features + out_features, in_features, bias)
        self.sub_module, self.sub_module_out_features = sub_module, out_features

    def _has_its_own_step(self) -> bool:
        is_overridden = type(self).single_step_forward is not _Recurrent.single_step_forward
        return is_overridden or super()._has_its_own_step()

    def _current(self, x: Tensor) -> Any:
        y = x.new_zeros(*x.shape[:-1], self.sub_module_out_features) if self.y is None else self.y
        return self.rc(torch.cat([x, y], -1))
