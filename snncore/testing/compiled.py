"""Whole models under `snncore.compile` and `packed_spikes`, against the same with no kernels."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import snncore
from snncore.testing.case import Case, case
from snncore.testing.oracle import assert_close, require, uniform
from snncore.testing.recurrence import on_grid

_SIZE = 8


def cases() -> Iterator[Case]:
    yield from (case(_compiled, name) for name in _MODELS)
    yield case(_packed)


class _Residual(nn.Module):
    """BatchNorm, a sum ahead of a neuron, a shortcut around it, and a pool."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.first, self.second = nn.BatchNorm1d(_SIZE), snncore.PLIF(), snncore.IF()

    def forward(self, x: Tensor) -> Tensor:
        spikes = self.first(2 * x)
        summed = self.norm(x.flatten(0, 1)).view_as(x) + spikes
        return torch.max_pool1d(self.second(summed) + spikes, 2)


def _recurrent() -> nn.Module:
    layer = snncore.Recurrent(snncore.LIF(), _SIZE)
    layer.weight = nn.Parameter(on_grid(_SIZE, _SIZE, torch.device("cpu"), torch.float32))
    return nn.Sequential(layer, nn.Linear(_SIZE, 3))


_MODELS: dict[str, Callable[[], nn.Module]] = {"residual": _Residual, "recurrent": _recurrent}


def _compiled(name: str, device: torch.device) -> None:
    plain = _MODELS[name]().to(device)
    # On a GPU, the last two calls are replayed.
    _compare(snncore.compile(copy.deepcopy(plain)), plain, 4 if device.type == "cuda" else 1)


def _packed(device: torch.device) -> None:
    model = _recurrent().to(device)
    with snncore.packed_spikes():
        _compare(model, model, 1)


def _compare(model: nn.Module, plain: nn.Module, calls: int) -> None:
    def trained(model: Any) -> tuple[Tensor, ...]:
        output = model(x)
        return output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])

    for _ in range(calls):
        x = uniform(5, 3, _SIZE, high=3, device=next(plain.parameters()).device)
        found = trained(model)
        with snncore.use_backend("reference"):
            expected = trained(plain)
        require(bool(expected[0].std() > 0), "the model is silent")
        for actual, wanted in zip(found, expected, strict=True):
            assert_close(actual, wanted, "an output or a gradient")
