"""Describes each pass of a recurrent call as a job, with the values that its kernel takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import (
    DTYPES,
    Matrix,
    Number,
    RecurrentJob,
    Series,
    Spread,
    arithmetic_dtype,
)
from snncore.backends.layout import is_aligned, is_in_memory
from snncore.program.fields import Results
from snncore.program.lower import Target
from snncore.program.plan import Plan
from snncore.program.recurrent import RecurrentProgram
from snncore.program.variables import FIRST_INPUT, OUTPUT, STEP_COUNT, gradient_of
from snncore.runtime.call import Values
from snncore.runtime.values import Value


class Pass(NamedTuple):
    job: RecurrentJob
    arguments: list[Value]


class Gradients(NamedTuple):
    """What a backward kernel writes. Nothing is summed over neurons yet."""

    inputs: list[Tensor]  # For each input that is wanted or gets a current, `[T, batch, size]`.
    others: Tensor  # For the wanted states and parameters, `[count, batch, size]`.


def _new_series(like: Tensor, dtype: torch.dtype, batch_first: bool) -> Tensor:
    steps, batch, size = like.shape
    strides = (size, steps * size, 1) if batch_first else (batch * size, size, 1)
    return like.new_empty_strided(like.shape, strides, dtype=dtype)


def empty_results(
    program: RecurrentProgram, x: Tensor, batch_first: bool, final_state: bool, training: bool
) -> Results[Tensor]:
    """What backward needs is among the traces. It works on symbolic sizes."""
    real = arithmetic_dtype(x.dtype)
    return Results(
        _new_series(x, x.dtype, batch_first),
        [_new_series(x, real, batch_first) for _ in program.trace_names(training)],
        [x.new_empty(x.shape[1:], dtype=real) for _ in program.step.states if final_state],
    )


def differentiated_inputs(program: RecurrentProgram, wanted: Collection[str]) -> list[str]:
    inputs = enumerate(program.step.inputs)
    return [name for place, name in inputs if name in wanted or place in program.into]


def empty_gradients(
    program: RecurrentProgram,
    output: Tensor,
    weight: Tensor,
    batch_first: bool,
    wanted: Collection[str],
) -> Gradients:
    real = arithmetic_dtype(output.dtype)
    # A 16-bit gradient must not be rounded before a wider product.
    first = output.dtype if weight.dtype == output.dtype or 0 not in program.into else real
    inputs = [
        _new_series(output, first if name == FIRST_INPUT else real, batch_first)
        for name in differentiated_inputs(program, wanted)
    ]
    count = sum(name not in program.step.inputs for name in wanted)
    return Gradients(inputs, output.new_empty((count, *output.shape[1:]), dtype=real))


def forward_pass(
    program: RecurrentProgram,
    operands: Values,
    weight: Tensor,
    results: Results[Tensor],
    device: torch.device,
) -> Pass:
    """`results` is from `empty_results`. The weight has the product's dtype."""
    step, output, feedback = program.step, results.output, operands.states[-1]
    training = len(results.traces) > len(step.traces)
    plan = program.forward_plan(_target(device, output), bool(results.states), training)
    given: dict[str, Any] = dict(zip(step.operands.flat(), operands.flat(), strict=True))
    given |= dict.fromkeys(program.first_currents, 0.0)
    if isinstance(feedback, Tensor):
        # It may have any real values, so it stays out of a kernel that relies on spikes.
        sent = feedback.to(weight.dtype).expand(output.shape[1:])
        product = torch.mm(sent, weight.t(), out=sent.new_empty((len(sent), len(weight))))
        given |= zip(
            program.first_currents, product.tensor_split(len(program.into), 1), strict=True
        )
    traces = zip(program.trace_names(training), results.traces, strict=True)
    builder = _Builder(plan, device, output)
    builder.add_inputs(given, step.inputs)
    builder.add_outputs({OUTPUT: output, **dict(traces)}, step.final_states, results.states)
    return builder.finish(weight, [OUTPUT], program.currents, program.program.is_binary)


