"""Runs the user's own step function in a Python loop under torch autograd."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.formats import Dtypes, carries_gradient, narrow
from snncore.backends.layout import Layout
from snncore.program.graph import Formats, StepGraph
from snncore.program.trace import Step, split_outputs
from snncore.runtime.autograd import saved_tensors
from snncore.runtime.emulation import emulated_step, rounded
from snncore.runtime.spike import as_tensor, map_value
from snncore.runtime.values import Value


def scan_in_python(
    step: Step,
    x: Tensor,
    params: Mapping[str, Any],
    initial: Mapping[str, Value],
    record: Sequence[str],
    final_state: bool,
    formats: Formats = Formats(),  # noqa: B008 - It is a tuple.
) -> Sequence[Tensor]:
    """The output, the traces, and the final states if asked for, laid out as a kernel's are."""
    dtypes, layout, names = Dtypes.of(formats, x.dtype), Layout(x), list(initial)
    # Python's own arithmetic on numbers is float64, and would round differently from a kernel's.
    convert = functools.partial(as_tensor, dtype=dtypes.arithmetic, device=x.device)
    params = {name: map_value(value, convert) for name, value in params.items()}

    def per_neuron(value: Any) -> Tensor:
        tensor = convert(value)
        return tensor if tensor.shape == x.shape[1:] else tensor.expand(x.shape[1:])

    states = [per_neuron(value) for value in initial.values()]
    history = []
    inputs = x.to(dtypes.arithmetic)
    for current in (rounded(inputs, dtypes.traces, None) if formats.storage else inputs).unbind():
        outputs = split_outputs(step(current, *states, **params), names)
        states = [per_neuron(value) for value in outputs.states]
        kept = (outputs.output, *(outputs.recordable[name] for name in record))
        history.append([per_neuron(value) for value in kept])

    spikes, *traces = (_stack(steps, layout) for steps in zip(*history, strict=True))
    results = [_store(spikes, dtypes.spikes), *(_store(trace, dtypes.traces) for trace in traces)]
    if not final_state:
        return results
    joined: Sequence[Tensor] = _Join.apply(*results, *(_stack([s], layout)[0] for s in states))
    return joined


def scan_emulated(
    step: StepGraph, x: Tensor, operands: Sequence[Value], final_state: bool
) -> Sequence[Tensor]:
    """The same for a step whose arithmetic is rounded, which only its graph can show."""
    initial = dict(zip(step.states, operands, strict=False))
    params = dict(zip(step.params, operands[len(initial) :], strict=True))
    traces = step.series[1:]
    return scan_in_python(
        emulated_step(step), x, params, initial, traces, final_state, step.formats
    )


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
        ctx.save_for_backward(torch.empty(0))
        ctx.mark_non_differentiable(*(copy for copy in copies if not carries_gradient(copy.dtype)))
        ctx.set_materialize_grads(False)
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved_tensors(ctx)
        return gradients
