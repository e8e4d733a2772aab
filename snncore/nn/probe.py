"""What a layer needs to know of the probe that a monitor attaches to it."""

from typing import Protocol

import torch
from torch import Tensor, nn

ATTRIBUTE = "_snncore_probe"


class LayerProbe(Protocol):
    """`monitoring/probe.py` has the class behind it."""

    def observe(
        self, kind: str, *tensors: Tensor | None, form: str = ..., is_binary: bool = ...
    ) -> None: ...

    def observe_feedback(
        self, weight: Tensor, output: Tensor, first: object, lengths: Tensor | None = ...
    ) -> None: ...


def probe_of(module: nn.Module) -> LayerProbe | None:
    return getattr(module, ATTRIBUTE) if ATTRIBUTE in module.__dict__ else None


def sent_back(output: Tensor, first: object) -> Tensor:
    """What a recurrent weight gets: `first`, and then each step of `output` but the last."""
    output = output.detach()
    if isinstance(first, Tensor):
        return torch.cat([first.detach().to(output).expand_as(output[:1]), output[:-1]])
    return torch.cat([torch.zeros_like(output[:1]), output[:-1]])
