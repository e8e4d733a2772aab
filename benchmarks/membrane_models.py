"""A ResNet and a transformer whose shortcuts carry membrane potentials, on `[T, batch, 3, H, W]`.

Each block starts with a neuron and ends in a BatchNorm and a sum, as in MS-ResNet and the
spike-driven transformer.
"""

import itertools
from collections.abc import Callable

from models import EachStep, conv_norm, halving_pool
from torch import Tensor, nn

MakeNeuron = Callable[[], nn.Module]


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x)
        total += self.shortcut(x)
        return total


class Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(3).mean(3)


def _block(neuron: MakeNeuron, inputs: int, outputs: int, stride: int) -> nn.Module:
    body = nn.Sequential(
        *(neuron(), EachStep(*conv_norm(inputs, outputs, 3, stride))),
        *(neuron(), EachStep(*conv_norm(outputs, outputs, 3))),
    )
    return Residual(body, EachStep(*conv_norm(inputs, outputs, 1, stride)) if stride > 1 else None)


def resnet18(neuron: MakeNeuron, width: int = 64, classes: int = 1000) -> nn.Module:
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    pairs = enumerate(itertools.pairwise(widths))
    return nn.Sequential(
        EachStep(*conv_norm(3, width, 7, 2)),
        *(_block(neuron, *pair, stride=2 - place % 2) for place, pair in pairs),
        *(neuron(), Mean(), nn.Linear(widths[-1], classes)),
    )


def _tokenwise(inputs: int, outputs: int) -> nn.Module:
    return EachStep(nn.Conv1d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs))


class Attention(nn.Module):
    """Each channel's coincidences of keys and values gate its queries."""

    def __init__(self, neuron: MakeNeuron, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Sequential(_tokenwise(width, width), neuron()) for _ in "qkv")
        self.gate = neuron()

    def forward(self, spikes: Tensor) -> Tensor:
        coincidences = (self.k(spikes) * self.v(spikes)).sum(3, keepdim=True).to(spikes.dtype)
        gated: Tensor = self.q(spikes) * self.gate(coincidences)
        return gated


class Transformer(nn.Sequential):
    def __init__(
        self, neuron: MakeNeuron, width: int = 384, depth: int = 6, classes: int = 1000
    ) -> None:
        layers: list[nn.Module] = []
        for pair in itertools.pairwise([3, width // 8, width // 4, width // 2, width]):
            layers += [neuron()] * bool(layers) + [EachStep(*conv_norm(*pair, 3), halving_pool())]
        position = nn.Sequential(neuron(), EachStep(*conv_norm(width, width, 3)))
        layers += [Residual(position), nn.Flatten(3)]
        for _ in range(depth):
            attention = (neuron(), Attention(neuron, width), _tokenwise(width, width))
            mlp = (neuron(), _tokenwise(width, 4 * width), neuron(), _tokenwise(4 * width, width))
            layers += [Residual(nn.Sequential(*attention)), Residual(nn.Sequential(*mlp))]
        super().__init__(*layers, neuron(), Mean(), nn.Linear(width, classes))
