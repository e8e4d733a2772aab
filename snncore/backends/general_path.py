"""Runs a recurrent job on any backend, with a matmul and one ordinary job for each step."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from snncore.backends import reference
from snncore.backends.contract import Job, Kernel, Number, RecurrentJob, Series, Spread
from snncore.program.plan import Plan, Statement, carried_variables, needed_statements
from snncore.program.variables import TIME_INDEX

_TIME = "time"
# Compiled kernels are kept with their plan, so jobs that differ only in size must share a plan.
_step_plans: weakref.WeakKeyDictionary[Plan, Plan] = weakref.WeakKeyDictionary()


def step_job(job: RecurrentJob) -> Job:
    """One step as a forward job, whose states are all that the pass carries from step to step."""
    plan = _step_plan(job)
    dtype, width = _received_dtype(job), len(job.received) * job.row

    def each_neuron(suffix: str) -> Iterable[Spread]:
        return (Spread(name + suffix, job.dtype, True, 1, job.neurons) for name in plan.states)

    def one_step(series: Any) -> Any:
        is_aligned = series.aligned and series.step_stride * series.dtype.itemsize % 16 == 0
        return series._replace(aligned=is_aligned, step_stride=0)

    received = [
        Series(name, dtype, index * job.row * dtype.itemsize % 16 == 0, 0, width, 1)
        for index, name in enumerate(job.received)
    ]
    return Job(
        plan,
        job.device,
        job.dtype,
        steps=1,
        neurons=job.neurons,
        row=job.row,
        constants=(*job.constants, *[Number(_TIME)] * (_TIME in plan.inputs), *each_neuron("_in")),
        reads=(*map(one_step, job.reads), *received),
        checkpoints=(),
        writes=tuple(map(one_step, job.writes)),
        results=tuple(each_neuron("_out")),
    )


def _received_dtype(job: RecurrentJob) -> torch.dtype:
    """Returns a dtype for the product that the backend accepts. Autocast's may not be one."""
    is_filtered = job.taps and job.plan.backward
    is_direct = job.matrix.dtype == job.sent[0].dtype and not is_filtered
    return job.matrix.dtype if is_direct else job.dtype


def _step_plan(job: RecurrentJob) -> Plan:
    plan = job.plan
    if plan not in _step_plans:
        carried = carried_variables(plan)
        read = {name for line in plan.step for name in line.args}
        setup = needed_statements(plan.setup, read.difference(carried))
        start = tuple(Statement(name, "copy", (f"{name}_in",)) for name in carried)
        finish = tuple(Statement(f"{name}_out", "copy", (name,)) for name in carried)
        inputs = plan.inputs.union(job.received, (f"{name}_in" for name in carried))
        step = plan.step
        if TIME_INDEX in inputs:  # The job's own time is always 0, so each launch is told it.
            inputs = inputs - {TIME_INDEX} | {_TIME}
            step = tuple(s._replace(args=(_TIME,)) if s.args == (TIME_INDEX,) else s for s in step)
        _step_plans[plan] = Plan(False, inputs, carried, setup, start, (), step, finish)
    return _step_plans[plan]


class _Ring:
    """Filters a series, one step at a time. The values stay in place, and the taps turn."""

    def __init__(self, taps: Tensor, rows: int) -> None:
        self._taps, self._position = taps.flip(0).repeat(2, 1, 1), -1
        self._values = taps.new_zeros((len(taps), rows, taps.shape[2]))

    def __call__(self, value: Tensor) -> Tensor:
        count = len(self._values)
        self._position = (self._position + 1) % count
        self._values[self._position] = value
        return (self._values * self._taps.narrow(0, count - 1 - self._position, count)).sum(0)


class GeneralPath:
    """A `Kernel.run`. torch computes what comes before the first step and after the last."""

    def __init__(self, job: RecurrentJob, build: Callable[[Job], Kernel]) -> None:
        one_step = step_job(job)
        self._job, self._carried = job, one_step.plan.states
        self._step = build(one_step).run
        plan, results = job.plan, [result.name for result in job.results]
        self._start = needed_statements(plan.setup + plan.start, (*self._carried, *job.received))
        finish = needed_statements(plan.finish, results)
        read = {name for line in finish for name in line.args}
        self._finish = needed_statements(plan.setup, read.difference(self._carried)) + finish

    def __call__(self, *arguments: Any) -> None:
        job = self._job
        given: dict[Any, Any] = dict(zip(job.arguments, arguments, strict=True))
        constants, matrix = [given[constant] for constant in job.constants], given[job.matrix]
        variables = {c.name: reference.view(job, c, given[c]) for c in job.constants}
        reference.execute(job, self._start, variables)

        def new(width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((job.neurons // job.row, width), dtype=dtype, device=job.device)

        product = new(len(job.received) * job.row, matrix.dtype)
        readable = product.to(_received_dtype(job))
        received = readable.split(job.row, 1)
        for name, part in zip(job.received, received, strict=True):
            part.copy_(variables[name])
        carried = [new(job.row, job.dtype).copy_(variables[name]) for name in self._carried]
        spare = [*map(torch.empty_like, carried)]
        reads, writes = (
            [given[series].expand(job.steps, -1, -1).split(1) for series in group]
            for group in (job.reads, job.writes)
        )
        sent = [given[series].unbind() for series in job.sent]
        first, *others = matrix.t().split(job.row)
        ring = _Ring(given[job.taps], len(product)) if job.taps else None

        order = range(job.steps)[:: -1 if job.plan.backward else 1]
        for t in order:
            self._step(
                *constants,
                *[float(t)] * (TIME_INDEX in job.plan.inputs),
                *carried,
                *(steps[t] for steps in reads),
                *received,
                *(steps[t] for steps in writes),
                *spare,
            )
            carried, spare = spare, carried
            if t != order[-1]:
                value = ring(sent[0][t]) if ring and not job.plan.backward else sent[0][t]
                torch.mm(value.to(matrix.dtype), first, out=product)
                for steps, part in zip(sent[1:], others, strict=True):
                    product.addmm_(steps[t].to(matrix.dtype), part)
                if ring and job.plan.backward:
                    readable.copy_(ring(product))
                elif readable is not product:
                    readable.copy_(product)

        variables.update(zip(self._carried, carried, strict=True))
        reference.execute(job, self._finish, variables)
        for result in job.results:
            given[result].copy_(variables[result.name])
