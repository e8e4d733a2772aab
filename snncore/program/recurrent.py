"""The plans of a step whose output comes back, through a weight, to some of its inputs.

The product with the weight mixes neurons, so it is in no plan. A plan reads the product's result
as a variable, and the kernel's skeleton sets that between steps.
"""

import dataclasses
import functools
from collections.abc import Hashable

from snncore.program.graph import Graph, StepGraph
from snncore.program.lower import Target
from snncore.program.plan import Plan, Statement, plan_backward, plan_forward
from snncore.program.program import Program
from snncore.program.variables import gradient_of, input_names, numbered


class RecurrentProgram:
    """Forward keeps each summed input, and each state that backward reads, for every step.

    Backward then needs no product to find them again, and so sees exactly forward's spikes.
    """

    def __init__(self, program: Program, into: tuple[int, ...]) -> None:
        """`into` has the places of the inputs that get a recurrent current."""
        step = program.step
        self.program, self.into = program, into
        # The last output is one more state, so that it stays after a sample's length.
        self.step = dataclasses.replace(step, next_states=(*step.next_states, step.output))
        self.currents = input_names(step.input_count + len(into))[step.input_count :]
        self.first_currents = numbered("q", len(into))
        # The gradient that comes back through the weight arrives as that of one more trace.
        self._backward_step = dataclasses.replace(self.step, traces=(*step.traces, step.output))
        self.returning = gradient_of(self._backward_step.trace_names[-1])
        self.current_gradients = tuple(gradient_of(step.inputs[place]) for place in into)
        self._plans: dict[Hashable, Plan] = {}

    @staticmethod
    def of(program: Program, into: tuple[int, ...]) -> "RecurrentProgram":
        if (RecurrentProgram, into) not in program.call_cache:
            program.call_cache[RecurrentProgram, into] = RecurrentProgram(program, into)
        found: RecurrentProgram = program.call_cache[RecurrentProgram, into]
        return found

    @functools.cached_property
    def kept_states(self) -> tuple[str, ...]:
        """The states that some gradient depends on."""
        step = self.step
        incoming = tuple(map(gradient_of, (*step.series, *step.final_states)))
        wanted = tuple(map(gradient_of, step.operands.flat()))
        read = self.backward_plan(Target("cpu", double=True), incoming, wanted).inputs
        return tuple(state for state in step.states if state in read)

    def trace_names(self, training: bool) -> tuple[str, ...]:
        """The user's traces. In training, the summed inputs and the kept states follow."""
        kept = len(self.into) + len(self.kept_states) if training else 0
        return numbered("r", len(self.step.traces) + kept)

    def forward_plan(self, target: Target, final_state: bool, training: bool) -> Plan:
        key = (target, final_state, training)
        if key not in self._plans:
            plan = plan_forward(self._forward_step(training), target, final_state=final_state)
            pairs = zip(self.currents, self.first_currents, strict=True)
            start = tuple(Statement(current, "copy", (first,)) for current, first in pairs)
            inputs = plan.inputs.difference(self.currents).union(self.first_currents)
            self._plans[key] = dataclasses.replace(plan, start=plan.start + start, inputs=inputs)
        return self._plans[key]

    def backward_plan(
        self, target: Target, incoming: tuple[str, ...], wanted: tuple[str, ...]
    ) -> Plan:
        key = (target, incoming, wanted)
        if key not in self._plans:
            plan = plan_backward(
                self._backward_step,
                target,
                incoming=(*incoming, self.returning),
                wanted=(*wanted, *self.current_gradients),
                replays=False,
            )
            start, inputs = (Statement(self.returning, "const"),), plan.inputs - {self.returning}
            self._plans[key] = dataclasses.replace(plan, start=start, inputs=inputs)
        return self._plans[key]

    def _forward_step(self, training: bool) -> StepGraph:
        step, graph = self.step, Graph()
        summed = {
            step.inputs[place]: graph.apply("add", *map(graph.input, (step.inputs[place], current)))
            for place, current in zip(self.into, self.currents, strict=True)
        }
        step = step.rebuilt_in(graph, summed)
        kept = (*summed.values(), *map(graph.input, self.kept_states)) if training else ()
        input_count = step.input_count + len(self.into)
        return dataclasses.replace(step, traces=(*step.traces, *kept), input_count=input_count)
