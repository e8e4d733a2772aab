"""Networks in the styles of published ones, on `[T, batch, ...]`. `width` scales every layer.

They have the papers' kinds of block, but not always their depths, neurons or heads.
"""

import itertools

import torch
from membrane_models import MakeNeuron
from models import EachStep, conv_norm, halving_pool
from torch import Tensor, nn
from usual_models import CLASSES, MeanOver, pooled_head


def _norm_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return EachStep(nn.BatchNorm2d(inputs), conv)


class _DenseBlock(nn.Module):
    def __init__(self, neuron: MakeNeuron, inputs: int, growth: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                *(_norm_conv(inputs + place * growth, 4 * growth, 1), neuron()),
                *(_norm_conv(4 * growth, growth, 3), neuron()),
            )
            for place in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 2)))
        return torch.cat(features, 2)


def densenet(neuron: MakeNeuron, width: int = 32) -> nn.Module:
    """Dense concatenations, and BatchNorm ahead of each convolution.

    After Cordone et al., "Object Detection with Spiking Neural Networks on Automotive Event Data".
    """
    layers = [_norm_conv(2, 2 * width, 3, 2), neuron(), EachStep(halving_pool())]
    for _ in range(2):
        layers += [_DenseBlock(neuron, 2 * width, width, 4), _norm_conv(6 * width, 2 * width, 1)]
        layers += [neuron(), EachStep(nn.MaxPool2d(2))]
    return nn.Sequential(*layers, _DenseBlock(neuron, 2 * width, width, 2), pooled_head(4 * width))


