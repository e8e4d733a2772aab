"""The conformance suite, which `snncore check BACKEND` runs.

Each case compares the backend with the step function under torch autograd. To run them in a test
framework, parametrise a test over `cases()` and call `case.run(backend, device)`. The examples
assume `import snncore.testing`.
"""

from snncore.testing import (
    compiled,
    delays,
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
from snncore.testing import noise as random_steps
from snncore.testing.case import Case, Declined
from snncore.tools.jobs import training_jobs

__all__ = ["Case", "Declined", "cases", "training_jobs"]


def cases(
    *, precision: bool = False, tasks: bool = False, inputs: bool = False, noise: bool = False
) -> list[Case]:
    """List the cases that every backend must pass, and those of the capabilities that you name.

    Args:
        precision: Adds those for a backend that lists `CONVERSIONS`.
        tasks: Adds those for one that lists a task, `BITS` or `FOLD`.
        inputs: Adds those for one that lists `INPUTS`.
        noise: Adds those for one that lists `NOISE`.

    Example:
        >>> len(snncore.testing.cases(inputs=True)) > len(snncore.testing.cases())
        True
    """
    optional = [*[formats] * precision, *[networks] * tasks, *[several_inputs] * inputs]
    areas = [neurons, surrogates, operations, layouts, lengths, recurrence, delays, compiled]
    found = [case for area in (*areas, *optional, *[random_steps] * noise) for case in area.cases()]
    found += [*delays.cases_with_tasks()] * tasks
    return found + [*recurrence.cases_with_inputs(), *delays.cases_with_inputs()] * inputs
