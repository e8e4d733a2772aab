"""The reference backend.

An eager call runs the user's own function instead (see `runtime/loop.py`). This runs a plan with
torch operations, for compiled and exported models, which hold only the program's text.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import (
    API_VERSION,
    BITS,
    CONVERSIONS,
    FOLD,
    INPUTS,
    NOISE,
    OPERATIONS,
    PACKED,
    STRIDES,
    Argument,
    Backend,
    Bits,
    Broadcast,
    Job,
    Kernel,
    Number,
    Series,
    all_axes,
    hookimpl,
)
from snncore.backends.formats import narrow, round_to
from snncore.backends.torch_tasks import from_bits, to_bits
from snncore.program.graph import Graph
from snncore.program.plan import CHUNK, Block
from snncore.program.variables import NEURON_INDEX, OUTPUT, TIME_INDEX

_WORD = 0xFFFFFFFF


def _bits_of(value: Tensor) -> Tensor:
    """For 0 or a normal, positive number. Before torch 2.13, `vmap` cannot view it as integers."""
    fraction, exponent = torch.frexp(value.float())
    bits: Tensor = ((exponent.long() + 125) << 23) + (fraction * (1 << 24)).long()
    return bits.where(value != 0, 0)


# An operation that is not listed here runs torch's function of the same name.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda value: value,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "single": lambda value: value.float().to(value.dtype),
    "detach": Tensor.detach,
    # A word is an int64 here, since torch has little arithmetic for uint32.
    "to_word": lambda value: value.long() & _WORD,
    "bits_of": _bits_of,
    "word_add": lambda a, b: (a + b) & _WORD,
    "word_mul": lambda a, b: (a * b) & _WORD,
    "word_and": torch.bitwise_and,
    "xor": torch.bitwise_xor,
    "shift_right": torch.bitwise_right_shift,
    "multiply_add": lambda a, b, c: torch.addcmul(c.double(), a.double(), b.double()).float(),
    **{op: functools.partial(round_to, dtype=dtype) for op, dtype in CONVERSIONS.items()},
}


def function_for(op: str) -> Callable[..., Tensor]:
    return _FUNCTIONS.get(op) or getattr(torch, op)


class ReferenceBackend(Backend):
    name = "reference"
    api_version = API_VERSION
    operations = OPERATIONS.union(CONVERSIONS, (BITS, FOLD, INPUTS, NOISE, PACKED, STRIDES))

    def build(self, job: Job) -> Kernel:
        return Kernel(functools.partial(_run, job))


@hookimpl
def snncore_backends() -> list[Backend]:
    return [ReferenceBackend()]


def _run(job: Job, *arguments: Any) -> None:
    plan = job.plan
    given = dict(zip(job.arguments, arguments, strict=True))
    bits = next((given.pop(write) for write in job.writes if isinstance(write, Bits)), None)
    views = {a.name: view(job, a, value) for a, value in given.items() if a not in job.results}
    if bits is not None and OUTPUT not in views:
        shape = (job.steps, job.neurons // job.row, job.row)
        views[OUTPUT] = torch.empty(shape, dtype=torch.bool, device=job.device)
    variables = {constant.name: views[constant.name] for constant in job.constants}
    if NEURON_INDEX in plan.inputs:
        neurons = torch.arange(job.neurons, device=job.device).view(-1, job.row)
        terms = [neurons // repeat % length * stride for repeat, length, stride in job.numbering]
        variables[NEURON_INDEX] = functools.reduce(torch.add, terms or [neurons])

    run = functools.partial(execute, job, variables=variables)

    def step(block: Block, t: int, writes: tuple[Series, ...]) -> None:
        variables.update({read.name: views[read.name][t].to(job.dtype) for read in job.reads})
        if TIME_INDEX in plan.inputs:
            variables[TIME_INDEX] = torch.full((), t, device=job.device)
        run(block)
        for write in writes:
            name = OUTPUT if isinstance(write, Bits) else write.name
            views[name][t].copy_(narrow(variables[name], views[name].dtype))

    run(plan.setup)
    chunks = [range(t, min(t + CHUNK, job.steps)) for t in range(0, job.steps, CHUNK)]
    if plan.backward:
        for index, chunk in reversed(list(enumerate(chunks))):
            run(plan.start)
            for saved in job.checkpoints if index else ():
                variables[saved.name] = views[saved.name][index - 1]
            history = []
            for t in chunk:
                history.append({name: variables[name] for name in plan.states})
                step(plan.replay, t, ())
            for t in reversed(chunk):
                variables.update(history.pop())
                step(plan.step, t, job.writes)
    else:
        run(plan.start)
        for index, chunk in enumerate(chunks):
            for saved in job.checkpoints if index else ():
                views[saved.name][index - 1].copy_(variables[saved.name])
            for t in chunk:
                step(plan.step, t, job.writes)
    run(plan.finish)
    if bits is not None:
        bits.copy_(to_bits(views[OUTPUT].transpose(0, 1).flatten() != 0))
    for result in job.results:
        values = variables[result.name].expand(job.neurons // job.row, job.row).flatten()
        if result.length == job.period:
            padded = torch.nn.functional.pad(values, (0, -job.neurons % result.length))
            values = padded.view(-1, result.length).sum(0)
        given[result].as_strided(values.shape, (1,)).copy_(values)


def execute(job: Job, block: Block, variables: dict[str, Tensor]) -> None:
    for target, op, args, value, _ in block:
        given = [variables[name] for name in args]
        variables[target] = compute(op, given, value, job.dtype, job.device)


def evaluate(
    graph: Graph,
    roots: Sequence[int],
    inputs: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    """Computes nodes of a lowered graph. Each value is freed after its last use."""
    order, values = graph.cone(roots), dict[int, Tensor]()
    last_use = {arg: at for at in order for arg in graph.nodes[at].args if arg not in roots}
    for at in order:
        op, args, label = graph.nodes[at]
        if op == "input":
            is_number = isinstance(inputs[label], float)
            values[at] = scalar(inputs[label], dtype, device) if is_number else inputs[label]
        else:
            values[at] = compute(
                op, [values[arg] for arg in args], float(label or 0), dtype, device
            )
        values = {key: value for key, value in values.items() if last_use.get(key) != at}
    return [values[root] for root in roots]


def compute(
    op: str, args: Sequence[Tensor], value: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One statement's result, where the arithmetic has that dtype."""
    if op == "const":
        return scalar(value, dtype, device)
    if op == "word":
        return torch.full((), int(value), device=device)
    return args[0].to(dtype) if op == "from_word" else function_for(op)(*args)


def scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number as a tensor, with no copy from the host to wait for."""
    if abs(value) > torch.finfo(dtype).max:  # A kernel gets infinity, which torch.full won't make.
        value *= math.inf
    return torch.full((), value, dtype=dtype, device=device)


def view(job: Job, argument: Argument, value: Any) -> Tensor:
    """The argument as `[rows, row]`, after a time axis if it has one."""
    if isinstance(argument, Number):
        return scalar(value, job.dtype, job.device)
    tensor: Tensor = from_bits(value) if isinstance(argument, Bits) else value
    rows = job.neurons // job.row
    if isinstance(argument, Series):
        steps = job.steps if argument in job.reads else len(tensor)
        strides = (argument.step_stride, argument.row_stride, argument.neuron_stride)
        return tensor.as_strided((steps, rows, job.row), strides)
    shape: list[int] = []
    apart: list[int] = []
    for repeat, length, stride in (*all_axes(argument), (job.neurons, 1, 0)):
        shape, apart = [length, repeat // math.prod(shape), *shape], [stride, 0, *apart]
    if isinstance(argument, Broadcast):
        series = tensor.as_strided((job.steps, *shape), (argument.step_stride, *apart))
        return series.reshape(job.steps, rows, job.row)
    return tensor.as_strided(shape, apart).reshape(rows, job.row).to(job.dtype)
