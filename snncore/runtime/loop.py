"""Runs a step in a Python loop under torch autograd. This is the reference backend's eager form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.formats import Dtypes, carries_gradient, narrow
from snncore.backends.layout import Layout
from snncore.program.fields import Results
from snncore.program.graph import Formats
from snncore.runtime.autograd import save_tensors, saved_tensors
from snncore.runtime.call import PythonStep, Values
from snncore.runtime.custom_gradients import rounded
from snncore.runtime.spike import as_tensor

# Makes a step's inputs from the given ones, the states and the parameters. It may mix neurons.
Mix = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def scan_in_python(
    step: PythonStep,
    operands: Values,
    final_state: bool,
    formats: Formats = Formats(),  # noqa: B008 - It is a tuple.
    mix: Mix | None = None,
) -> Results[Tensor]:
    """The results are laid out as a kernel's are. Any lengths must broadcast to one time step."""
    x, lengths = operands.inputs[0], operands.lengths
    dtypes, layout = Dtypes.of(formats, x.dtype), Layout(x)
    # Python's own arithmetic on numbers is float64, and would round differently from a kernel's.
    convert = functools.partial(as_tensor, dtype=dtypes.arithmetic, device=x.device)

    def per_neuron(value: Any) -> Tensor:
        tensor = convert(value)
        return tensor if tensor.shape == x.shape[1:] else tensor.expand(x.shape[1:])

    def steps_of(given: Tensor) -> Sequence[Tensor]:
        series = as_read(given, formats, dtypes)
        return (series if series.shape == x.shape else series.expand(x.shape)).unbind()

    def advance(*arguments: Sequence[Tensor]) -> Results[Tensor]:
        results = step(*arguments)
        return results.refill(map(per_neuron, results.flat()))

    states: Sequence[Tensor] = [*map(per_neuron, operands.states)]
    params, history = [*map(convert, operands.params)], []
    for index, inputs in enumerate(zip(*map(steps_of, operands.inputs), strict=True)):
        is_valid = None if lengths is None else index < lengths
        results = take_step(advance, mix, is_valid, inputs, states, params)
        states = results.states
        history.append((results.output, *results.traces))

    stored = as_stored([_stack(steps, layout) for steps in zip(*history, strict=True)], dtypes)
    if not final_state:
        return stored
    stored = stored._replace(states=[_stack([state], layout)[0] for state in states])
    return stored if _torch.is_transformed() else stored.refill(_Join.apply(*stored.flat()))


def take_step(
    step: PythonStep,
    mix: Mix | None,
    is_valid: Tensor | None,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    params: Sequence[Tensor],
) -> Results[Tensor]:
    """One step, which gives 0 and keeps the state for the samples that are not valid."""
    inputs = mix(inputs, states, params) if mix else inputs
    params = params[:-1] if mix else params  # The last is the one that mixes.
    if is_valid is None:
        return step(inputs, states, params)
    is_transformed = _torch.is_transformed()  # A tensor may then hide that it is differentiated.

    def guarded(values: Sequence[Tensor]) -> list[Tensor]:
        # The padding may be NaN, and then even a gradient of zero comes back as NaN.
        return [
            torch.where(is_valid, v, v.detach()) if v.requires_grad or is_transformed else v
            for v in values
        ]

    output, traces, new_states, *_ = step(guarded(inputs), guarded(states), guarded(params))
    return Results(
        torch.where(is_valid, output, 0),
        [torch.where(is_valid, trace, 0) for trace in traces],
        [torch.where(is_valid, new, old) for new, old in zip(new_states, states, strict=True)],
    )


def as_read(series: Tensor, formats: Formats, dtypes: Dtypes) -> Tensor:
    """An input as the step gets it."""
    series = series.to(dtypes.arithmetic)
    return rounded(series, dtypes.traces, None) if formats.storage else series


def as_stored(series: Sequence[Tensor], dtypes: Dtypes) -> Results[Tensor]:
    """The output and the traces, in the dtypes that a call returns."""
    output, *traces = series
    return Results(_store(output, dtypes.spikes), [_store(t, dtypes.traces) for t in traces])


def _store(series: Tensor, dtype: torch.dtype) -> Tensor:
    return narrow(series if carries_gradient(dtype) else series.detach(), dtype)


def _stack(steps: Sequence[Tensor], layout: Layout) -> Tensor:
    order = layout.order
    if order == sorted(order):
        return torch.stack(list(steps))
    in_memory = [step.unsqueeze(0).permute(order) for step in steps]
    stacked = torch.cat(in_memory, order.index(0)).contiguous()
    return stacked.permute([order.index(axis) for axis in range(len(order))])


class _Join(torch.autograd.Function):
    """Gives the results one node, as a kernel's have, to explain a backward into a spent call."""

    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> tuple[Tensor, ...]:
        copies = tuple(result.clone() for result in results)
        save_tensors(ctx, torch.empty(0))
        ctx.mark_non_differentiable(*(copy for copy in copies if not carries_gradient(copy.dtype)))
        ctx.set_materialize_grads(False)
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved_tensors(ctx)
        return gradients
