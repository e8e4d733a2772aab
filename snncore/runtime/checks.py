"""Checks on what a call is given. None of them waits for the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from snncore import _torch
from snncore.backends.contract import DTYPES
from snncore.runtime.call import Call
from snncore.runtime.feedback import check_formats
from snncore.runtime.lengths import check_lengths


def check_module(name: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, but got a {type(module).__name__}")


@_torch.outside_jit_trace
def check_input(x: object, time_axis: int = 0) -> None:
    """Checks the first input."""
    x = _dense_tensor("x", x, DTYPES)
    if x.dim() <= time_axis or x.shape[time_axis] == 0:
        raise ValueError(
            f"x must have the shape {'[batch, T, ...]' if time_axis else '[T, ...]'} with at least "
            f"one time step T, but got {list(x.shape)}"
        )


def check_inputs(call: Call) -> None:
    """Checks the inputs, lengths and carried states, in the shapes that the user gave them."""
    names, (inputs, lengths, states, params), options = call.step.names, call.operands, call.options
    time_axis = int(options.batch_first and not options.inside_op)
    check_later_inputs(names.inputs, inputs)
    check_input(inputs[0], time_axis)
    if lengths is not None:
        check_lengths(lengths, inputs[0], time_axis)
    for place, state in enumerate(states):
        if place in options.carried and isinstance(state, Tensor):
            check_carried(state, inputs[0], time_axis)
    if options.into and isinstance(weight := params[-1], Tensor):
        check_formats(options.formats, inputs[0], weight)


@_torch.outside_jit_trace
def check_later_inputs(names: Sequence[str], inputs: Sequence[object]) -> None:
    """Checks the number of inputs, and how each fits the first. A time axis is optional."""
    if len(inputs) != len(names):
        shapes = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in inputs]
        raise TypeError(
            f"this neuron takes {len(names)} input(s), {', '.join(names)}, but got {len(inputs)}: "
            f"{', '.join(map(str, shapes))}. Call it as layer({', '.join(names)}), give scan a "
            "tuple of them, and pass lengths by name. Neuron(step, inputs=N) sets their number."
        )
    x = _dense_tensor("x", inputs[0], DTYPES)
    for name, given in zip(names[1:], inputs[1:], strict=True):
        what = f"the input {name!r}"
        later = _dense_tensor(what, given, (*DTYPES, torch.bool))
        _check_device(what, later, x)
        if later.dim() != x.dim() or not _broadcasts(later, x):
            raise ValueError(
                f"{what} has the shape {list(later.shape)}, but must broadcast to the first "
                f"input's, {list(x.shape)}, with as many axes. Give it a size of 1 along each axis "
                "where it does not vary, as with unsqueeze, and put the largest input first."
            )


def _dense_tensor(what: str, x: object, dtypes: Sequence[torch.dtype]) -> Tensor:
    if not isinstance(x, Tensor):
        cure = ". Stack time steps with torch.stack. Several inputs go in a tuple, to scan alone."
        raise TypeError(
            f"{what} must be a tensor, but got a {type(x).__name__}"
            + (cure if isinstance(x, (list, tuple)) else "")
        )
    if x.dtype not in dtypes:
        *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(
            f"{what} must be {', '.join(others)} or {last}, but got {x.dtype}. Convert it with "
            f"{'x' if what == 'x' else ''}.float()."
        )
    if x.layout != torch.strided:
        raise TypeError(
            f"{what} must be a dense tensor, but got {x.layout}. Convert it with to_dense()."
        )
    return x


@_torch.outside_jit_trace
def check_carried(state: Tensor, x: Tensor, time_axis: int) -> None:
    step = [size for axis, size in enumerate(x.shape) if axis != time_axis]
    if list(state.shape) != step or state.device != x.device:
        raise ValueError(
            f"this stateful neuron carries a state of shape {list(state.shape)} on {state.device} "
            f"from its last call, but one time step of x is {step} on {x.device}. Call "
            "snncore.reset(model) between sequences."
        )


def check_states_and_params(call: Call) -> None:
    """Checks a call whose inputs have time first. `feedback.py` checks the feedback's own."""
    names, (inputs, _, states, params) = call.step.names, call.operands
    for name, state in zip(names.states, states, strict=True):
        if isinstance(state, Tensor):
            check_operand(f"state {name!r}", state, inputs[0])
    own = len(params) - bool(call.options.into) - call.options.has_taps
    for name, param in zip(names.params[:own], params[:own], strict=True):
        if isinstance(param, Tensor):
            check_operand(name, param, inputs[0])


@_torch.outside_jit_trace
def fits(tensor: Tensor, x: Tensor) -> bool:
    """Whether the tensor is on the input's device, and broadcasts to one time step."""
    return tensor.device == x.device and tensor.dim() < x.dim() and _broadcasts(tensor, x)


def check_operand(name: str, tensor: Tensor, x: Tensor) -> None:
    _check_device(name, tensor, x)
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a real, dense tensor: got {tensor.dtype}, {tensor.layout}")
    if not fits(tensor, x):
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}, but must broadcast to one time step of "
            f"the input, {list(x.shape[1:])}. Sizes line up from the right: [C, 1, 1] for the "
            "channels of [batch, C, H, W]."
        )


def _broadcasts(tensor: Tensor, x: Tensor) -> bool:
    sizes = zip(tensor.shape, x.shape[x.dim() - tensor.dim() :], strict=True)
    return all(size == 1 or size == full for size, full in sizes)


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but must be on the input's device, {x.device}. Move "
            "it, or its module, with .to(device)."
        )
