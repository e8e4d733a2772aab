"""Networks in styles that many papers use, on `[T, batch, ...]`. `width` scales every layer."""

import itertools

import torch
from membrane_models import MakeNeuron
from models import EachStep, conv_norm
from torch import Tensor, nn

CLASSES = 10


def pooled_head(width: int) -> nn.Module:
    return EachStep(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


class MeanOver(nn.Module):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.axis)


def _conv(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, bias: bool = False
) -> EachStep:
    return EachStep(*conv_norm(inputs, outputs, kernel, stride, bias))


class Added(nn.Sequential):
    """Adds its layers' output to its input."""

    def forward(self, input: Tensor) -> Tensor:
        total: Tensor = input + super().forward(input)
        return total


def vgg11(neuron: MakeNeuron, width: int = 64) -> nn.Module:
    """For CIFAR10-DVS at 48 x 48, with biases ahead of BatchNorm, and average pooling."""
    widths = [2, *(width * factor for factor in (1, 2, 4, 4, 8, 8, 8, 8))]
    layers: list[nn.Module] = []
    for place, pair in enumerate(itertools.pairwise(widths)):
        layers += [_conv(*pair, bias=True), neuron()] + [EachStep(nn.AvgPool2d(2))] * (place % 2)
    return nn.Sequential(*layers, EachStep(nn.Flatten(), nn.Linear(9 * widths[-1], CLASSES)))


def separable(neuron: MakeNeuron, width: int = 32) -> nn.Module:
    """Inverted bottlenecks with a depthwise convolution, on membrane shortcuts."""
    layers: list[nn.Module] = []
    for inputs, c in itertools.pairwise([3, width, 2 * width, 4 * width]):
        depthwise = EachStep(nn.Conv2d(2 * c, 2 * c, 7, padding=3, groups=2 * c, bias=False))
        layers += [
            _conv(inputs, c, 3 if layers else 7, 2, bias=True),
            Added(neuron(), _conv(c, 2 * c, 1), neuron(), depthwise, _conv(2 * c, c, 1)),
            Added(neuron(), _conv(c, 4 * c), neuron(), _conv(4 * c, c)),
            neuron(),
        ]
    return nn.Sequential(*layers, pooled_head(4 * width))


class UNet(nn.Module):
    """Concatenated skips and upsampling, as in optical flow and detection."""

    def __init__(self, neuron: MakeNeuron, width: int = 32) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(_conv(inputs, c, 3, 2), neuron(), _conv(c, c), neuron())
            for inputs, c in itertools.pairwise([2, width, 2 * width, 4 * width])
        )
        self.up = nn.ModuleList(
            nn.Sequential(_conv(3 * c, c), neuron()) for c in (2 * width, width)
        )
        self.grow, self.head = EachStep(nn.Upsample(scale_factor=2)), pooled_head(width)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := stage(x) for stage in self.down][:-1]
        for stage in self.up:
            x = stage(torch.cat([self.grow(x), skips.pop()], 2))
        logits: Tensor = self.head(x)
        return logits


class _GatedBlock(nn.Module):
    """Each head's queries gate its keys, token by token. It takes `[T, batch, C, tokens]`."""

    def __init__(self, neuron: MakeNeuron, width: int, heads: int = 8) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int) -> nn.Module:
            layers = EachStep(nn.Conv1d(inputs, outputs, 1), nn.BatchNorm1d(outputs))
            return nn.Sequential(layers, neuron())

        self.q, self.k, self.out = (unit(width, width) for _ in range(3))
        self.heads, self.gate = heads, neuron()
        self.mlp = Added(unit(width, 4 * width), unit(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k = (unit(x).unflatten(2, (self.heads, -1)) for unit in (self.q, self.k))
        gated = self.gate(q.sum(3, keepdim=True)) * k
        output: Tensor = self.mlp(x + self.out(gated.flatten(2, 3)))
        return output


def gated_attention(neuron: MakeNeuron, width: int = 96) -> nn.Module:
    return nn.Sequential(
        *(_conv(3, width, 7, 4), neuron(), nn.Flatten(3)),
        *(_GatedBlock(neuron, width) for _ in range(2)),
        *(MeanOver(3), nn.Linear(width, CLASSES)),
    )


def layer_norm_tokens(neuron: MakeNeuron, width: int = 512) -> nn.Module:
    """LayerNorm and dropout, and no BatchNorm, on `[T, batch, tokens, 64]`."""

    def block() -> nn.Module:
        return Added(
            *(nn.LayerNorm(width), neuron(), nn.Linear(width, 4 * width)),
            *(nn.LayerNorm(4 * width), neuron(), nn.Dropout(0.1), nn.Linear(4 * width, width)),
        )

    blocks = (block() for _ in range(4))
    return nn.Sequential(nn.Linear(64, width), *blocks, MeanOver(2), nn.Linear(width, CLASSES))
