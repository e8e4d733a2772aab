"""Turns a call on whole sequences into the same call on one step of them."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from snncore.compiler import functions, nodes
from snncore.ops.continuing import initial_state
from snncore.runtime.feedback import FEEDBACK
from snncore.streaming import probing
from snncore.streaming.layers import Layer, Start
from snncore.streaming.signals import Refusal, Signal, Time, is_series, leaves, mapped
from snncore.streaming.step import Builder

_EXPANDING = functions.named("expand", "expand_as", "broadcast_to")
_DRAWING_FOR_EACH = {"rand_like", "randn_like", "randint_like", "bernoulli", "poisson", "normal"}
_DRAWING_FOR_EACH |= {"uniform", "exponential", "dropout", "alpha_dropout"}
_DRAWING_FOR_ROWS = {"multinomial", "gumbel_softmax"}
_ACROSS_TIME = (
    "reads across time. A stream has only the current step, so apply that to its outputs, or use "
    "a snncore.Filter or a snncore.LeakyIntegrator."
)


class Call(NamedTuple):
    """Its arguments may hold signals. `whole` is its result for the example."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    whole: Any
    draws: bool

    def on(self, signals: Sequence[Signal], constant: Callable[[Tensor], Any]) -> Any:
        """The call as a function of a tensor for each of those signals."""

        def run(tensors: Sequence[Tensor]) -> Any:
            known = {id(signal): x for signal, x in zip(signals, tensors, strict=True)}

            def pick(x: Any) -> Any:
                return known[id(x)] if isinstance(x, Signal) else constant(x)

            return self.function(*mapped(pick, self.args), **mapped(pick, self.kwargs))

        return run


def _distinct(signals: Sequence[Signal]) -> list[Signal]:
    return [*{id(each): each for each in signals}.values()]


def _common_start(signals: Sequence[Signal]) -> int:
    series = [each for each in signals if each.time]
    start = max(each.start for each in series or signals)
    lengths = {each.time.length for each in series if each.time}
    if len(lengths) > 1 or any(each.start > start for each in signals):
        raise Refusal(_ACROSS_TIME)
    return start


def _at(build: Builder, name: str, start: int, is_once: bool, signal: Signal) -> Signal:
    """The signal as a call needs it that starts then. Unless it `is_once`, that call goes on."""
    if signal.time:
        return build.starting_at(start, signal, name)
    return signal if is_once and signal.start == start else build.held(signal, name)


def _one_step(x: Tensor, like: Signal) -> Tensor:
    """One step of a tensor that lines up with the signal, and is the same at each step."""
    assert like.time is not None
    time = like.time._replace(axis=like.time.axis - like.whole.dim() + x.dim())
    is_long = time.axis >= 0 and x.shape[time.axis] == like.whole.shape[like.time.axis]
    return time.step_of(x, 0) if is_long and time.is_constant(x) else x


def _for_one_step(node: Node, call: Call) -> Call:
    """Gives a call that names its result's sizes those of one step."""
    function, (x, *_) = nodes.function_of(node), call.args or [None]
    if not is_series(x):
        return call._replace(function=functions.STRICT_VIEWS.get(function, call.function))
    shape, (axis, length, _) = [*getattr(call.whole, "shape", ())], x.time
    if function in _EXPANDING:
        shape[axis + len(shape) - x.whole.dim()] //= length
        return call._replace(function=Tensor.expand, args=(x, shape), kwargs={})
    if not nodes.is_rearranging(node) or nodes.is_permuting(node):
        return call
    shape[_time_after_reshape(x, call.whole).axis] //= length
    return call._replace(function=Tensor.reshape, args=(x, shape), kwargs={})


def _time_after_reshape(x: Signal, whole: Tensor) -> Time:
    assert x.time is not None
    before, length = math.prod(x.whole.shape[: x.time.axis]) * x.time.outer, x.time.length
    for axis, size in enumerate(whole.shape):
        outer, rest = divmod(before, math.prod(whole.shape[:axis]))
        if not rest and size % (outer * length) == 0:
            return Time(axis, length, outer)
    raise Refusal(_ACROSS_TIME)


