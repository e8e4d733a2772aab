"""Decides what a kernel computes once, at each step and at the end, and what it can leave out.

Every variable holds one value for each neuron. The names are all generated:

    x, y, r0      the input, output and traces at this step     t7   a temporary
    i0, s0, f0    a state's initial, current and final value    a0   a sum over time
    p0            a parameter                                   d*   the gradient of *
    k             the input, to be kept for backward
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from snncore.program.autodiff import backpropagate
from snncore.program.graph import KERNEL_OPS, ROUNDING_OPS, Graph, StepGraph
from snncore.program.lower import Target, lower

# Steps between checkpoints. A float32 state then costs a quarter of a byte per step, and a chunk
# still fits in registers.
CHUNK = 16
# The last bit of an argument can change their result by much more.
_JUMPING = ("floor", "round", *ROUNDING_OPS)


class Statement(NamedTuple):
    """`target = op(*args)`. The op "copy" renames its argument, and "const" loads `value`."""

    target: str
    op: str
    args: tuple[str, ...] = ()
    value: float = 0.0
    exact: bool = True  # False where no spike or branch depends on it, so fast maths will do.

    @property
    def is_boolean(self) -> bool:
        """Whether its target is a truth value."""
        return KERNEL_OPS.get(self.op, "r").endswith("b")


Block = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """The straight-line code of one pass.

    Forward runs `setup`, `start`, then `step` for each time step, then `finish`.

    Backward runs `setup`, then takes the chunks from last to first. In each it gets the `states`
    (from `start` in the first chunk, else from a checkpoint), runs `replay` forward in time to
    find them before each step, and runs `step` backward in time. It ends with `finish`.
    """

    backward: bool
    inputs: frozenset[str]  # The variables that it reads and does not compute.
    states: tuple[str, ...]
    setup: Block
    start: Block
    replay: Block
    step: Block
    finish: Block

    @property
    def statements(self) -> Block:
        """Those of all five blocks."""
        return self.setup + self.start + self.replay + self.step + self.finish


_Assignments = dict[str, int]


def plan_forward(
    step: StepGraph, target: Target, *, final_state: bool, keeping: bool = False
) -> Plan:
    graph = Graph(step.graph.nodes)
    series = dict(zip(step.series, (step.output, *step.traces), strict=True))
    if keeping:
        series["k"] = graph.input("x")
    advance = dict(zip(step.states, step.next_states, strict=True))
    finals = dict(zip(step.final_states, map(graph.input, step.states), strict=True))
    blocks = {"step": series | advance, "finish": finals}
    # All states stay, since a checkpoint must serve whichever gradients are asked for later.
    wanted = [*series, *advance, *(finals if final_state else ())]
    return _schedule(step, graph, target, blocks, wanted, backward=False)


def plan_backward(
    step: StepGraph, target: Target, *, incoming: Collection[str], wanted: Collection[str]
) -> Plan:
    """`incoming` names the gradients that arrive (dy, dr0, df0), `wanted` those to return."""
    graph = Graph(step.graph.nodes)
    zero = graph.constant(0)
    hoisted = graph.computed_from(step.params)
    arriving = {
        state: graph.input(f"d{final}")
        for state, final in zip(step.states, step.final_states, strict=True)
        if f"d{final}" in incoming
    }
    gradients, carried = _derive_step(step, graph, hoisted, incoming, set(arriving))

    def gradient_of(name: str, among: dict[int, int]) -> int:
        return among.get(graph.input(name), zero)

    # Sum the gradient of each hoisted value over time, and take it to the parameters only once.
    summed = {f"a{index}": node for index, node in enumerate(sorted(hoisted & gradients.keys()))}
    totals = backpropagate(graph, [(node, graph.input(name)) for name, node in summed.items()])

    setup = {f"d{state}": arriving.get(state, zero) for state in carried}
    setup |= dict.fromkeys(summed, zero)
    retreat = {f"d{name}": gradient_of(name, gradients) for name in ("x", *carried)}
    if step.added_gradient is not None:
        retreat["dx"] = graph.apply("add", retreat["dx"], step.added_gradient)
    for name, node in summed.items():
        retreat[name] = graph.apply("add", graph.input(name), gradients[node])
    finish = {f"d{param}": gradient_of(param, totals) for param in step.params}
    for state, initial in zip(step.states, step.initial_states, strict=True):
        finish[f"d{initial}"] = graph.input(f"d{state}") if state in carried else zero
    replay = dict(zip(step.states, step.next_states, strict=True))
    blocks = {"setup": setup, "replay": replay, "step": retreat, "finish": finish}
    return _schedule(step, graph, target, blocks, wanted, backward=True)


def _derive_step(
    step: StepGraph, graph: Graph, hoisted: set[int], incoming: Collection[str], reached: set[str]
) -> tuple[dict[int, int], list[str]]:
    """One step's gradients, and the states whose gradient can ever be other than zero."""
    seeds = [
        (node, graph.input(f"d{name}"))
        for name, node in zip(step.series, (step.output, *step.traces), strict=True)
        if f"d{name}" in incoming
    ]
    while True:
        carried = [
            (node, graph.input(f"d{state}"))
            for state, node in zip(step.states, step.next_states, strict=True)
            if state in reached
        ]
        gradients = backpropagate(graph, seeds + carried, hoisted, step.formats.backward)
        found = {state for state in step.states if graph.input(state) in gradients}
        if found <= reached:
            return gradients, [state for state in step.states if state in reached]
        reached = reached | found


