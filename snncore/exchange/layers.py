"""The layers of an imported network that torch lacks. Pickled networks name these classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.nn import functional

from snncore import _torch
from snncore.nn.history_layer import HistoryLayer
from snncore.nn.recurrent import Recurrent
from snncore.nn.state import INITIAL_PREFIX
from snncore.runtime.fx import as_leaf
from snncore.runtime.history import after_history
from snncore.runtime.onnx import is_exporting_onnx
from snncore.runtime.taps import MAX_TAPS


class Scale(nn.Module):
    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


class StackedLinear(nn.Module):
    """A matrix of its own for each row of the input: `weight` is `[*rows, out, in]`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(StackedLinear.forward, self, x)()
        product = torch.einsum("tb...i,...oi->tb...o", x, self.weight)
        return product if self.bias is None else product + self.bias


class SumPool2d(nn.AvgPool2d):
    """Sums each window of `[batch, channels, H, W]`."""

    def __init__(self, kernel_size: Any, stride: Any, padding: Any) -> None:
        super().__init__(kernel_size, stride, padding, divisor_override=1)

    def forward(self, input: Tensor) -> Tensor:
        if not is_exporting_onnx():
            return super().forward(input)
        # torch's exporters drop the divisor, and a mean times the window's size would round.
        size: Any = self.kernel_size
        images, ones = input.flatten(0, 1).unsqueeze(1), input.new_ones(1, 1, *size)
        sums = functional.conv2d(images, ones, None, self.stride, self.padding)
        return sums.reshape(*input.shape[:2], *sums.shape[2:])


class Delay(HistoryLayer):
    """Gives each element's input of `steps` time steps ago, and 0 before the sequence began."""

    steps: Tensor
    _longest = 0  # The largest of `steps`, for a compiler, which cannot read a tensor.
    _is_in_a_stream = False  # Whether a neuron of its network is stateful. The network sets it.

    def __init__(self, steps: Tensor) -> None:
        super().__init__(stateful=False, batch_first=False)
        self.register_buffer("steps", steps)
        self._measure()

    @property
    def stateful(self) -> bool:
        """Whether it carries its last inputs. It does if asked to, or beside a stateful neuron."""
        return self._is_stateful or self._is_in_a_stream

    @stateful.setter
    def stateful(self, value: bool) -> None:
        self._is_stateful = value

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if isinstance(x, Proxy):
            return as_leaf(Delay.forward, self, x)()
        if x.is_floating_point():
            return super().forward(x)
        return super().forward(x.double()).to(x.dtype)

    def _run(self, x: Tensor, history: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, int]:
        known = 0 if history is None else history.shape[-1]
        whole = x if history is None else after_history(history, x, known)
        now = torch.arange(known, whole.shape[0], device=x.device)
        then = now.view(-1, *[1] * (x.dim() - 1)) - self.steps
        output = whole.gather(0, then.clamp(min=0).expand_as(x)).masked_fill(then < 0, 0)
        if not self.stateful:
            return output, 0
        self._measure()
        # A file may state any delay, so a long history grows only as its inputs arrive.
        return output, min(self._longest, max(whole.shape[0], MAX_TAPS if history is None else 0))

    def _measure(self) -> None:
        if not is_compiling() and _torch.has_values(self.steps):
            self._longest = int(self.steps.max())

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._measure()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:  # 0.5.0 stored a plain module.
            unset = {"_is_stateful": False, "batch_first": False, "_carried": {}}
            state = {"version": 1, "module": state | unset}
        super().__setstate__(state)
        self._measure()


class BiasedRecurrent(Recurrent):
    """A recurrent layer whose feedback is `output[t - 1] @ weight.T + bias`."""

    bias: Tensor | None

    def _bind(self, inputs: Sequence[Tensor], *arguments: Any) -> Any:
        if (bias := self.bias) is not None:
            inputs = [x + bias.to(x.dtype) for x in inputs]
        return super()._bind(inputs, *arguments)


class DelayedRecurrent(BiasedRecurrent):
    """A cycle of a neuron, a Delay and a weight.

    It has the neuron's name in the network, so it passes the neuron's constants on.
    """

    def _is_the_neurons(self, name: str) -> bool:
        if not name.startswith(("_", "neuron")) and hasattr(self, "neuron"):
            names = ("params", "precision", *self.neuron._param_names)
            return name in names or name.startswith(INITIAL_PREFIX)
        return False

    def __getattr__(self, name: str) -> Any:
        if self._is_the_neurons(name):
            return getattr(self.neuron, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_the_neurons(name):
            setattr(self.neuron, name, value)
        else:
            super().__setattr__(name, value)


def taps_of(steps: Tensor, like: Tensor) -> Tensor:
    """The taps of the filter that delays by `steps`, for a recurrent layer with that weight."""
    each = steps.flatten().expand(like.shape[1])
    return functional.one_hot(each).T.contiguous().to(like)
