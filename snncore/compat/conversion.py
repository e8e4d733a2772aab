"""`convert`: gives another library's neurons snncore's kernels."""

import warnings
from typing import TypeVar

from torch import nn

from snncore.compat.from_containers import FromContainers
from snncore.compat.from_snntorch import FromSnnTorch
from snncore.compat.from_spikingjelly import FromSpikingJelly
from snncore.errors import check_flag
from snncore.nn.layer import SpikingLayer, companion_of
from snncore.nn.subclassing import class_of, unwrapped
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)
_LIBRARIES = (FromSpikingJelly, FromSnnTorch, FromContainers)


def convert(model: _M, *, any_version: bool = False) -> _M:
    """Make the model's SpikingJelly and snnTorch neurons run on snncore's kernels, in place.

    Each neuron keeps its class, parameters, hooks and state, and is called as before. A snnTorch
    cell also gets `scan`, which takes a whole sequence `[T, ...]`. A neuron that snncore cannot
    reproduce stays as it is, with a warning. `revert` undoes the conversion.

    Args:
        model: Any module.
        any_version: Also convert a SpikingJelly whose code is that of no known release, where its
            neurons equal snncore's on samples. An edit that the samples miss is then lost.

    Returns:
        The same model.

    Example:
        >>> import snntorch
        >>> lif = snncore.convert(snntorch.Leaky(beta=0.9))
        >>> lif.scan(torch.rand(4, 2, 8)).spikes.shape  # [T, batch, features]
        torch.Size([4, 2, 8])
    """
    model = unwrapped(model)
    check_module("model", model)
    check_flag("any_version", any_version)
    is_blank = not vars(model)  # An empty model is being unpickled, and gets its state later.
    has_neuron = is_blank
    for name, module in [("", model)] if is_blank else model.named_modules():
        if isinstance(module, SpikingLayer) or companion_of(module) is not module:
            has_neuron = True
            continue
        for library in (each for each in _LIBRARIES if each.has_neuron(type(module))):
            converter, has_neuron = library(class_of(module), remake=convert), True
            if not is_blank and (reason := converter.objection(module, any_version)):
                warnings.warn(
                    f"snncore.convert left {repr(name) if name else 'the model'} "
                    f"({type(module).__name__}) as it was: {reason}",
                    RuntimeWarning,
                    stacklevel=2,
                )
            else:
                converter.apply(module)
    if not has_neuron:
        warnings.warn(
            f"snncore.convert found no neuron of SpikingJelly or snnTorch in this "
            f"{type(model).__name__}, and changed nothing. For a neuron that is written by hand, "
            "give its time step to snncore.Neuron, as the manual's page on migration shows.",
            RuntimeWarning,
            stacklevel=2,
        )
    return model
