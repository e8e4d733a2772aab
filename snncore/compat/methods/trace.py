"""`Trace`: a module's step as its attributes stand, or why it cannot be traced."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from snncore.compat.methods.assumptions import Assumptions
from snncore.compat.methods.graphs import lift_literals
from snncore.frontend.late_reads import LateReads
from snncore.program import text
from snncore.program.fields import Operands
from snncore.program.graph import StepGraph
from snncore.program.program import Program
from snncore.runtime.call import Options, TracedStep
from snncore.runtime.call_cache import CallTemplate

_MAX_TEMPLATES = 64  # A model may start its states from another number each time.


@dataclasses.dataclass(eq=False)
class Trace:
    assumptions: Assumptions = dataclasses.field(default_factory=Assumptions)
    owner: Any = None  # A weak reference to the module.
    holds_for: Any = None  # The test of those assumptions.
    failure: str | None = None
    step: Any = None  # The `StepGraph`, with the module's numbers as literals.
    states: tuple[str, ...] = ()
    read_states: tuple[str, ...] = ()  # The other states are only written, and need no start.
    params: tuple[str, ...] = ()  # The paths of the tensors that the step reads.
    # Each state that passes no gradient to the input, with the attributes that it passes one to.
    detached: tuple[tuple[str, tuple[str, ...]], ...] = ()
    functions: set[type] = dataclasses.field(default_factory=set)  # The traced autograd.Functions.
    before_backward: LateReads | None = None
    validated_starts: set[Hashable] = dataclasses.field(default_factory=set)
    _programs: dict[Hashable, tuple[TracedStep, tuple[float, ...]]] = dataclasses.field(
        default_factory=dict
    )

    _templates: dict[Hashable, CallTemplate] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def state_set(self) -> frozenset[str]:
        return frozenset(self.states)

    def template(
        self,
        is_cuda: bool,
        starts: tuple[float | None, ...],
        record: tuple[str, ...],
    ) -> CallTemplate:
        """The call's template. `starts` has each state's starting number, or None for a tensor."""
        key = (is_cuda, starts, record)
        if (found := self._templates.get(key)) is None:
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            step, numbers = self.program("cuda" if is_cuda else "cpu", record)
            operands: Any = Operands((), None, starts, [*(None for _ in self.params), *numbers])
            found = self._templates[key] = CallTemplate(step, operands, Options(final_state=True))
            found.owner = self.owner
        return found

    def program(
        self, device_type: str, record: tuple[str, ...]
    ) -> tuple[TracedStep, tuple[float, ...]]:
        """The step to run, and the numbers that it takes after the tensors in `params`."""
        found = self._programs.get((device_type, record))
        if found is None:
            traces = tuple(self.step.next_states[self.states.index(name)] for name in record)
            recording = dataclasses.replace(self.step, traces=traces)
            graph, numbers = lift_literals(recording, device_type)
            program, reads = Program.load(text.dump(graph)), self.before_backward
            names = Operands(("x",), None, self.states, (*self.params, *map(str, numbers)))
            again = reads and functools.partial(_rederived, reads, recording, device_type, numbers)
            step = TracedStep(program.text, program, names, record, None, None, reads, again)
            found = self._programs[device_type, record] = step, numbers
        return found


def _rederived(
    reads: LateReads, step: StepGraph, device_type: str, numbers: Sequence[float]
) -> Program | None:
    if (found := reads.rederived(step)) is None:
        return None
    return Program.load(text.dump(lift_literals(found, device_type, numbers)[0]))
