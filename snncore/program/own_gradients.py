"""Traces a `torch.autograd.Function`: its forward gives a value, and its backward the slopes.

A backward that is elementwise and linear in the incoming gradient multiplies that by a slope, so
the Function becomes `with_slope`, as a `Surrogate` does.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch.autograd import Function

from snncore import _torch
from snncore.program.decompositions import where
from snncore.program.graph import Graph, Node
from snncore.program.recorder import Derivative, StepRecorder
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Memory, Symbol

_NOT_LINEAR = (
    "the backward of {} is not linear in its incoming gradient. It must multiply that by a slope, "
    "so clip or normalize gradients outside the neuron."
)
_COPYING = ("neg", "single", "detach")


def tracing_functions() -> AbstractContextManager[None]:
    """Makes a Function's `apply` on symbols trace both passes. torch would run only the forward."""
    return _torch.intercepting_functions(Symbol, _apply)


class Context:
    """Stands for `ctx`. It takes any attribute, as torch's does."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Does nothing, since a gradient that does not arrive counts as zero either way."""

    def save_for_forward(self, *tensors: Any) -> None:
        """Does nothing, since kernels have no forward-mode derivative."""


def _apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    places = [place for place, arg in enumerate(args) if isinstance(arg, Symbol)]
    graph = args[places[0]].graph
    graph.functions.add(function)
    if graph.is_in_function:
        return _Call(function, args, kwargs, ()).returned
    try:
        return _traced(function, args, kwargs, [at for at in places if not args[at].is_boolean])
    except UntraceableError as error:
        error.arguments = [graph.inputs_of([args[place].node]) for place in places]
        raise


def _traced(function: Any, args: Sequence[Any], kwargs: dict[str, Any], wanted: list[int]) -> Any:
    graph: Any = next(arg.graph for arg in args if isinstance(arg, Symbol))
    before_forward = graph.draw_count
    call = _Call(function, args, kwargs, wanted)
    backward, before_backward = call.backward, graph.draw_count
    kept = {memory: memory.version for memory in call.kept()}
    slopes, unused_dtypes = backward.slopes(call.ctx, call.outputs), {*graph.unused_dtypes}
    draw_count = graph.draw_count
    # One kernel serves whichever inputs require grad, so no result may depend on that.
    for fewer in [(), *([place] for place in wanted if len(wanted) > 1)]:
        # An AttributeError comes from a `ctx` that was left empty, and torch would raise it too.
        with contextlib.suppress(AttributeError, IndexError, ValueError):
            graph.draw_count = before_forward
            other = _Call(function, args, kwargs, fewer)
            if other.values != call.values or (
                other.backward.slopes(other.ctx, other.outputs).items() - slopes.items()
            ):
                reason = "what {} computes depends on what requires grad."
                raise _refusal(function, "forward", reason)
    # Those runs may have stopped before their backward.
    graph.unused_dtypes, graph.draw_count = unused_dtypes, draw_count

    results = _results(args, call.outputs, slopes)
    is_intact = all(memory.version == version for memory, version in kept.items())
    derive = functools.partial(backward.derive_again, _nodes(results) if is_intact else None)
    operands = tuple(_clones(each) for each in (args, call.outputs))
    graph.derivatives.append(
        Derivative(function, backward.name, call.ctx, operands, derive, before_backward)
    )
    # Its backward runs later in torch, and would see a change to what it keeps.
    for own, callers in zip(call.symbols, (*args, *results), strict=True):
        if isinstance(own, Symbol) and own.memory in kept:
            callers.memory.holder = function.__name__
    return tuple(results) if isinstance(call.returned, tuple) else results[0]


def _results(
    args: Sequence[Any], outputs: Sequence[Any], slopes: dict[tuple[int, int], "_Slope"]
) -> list[Any]:
    """The outputs, with their gradients."""

    def result(index: int, output: Any) -> Any:
        own = [slope.of(args[at]) for (of, at), slope in slopes.items() if of == index]
        return _with_slopes(output, own) if isinstance(output, Symbol) else output

    return [result(*pair) for pair in enumerate(outputs)]


def _nodes(values: Iterable[Any]) -> list[int]:
    return [each.node for each in values if isinstance(each, Symbol)]


