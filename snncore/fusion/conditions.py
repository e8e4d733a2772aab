"""What rules fusion out."""

import functools

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from snncore.backends.contract import Request
from snncore.backends.selection import Preference, first_accepting
from snncore.nn.layer import SpikingLayer
from snncore.runtime.normalization import unfused_reason


def is_transformed() -> bool:
    """Whether a compiler, a tracer or a transform follows the model, and must see it as it is."""
    return is_compiling() or (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_hooked(*modules: nn.Module) -> bool:
    """Whether a hook or a compiler would be given what goes into or comes out of one of them."""
    for m in modules:
        if m._compiled_call_impl is not None:
            return True
        if m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks:
            return True
    return bool(nn.modules.module._has_any_global_hook())


def layer_unfused_reason(
    neuron: SpikingLayer, preference: Preference, device: torch.device, dtype: torch.dtype
) -> str | None:
    return _backend_unfused_reason(preference, device, dtype, neuron._precision is not None)


@functools.lru_cache(maxsize=256)
def _backend_unfused_reason(
    preference: Preference, device: torch.device, dtype: torch.dtype, has_precision: bool
) -> str | None:
    backend = first_accepting(preference, Request(device, dtype, frozenset()))
    return unfused_reason(backend, dtype, has_precision) if backend else "no backend accepts it"
