"""Analyses and rewrites the graph of a module's step."""

from collections.abc import Callable, Sequence

from snncore.program.autodiff import backpropagate
from snncore.program.graph import DRAWS, Graph, Node, StepGraph, round_to_float32
from snncore.program.lower import multiplier_for


def value_sources(step: StepGraph) -> list[set[str]]:
    """Finds the inputs that each state comes from, over any number of steps."""
    return _over_time(step, lambda node: step.graph.inputs_of([node]))


def gradient_sources(step: StepGraph) -> list[set[str]]:
    """Finds the inputs that each state's gradient reaches, over any number of steps."""

    def reached(node: int) -> set[str]:
        graph = Graph(step.graph.nodes)
        nodes = (graph.nodes[n] for n in backpropagate(graph, [(node, graph.constant(1))]))
        return {found.label for found in nodes if found.op == "input"}

    return _over_time(step, reached)


def _over_time(step: StepGraph, in_one_step: Callable[[int], set[str]]) -> list[set[str]]:
    sources = dict(zip(step.states, map(in_one_step, step.next_states), strict=True))
    for _ in step.states:
        for found in sources.values():
            found.update(*[sources[name] for name in found if name in sources])
    return list(sources.values())


def lift_literals(
    step: StepGraph, device_type: str, only: Sequence[float] | None = None
) -> tuple[StepGraph, tuple[float, ...]]:
    """Turns the step's literals into parameters, so a new time constant compiles no new kernel.

    0 and 1 stay, since they show that an output is binary. `only` fixes the parameters in advance.
    """
    source, graph = step.graph, Graph()
    numbers = {value: place for place, value in enumerate(only or ())}
    moved: dict[int, int] = {}

    def number(value: float) -> int:
        if value in (0, 1) or (only is not None and value not in numbers):
            return graph.constant(value)
        return graph.input(f"p{step.param_count + numbers.setdefault(value, len(numbers))}")

    def place(node: int) -> int:
        return moved[node] if (value := source.constant_value(node)) is None else number(value)

    for position in source.cone(step.roots):
        op, args, label = source.nodes[position]
        divisor = source.constant_value(args[1]) if op == "div" else None
        double, single = (multiplier_for(divisor, device_type, each) for each in (True, False))
        if divisor is not None and double is not None and single is not None:
            if round_to_float32(double) == round_to_float32(single):
                moved[position] = graph.apply("mul", place(args[0]), number(double))
            else:  # No one number serves both dtypes.
                moved[position] = graph.apply("div", place(args[0]), graph.constant(divisor))
        elif op in DRAWS:  # Its last argument is a serial number, which no parameter can be.
            serial = graph.intern(source.nodes[args[-1]])
            moved[position] = graph.intern(Node(op, (*map(place, args[:-1]), serial)))
        elif op != "const":
            moved[position] = graph.intern(Node(op, tuple(map(place, args)), label))
    output, states, traces = (
        tuple(map(place, nodes)) for nodes in ([step.output], step.next_states, step.traces)
    )
    count = step.param_count + len(numbers)
    return StepGraph(graph, count, output[0], states, traces), tuple(numbers)
