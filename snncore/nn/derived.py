"""Tensors that torch's pruning and weight norms compute in a hook, before each call."""

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from snncore import _torch

DERIVING_HOOKS = (BasePruningMethod, WeightNorm, SpectralNorm)


def refresh_derived(module: nn.Module) -> None:
    """For a method that runs a module without calling it. It would see the last call's values."""
    for hook in _torch.forward_pre_hooks(module):
        if isinstance(hook, DERIVING_HOOKS):
            hook(module, ())