def on_each_step(build: Builder, name: str, node: Node, call: Call) -> Any:
    """Returns a `Signal` for each result, or raises unless the call treats each step by itself."""
    wholes, own = leaves(call.whole, Tensor), _for_one_step(node, call)
    if not wholes:
        raise Refusal("reads a tensor's values into Python. Keep them as a tensor.")
    signals = _distinct(leaves((call.args, call.kwargs), Signal))
    start, series = _common_start(signals), [each for each in signals if each.time]
    times: Sequence[Time | None] = [None] * len(wholes)
    constant: Callable[[Tensor], Tensor] = nodes.itself
    if series:
        constant, times = _checked(node, call, own, signals)
    examples = [each.example() if each.time else constant(each.whole) for each in signals]
    if any(x is not each.whole for x, each in zip(examples, signals, strict=True) if not each.time):
        raise Refusal(_ACROSS_TIME)
    samples: Sequence[int | None] = [None] * len(wholes)
    axes: list[Any] = [each.samples for each in signals]
    if None not in axes and build.batch > 1:
        operands = [*zip(examples, axes, strict=True)]
        is_alike = call.draws and wholes[0].dim() == examples[0].dim()
        run = own.on(signals, constant)
        samples = axes[:1] if is_alike else probing.sample_axes(run, operands, build.batch)
    placed = {id(each): _at(build, name, start, not series, each).node for each in signals}

    def operand(x: Any) -> Any:
        return placed[id(x)] if isinstance(x, Signal) else build.constant(constant(x))

    result = build.add(own.function, *mapped(operand, own.args), **mapped(operand, own.kwargs))
    build.drawing.update([result] * call.draws)
    if isinstance(call.whole, Tensor):
        return Signal(result, call.whole, times[0], start, samples[0])
    items = [build.add(operator.getitem, result, place) for place in range(len(wholes))]
    found = zip(items, wholes, times, samples, strict=True)
    return [Signal(item, whole, time, start, axis) for item, whole, time, axis in found]


def _checked(
    node: Node, call: Call, own: Call, signals: Sequence[Signal]
) -> tuple[Callable[[Tensor], Tensor], list[Time]]:
    """Returns what the step takes of each constant, and where the results have their steps."""
    series, wholes = [each for each in signals if each.time], leaves(call.whole, Tensor)
    like: Any = series[0]
    operands: Any = [(each.whole, each.time) for each in series]

    def with_the_others(run: Any) -> Any:
        def on_series(tensors: Sequence[Tensor]) -> Any:
            rest = iter(tensors)
            return run([next(rest) if each.time else each.whole for each in signals])

        return on_series

    if call.draws and not _draws_for_each_step(node, like):
        raise Refusal("may share a random number among steps. Draw as torch.rand_like(x) does.")
    if own.function is Tensor.reshape:
        return nodes.itself, [_time_after_reshape(like, call.whole)]
    for constant in (nodes.itself, lambda x: _one_step(x, like)):
        on_step = with_the_others(own.on(signals, constant))
        try:
            steps = leaves(on_step([each.example() for each in series]), Tensor)
            times: Any = [probing.time_of(*x, like.time) for x in zip(wholes, steps, strict=True)]
            on_whole = with_the_others(call.on(signals, nodes.itself))
            if None not in times and (
                call.draws or probing.acts_on_each_step(on_whole, on_step, operands, times)
            ):
                return constant, times
        except (RuntimeError, ValueError, IndexError):  # One step does not fit its other arguments.
            continue
    raise Refusal(_ACROSS_TIME)


def _draws_for_each_step(node: Node, x: Signal) -> bool:
    """Probing cannot tell, since each trial would draw other numbers."""
    assert x.time is not None
    name = getattr(nodes.function_of(node), "__name__", "").partition(".")[0].rstrip("_")
    if name in _DRAWING_FOR_ROWS:
        return x.time.axis < x.whole.dim() - 1 and node.kwargs.get("dim") in (None, -1)
    return name in _DRAWING_FOR_EACH or ("dropout" in name and x.time.axis == 0)