def backward_pass(
    program: RecurrentProgram,
    operands: Values,
    kept: Sequence[Tensor],
    weight: Tensor,
    output: Tensor,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[str],
    gradients: Gradients,
    device: torch.device,
) -> Pass:
    """`operands` has each summed input in its input's place, and `kept` has the kept states."""
    step = program.step
    results = map(gradient_of, (*step.series, *step.final_states))
    arriving = {name: g for name, g in zip(results, incoming, strict=False) if g is not None}
    target = _target(device, output)
    plan = program.backward_plan(target, tuple(arriving), tuple(map(gradient_of, wanted)))
    given: dict[str, Any] = dict(zip(step.operands.flat(), operands.flat(), strict=True))
    given |= zip(program.kept_states, kept, strict=True)
    inputs = map(gradient_of, differentiated_inputs(program, wanted))
    others = [gradient_of(name) for name in wanted if name not in step.inputs]
    builder = _Builder(plan, device, output)
    timed = (*step.inputs, *step.states, *map(gradient_of, step.series))
    builder.add_inputs(given | arriving, timed)
    written = dict(zip(inputs, gradients.inputs, strict=True))
    builder.add_outputs(written, others, gradients.others.unbind())
    return builder.finish(weight.t(), program.current_gradients, [program.returning], False)


def _target(device: torch.device, output: Tensor) -> Target:
    return Target(device.type, double=output.dtype == torch.float64)


class _Builder:
    """Collects a job's arguments, and copies any tensor that a kernel could not address."""

    def __init__(self, plan: Plan, device: torch.device, output: Tensor) -> None:
        self._plan, self._device, self._shape = plan, device, output.shape
        self._real = arithmetic_dtype(output.dtype)
        self._readable = (output.dtype, self._real, torch.bool)
        self._neurons = output.shape[1] * output.shape[2]
        self._groups: list[dict[Any, Value]] = []

    def add_inputs(self, given: Mapping[str, Any], timed: Collection[str]) -> None:
        given = {**given, STEP_COUNT: float(self._shape[0])}
        read = [name for name in given if name in self._plan.inputs]
        self._groups += [
            dict(self._constant(name, given[name]) for name in read if name not in timed),
            dict(self._series(name, given[name]) for name in read if name in timed),
            {},
        ]

    def add_outputs(
        self, series: Mapping[str, Tensor], names: Sequence[str], results: Sequence[Tensor]
    ) -> None:
        self._groups += [
            dict(self._series(name, tensor) for name, tensor in series.items()),
            {
                Spread(name, self._real, is_aligned(tensor), 1, self._neurons): tensor
                for name, tensor in zip(names, results, strict=False)
            },
        ]

    def finish(
        self, weight: Tensor, sent: Sequence[str], received: Sequence[str], is_binary: bool
    ) -> Pass:
        weight = weight if is_in_memory(weight) else weight.clone()
        writes = {series.name: series for series in self._groups[3]}
        groups: Any = map(tuple, self._groups)
        sizes: Any = (self._real, self._shape[0], self._neurons, self._shape[2])
        job = RecurrentJob(
            self._plan,
            self._device,
            *sizes,
            *groups,
            matrix=Matrix("weight", weight.dtype, is_aligned(weight), *weight.stride()),
            sent=tuple(writes[name] for name in sent),
            received=tuple(received),
            is_binary=is_binary,
            allows_tf32=weight.is_cuda and _torch.precisions()[0] == "tf32",
        )
        return Pass(job, [*(value for group in self._groups for value in group.values()), weight])

    def _constant(self, name: str, value: Value) -> tuple[Number | Spread, Value]:
        if not isinstance(value, Tensor):
            return Number(name), value
        if not (value.is_contiguous() and value.dtype in DTYPES and is_in_memory(value)):
            value = value.new_empty(value.shape, dtype=self._real).copy_(value)
        is_per_sample = value.numel() > 1 and value.shape[-1] == 1
        repeat = self._shape[2] if is_per_sample else 1
        return Spread(name, value.dtype, is_aligned(value), repeat, value.numel()), value

    def _series(self, name: str, tensor: Tensor) -> tuple[Series, Tensor]:
        is_readable = tensor.dtype in self._readable
        is_strided = tensor.shape[2] > 1 and tensor.stride(2) > 1
        if is_strided or not (is_readable and is_in_memory(tensor)):
            dtype = tensor.dtype if is_readable else self._real
            tensor = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
        step, row, neuron = tensor.expand(self._shape).stride()
        neuron = neuron if self._shape[2] > 1 else 1
        return Series(name, tensor.dtype, is_aligned(tensor), step, row, neuron), tensor
