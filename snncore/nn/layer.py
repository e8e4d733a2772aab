"""How a neuron and the fusing model that it runs in meet, with no import of each other."""

import abc
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn, overrides

from snncore import _torch
from snncore.backends.selection import Choice, Preference
from snncore.frontend.precision import Precision
from snncore.runtime.normalization import Normalization

_T = TypeVar("_T")


class SpikingLayer(nn.Module):
    """What `optimize`, `reset` and `explain` need of a `Neuron`, or of another library's."""

    batch_first: bool
    _precision: Precision | None = None

    def _preference(self) -> Preference:
        """What chooses its backend on this thread."""
        raise NotImplementedError

    def _forget(self) -> None:
        """Drop the state that it carries."""
        raise NotImplementedError

    def _explain(self, x: Tensor) -> Choice:
        raise NotImplementedError


class LayerInterceptor(overrides.TorchFunctionMode, abc.ABC):
    @abc.abstractmethod
    def call_neuron(
        self, neuron: SpikingLayer, run: Callable[[Tensor, Normalization | None], _T], x: Tensor
    ) -> _T:
        """Calls `run` on `x`, or on the input of the BatchNorm that `x` stands for."""


def current_interceptor() -> LayerInterceptor | None:
    mode = _torch.innermost_function_mode()
    return mode if isinstance(mode, LayerInterceptor) else None