def _bottleneck(size: int, reduction: int) -> nn.Module:
    hidden = max(size // reduction, 2)
    return nn.Sequential(
        nn.Linear(size, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, size, bias=False)
    )


class _Gates(nn.Module):
    """Scales each step, then each channel, then each pixel, by its mean and its maximum."""

    def __init__(self, steps: int, channels: int) -> None:
        super().__init__()
        self.time, self.channel = _bottleneck(steps, 5), _bottleneck(channels, 8)
        self.space = nn.Conv2d(2, 1, 3, padding=1, bias=False)
        for weight in self.parameters():  # So each gate starts near a half.
            nn.init.normal_(weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.time(x.mean((2, 3, 4)).T) + self.time(x.amax((2, 3, 4)).T)
        x = x * scores.sigmoid().T[:, :, None, None, None]
        scores = self.channel(x.mean((0, 3, 4))) + self.channel(x.amax((0, 3, 4)))
        x = x * scores.sigmoid()[:, :, None, None]
        scores = self.space(torch.stack([x.mean((0, 2)), x.amax((0, 2))], 1))
        gated: Tensor = x * scores.sigmoid()
        return gated


def attention_gates(neuron: MakeNeuron, width: int = 64, steps: int = 10) -> nn.Module:
    """Gates on time, channels and space, between BatchNorm and the neuron.

    After Yao et al., "Attention Spiking Neural Networks".
    """
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([2, width, 2 * width, 2 * width]):
        conv, norm = conv_norm(inputs, outputs, 3, bias=True)
        nn.init.constant_(norm.get_parameter("weight"), 8)  # It makes up for the three gates.
        pool = [nn.AvgPool2d(2)] if layers else []
        layers += [EachStep(conv, norm, *pool), _Gates(steps, outputs), neuron()]
    return nn.Sequential(*layers, pooled_head(2 * width))


class _ConvTdNorm(nn.Module):
    """A convolution, and a BatchNorm3d on `[batch, C, T, H, W]`."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = EachStep(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False))
        self.norm = nn.BatchNorm3d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        normalized: Tensor = self.norm(self.conv(x).permute(1, 2, 0, 3, 4).contiguous())
        return normalized.permute(2, 0, 1, 3, 4).contiguous()


class _TdBlock(nn.Module):
    def __init__(self, neuron: MakeNeuron, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _ConvTdNorm(inputs, outputs, 3, stride), neuron(), _ConvTdNorm(outputs, outputs)
        )
        self.shortcut = _ConvTdNorm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.neuron = neuron()

    def forward(self, x: Tensor) -> Tensor:
        spikes: Tensor = self.neuron(self.body(x) + self.shortcut(x))
        return spikes


def td_resnet19(neuron: MakeNeuron, width: int = 128) -> nn.Module:
    """Threshold-dependent BatchNorm, written as a BatchNorm3d.

    After Zheng et al., "Going Deeper with Directly-Trained Larger Spiking Neural Networks".
    """
    widths = [width * factor for factor in (1, 1, 1, 1, 2, 2, 2, 4, 4)]
    return nn.Sequential(
        *(_ConvTdNorm(3, width), neuron()),
        *(_TdBlock(neuron, *pair) for pair in itertools.pairwise(widths)),
        pooled_head(widths[-1]),
    )


class _GroupNormBlock(nn.Module):
    def __init__(self, neuron: MakeNeuron, inputs: int, outputs: int, condition: int) -> None:
        super().__init__()

        def unit(channels: int, *dropout: nn.Module) -> nn.Module:
            norm = nn.GroupNorm(min(32, channels // 2), channels)
            conv = nn.Conv2d(channels, outputs, 3, padding=1)
            return nn.Sequential(EachStep(norm), neuron(), *dropout, EachStep(conv))

        self.first, self.second = unit(inputs), unit(outputs, nn.Dropout(0.1))
        self.shift = nn.Linear(condition, outputs)
        is_same = inputs == outputs
        self.shortcut = nn.Identity() if is_same else EachStep(nn.Conv2d(inputs, outputs, 1))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shifted = self.first(x) + self.shift(condition)[:, :, None, None]
        total: Tensor = self.second(shifted) + self.shortcut(x)
        return total


class GroupNormResNet(nn.Module):
    """GroupNorm, and a shift for each sample, as in the encoder of a diffusion model.

    The block is that of Ho et al., "Denoising Diffusion Probabilistic Models", with neurons for
    its activations. The input's mean colour stands in for the level of noise.
    """

    def __init__(self, neuron: MakeNeuron, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(3, 4 * width), nn.SiLU())
        self.stem = EachStep(nn.Conv2d(3, width, 3, padding=1))
        pairs = itertools.pairwise([width, width, width, 2 * width, 2 * width])
        self.blocks = nn.ModuleList(_GroupNormBlock(neuron, *pair, 4 * width) for pair in pairs)
        self.shrink = EachStep(nn.Conv2d(width, width, 3, 2, 1))
        self.head = pooled_head(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        condition, x = self.embed(x.mean((0, 3, 4))), self.stem(x)
        for place, block in enumerate(self.blocks):
            x = block(self.shrink(x) if place == 2 else x, condition)
        logits: Tensor = self.head(x)
        return logits


class _ChannelMix(nn.Module):
    """Blends each token with the one before it, and gates an MLP's spikes by a second branch."""

    def __init__(self, neuron: MakeNeuron, width: int) -> None:
        super().__init__()
        self.norm, self.blend = nn.RMSNorm(width), nn.Parameter(torch.linspace(0, 1, width))
        self.neuron, self.gate = neuron(), nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            *(nn.Linear(width, 4 * width, bias=False), nn.RMSNorm(4 * width), neuron()),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x)
        earlier = nn.functional.pad(tokens, (0, 0, 1, -1))
        spikes = self.neuron(tokens * self.blend + earlier * (1 - self.blend))
        total: Tensor = x + self.gate(spikes).sigmoid() * self.mlp(spikes)
        return total


def rms_norm_tokens(neuron: MakeNeuron, width: int = 384) -> nn.Module:
    """RMSNorm, a shift of tokens and a sigmoid gate, on `[T, batch, tokens, 64]`.

    The shift and the gate are after Zhu et al., "SpikeGPT: Generative Pre-trained Language Model
    with Spiking Neural Networks".
    """
    blocks = (_ChannelMix(neuron, width) for _ in range(4))
    return nn.Sequential(
        nn.Linear(64, width), *blocks, nn.RMSNorm(width), MeanOver(2), nn.Linear(width, CLASSES)
    )


class _WrittenNorm(nn.BatchNorm2d):
    """BatchNorm over time too, written out in means and variances."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def forward(self, input: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean, variance = input.mean((0, 1, 3, 4)), input.var((0, 1, 3, 4), correction=0)
            with torch.no_grad():
                self.running_mean += self.momentum * (mean - self.running_mean)
                self.running_var += self.momentum * (variance - self.running_var)
        normalized = (input - mean[:, None, None]) / (variance[:, None, None] + self.eps).sqrt()
        return normalized * self.weight[:, None, None] + self.bias[:, None, None]


def autoencoder(neuron: MakeNeuron, width: int = 32) -> nn.Module:
    """Transposed convolutions, and a threshold-dependent BatchNorm that is written out.

    After the encoder and decoder of Kamata et al., "Fully Spiking Variational Autoencoder".
    """
    widths = [3, width, 2 * width, 4 * width, 8 * width]
    down = [nn.Conv2d(*pair, 3, 2, 1) for pair in itertools.pairwise(widths)]
    rising = itertools.pairwise([*widths[:0:-1], width])
    up = [nn.ConvTranspose2d(*pair, 3, 2, 1, output_padding=1) for pair in rising]
    layers: list[nn.Module] = []
    for conv in (*down, *up):
        layers += [EachStep(conv), _WrittenNorm(conv.out_channels), neuron()]
    return nn.Sequential(*layers, pooled_head(width))
