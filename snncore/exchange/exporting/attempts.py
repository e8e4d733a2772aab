"""Traces a model in each way that it may take time, and at several sizes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor, nn

from snncore.compat.from_snntorch import FromSnnTorch
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.errors import NirError
from snncore.exchange.exporting import states
from snncore.exchange.exporting.builder import Node, graph_of
from snncore.exchange.exporting.loops.fitting import FITTED_STEPS
from snncore.exchange.exporting.loops.tracing import LoopTracer
from snncore.exchange.exporting.tracing import Tracer, is_stepping
from snncore.exchange.exporting.values import Place, Value, in_order, refusal
from snncore.nn.example_run import leaving_no_trace
from snncore.nn.layer import companion_of
from snncore.nn.resetting import reset_all

_STEP, _SEQUENCE = ("b",), ("a", "b")  # The letters of the axes before the features.
_ONE_STEP = (
    "Its neurons take one step a call, as snnTorch's do and those with step_mode='s', so the "
    "example is [batch, ...]."
)


def export(model: nn.Module, examples: Sequence[Tensor], dt: float) -> Any:
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no parameters yet. Call it once first.")
    ways: list[tuple[type[Tracer], tuple[str, ...]]] = [(Tracer, _SEQUENCE)]
    if _takes_one_step(model):
        ways = [(Tracer, _STEP)]
    elif any(FromSnnTorch.has_neuron(type(m)) for m in model.modules()):
        # Only a trace shows whether snnTorch's cells are called, or scan.
        ways = [(Tracer, _STEP), (Tracer, _SEQUENCE)][: 1 + (examples[0].dim() > 2)]
    failures = []
    ways += [(LoopTracer, _SEQUENCE), (LoopTracer, _STEP)]
    for cls, lead in ways:
        sizes = dict(zip(lead, examples[0].shape, strict=False))
        tracer = cls(Place("", model, examples[0], dt, sizes))
        with leaving_no_trace(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            try:
                _check_examples(examples, len(lead))
                if isinstance(tracer, LoopTracer):
                    return _graph_of_loop(tracer, model.eval(), examples)
                return _graph_for_any_size(tracer, model.eval(), examples)
            except ValueError as error:
                if (cls, lead) == (Tracer, _STEP) and isinstance(error, NirError):
                    error.add_note(_ONE_STEP)
                failures.append((tracer.progress(), error))
    raise max(failures, key=lambda failure: failure[0])[1]


def _check_examples(examples: Sequence[Tensor], leading: int) -> None:
    for x in examples:
        if x.dim() <= leading or x.shape[:leading] != examples[0].shape[:leading]:
            raise ValueError(
                f"each example must be [{'T, ' * (leading - 1)}batch, features, ...], but got "
                f"{[list(x.shape) for x in examples]}"
            )


def _graph_of_loop(tracer: LoopTracer, model: nn.Module, examples: Sequence[Tensor]) -> Any:
    """Each trace starts from rest. A second one finds what depends on T, the batch or chance."""
    given = tracer.place.sizes

    def trace(*choices: Mapping[str, int]) -> Any:
        """Tries each, since the model may be written for one size of an axis."""
        tried = [{**given, **each} for each in choices]
        distinct = [sizes for at, sizes in enumerate(tried) if sizes not in tried[at + 1 :]]
        for sizes in distinct:
            tracer.place.sizes = sizes
            torch.rand(1, device=examples[0].device)  # Or each trace would draw the same numbers.
            with leaving_no_trace(model):
                reset_all(model.modules())
                try:
                    return _graph(tracer, model, examples)
                except NirError:
                    if tracer.has_run or sizes is distinct[-1]:
                        raise

    def choices(sizes: Mapping[str, int]) -> list[Mapping[str, int]]:
        return [sizes, *({axis: size} for axis, size in sizes.items()), {}]

    enough = {axis: max(size, FITTED_STEPS) for axis, size in given.items()}
    graph = trace(*choices(enough))
    with warnings.catch_warnings(action="ignore"):
        larger = {axis: size + 1 + (axis == "a") for axis, size in enough.items()}
        _check_same(graph, trace(*choices(larger)))
    return graph


def _graph_for_any_size(tracer: Tracer, model: nn.Module, examples: Sequence[Tensor]) -> Any:
    """Traces at other sizes too, to find a constant that comes from T or the batch."""
    given = tracer.place.sizes

    def trace(sizes: Mapping[str, int]) -> Any:
        # An axis of size 1 could not be followed through a reshape.
        tracer.place.sizes = {axis: max(size, 2) for axis, size in {**given, **sizes}.items()}
        return _graph(tracer, model, examples)

    def is_confirmed(sizes: Mapping[str, int]) -> bool:
        try:
            again = trace(sizes)
        except NirError:  # The model may be written for one size of an axis, as by a view.
            return len(sizes) > 1 and any([is_confirmed({a: n}) for a, n in sizes.items()])  # noqa: C419
        _check_same(graph, again)
        return True

    graph = trace({})
    with warnings.catch_warnings(action="ignore"):
        # Each axis is small once, and large once.
        small = {axis: 2 if size > 2 else 3 for axis, size in given.items()}
        large = {axis: 2 * size + 1009 for axis, size in given.items()}
        probes = [small | {"b": large["b"]}, large | {"b": small["b"]}]
        if not any([*map(is_confirmed, probes)]):
            _check_same(graph, trace({}))  # Only a second call shows what is carried.
    return graph


def _graph(tracer: Tracer, model: nn.Module, examples: Sequence[Tensor]) -> Any:
    place = tracer.place
    place.carriers = set()
    values = [_input(name, x, place.sizes) for name, x in _ports("input", examples)]
    outputs = [_output(*named) for named in _ports("output", tracer.run(model, values))]
    with states.at_rest(place):
        return graph_of([value.sources[0] for value in values], outputs)


def _check_same(graph: Any, again: Any) -> None:
    def differs(name: str) -> bool:
        first, second = (
            (name in g.nodes and g.nodes[name].to_dict(), [e for e in g.edges if e[1] == name])
            for g in (graph, again)
        )
        try:
            np.testing.assert_equal(first, second)
        except AssertionError:
            return True
        return False

    for name in filter(differs, graph.nodes | again.nodes):
        raise refusal(
            repr(name),
            "changes from call to call, or with T or the batch size",
            "Draw no random numbers in eval mode, count no calls, and write a number in the place "
            "of a size such as x.shape[0].",
        )


def _takes_one_step(model: nn.Module) -> bool:
    """Whether its neurons take one step a call, as SpikingJelly's do by default."""
    if isinstance(layer := companion_of(model), BaseNode | FusedFeedback):
        return bool(layer.step_mode == "s")
    return not is_stepping(model) and any(map(_takes_one_step, model.children()))


def _ports(name: str, values: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(name if len(values) == 1 else f"{name}_{at}", x) for at, x in enumerate(values)]


def _input(name: str, x: Tensor, sizes: dict[str, int]) -> Value:
    shape = tuple(x.shape[len(sizes) :])
    node = Node(name, nir.Input(np.array(shape)), [], shape, shape)
    meta = torch.empty(*sizes.values(), *shape, dtype=x.dtype, device="meta")
    return Value((node,), meta, in_order([*sizes], len(shape)))


def _output(name: str, x: Value) -> Node:
    positions = [axis for axis in x.axes if isinstance(axis, int)]
    if positions != sorted(positions):
        raise NirError("NIR cannot express the model's output: its axes are reordered. Keep them.")
    return Node(name, nir.Output(np.array(x.shape)), [*x.sources], x.shape, x.shape)
