"""Checks on what a recurrent call is given. None of them waits for the GPU."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import DTYPES
from snncore.backends.formats import effective_formats
from snncore.program.graph import Formats

FEEDBACK = "feedback"


def check_state_names(names: Iterable[str]) -> None:
    if FEEDBACK in names:
        raise ValueError(
            f"a recurrent layer calls its last output {FEEDBACK!r}, but the step has a state of "
            "that name. Rename the step's argument."
        )


def fed_inputs(into: object, inputs: tuple[str, ...]) -> tuple[int, ...]:
    """The places among `inputs` of those that the argument `into` names."""
    if into is None:
        return (0,)
    names = (into,) if isinstance(into, str) else into
    if not isinstance(names, (tuple, list)):
        raise TypeError(
            f"into must be an input's name, or a list of names from {list(inputs)}, but got "
            f"{into!r:.80}"
        )
    for name in names:
        if name not in inputs:
            raise ValueError(
                f"into names {name!r}, but the step's inputs are {list(inputs)}. To make more of "
                "its arguments inputs, give Neuron inputs=N, or give scan a tuple."
            )
    if not names or len(set(names)) != len(names):
        raise ValueError(
            f"into is {list(names)}, but must name one or more of {list(inputs)}, each once"
        )
    return tuple([inputs.index(name) for name in names])


@_torch.outside_jit_trace
def check_weight(weight: object, x: Tensor, count: int, batch_first: bool) -> None:
    """`x` is as the user gave it, and `count` inputs get a recurrent current."""
    if not isinstance(weight, Tensor):
        raise TypeError(
            f"the recurrent weight must be a tensor, but got a {type(weight).__name__}. For an "
            "nn.Linear, pass its weight, and add its bias to the input."
        )
    if weight.dtype not in DTYPES or weight.layout != torch.strided:
        raise TypeError(
            f"the recurrent weight must be a dense tensor of floats, but got {weight.dtype}, "
            f"{weight.layout}. Convert it with float() or to_dense()."
        )
    if x.dim() != 3:
        raise ValueError(
            f"x has the shape {list(x.shape)}, but with a recurrent weight of the shape "
            f"{list(weight.shape)} it must be {_form(batch_first)}. Give one sample a batch axis "
            "with unsqueeze, or join several axes with flatten."
        )
    size = x.shape[2]
    if weight.dim() != 2 or weight.shape[0] != count * size or weight.shape[1] != size:
        raise ValueError(
            f"the recurrent weight has the shape {list(weight.shape)}, but must have "
            f"[{count * size}, {size}], since x has the shape {list(x.shape)} and {count} input(s) "
            "get feedback. Stack one square matrix for each name in `into`, in that order."
        )
    if weight.device != x.device:
        raise ValueError(
            f"the recurrent weight {list(weight.shape)} is on {weight.device}, but x "
            f"{list(x.shape)} is on {x.device}. Move it, or its module, with .to(device)."
        )


@_torch.outside_jit_trace
def check_size(x: Tensor, size: int, weight: Tensor, batch_first: bool) -> None:
    if x.dim() == 3 and x.shape[2] != size:
        raise ValueError(
            f"x has the shape {list(x.shape)}, but must be {_form(batch_first)} with a size of "
            f"{size}, since the layer's weight has the shape {list(weight.shape)}. Put "
            f"nn.Linear({x.shape[2]}, {size}) before the layer."
        )


@_torch.outside_jit_trace
def check_one_step(x: Tensor, size: int) -> None:
    if x.dim() != 2 or x.shape[1] != size:
        raise ValueError(
            f"one step of x has the shape {list(x.shape)}, but must be [batch, {size}]. Give one "
            "sample a batch axis with unsqueeze, and call the layer itself on a sequence."
        )


def _form(batch_first: bool) -> str:
    return "[batch, T, size]" if batch_first else "[T, batch, size]"


def check_formats(formats: Formats | None, x: Tensor, weight: Tensor) -> None:
    used: Sequence[str | None] = effective_formats(formats, x.dtype)
    if any(used):
        asked = [f"{role}={used[at]}" for at, role in enumerate(Formats._fields) if used[at]]
        raise ValueError(
            f"a recurrent layer cannot honour Precision({', '.join(asked)}), here for x of the "
            f"shape {list(x.shape)} and a weight of {list(weight.shape)}. Remove it, and narrow "
            "the product with torch.autocast. Or add the product to the input yourself, and call "
            "forward_step of a stateful neuron for each step."
        )
