"""The conformance suite, which `snncore check BACKEND` runs.

Each case compares the backend with the step function under torch autograd. To run them in a test
framework, parametrise a test over `cases()` and call `case.run(backend, device)`.
"""

from snncore.testing import (
    compiled,
    formats,
    layouts,
    lengths,
    networks,
    neurons,
    operations,
    recurrence,
    surrogates,
)
from snncore.testing import inputs as several_inputs
from snncore.testing.case import Case, Declined
from snncore.tools.jobs import training_jobs

__all__ = ["Case", "Declined", "cases", "training_jobs"]


def cases(*, precision: bool = False, tasks: bool = False, inputs: bool = False) -> list[Case]:
    """The cases for every backend. `precision` adds those for one that lists `CONVERSIONS`,
    `tasks` those for one that lists a task, `BITS` or `FOLD`, and `inputs` those for `INPUTS`."""
    optional = [*[formats] * precision, *[networks] * tasks, *[several_inputs] * inputs]
    areas = [neurons, surrogates, operations, layouts, lengths, recurrence, compiled, *optional]
    found = [case for area in areas for case in area.cases()]
    return found + list(recurrence.cases_with_inputs()) * inputs
