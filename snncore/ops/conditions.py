"""What rules fusion out."""

import functools

import torch
from torch import nn
from torch.compiler import is_compiling

from snncore import _torch
from snncore.backends.contract import Request
from snncore.backends.selection import Preference, first_accepting
from snncore.nn.layer import SpikingLayer
from snncore.ops.norm_kernel import unfused_reason

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)


def must_run_plain() -> bool:
    """Whether a compiler, a tracer or a transform must see the model as it is."""
    return is_compiling() or bool(
        _torch.FUSION.is_off()
        or _torch.is_tracing()
        or _torch.is_fx_tracing()
        or _torch.dispatch_mode_count() > 0
        or _torch.is_transformed()
    )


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