def _clones(values: Iterable[Any]) -> tuple[Symbol | None, ...]:
    return tuple(each.clone() if isinstance(each, Symbol) else None for each in values)


class _Slope(NamedTuple):
    """The nodes of a slope, and of where the backward passes a gradient if that is not everywhere.

    Elsewhere the gradient is 0 even if an infinite one arrives, which a slope of 0 would make NaN.
    """

    node: int
    mask: int | None

    def of(self, u: Symbol) -> tuple[Symbol, Symbol]:
        """The arguments of `with_slope`."""
        if self.mask is not None:
            u = where(Symbol(u.graph, self.mask), u, u.detach())
        return u, Symbol(u.graph, self.node)


def _with_slopes(value: Symbol, slopes: Sequence[tuple[Symbol, Symbol]]) -> Symbol:
    if not slopes:
        return value.clone().detach()
    if len(slopes) > 1:  # A sum hands its gradient to each of its terms.
        terms = (value.lift(0).with_slope(*pair) for pair in slopes)
        slopes = [(functools.reduce(operator.add, terms), value.lift(1))]
    sloped = value.with_slope(*slopes[0])
    return Symbol(value.graph, sloped.node, narrow=value.narrow, selection=sloped.selection)


class _Call:
    """One run of a Function's forward, with the arguments at the places `wanted` requiring grad."""

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], wanted: Iterable[int]
    ) -> None:
        wanted = tuple(wanted)
        self.ctx = ctx = Context(tuple(place in wanted for place in range(len(args))))
        # Copies, since backward runs at once and may change what forward has saved.
        args = [arg.clone() if isinstance(arg, Symbol) else arg for arg in args]
        symbols = {place: arg for place, arg in enumerate(args) if isinstance(arg, Symbol)}
        for place, symbol in symbols.items():
            vars(symbol)["requires_grad"] = place in wanted
            self.graph: Any = symbol.graph
        forward = _undecorated(function.forward)
        with self.graph.in_function():
            if function.setup_context is Function.setup_context:
                self.returned = forward(ctx, *args, **kwargs)
            else:
                self.returned = forward(*args, **kwargs)
                function.setup_context(ctx, tuple(args), self.returned)
        if any(symbol.is_changed for symbol in symbols.values()):
            raise _refusal(function, "forward", "{} changes its input in place. Change a .clone().")
        outputs = self.returned if isinstance(self.returned, tuple) else (self.returned,)
        self.symbols = (*args, *outputs)  # The Function's own copies, and not the caller's.
        differentiable = [
            index
            for index, each in enumerate(outputs)
            if isinstance(each, Symbol)
            and not each.is_boolean
            and all(each is not other for other in ctx.non_differentiable)
        ]
        self.backward = _Backward(function, wanted, differentiable)
        self.outputs = [each.clone() if isinstance(each, Symbol) else each for each in outputs]
        self.values = _nodes(self.outputs)

    def kept(self) -> set[Memory]:
        """The memory of each symbol on `ctx`."""
        return {*_memories({**vars(self.ctx), "non_differentiable": None})}


