"""A complete snncore backend. It runs a plan with NumPy, on all neurons at once."""

import functools
import math
from typing import Any

import numpy as np
import torch

from snncore.plugin import (
    CHUNK,
    INPUTS,
    OPERATIONS,
    Backend,
    Block,
    Broadcast,
    Job,
    Kernel,
    Number,
    Series,
    hookimpl,
)

SAME_NAME = "minimum maximum abs floor sqrt exp log log1p tanh sin cos where add".split()  # noqa: SIM905
FUNCTIONS: dict[str, Any] = {name: getattr(np, name) for name in SAME_NAME} | {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "round": np.rint,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "erf": lambda a: np.vectorize(math.erf, otypes=[a.dtype])(a),
    "single": lambda a: a.astype(np.float32).astype(a.dtype),
    "copy": lambda a: a,
}


class NumpyBackend(Backend):
    name = "numpy"
    api_version = 1  # A literal: the version of the contract that this was written for.
    priority = -1  # Below the reference, so it runs only when it is named.
    devices = ("cpu",)
    dtypes = (torch.float32, torch.float16, torch.float64)  # NumPy has no bfloat16.
    operations = OPERATIONS | {INPUTS}  # It also runs neurons with several inputs.

    def build(self, job: Job) -> Kernel:
        return Kernel(functools.partial(run, job))


@hookimpl
def snncore_backends() -> list[Backend]:
    return [NumpyBackend()]


@np.errstate(all="ignore")
def run(job: Job, *arguments: Any) -> None:
    plan, real = job.plan, np.float64 if job.dtype == torch.float64 else np.float32
    given = {spec.name: value for spec, value in zip(job.arguments, arguments, strict=True)}
    n = np.arange(job.neurons)
    variables: dict[str, Any] = {}

    def memory(name: str) -> Any:
        """Everything from the tensor's first element on, since the job says where to look."""
        tensor = given[name].detach()
        length = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        return tensor.as_strided((length,), (1,)).numpy()

    def at(series: Series | Broadcast, t: int) -> Any:
        if isinstance(series, Broadcast):
            return t * series.step_stride + n // series.repeat % series.length
        rows, columns = np.divmod(n, job.row)
        return t * series.step_stride + rows * series.row_stride + columns * series.neuron_stride

    def load(group: tuple[Series | Broadcast, ...], t: int) -> None:
        variables.update({s.name: memory(s.name)[at(s, t)].astype(real) for s in group})

    def store(group: tuple[Series, ...], t: int) -> None:
        for series in group:
            memory(series.name)[at(series, t)] = variables[series.name]

    def execute(block: Block) -> None:
        for line in block:
            values = [variables[name] for name in line.args]
            is_constant = line.op == "const"
            variables[line.target] = (
                real(line.value) if is_constant else FUNCTIONS[line.op](*values)
            )

    for constant in job.constants:
        if isinstance(constant, Number):
            variables[constant.name] = real(given[constant.name])
        else:
            places = n // constant.repeat % constant.length
            variables[constant.name] = memory(constant.name)[places].astype(real)
    execute(plan.setup)

    if plan.backward:
        for first in reversed(range(0, job.steps, CHUNK)):
            execute(plan.start)
            load(job.checkpoints if first else (), first // CHUNK - 1)
            history = []
            for t in range(first, min(first + CHUNK, job.steps)):
                history.append((t, {name: variables[name] for name in plan.states}))
                load(job.reads, t)
                execute(plan.replay)
            for t, states in reversed(history):
                variables.update(states)
                load(job.reads, t)
                execute(plan.step)
                store(job.writes, t)
    else:
        execute(plan.start)
        for t in range(job.steps):
            store(job.checkpoints if t and t % CHUNK == 0 else (), t // CHUNK - 1)
            load(job.reads, t)
            execute(plan.step)
            store(job.writes, t)

    execute(plan.finish)
    for result in job.results:
        memory(result.name)[n] = variables[result.name]
