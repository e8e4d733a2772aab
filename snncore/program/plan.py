"""Decides what a kernel computes once, at each step and at the end, and what it can leave out."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from snncore.program.autodiff import backpropagate
from snncore.program.graph import KERNEL_OPS, NOISE_OPS, ROUNDING_OPS, Graph, StepGraph
from snncore.program.lower import Target, lower
from snncore.program.unused_states import UnusedStates
from snncore.program.variables import (
    CLOCK,
    FIRST_INPUT,
    INPUT_COPY,
    LENGTH,
    STEP_COUNT,
    gradient_of,
)

# Steps between checkpoints. A float32 state then costs a quarter of a byte per step, and a chunk
# still fits in registers.
CHUNK = 16
# Discontinuous operations: the last bit of an argument can change the result by much more.
_JUMPING = ("floor", "round", *ROUNDING_OPS)


class Statement(NamedTuple):
    """One line of a plan: `target = op(*args)`.

    Attributes:
        target: The variable that it sets.
        op: One of `OPERATIONS`, "copy", which renames its argument, or "const". A backend that
            lists `NOISE` also gets operations on words.
        args: The variables that it reads.
        value: The number that "const" or "word" loads.
        exact: False where no spike or branch depends on it, so fast maths will do.

    Example:
        >>> snncore.plugin.Statement("t2", "lt", ("x", "p0")).is_boolean
        True
    """

    target: str
    op: str
    args: tuple[str, ...] = ()
    value: float = 0.0
    exact: bool = True

    @property
    def is_boolean(self) -> bool:
        """Whether its target is a truth value."""
        return KERNEL_OPS.get(self.op, "r").endswith("b")

    @property
    def is_word(self) -> bool:
        """Whether its target is an unsigned 32-bit integer. No other block reads such a target."""
        return NOISE_OPS.get(self.op, "r").endswith("w")


Block = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """The straight-line code of one pass.

    Forward runs `setup`, `start`, then `step` for each time step, then `finish`.

    Backward runs `setup`, then takes the chunks from last to first. In each it gets the `states`
    (from `start` in the first chunk, else from a checkpoint), runs `replay` forward in time to
    find them before each step, and runs `step` backward in time. It ends with `finish`.

    Attributes:
        backward: Which of the two passes it is.
        inputs: The variables that it reads and does not compute.

    Example:
        >>> from snncore.testing import training_jobs
        >>> x = torch.empty(4, 8, device="meta")
        >>> job, _ = training_jobs(snncore.LIF(), x, torch.device("cuda"))
        >>> job.plan.backward, job.plan.states
        (False, ('s0',))
    """

    backward: bool
    inputs: frozenset[str]
    states: tuple[str, ...]
    setup: Block
    start: Block
    replay: Block
    step: Block
    finish: Block

    @property
    def statements(self) -> Block:
        """The statements of all five blocks."""
        return self.setup + self.start + self.replay + self.step + self.finish


def carried_variables(plan: Plan) -> tuple[str, ...]:
    """The variables that one step leaves for the next, or for `finish`."""
    assigned = {line.target for line in plan.step if line.op == "copy"}
    return tuple(line.target for line in plan.setup + plan.start if line.target in assigned)


def needed_statements(block: Block, wanted: Iterable[str]) -> Block:
    """The part of the block that gives the `wanted` variables their values."""
    needed, kept = set(wanted), []
    for line in reversed(block):
        if line.target in needed:
            needed = needed.difference([line.target]).union(line.args)
            kept.append(line)
    return tuple(reversed(kept))


_Assignments = dict[str, int]


class _Padding:
    """Tells a sample's own steps from those past its length, by counting them."""

    def __init__(self, step: StepGraph, graph: Graph, *, backward: bool) -> None:
        self._graph = graph
        self._is_valid: int | None = None
        self.setup: _Assignments = {}
        self.tick: _Assignments = {}
        if step.has_lengths:
            clock, one = graph.input(CLOCK), graph.constant(1)
            last = graph.apply("sub", graph.input(STEP_COUNT), one)
            self._is_valid = graph.apply("lt", clock, graph.input(LENGTH))
            self.setup[CLOCK] = last if backward else graph.constant(0)
            self.tick[CLOCK] = graph.apply("sub" if backward else "add", clock, one)

    def or_zero(self, node: int) -> int:
        """`node`, or 0 in the padding. Multiplying by 0 instead would let a NaN through."""
        if self._is_valid is None:
            return node
        return self._graph.apply("where", self._is_valid, node, self._graph.constant(0))

    def unless_empty(self, node: int) -> int:
        """`node`, or 0 for a sample with no steps, whose own parameters may be padding too."""
        if self._is_valid is None:
            return node
        graph, zero = self._graph, self._graph.constant(0)
        return graph.apply("where", graph.apply("lt", zero, graph.input(LENGTH)), node, zero)

    def or_unchanged(self, name: str, node: int) -> int:
        if self._is_valid is None:
            return node
        return self._graph.apply("where", self._is_valid, node, self._graph.input(name))


