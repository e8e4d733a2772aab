"""One step of a model: a graph from the input and the states to the outputs and the next states."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from snncore.streaming.signals import Signal


@dataclasses.dataclass
class State:
    name: str
    rest: Tensor
    samples: int | None  # As in a `Signal`.
    node: Node
    following: Node | None = None


@dataclasses.dataclass
class Step:
    nodes: Sequence[Node]  # Those that it needs, in their order.
    input: Node
    states: Sequence[State]
    outputs: Sequence[Node]
    time_axes: Sequence[int]  # Where the model's own outputs have their steps.
    structure: Callable[[Sequence[Tensor]], Any] | None  # Makes the model's result, if no tensor.
    draws: bool

    def __call__(self, x: Tensor, *states: Tensor) -> list[Tensor]:
        """Returns the outputs, and then the next states. None of them has a time axis."""
        known: dict[Any, Any] = {self.input: x}
        known |= zip((state.node for state in self.states), states, strict=True)
        for node in self.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [known[node] for node in (*self.outputs, *(each.following for each in self.states))]


class Builder:
    """Adds the nodes and states of a step. A node's arguments may be real tensors."""

    def __init__(self, example: Tensor) -> None:
        self._graph, self._states = Graph(), dict[Node, State]()
        self.batch, self.device = example.shape[1], example.device
        self.input = self._graph.placeholder("x")
        self.drawing: set[Node] = set()
        self.missing_steps = 0  # How much too short the example is.
        self._clock: State | None = None
        self._latest = 0  # The last time that any node asks the clock about.
        self._held: dict[Node, Node] = {}
        self._constants: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        return self._graph.create_node("call_function", function, args, kwargs, name="node")

    def constant(self, tensor: Tensor) -> Tensor:
        """The stream's own copy of it."""
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = tensor, tensor.detach().clone()
        return self._constants[id(tensor)][1]

    def forget_constants(self) -> None:
        """Call it when one may change."""
        self._constants.clear()

    def state(self, name: str, rest: Tensor, samples: int | None) -> State:
        node = self._graph.placeholder("state")
        rest = rest.detach().clone(memory_format=torch.contiguous_format)
        self._states[node] = State(name, rest, samples, node)
        return self._states[node]

    def until(self, time: int, early: Any, late: Node, like: Tensor, samples: int | None) -> Node:
        """`early` up to that time, and then `late`. Each sample counts from its own reset."""
        if self._clock is None:
            self._clock = self.state("steps", torch.zeros(self.batch, device=self.device), 0)
        self._latest, shape = max(self._latest, time), [1] * like.dim()
        flags = self.add(torch.le, self._clock.node, time)
        if samples is None:  # No sample can then be reset alone.
            self._clock.samples, flags = None, self.add(Tensor.narrow, flags, 0, 0, 1)
        else:
            shape[samples] = size = like.shape[samples]
            flags = self.add(_repeated, flags, size // self.batch)
        return self.add(torch.where, self.add(Tensor.reshape, flags, shape), early, late)

    def held(self, signal: Signal, name: str) -> Signal:
        """Keeps a value with no time axis for all later steps."""
        if signal.node not in self._held:
            state = self.state(f"{name}held", torch.zeros_like(signal.whole), signal.samples)
            node = self.until(signal.start, signal.node, state.node, signal.whole, signal.samples)
            state.following = self._held[signal.node] = node
        return signal._replace(node=self._held[signal.node])

    def starting_at(self, start: int, signal: Signal, name: str) -> Signal:
        """The same series, with each entry that much later."""
        time, count = signal.time, start - signal.start
        assert time is not None
        if count == 0:
            return signal
        # What it has before the time 0 is known from the example.
        indices, empty = range(-start, -signal.start), torch.zeros_like(signal.example())
        rows = [
            time.step_of(signal.whole, at) if 0 <= at < time.length else empty for at in indices
        ]
        history = self.state(f"{name}history", torch.stack(rows, -1), signal.samples)
        history.following = self.add(pushed, history.node, signal.node)
        return signal._replace(node=self.add(Tensor.select, history.node, -1, 0), start=start)

    def finish(self, series: Sequence[Signal], structure: Any) -> Step:
        axes = [each.time.axis for each in series if each.time]
        outputs = [self.add(Tensor.squeeze, x.node, at) for x, at in zip(series, axes, strict=True)]
        if (clock := self._clock) is not None:
            later = self.add(torch.add, clock.node, 1)
            clock.following = self.add(torch.clamp, later, max=self._latest + 1)
        needed, pending = set[Node](), [*outputs]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                following = node in self._states and self._states[node].following
                pending += [following] if following else node.all_input_nodes
        states, taken = [each for each in self._states.values() if each.node in needed], {"x"}
        for state in states:
            names = (f"{state.name}_{n}" if n else state.name for n in range(len(states) + 1))
            state.name = next(name for name in names if name not in taken)
            taken.add(state.name)
        calls = [node for node in self._graph.nodes if node in needed and node.op != "placeholder"]
        draws = not needed.isdisjoint(self.drawing)
        return Step(calls, self.input, states, outputs, axes, structure, draws)


def pushed(history: Tensor, latest: Tensor) -> Tensor:
    """A history has its steps on its last axis, with the oldest first."""
    return torch.cat([history[..., 1:], latest[..., None]], -1)


def _repeated(flags: Tensor, count: int) -> Tensor:
    return flags if count == 1 else flags[:, None].expand(-1, count)
