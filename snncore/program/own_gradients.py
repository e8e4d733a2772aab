"""Traces a `torch.autograd.Function`: its forward gives a value, and its backward the slopes.

A backward that is elementwise and linear in the incoming gradient multiplies that by a slope, so
the Function becomes `with_slope`, as a `Surrogate` does.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.autograd import Function

from snncore import _torch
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
    """Inside it, `apply` on symbols is traced. torch would run only the forward."""
    return _torch.intercepting_functions(Symbol, _apply)


class _Context:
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
        """A gradient that does not arrive counts as zero either way."""

    def save_for_forward(self, *tensors: Any) -> None:
        """Kernels have no forward-mode derivative."""


def _apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    places = [place for place, arg in enumerate(args) if isinstance(arg, Symbol)]
    graph = args[places[0]].graph
    graph.functions.add(function)
    if graph.is_in_function:
        return _Call(function, args, kwargs, ()).returned
    wanted = [place for place in places if not args[place].is_boolean]
    call = _Call(function, args, kwargs, wanted)
    kept = call.kept()
    graph.derivatives.append(call.derivative())
    slopes, unused_dtypes = call.slopes(), {*graph.unused_dtypes}
    # One kernel serves whichever inputs require grad, so no result may depend on that.
    for fewer in [(), *([place] for place in wanted if len(wanted) > 1)]:
        # An AttributeError comes from a `ctx` that was left empty, and torch would raise it too.
        with contextlib.suppress(AttributeError, IndexError, ValueError):
            other = _Call(function, args, kwargs, fewer)
            if other.values != call.values or (fewer and other.slopes().items() - slopes.items()):
                raise call.refusal("forward", "what {} computes depends on what requires grad.")
    graph.unused_dtypes = unused_dtypes  # Those runs may have stopped before their backward.

    def result(index: int, output: Any) -> Any:
        if not isinstance(output, Symbol):
            return output
        own = [(args[at], Symbol(graph, s)) for (of, at), s in slopes.items() if of == index]
        return _with_slopes(output, own)

    results = [result(*pair) for pair in enumerate(call.outputs)]
    # Its backward runs later in torch, and would see a change to what it keeps.
    for own, callers in zip(call.symbols, (*args, *results), strict=True):
        if isinstance(own, Symbol) and own.memory in kept:
            callers.memory.holder = function.__name__
    return tuple(results) if isinstance(call.returned, tuple) else results[0]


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
        self._function, self._wanted = function, tuple(wanted)
        self._ctx = ctx = _Context(tuple(place in self._wanted for place in range(len(args))))
        # Copies, since backward runs at once and may change what forward has saved.
        args = [arg.clone() if isinstance(arg, Symbol) else arg for arg in args]
        symbols = {place: arg for place, arg in enumerate(args) if isinstance(arg, Symbol)}
        for place, symbol in symbols.items():
            vars(symbol)["requires_grad"] = place in self._wanted
            self._graph: Any = symbol.graph
        forward = _undecorated(function.forward)
        with self._graph.in_function():
            if function.setup_context is Function.setup_context:
                self.returned = forward(ctx, *args, **kwargs)
            else:
                self.returned = forward(*args, **kwargs)
                function.setup_context(ctx, tuple(args), self.returned)
        if any(symbol.is_changed for symbol in symbols.values()):
            raise self.refusal("forward", "{} changes its input in place. Change a .clone().")
        outputs = self.returned if isinstance(self.returned, tuple) else (self.returned,)
        self.symbols = (*args, *outputs)  # Its own, which are not the caller's.
        self._is_differentiable = [
            isinstance(each, Symbol)
            and not each.is_boolean
            and all(each is not other for other in ctx.non_differentiable)
            for each in outputs
        ]
        self.outputs = [each.clone() if isinstance(each, Symbol) else each for each in outputs]
        self.values = [each.node for each in self.outputs if isinstance(each, Symbol)]

    def kept(self) -> set[Memory]:
        """The memory of each symbol on `ctx`."""
        return {*_memories({**vars(self._ctx), "non_differentiable": None})}

    def derivative(self) -> Derivative:
        return Derivative(self._function, self._backward, self._ctx)

    def slopes(self) -> dict[tuple[int, int], int]:
        """The node of each slope, by the places of its output and its argument."""
        graph: StepRecorder = self._graph
        seeds = {
            index: graph.input(f"gradient {index}")
            for index, is_differentiable in enumerate(self._is_differentiable)
            if is_differentiable
        }
        if not seeds or not self._wanted:
            return {}
        incoming = [
            Symbol(graph, seeds.get(index, graph.constant(0))) if isinstance(each, Symbol) else None
            for index, each in enumerate(self.outputs)
        ]
        linearity = _Linearity(graph, seeds.values(), _NOT_LINEAR.format(self._function.__name__))
        with graph.in_function(linearity.check):
            returned = _undecorated(getattr(self._function, self._backward))(self._ctx, *incoming)
        gradients = returned if isinstance(returned, tuple) else (returned,)
        slopes = {}
        for place, gradient in enumerate(gradients):
            if place not in self._wanted or gradient is None:
                continue
            node = Symbol(graph, graph.constant(0)).real(gradient)
            if not linearity.holds_for(node):
                raise self.refusal(self._backward, _NOT_LINEAR)
            used = graph.cone([node])
            for index, seed in seeds.items():
                if seed in used:
                    units = {each: graph.constant(each == seed) for each in seeds.values()}
                    slopes[index, place] = _substituted(graph, used, units)[node]
        return slopes

    @property
    def _backward(self) -> str:
        return "backward" if self._function.vjp is Function.vjp else "vjp"

    def refusal(self, method: str, reason: str) -> UntraceableError:
        """For what shows only after the method has returned, so that no traceback has its line."""
        error = UntraceableError(reason.format(self._function.__name__))
        error.code = _undecorated(getattr(self._function, method)).__code__
        return error


def _memories(value: Any) -> Iterator[Memory]:
    if isinstance(value, Symbol):
        yield value.memory
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _memories(each)


def _undecorated(method: Any) -> Callable[..., Any]:
    """torch's decorators set autocast or forbid a second derivative, and kernels have neither."""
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
        """Whether it is linear in the seeds, or 0."""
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
