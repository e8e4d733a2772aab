"""Says which modules have weights, and which of those a monitor can count."""

import inspect
from collections.abc import Iterable, Mapping

from torch import nn
from torch.nn.utils import parametrize

from snncore.compat.spikingjelly._step_modes import Stateless
from snncore.nn.delays import Delay, Filter

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED)
# `forward`, and the methods that it calls.
_METHODS = frozenset(
    name
    for cls in WEIGHTED
    for name, _ in inspect.getmembers(cls, inspect.isfunction)
    if name == "forward" or not (hasattr(nn.Module, name) or name == "reset_parameters")
)
# The methods by those names in torch and SpikingJelly apply `weight` to the input as it stands.
_PLAIN_OWNERS = frozenset(
    owner.__name__ for cls in WEIGHTED for owner in cls.__mro__ if issubclass(owner, nn.Module)
)
_PLAIN_PACKAGES = ("torch.nn.modules.", "spikingjelly.activation_based.layer")


def with_own_code(layers: Mapping[str, nn.Module]) -> set[str]:
    """Returns the names of the layers that may not simply apply `weight` to their input.

    A hook sees only the input and the output, so a mask, a quantiser or padding would escape it.
    """
    plain = {cls for cls in {*map(type, layers.values())} if _is_plain(cls)}
    return {
        name
        for name, layer in layers.items()
        if type(layer) not in plain or not _METHODS.isdisjoint(vars(layer))
    }


def _is_plain(cls: type) -> bool:
    for base in cls.__mro__:
        members = vars(base)
        # A monitor watches a parametrization at work. Any other property may differ at each read.
        if "weight" in members and _home(members["weight"]) != parametrize.__name__:
            return False
        for name in _METHODS.intersection(members):
            home = _home(members[name])
            is_theirs = base.__name__ in _PLAIN_OWNERS and home.startswith(_PLAIN_PACKAGES)
            if not (is_theirs or home == Stateless.__module__):
                return False
    return True


def _home(member: object) -> str:
    """Returns the module that has its code. `functools.wraps` does not change that."""
    function = member.fget if isinstance(member, property) else member
    return str(function.__globals__.get("__name__")) if inspect.isfunction(function) else ""


def with_matrices(modules: Mapping[str, nn.Module]) -> set[str]:
    """Returns the names of the modules that may have synapses of their own, as an LSTM has."""
    parts = {part for module in modules.values() for part in _parametrizing(module)}
    return {name for name, module in modules.items() if module not in parts and _has_matrix(module)}


def _parametrizing(module: nn.Module) -> Iterable[nn.Module]:
    return module.modules() if isinstance(module, parametrize.ParametrizationList) else ()


def _has_matrix(module: nn.Module) -> bool:
    if isinstance(module, Filter | Delay):  # Their taps join no neurons.
        return False
    is_quantised = inspect.isfunction(getattr(type(module), "weight", None))
    tensors = [
        *module.parameters(recurse=False),
        *(buffer for name, buffer in module.named_buffers(recurse=False) if "weight" in name),
    ]
    if parametrize.is_parametrized(module):
        tensors += module.get_submodule("parametrizations").parameters()
    is_matrix = (not nn.parameter.is_lazy(tensor) and tensor.dim() > 1 for tensor in tensors)
    return isinstance(module, WEIGHTED) or is_quantised or any(is_matrix)
