"""Traces a module's step. The attributes that it assigns are its states."""

import dataclasses
import gc
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import enable_grad

from snncore.autograd import Route
from snncore.compat.methods.assumptions import Assumptions
from snncore.compat.methods.stand_in import Reading, StandIn
from snncore.program import text
from snncore.program.graph import Graph, Node, StepGraph
from snncore.program.lower import multiplier_for
from snncore.program.program import Program
from snncore.program.symbol import UntraceableError

if TYPE_CHECKING:
    from snncore.compat.methods.module import TracedModule


@dataclasses.dataclass(eq=False)
class Trace:
    """A module's step as its attributes stand, or why it cannot be traced."""

    assumptions: Assumptions = dataclasses.field(default_factory=Assumptions)
    holds_for: Any = None  # The test of those assumptions.
    failure: str | None = None
    states: tuple[str, ...] = ()
    read_states: tuple[str, ...] = ()  # The others are only written, so their start is free.
    params: tuple[str, ...] = ()  # The paths of the tensors that it reads.
    has_first_step: bool = False  # It read attributes only until its states were tensors.
    routes: dict[Hashable, Route] = dataclasses.field(default_factory=dict)
    _step: Any = None
    _programs: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def program(self, device_type: str, record: Sequence[str]) -> tuple[Program, tuple[float, ...]]:
        """The program, and the numbers that it takes after the tensors in `params`."""
        key = (device_type, *record)
        if key not in self._programs:
            traces = tuple(self._step.next_states[self.states.index(name)] for name in record)
            step, numbers = _lifted(dataclasses.replace(self._step, traces=traces), device_type)
            self._programs[key] = Program.load(text.dump(step)), numbers
        found: tuple[Program, tuple[float, ...]] = self._programs[key]
        return found


@enable_grad()
def fill(trace: Trace, module: "TracedModule") -> None:
    """It starts from the usual states, and goes again while the step assigns others."""
    states: tuple[str, ...] = ()
    trace.states = module._usual_states
    while trace.states != states:
        states = trace.states
        recorder = _read(trace, module)
        if recorder() is not None and (gc.collect(), recorder())[1] is not None:
            raise UntraceableError("it keeps a value outside the module, such as in a list.")
    read = trace._step.graph.inputs_of(trace._step.roots)
    pairs = zip(states, trace._step.states, strict=True)
    trace.read_states = tuple(name for name, symbol in pairs if symbol in read)


def _read(trace: Trace, module: "TracedModule") -> weakref.ref[Graph]:
    before, trace.assumptions = trace.assumptions, Assumptions()
    reading = Reading(trace.states, trace.assumptions, module._substitute)
    try:
        output = type(module)._step(StandIn(module, reading), reading.x)  # type: ignore[arg-type]
    finally:
        trace.params, trace.states = tuple(reading.tensors), tuple(reading.assigned)
        trace.has_first_step |= trace.assumptions.include(before, unless=trace.states)
    for name, symbol in {"its input": reading.x, **reading.tensors}.items():
        if reading.graph.nodes[symbol.node].op != "input":
            raise UntraceableError(f"it changes {name} in place.")
    output, *next_states = map(reading.x.real, (output, *reading.assigned.values()))
    graph = Graph(reading.graph.nodes)
    trace._step = StepGraph(graph, len(trace.params), output, tuple(next_states), ())
    return weakref.ref(reading.graph)


def _lifted(step: StepGraph, device_type: str) -> tuple[StepGraph, tuple[float, ...]]:
    """Makes parameters of its literals, so that a new time constant compiles no new kernel.

    0 and 1 stay, since they show that an output is binary.
    """
    source, graph = step.graph, Graph()
    numbers: dict[float, int] = {}
    moved: dict[int, int] = {}

    def number(value: float) -> int:
        if value in (0, 1):
            return graph.constant(value)
        return graph.input(f"p{step.param_count + numbers.setdefault(value, len(numbers))}")

    def place(node: int) -> int:
        return moved[node] if (value := source.constant_value(node)) is None else number(value)

    for position in source.cone(step.roots):
        op, args, label = source.nodes[position]
        divisor = source.constant_value(args[1]) if op == "div" else None
        if (multiplier := multiplier_for(divisor, device_type)) is not None:
            moved[position] = graph.apply("mul", place(args[0]), number(multiplier))
        elif op != "const":
            moved[position] = graph.intern(Node(op, tuple(map(place, args)), label))
    output, states, traces = (
        tuple(map(place, nodes)) for nodes in ([step.output], step.next_states, step.traces)
    )
    count = step.param_count + len(numbers)
    return StepGraph(graph, count, output[0], states, traces), tuple(numbers)
