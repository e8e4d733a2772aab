"""Gives a call its seed, and finds its random numbers where it runs as a Python loop."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.backends.reference import evaluate
from snncore.program.fields import Operands
from snncore.program.graph import StepGraph
from snncore.program.lower import Target, lower
from snncore.program.noise import with_draws_as_inputs
from snncore.program.program import Program
from snncore.program.variables import NEURON_INDEX, SEEDS, TIME_INDEX
from snncore.runtime.call import Call, TracedStep, Values
from snncore.runtime.emulation import DRAWING_LIKE
from snncore.runtime.onnx import is_exporting_onnx

MAX_NEURONS = 1 << 32  # Their indices are 32-bit words.


@_torch.constant_under_compile
def seeded_text(text: str) -> str | None:
    """The text of the program with a seed, or None if it needs none."""
    program = Program.load(text)
    return program.with_seed().text if program.step.needs_seed else None


def seeded(call: Call) -> Call:
    """The call, with a new seed from torch's generator after the neuron's own parameters.

    That is a draw like any other, so checkpoints, CUDA graphs and compilers treat it as one.
    """
    step, (inputs, lengths, states, params), options = call
    _check_size(x := inputs[0], int(options.batch_first))
    seed = torch.rand(len(SEEDS), dtype=torch.float32, device=x.device).unbind()
    own, names = len(params) - bool(options.into) - options.has_taps, step.names
    named = (*names.params[:own], *["seed"] * len(SEEDS), *names.params[own:])
    step = TracedStep(
        seeded_text(step.text) or step.text,
        None if step.program is None else step.program.with_seed(),
        Operands(names.inputs, None, names.states, named),
        step.record,
        before_backward=step.before_backward,
        rederive=None if step.rederive is None else functools.partial(_with_seed, step.rederive),
    )
    params = [*params[:own], *seed, *params[own:]]
    return Call(step, Operands(inputs, lengths, states, params), options)


def _with_seed(rederive: Callable[[], Program | None]) -> Program | None:
    program = rederive()
    return program and program.with_seed()


@_torch.outside_jit_trace
def _check_size(x: Tensor, time_axis: int) -> None:
    neurons = math.prod([size for axis, size in enumerate(x.shape) if axis != time_axis])
    if isinstance(neurons, int) and neurons > MAX_NEURONS:
        raise ValueError(
            f"a step that draws random numbers may have {MAX_NEURONS} neurons, but x has the shape "
            f"{list(x.shape)}, with {neurons}. Split the batch."
        )


def with_noise_inputs(step: StepGraph, operands: Values) -> tuple[StepGraph, Values]:
    """A step that draws nothing, with the numbers that a kernel would draw as more inputs."""
    if not step.draws:
        return step, operands
    x, ops = operands.inputs[0], [step.graph.nodes[draw].op for draw in step.draws]
    real = arithmetic_dtype(x.dtype)
    if is_exporting_onnx():  # An ONNX runtime has a generator of its own.
        noise = [DRAWING_LIKE[op](x, dtype=real) for op in ops]
    else:
        graph, moved = lower(step.graph, Target(x.device.type, real == torch.float64))
        given = (*operands.inputs, *operands.params)
        named = dict(zip((*step.inputs, *step.params), given, strict=False))
        named[TIME_INDEX] = torch.arange(len(x), device=x.device).view(-1, *[1] * (x.dim() - 1))
        named[NEURON_INDEX] = torch.arange(x[0].numel(), device=x.device).view(x.shape[1:])
        noise = evaluate(graph, [moved[draw] for draw in step.draws], named, real, x.device)
    return with_draws_as_inputs(step), operands._replace(inputs=[*operands.inputs, *noise])