def plan_forward(
    step: StepGraph, target: Target, *, final_state: bool, keeping: bool = False
) -> Plan:
    graph = Graph(step.graph.nodes)
    padding = _Padding(step, graph, backward=False)
    series = {name: padding.or_zero(node) for name, node in step.series.items()}
    if keeping:
        series[INPUT_COPY] = graph.input(FIRST_INPUT)
    next_states = zip(step.states, step.next_states, strict=True)
    advance = {state: padding.or_unchanged(state, node) for state, node in next_states}
    finals = dict(zip(step.final_states, map(graph.input, step.states), strict=True))
    blocks = {"setup": padding.setup, "step": series | advance | padding.tick, "finish": finals}
    # All states stay, since a checkpoint must serve whichever gradients are asked for later.
    wanted = [*series, *advance, *(finals if final_state else ())]
    return _schedule(step, graph, target, blocks, wanted, backward=False)


def plan_backward(
    step: StepGraph,
    target: Target,
    *,
    incoming: Collection[str],
    wanted: Collection[str],
    replays: bool = True,
) -> Plan:
    """Plans backward. `incoming` names the gradients that arrive, and `wanted` those to return.

    Without `replays`, each step reads its states as it reads its inputs.
    """
    graph = Graph(step.graph.nodes)
    zero = graph.constant(0)
    hoisted = graph.computed_from(step.params)
    arriving = {
        state: graph.input(gradient_of(final))
        for state, final in zip(step.states, step.final_states, strict=True)
        if gradient_of(final) in incoming
    }
    seeds = [
        (node, graph.input(gradient_of(name)))
        for name, node in step.series.items()
        if gradient_of(name) in incoming
    ]
    unused = UnusedStates(step, graph, hoisted, [node for node, _ in seeds], arriving)
    gradients, carried = _derive_step(step, graph, hoisted, seeds, set(arriving), unused.masks)

    def find(name: str, among: dict[int, int]) -> int:
        return among.get(graph.input(name), zero)

    # Sum the gradient of each hoisted value over time, and take it to the parameters only once.
    summed = {f"a{index}": node for index, node in enumerate(sorted(hoisted & gradients.keys()))}
    totals = backpropagate(graph, [(node, graph.input(name)) for name, node in summed.items()])

    padding = _Padding(step, graph, backward=True)
    setup = {gradient_of(state): arriving.get(state, zero) for state in carried}
    setup |= dict.fromkeys(summed, zero) | padding.setup | unused.setup
    retreat = {gradient_of(name): padding.or_zero(find(name, gradients)) for name in step.inputs}
    for state in carried:
        name = gradient_of(state)
        retreat[name] = padding.or_unchanged(name, find(state, gradients))
    retreat |= {flag: padding.or_unchanged(flag, node) for flag, node in unused.retreat.items()}
    if step.added_gradient is not None:
        name = gradient_of(FIRST_INPUT)
        retreat[name] = graph.apply("add", retreat[name], step.added_gradient)
    for name, node in summed.items():
        retreat[name] = graph.apply("add", graph.input(name), padding.or_zero(gradients[node]))
    finish = {gradient_of(name): padding.unless_empty(find(name, totals)) for name in step.params}
    for state, initial in zip(step.states, step.initial_states, strict=True):
        finish[gradient_of(initial)] = graph.input(gradient_of(state)) if state in carried else zero
    # The replay may run on into the padding, since no gradient of those steps is used.
    replay = dict(zip(step.states, step.next_states, strict=True))
    blocks = {"setup": setup, "replay": replay, "step": retreat | padding.tick, "finish": finish}
    if not replays:
        blocks |= {"start": {}, "replay": {}}
    return _schedule(step, graph, target, blocks, wanted, backward=True)


def _derive_step(
    step: StepGraph,
    graph: Graph,
    hoisted: set[int],
    seeds: list[tuple[int, int]],
    reached: set[str],
    masks: dict[int, int],
) -> tuple[dict[int, int], list[str]]:
    """One step's gradients, and the states whose gradient can ever be other than zero."""
    while True:
        carried = [
            (node, graph.input(gradient_of(state)))
            for state, node in zip(step.states, step.next_states, strict=True)
            if state in reached
        ]
        gradients = backpropagate(graph, seeds + carried, hoisted, step.formats.backward, masks)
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
    hoisted = {
        n for n in graph.computed_from(step.params).intersection(used) if not graph.is_word(n)
    }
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
