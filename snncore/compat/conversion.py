"""`convert`: gives another library's neurons snncore's kernels."""

import functools
import logging
import warnings
from typing import TypeVar

from torch import nn

from snncore.compat.from_containers import FromContainers
from snncore.compat.from_snntorch import FromSnnTorch
from snncore.compat.from_spikingjelly import FromSpikingJelly
from snncore.compat.patches import Converted
from snncore.errors import check_flag
from snncore.nn.layer import SpikingLayer
from snncore.nn.subclassing import class_of, unwrapped
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)
_LIBRARIES = (FromSpikingJelly, FromSnnTorch, FromContainers)


def convert(model: _M, *, any_version: bool = False) -> _M:
    """Make the model's SpikingJelly and snnTorch neurons run on snncore, in place.

    Each becomes an instance of a subclass of its own class, so its parameters, hooks and calling
    convention stay. One that snncore cannot reproduce stays as it is, with a warning.

    Args:
        any_version: Also convert a SpikingJelly whose code is that of no known release, where its
            neurons equal snncore's on samples. An edit that the samples miss is then lost.
    """
    model = unwrapped(model)
    check_module("model", model)
    check_flag("any_version", any_version)
    is_blank = not vars(model)  # An empty model is being unpickled, and gets its state later.
    has_neuron = is_blank
    for name, module in [("", model)] if is_blank else model.named_modules():
        if isinstance(module, SpikingLayer | Converted):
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
                _say_that_classes_change()
    if not has_neuron:
        warnings.warn(
            f"snncore.convert found no neuron of SpikingJelly or snnTorch in this "
            f"{type(model).__name__}, and changed nothing. For a neuron that is written by hand, "
            "give its time step to snncore.Neuron, as the manual's page on migration shows.",
            RuntimeWarning,
            stacklevel=2,
        )
    return model


@functools.cache
def _say_that_classes_change() -> None:
    """It is no fault of the call, so it is logged, and fails no program that forbids warnings."""
    logging.getLogger("snncore").warning(
        "snncore: a converted neuron's class is a subclass of its own. Tools that look layers up "
        "by exact class, such as syops, energy counters and NIR exporters, miss it. Use "
        "snncore.monitor and snncore.to_nir, or call snncore.revert(model) before those."
    )
