"""SEW-ResNet-18 and Spikformer, written as a user would, on `[T, batch, 3, H, W]`.

They have the layers of SpikingJelly's `sew_resnet18` and `spikformer_s`, in the same order.
"""

import itertools

import torch
from torch import Tensor, nn

import snncore


class EachStep(nn.Sequential):
    """Layers that take time steps as more of the batch."""

    def forward(self, input: Tensor) -> Tensor:
        outputs: Tensor = super().forward(input.flatten(0, 1))
        return torch.unflatten(outputs, 0, input.shape[:2])


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)
    return [conv, nn.BatchNorm2d(outputs)]


def halving_pool() -> nn.Module:
    return nn.MaxPool2d(3, stride=2, padding=1)


def _sew_unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    neuron = snncore.LIF(surrogate=snncore.surrogate.ATan(), detach_reset=True)
    return nn.Sequential(EachStep(*conv_norm(inputs, outputs, kernel, stride)), neuron)


class SewBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _sew_unit(inputs, outputs, 3, stride), _sew_unit(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _sew_unit(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total


def sew_resnet18(classes: int = 1000) -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        _sew_unit(3, 64, 7, 2),
        EachStep(halving_pool()),
        *itertools.starmap(SewBlock, itertools.pairwise(widths)),
        EachStep(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)),
    )
    for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
        nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return model


def _spiking(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(EachStep(*layers), snncore.LIF(detach_reset=True))


def _token_unit(inputs: int, outputs: int) -> nn.Module:
    return _spiking(nn.Conv1d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = _token_unit(width, 3 * width)
        self.neuron = snncore.LIF(v_threshold=0.5, detach_reset=True)
        self.projection = _token_unit(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3 * self.heads, -1)).chunk(3, dim=2)
        mixed = self.neuron(v @ k.transpose(-2, -1) @ q * 0.125)
        projected: Tensor = self.projection(mixed.reshape(tokens.shape))
        return projected


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.mlp = nn.Sequential(_token_unit(width, 4 * width), _token_unit(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(3)
        tokens = tokens + self.attention(tokens)
        tokens = tokens + self.mlp(tokens)
        return torch.reshape(tokens, x.shape).contiguous()


class Spikformer(nn.Module):
    def __init__(
        self, width: int = 384, depth: int = 6, heads: int = 12, classes: int = 1000
    ) -> None:
        super().__init__()
        widths = itertools.pairwise([3, width // 8, width // 4, width // 2, width])
        self.stem = nn.Sequential(
            *(_spiking(*conv_norm(*pair, 3), halving_pool()) for pair in widths)
        )
        self.position = _spiking(*conv_norm(width, width, 3))
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(depth)))
        self.head = nn.Linear(width, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.stem(x)
        logits: Tensor = self.head(
            self.blocks(patches + self.position(patches)).flatten(3).mean(-1)
        )
        return logits
