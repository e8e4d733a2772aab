"""Small networks of recurrent and plain LIF layers, on snncore and in plain torch."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from peers import Fire
from torch import Tensor, nn

TAU = 2.0


def network(library: Any, sizes: Sequence[int], recurrent: int, **options: Any) -> nn.Sequential:
    """A Linear and a LIF for each size after the first. That many of the first are recurrent."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for place, (inputs, size) in enumerate(itertools.pairwise(sizes)):
        lif = library.LIF(TAU, surrogate=library.surrogate.ATan(), detach_reset=True, **options)
        linear = nn.Linear(inputs, size)
        nn.init.normal_(linear.weight, std=6 / math.sqrt(inputs))  # So that all layers fire.
        layers += [linear, library.Recurrent(lif, size) if place < recurrent else lif]
    return nn.Sequential(*layers)


class Classifier(nn.Module):
    """The scores are a last Linear's mean over time."""

    def __init__(self, body: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.body, self.readout = body, nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.readout(self.body(x)).mean(0)
        return scores


def classifier(library: Any, sizes: Sequence[int], recurrent: int) -> Classifier:
    return Classifier(network(library, sizes[:-1], recurrent), *sizes[-2:])


class PlainStep(nn.Module):
    """One step of a `network` in plain torch, with its weights. It takes and returns the states."""

    def __init__(self, model: nn.Sequential) -> None:
        super().__init__()
        self.linears = nn.ModuleList([*model][::2])
        self.weights = [getattr(layer, "weight", None) for layer in [*model][1::2]]
        self.feedback = nn.ParameterList(each for each in self.weights if each is not None)

    def at_rest(self, x: Tensor) -> list[Tensor]:
        sizes: list[Any] = [linear.out_features for linear in self.linears]
        return [x.new_zeros(len(x), size) for size in (*sizes, *sizes[: len(self.feedback)])]

    def forward(self, x: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        voltages, lasts, is_learning = [], [], torch.is_grad_enabled()
        for place, (linear, weight) in enumerate(zip(self.linears, self.weights, strict=True)):
            current, v = linear(x), states[place]
            if weight is not None:
                current = current + nn.functional.linear(states[len(self.weights) + place], weight)
            h = v + (current - v) / TAU
            x = Fire.apply(h - 1) if is_learning else (h >= 1).to(h.dtype)
            voltages.append(h * (1 - (x.detach() if is_learning else x)))
            lasts += [] if weight is None else [x]
        return x, *voltages, *lasts
