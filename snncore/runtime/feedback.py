"""Feedback: a call whose output comes back to some of its inputs, through a weight.

Such a call has `Options.into` set, and otherwise takes the way of any other.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.formats import effective_formats
from snncore.program.fields import Operands, Results
from snncore.program.graph import Formats
from snncore.runtime.call import Call, Options, PythonStep, Values
from snncore.runtime.loop import Mix
from snncore.runtime.spike import as_tensor
from snncore.runtime.taps import check_taps
from snncore.runtime.values import Value, check_dense_floats

FEEDBACK = "feedback"  # The name of the state that is the last output.


class Feedback(NamedTuple):
    """A recurrent weight from `product_weight`, and the places of the inputs that it feeds."""

    weight: Tensor
    into: tuple[int, ...]
    taps: Tensor | None = None  # From `feedback_taps`.


def tensors_of(feedback: Feedback) -> list[Tensor]:
    """The call's last parameters. Dynamo in torch 2.8 could not follow a property."""
    return [feedback.weight] if feedback.taps is None else [feedback.taps, feedback.weight]


def with_feedback(call: Call, feedback: Feedback, last: Value) -> Call:
    """Adds feedback to a call. `last` is the output before the first step.

    With taps, `FeedbackHistory` has that output, and the call starts from 0.
    """
    step, (inputs, lengths, states, params), options = call
    x, names, has_taps = inputs[0], step.names, feedback.taps is not None
    if has_taps:
        last = 0.0
    elif not isinstance(last, Tensor) and last != 0:  # A kernel takes any number there for 0.
        last = torch.full((), last, dtype=arithmetic_dtype(x.dtype), device=x.device)
    added = ("taps", "recurrent") if has_taps else ("recurrent",)
    names = Operands(names.inputs, None, (*names.states, FEEDBACK), (*names.params, *added))
    *others, _, _ = options  # Older versions of Dynamo cannot follow `_replace`.
    settings: Any = (*others, feedback.into, has_taps)
    return Call(
        step.changed(step.text, step.program, names, step.record),
        Operands(inputs, lengths, [*states, last], [*params, *tensors_of(feedback)]),
        Options(*settings),
    )


def feedback_taps(taps: Tensor, x: Tensor, batch_first: bool) -> Tensor:
    """Checks the taps, and returns them as a job takes them: dense, `[K, 1 or batch, size]`."""
    check_taps(taps, x, int(batch_first))
    taps = taps.reshape(taps.shape[0], *[1] * (3 - taps.dim()), *taps.shape[1:])
    return taps.to(arithmetic_dtype(x.dtype)).expand(-1, -1, x.shape[2]).contiguous()


def product_weight(weight: Tensor, x: Tensor, count: int, batch_first: bool) -> Tensor:
    """Checks the weight, and gives it the product's dtype. So autocast shows in the call's key."""
    check_weight(weight, x, count, batch_first)
    dtype = product_dtype(x, weight)
    return weight if weight.dtype == dtype else weight.to(dtype)


def product_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """As in nn.Linear. Where that would refuse two dtypes, it is the one that holds both."""
    real, device = arithmetic_dtype(x.dtype), x.device.type
    if real == torch.float32 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype if weight.dtype == x.dtype else real


def as_stored(last: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
    """Rounds the last output to the input's dtype, except for a sample that took no step."""
    rounded = last.to(x.dtype).to(last.dtype)
    if lengths is None:
        return rounded
    steps = lengths.to(last, non_blocking=x.is_cuda)
    return torch.where(steps[:, None] > 0, rounded, last)


def for_loop(
    step: PythonStep, operands: Values, options: Options
) -> tuple[PythonStep, Values, Mix]:
    """The step with its last outputs as states, its operands, and the function that adds currents.

    A loop widens each parameter once, so the weight's gradient is not summed in 16 bits.
    """
    given: Any = operands.params
    x, into, product = operands.inputs[0], options.into, given[-1].dtype
    real, own = arithmetic_dtype(x.dtype), len(operands.states) - 1
    older = int(given[-2].shape[0]) - 1 if options.has_taps else 0

    def advance(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Results[Tensor]:
        results = step(inputs, states[:own], params[: len(params) - options.has_taps])
        last = as_tensor(results.output, dtype=real, device=x.device).to(x.dtype).to(real)
        return results._replace(states=[*results.states, last, *states[own:-1]])

    def add_currents(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        sent = states[own]
        if options.has_taps:
            terms = map(torch.mul, params[-2].unbind(), states[own:])
            sent = functools.reduce(torch.add, terms)
        total = functional.linear(sent.to(product).to(real), params[-1])
        return with_currents(inputs, total.to(product).to(real), into)

    return advance, operands._replace(states=[*operands.states, *[0.0] * older]), add_currents


def with_currents(inputs: Sequence[Tensor], product: Tensor, into: Sequence[int]) -> list[Tensor]:
    """One step's inputs, each with its part of the recurrent weight's product."""
    summed, size = [*inputs], product.shape[-1] // len(into)
    for part, place in enumerate(into):
        # Slices, since `chunk` becomes an ONNX node that opset 17 lacks.
        current = product[..., part * size : (part + 1) * size] if len(into) > 1 else product
        summed[place] = summed[place] + current
    return summed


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
    check_dense_floats("the recurrent weight", weight)
    if x.dim() != 3:
        raise ValueError(
            f"x has the shape {list(x.shape)}, but with a recurrent weight of the shape "
            f"{list(weight.shape)} it must be {shape_of_x(batch_first)}. Give one sample a batch "
            "axis with unsqueeze, or join several axes with flatten."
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


def shape_of_x(batch_first: bool) -> str:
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