class _Backward(NamedTuple):
    """A Function's backward, from the `differentiable` outputs to the `wanted` arguments."""

    function: Any
    wanted: Sequence[int]
    differentiable: Sequence[int]

    @property
    def name(self) -> str:
        return "backward" if self.function.vjp is Function.vjp else "vjp"

    def slopes(self, ctx: Context, outputs: Sequence[Any]) -> dict[tuple[int, int], _Slope]:
        """Traces the backward. Returns each slope, by the places of its output and its argument."""
        if not self.differentiable or not self.wanted:
            return {}
        graph: StepRecorder = outputs[self.differentiable[0]].graph
        seeds = {index: graph.input(f"gradient {index}") for index in self.differentiable}
        incoming = [
            Symbol(graph, seeds.get(index, graph.constant(0))) if isinstance(each, Symbol) else None
            for index, each in enumerate(outputs)
        ]
        linearity = _Linearity(graph, seeds.values(), _NOT_LINEAR.format(self.function.__name__))
        with graph.in_function(linearity.check):
            returned = _undecorated(getattr(self.function, self.name))(ctx, *incoming)
        gradients = returned if isinstance(returned, tuple) else (returned,)
        slopes = {}
        for place, gradient in enumerate(gradients):
            if place not in self.wanted or gradient is None:
                continue
            node = Symbol(graph, graph.constant(0)).real(gradient)
            if not linearity.holds_for(node):
                raise _refusal(self.function, self.name, _NOT_LINEAR)
            used = graph.cone([node])
            for index, seed in seeds.items():
                if seed in used:
                    units = {each: graph.constant(each == seed) for each in seeds.values()}
                    slope = _substituted(graph, used, units)[node]
                    slopes[index, place] = _Slope(slope, _passing(graph, used, seed).get(node))
        return slopes

    def derive_again(
        self, old: Sequence[int] | None, ctx: Context, operands: Any
    ) -> list[tuple[int, int]]:
        """Implements `Derivative.derive`. `old` is None if the first trace changed `ctx`."""
        if old is None:
            raise _refusal(self.function, self.name, "{} changes in place what it has saved.")
        args, outputs = operands
        new = _nodes(_results(args, outputs, self.slopes(ctx, outputs)))
        return [*zip(old, new, strict=True)]


def _refusal(function: Any, method: str, reason: str) -> UntraceableError:
    """An error that points to a method which has returned, and so is in no traceback."""
    error = UntraceableError(reason.format(function.__name__))
    error.code = _undecorated(getattr(function, method)).__code__
    return error


def _memories(value: Any) -> Iterator[Memory]:
    if isinstance(value, Symbol):
        yield value.memory
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _memories(each)


def _undecorated(method: Any) -> Callable[..., Any]:
    """Strips torch's decorators for autocast and second derivatives, which kernels lack."""
    while getattr(method, "__globals__", {}).get("__name__", "").startswith("torch."):
        if not hasattr(method, "__wrapped__"):
            break
        method = method.__wrapped__
    return method  # type: ignore[no-any-return]


class _Linearity:
    """Follows the nodes that are linear in the seeds, and refuses any other use of one."""

    def __init__(self, graph: Graph, seeds: Iterable[int], refusal: str) -> None:
        self._graph, self._linear, self._refusal = graph, set(seeds), refusal

    def check(self, node: Node, position: int) -> None:
        op, args, _ = node
        uses = [arg in self._linear for arg in args]
        if not any(uses):
            return
        if op in ("add", "sub", "where"):
            is_linear = all(map(self.holds_for, args[-2:]))
        else:
            is_product = (op == "mul" and not all(uses)) or (op == "div" and not uses[1])
            is_linear = is_product or op in _COPYING
        if not is_linear:
            raise UntraceableError(self._refusal)
        self._linear.add(position)

    def holds_for(self, node: int) -> bool:
        """Whether the node is linear in the seeds, or is 0."""
        op, args, _ = self._graph.nodes[node]
        is_zero = self._graph.constant_value(node) == 0
        return node in self._linear or is_zero or (op in _COPYING and self.holds_for(args[0]))


def _substituted(graph: Graph, cone: Iterable[int], moved: dict[int, int]) -> dict[int, int]:
    """Computes the cone again with some nodes replaced, and says where each node now is."""
    for position in cone:
        if position not in moved:
            op, args, _ = graph.nodes[position]
            moved[position] = graph.apply(op, *map(moved.__getitem__, args)) if args else position
    return moved


def _passing(graph: Graph, cone: Iterable[int], seed: int) -> dict[int, int | None]:
    """Maps each node that the seed reaches to the condition for that, or to None for always."""
    found: dict[int, int | None] = {seed: None}
    for position in cone:
        op, args, _ = graph.nodes[position]
        ways = [found[arg] for arg in args if arg in found]
        if op == "where" and ways and ways != [None, None]:
            sides = ((args[0], args[1]), (graph.apply("not", args[0]), args[2]))
            ways = [
                side if (inner := found[arg]) is None else graph.apply("and", side, inner)
                for side, arg in sides
                if arg in found
            ]
        if ways:
            masks = [way for way in ways if way is not None]
            either = functools.partial(graph.apply, "or")
            found[position] = functools.reduce(either, masks) if masks == ways else None
    return found
