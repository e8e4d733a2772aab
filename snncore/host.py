"""How a neuron finds the fusing model that it runs in, without importing `snncore.fusion`."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor, overrides

from snncore.normalization import Normalization

if TYPE_CHECKING:
    from snncore.modules import Neuron

_T = TypeVar("_T")


class Host(overrides.TorchFunctionMode, abc.ABC):
    @abc.abstractmethod
    def call_neuron(
        self, neuron: "Neuron", run: Callable[[Tensor, Normalization | None], _T], x: Tensor
    ) -> _T:
        """Calls `run` on `x`, or on the input of the BatchNorm that `x` stands for."""


def current_host() -> Host | None:
    mode = overrides._get_current_function_mode()
    return mode if isinstance(mode, Host) else None