def _schedule(
    step: StepGraph,
    source: Graph,
    target: Target,
    blocks: dict[str, _Assignments],
    wanted: Iterable[str],
    *,
    backward: bool,
) -> Plan:
    start = dict(zip(step.states, map(source.input, step.initial_states), strict=True))
    graph, moved = lower(source, target)
    blocks = {
        title: {name: moved[node] for name, node in block.items()}
        for title, block in ({"setup": {}, "start": start, "replay": {}} | blocks).items()
    }
    needed = _needed_variables(graph, blocks.values(), wanted)
    blocks = {
        title: {name: node for name, node in block.items() if name in needed}
        for title, block in blocks.items()
    }
    used = graph.cone(node for block in blocks.values() for node in block.values())
    hoisted = graph.computed_from(step.params).intersection(used)
    jumps = [n for n in used if graph.is_boolean(n) or graph.nodes[n].op in _JUMPING]
    exact = hoisted.union(graph.cone([*(moved[root] for root in step.roots), *jumps]))

    def name_of(node: int) -> str:
        return graph.nodes[node].label if graph.nodes[node].op == "input" else f"t{node}"

    def compute(nodes: Iterable[int]) -> Block:
        return tuple(
            Statement(name_of(n), op, tuple(map(name_of, args)), float(label or 0), n in exact)
            for n in nodes
            for op, args, label in [graph.nodes[n]]
            if op != "input"
        )

    code = {
        title: compute(n for n in graph.cone(block.values()) if n not in hoisted)
        + _assign_at_once({name: name_of(node) for name, node in block.items()})
        for title, block in blocks.items()
    }
    code["setup"] = compute(sorted(hoisted)) + code["setup"]
    inputs = frozenset(needed.difference(*blocks.values()))
    return Plan(backward, inputs, tuple(blocks["start"]), **code)


def _needed_variables(
    graph: Graph, blocks: Collection[_Assignments], wanted: Iterable[str]
) -> set[str]:
    needed = set(wanted)
    while True:
        roots = [node for block in blocks for name, node in block.items() if name in needed]
        if (read := graph.inputs_of(roots)) <= needed:
            return needed
        needed |= read


def _assign_at_once(sources: dict[str, str]) -> Block:
    """Copies that act as if simultaneous: a step may swap two states."""
    old = {source: f"old_{source}" for source in sources.values() if source in sources}
    copies = [(name, source) for source, name in old.items()]
    copies += [(name, old.get(source, source)) for name, source in sources.items()]
    return tuple(Statement(name, "copy", (source,)) for name, source in copies)
