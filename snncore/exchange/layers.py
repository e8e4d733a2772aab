"""The layers of an imported network that torch lacks. Pickled networks name these classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from snncore.nn.recurrent import Recurrent
from snncore.runtime.fx import as_leaf
from snncore.runtime.onnx import is_exporting_onnx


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


class Delay(nn.Module):
    """Gives each element's input of `steps` time steps ago, and 0 before the sequence began."""

    steps: Tensor

    def __init__(self, steps: Tensor) -> None:
        super().__init__()
        self.register_buffer("steps", steps)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(Delay.forward, self, x)()
        then = torch.arange(x.shape[0], device=x.device).view(-1, *[1] * (x.dim() - 1)) - self.steps
        return x.gather(0, then.clamp(min=0).expand_as(x)).masked_fill(then < 0, 0)


class BiasedRecurrent(Recurrent):
    """A recurrent layer whose feedback is `output[t - 1] @ weight.T + bias`."""

    bias: Tensor

    def _bind(self, inputs: Sequence[Tensor], *arguments: Any) -> Any:
        return super()._bind([x + self.bias.to(x.dtype) for x in inputs], *arguments)
