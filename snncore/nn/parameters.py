"""`layer.params`: one mapping over a neuron's nn.Parameters, buffers and plain values."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from snncore.frontend import binding
from snncore.runtime.values import check_value, is_number, without_numpy

if TYPE_CHECKING:
    from snncore.nn.neuron import Neuron


class Parameters(Mapping[str, Any]):
    """Reads and assigns by name. It holds nothing itself, so copies of a module stay apart."""

    def __init__(self, neuron: "Neuron") -> None:
        self._neuron = neuron

    def __getitem__(self, name: str) -> Any:
        if name not in self._neuron._param_names:
            raise KeyError(f"{name!r}: the parameters are {list(self)}")
        return read(self._neuron, name)

    def __setitem__(self, name: str, value: Any) -> None:
        binding.check_names("params", {name: value}, "parameters", self._neuron._param_names)
        assign(self._neuron, name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._neuron._param_names)

    def __len__(self) -> int:
        return len(self._neuron._param_names)

    def __repr__(self) -> str:
        return repr(dict(self))


def read(neuron: "Neuron", name: str) -> Any:
    if name in neuron._constants:
        return neuron._constants[name]
    if name in neuron._parameters:
        return neuron._parameters[name]
    if name in neuron._buffers:
        return neuron._buffers[name]
    return getattr(neuron, name)  # torch.nn.utils.parametrize has made it a property.


def assign(neuron: "Neuron", name: str, value: Any) -> None:
    neuron._check_param(name, value)  # First, so that a refused value changes nothing.
    binding.split({name: value}, [])
    if isinstance(value, Tensor) or is_number(value):
        check_value(name, value)
    neuron._shortcuts = None
    _store(neuron, name, without_numpy(value))


def is_assigned_by_torch(neuron: "Neuron", name: str) -> bool:
    """Whether the running `__setattr__` was called by FSDP, DataParallel or `load_state_dict`."""
    if torch.compiler.is_compiling():
        return torch.is_tensor(vars(neuron).get(name))  # Only they leave one there.
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__setattr__" and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("torch.")


def swap(neuron: "Neuron", name: str, tensor: Tensor) -> None:
    """Puts another form of the same value in its place, as those do, some on every call.

    A check would wait for the GPU, or see only a shard, and training may have passed a limit.
    """
    if name in neuron._constants:
        neuron._shortcuts = None
    is_free = not hasattr(type(neuron), name) and torch.is_tensor(vars(neuron).get(name, tensor))
    if is_free and not isinstance(tensor, nn.Parameter) and name not in neuron._buffers:
        _store(neuron, name, tensor, vars(neuron))  # A view of a parameter is no buffer.
    else:
        _store(neuron, name, tensor)


def _store(neuron: "Neuron", name: str, value: Any, home: dict[str, Any] | None = None) -> None:
    if parametrize.is_parametrized(neuron, name):
        object.__setattr__(neuron, name, value)
        return
    if home is None:
        home = neuron._constants
        if isinstance(value, Tensor):
            home = neuron._parameters if isinstance(value, nn.Parameter) else neuron._buffers
    # Written directly, as register_parameter refuses a name like "training" or "type".
    for other in (neuron._constants, neuron._parameters, neuron._buffers):
        if other is not home:
            other.pop(name, None)
    if torch.is_tensor(vars(neuron).get(name)):
        del vars(neuron)[name]
    home[name] = value
