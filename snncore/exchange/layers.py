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

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *others: Any) -> None:
        # Either network may have one delay for all elements, while the other has one for each.
        given = saved.get(f"{prefix}steps")
        if isinstance(given, Tensor) and (given.dim() == 0) != (self.steps.dim() == 0):
            self.steps = self.steps.new_zeros(given.shape)
        super()._load_from_state_dict(saved, prefix, *others)
        self._measure()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:  # 0.5.0 stored a plain module.
            unset = {"_is_stateful": False, "batch_first": False, "_carried": {}}
            state = {"version": 1, "module": state | unset}
        super().__setstate__(state)
        self._measure()


class BiasedRecurrent(Recurrent):
    """A recurrent layer whose feedback is `output[t - 1] @ weight.T + bias`."""

    bias: Tensor

    def _bind(self, inputs: Sequence[Tensor], *arguments: Any) -> Any:
        return super()._bind([x + self.bias.to(x.dtype) for x in inputs], *arguments)