def carried(build: Builder, name: str, layer: Layer, wholes: Sequence[Tensor]) -> list[Signal]:
    """Adds a layer and its states. Returns a `Signal` for each series, and each final state."""
    signals = leaves(layer[:3], Signal)
    start, like = _common_start(signals), next(filter(is_series, layer.inputs))
    if not all(x.time[:2] == (0, len(x.whole)) for x in signals if x.time) or any(
        map(is_series, leaves(layer[1:3], Signal))
    ):
        raise Refusal(
            "takes an axis as its time steps that is not the input's first. Give Stream a model "
            "for [T, batch, ...]."
        )
    inputs = [x if is_series(x) else _steady(build, name, x, like) for x in layer.inputs]
    wide = [x.value.whole if isinstance(x.value, Signal) else x.value for x in layer.starts]
    rests = [
        initial_state(x, each.shape, each.dtype, build.device)
        for each, x in zip(layer.starts, wide, strict=True)
    ]
    others = mapped(lambda x: x.whole if isinstance(x, Signal) else x, layer.others)

    def rows(index: int) -> list[Tensor]:
        found = [x.whole if isinstance(x, Signal) else x for x in inputs]
        return [x[index : index + 1] if len(x) > 1 else x for x in found]

    for index in range(-start):  # These steps come before the stream's first.
        rests = [*layer.advance(rows(index), rests, others)[layer.series :]]
    samples = _samples(build, layer, inputs, rows(0), rests, others)

    def operand(x: Any) -> Any:
        return (
            _at(build, name, start, False, x).node if isinstance(x, Signal) else build.constant(x)
        )

    found = zip(layer.starts, rests, samples[layer.series :], strict=True)
    states = [_Carried(build, name, start, *each) for each in found]
    given = mapped(operand, inputs), [each.now for each in states], mapped(operand, layer.others)
    result = build.add(layer.advance, *given)
    build.drawing.update([result] * layer.draws)
    items = [build.add(operator.getitem, result, at) for at in range(layer.series + len(states))]
    for state, item in zip(states, items[layer.series :], strict=True):
        state.follow_with(item)
    own = items[: len(items) - any(each.name == FEEDBACK for each in layer.starts)]
    results, end = [*zip(own, wholes, samples, strict=False)], start + len(wholes[0]) - 1
    return [
        Signal(item, y, Time(0, len(y)), start + layer.lead, axis)
        if place < layer.series
        else Signal(build.add(Tensor.to, item, y.dtype), y, None, end, axis)
        for place, (item, y, axis) in enumerate(results)
    ]


class _Carried:
    """A state of a layer that takes its first step at the time `start`."""

    def __init__(
        self, build: Builder, name: str, start: int, first: Start, rest: Tensor, axis: int | None
    ) -> None:
        self._until = functools.partial(build.until, like=rest, samples=axis)
        value, self._start = first.value, start
        is_computed = isinstance(value, Signal)
        self._state = build.state(
            name + first.name, torch.zeros_like(rest) if is_computed else rest, axis
        )
        # Unless the layer's own first step computes the state, it is set in the step before that.
        self._is_early = not is_computed or value.start < start
        self._first: Any = build.constant(rest)
        if is_computed:
            own = _at(build, name, start - self._is_early, True, value).node
            self._first = build.add(Tensor.to, own, first.dtype)
        self.now = self._state.node
        if not self._is_early:
            self.now = self._until(start, self._first, self.now)

    def follow_with(self, following: Node) -> None:
        if self._is_early and self._start > 0:
            following = self._until(self._start - 1, self._first, following)
        self._state.following = following


def _steady(build: Builder, name: str, x: Any, like: Signal) -> Any:
    """One step of a layer's input that is no series."""
    whole = x.whole if isinstance(x, Signal) else x
    if len(whole) > 1 and not Time(0, len(whole)).is_constant(whole):
        raise Refusal("has an input that is a different constant at each step. Pass it in x.")
    if not isinstance(x, Signal):
        return whole[:1]
    return x._replace(node=build.add(Tensor.narrow, x.node, 0, 0, 1), whole=whole[:1])


def _samples(
    build: Builder, layer: Layer, inputs: Any, rows: Any, rests: Sequence[Tensor], others: Any
) -> Sequence[int | None]:
    """The axis of the samples in each of the layer's series, and then in each state."""
    axes = {each.samples for each in inputs if is_series(each)}
    axis, count = axes.pop(), layer.series + len(rests)
    guess = [axis] * layer.series + [axis and axis - 1] * len(rests)
    fits = axis and all(x.dim() >= axis and x.shape[axis - 1] % build.batch == 0 for x in rests)
    if axes or not fits or build.batch == 1:
        return [None] * count
    if layer.draws:
        return guess
    places = [at for at, each in enumerate(inputs) if is_series(each)]

    def run(tensors: Sequence[Tensor]) -> Any:
        own = dict(zip(places, tensors, strict=False))
        given = [own.get(at, row) for at, row in enumerate(rows)]
        return layer.advance(given, tensors[len(places) :], others)

    operands = [*((rows[at], axis) for at in places), *((rest, axis - 1) for rest in rests)]
    found = probing.sample_axes(run, operands, build.batch)
    return found if found[layer.series :] == guess[layer.series :] else [None] * count
