"""`convert`: gives another library's neurons snncore's kernels."""

import warnings
from typing import TypeVar

from torch import nn

from snncore.compat.from_snntorch import FromSnnTorch
from snncore.compat.from_spikingjelly import FromSpikingJelly
from snncore.compat.methods.module import TracedModule
from snncore.nn.subclassing import class_of, unwrapped
from snncore.runtime.checks import check_module

_M = TypeVar("_M", bound=nn.Module)


def convert(model: _M) -> _M:
    """Make the model's SpikingJelly and snnTorch neurons run on snncore, in place.

    Each becomes an instance of a subclass of its own class, so its parameters, hooks and calling
    convention stay. One that snncore cannot reproduce stays as it is, with a warning.
    """
    model = unwrapped(model)
    check_module("model", model)
    is_blank = not vars(model)  # An empty model is being unpickled, and gets its state later.
    for name, module in [("", model)] if is_blank else model.named_modules():
        for library in (FromSpikingJelly, FromSnnTorch):
            if isinstance(module, TracedModule) or not library.has_neuron(type(module)):
                continue
            converter = library(class_of(module), remake=convert)
            if not is_blank and (reason := converter.objection(module)):
                warnings.warn(
                    f"snncore.convert left {repr(name) if name else 'the model'} "
                    f"({type(module).__name__}) as it was: {reason}",
                    RuntimeWarning,
                    stacklevel=2,
                )
            else:
                converter.apply(module)
    return model
