"""Runs a model on proxies, and translates each call as it comes."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import nir
import numpy as np
import torch
from nirtorch.torch_tracer import NIRTorchTracer
from torch import Tensor, nn

from snncore import _torch
from snncore.compat.from_containers import FromContainers
from snncore.compat.from_snntorch import FromSnnTorch
from snncore.compat.from_spikingjelly import FromSpikingJelly
from snncore.compat.libraries import is_spikingjelly
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.compat.spikingjelly.layer import MultiStepContainer
from snncore.errors import NirError
from snncore.exchange.exporting import layers, operations, states
from snncore.exchange.exporting.builder import Node, graph_of
from snncore.exchange.exporting.signal import Signal, passing_for_tensors
from snncore.exchange.exporting.values import Place, Value, in_order, refusal
from snncore.memory.watching import is_users_hook
from snncore.nn.example_run import leaving_no_trace
from snncore.nn.layer import companion_of
from snncore.nn.subclassing import class_of

# torch's layers that call only what `operations` can judge.
_SEEN_THROUGH = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, _torch.BatchNorm),
    *(nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
)
_STEP, _SEQUENCE = ("b",), ("a", "b")  # The letters of the axes before the features.
_ONE_STEP = (
    "Its neurons take one step a call, as snnTorch's do and those with step_mode='s', so the "
    "example is [batch, ...]."
)


def export(model: nn.Module, examples: Sequence[Tensor], dt: float) -> Any:
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no parameters yet. Call it once first.")
    leads: list[tuple[str, ...]] = [_STEP] if _takes_one_step(model) else [_SEQUENCE]
    if leads == [_SEQUENCE] and any(FromSnnTorch.has_neuron(type(m)) for m in model.modules()):
        # Only a trace shows whether snnTorch's cells are called, or scan.
        leads = [_STEP, _SEQUENCE] if examples[0].dim() > 2 else [_STEP]
    failures = []
    for lead in leads:
        _check_examples(examples, len(lead))
        sizes = dict(zip(lead, examples[0].shape, strict=False))
        tracer = _Tracer(Place("", model, examples[0], dt, sizes))
        with leaving_no_trace(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            try:
                return _graph_for_any_size(tracer, model.eval(), examples)
            except NirError as error:
                if lead == _STEP:
                    error.add_note(_ONE_STEP)
                failures.append((tracer.furthest, error))
    raise max(failures, key=lambda failure: failure[0])[1]


def _check_examples(examples: Sequence[Tensor], leading: int) -> None:
    for x in examples:
        if x.dim() <= leading or x.shape[:leading] != examples[0].shape[:leading]:
            raise ValueError(
                f"each example must be [{'T, ' * (leading - 1)}batch, features, ...], but got "
                f"{[list(x.shape) for x in examples]}"
            )


def _graph_for_any_size(tracer: "_Tracer", model: nn.Module, examples: Sequence[Tensor]) -> Any:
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


def _graph(tracer: "_Tracer", model: nn.Module, examples: Sequence[Tensor]) -> Any:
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
    return not _is_stepping(model) and any(map(_takes_one_step, model.children()))


def _is_stepping(module: nn.Module) -> bool:
    cls = type(module)
    is_theirs = cls.__name__ == "MultiStepContainer" and is_spikingjelly(cls, "layer")
    return isinstance(module, nn.Sequential) and (cls is MultiStepContainer or is_theirs)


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


class _Root(nn.Module):
    """Wraps the model, since a layer of ours cannot be the root of a trace."""

    def __init__(self, model: nn.Module, call: Callable[[], None]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self) -> None:
        self.call()


class _Tracer(NIRTorchTracer):  # type: ignore[misc]
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, self.model_calls = place, 0
        self.furthest = 0  # How many calls it has translated.
        self.names = {module: name for name, module in place.module.named_modules()}

    def run(self, model: nn.Module, inputs: Sequence[Value]) -> list[Value]:
        results: list[Value] = []

        def call() -> None:
            self.blank = self.graph.placeholder("blank")  # A proxy must have a node.
            if self.place.stale is None:
                self.place.stale = Signal(self, inputs[0])
            self.model_calls += 1
            with passing_for_tensors():
                returned = _torch.tree_leaves(model(*[Signal(self, x) for x in inputs]))
            if not returned or not all(isinstance(each, Signal) for each in returned):
                raise self.place.refusal(
                    "returns what does not come from its input", "Return only tensors that do."
                )
            results.extend(each.value for each in returned)

        self.trace(_Root(model, call))
        return results

    def getattr(self, name: str, value: Any, cache: Any) -> Any:
        """Keeps parameters as tensors, so that a pruned or parametrized weight is computed."""
        return value

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(each, Signal) for each in _torch.tree_leaves((args, kwargs))):
            return _torch.call_uncompiled(module, *args, **kwargs)
        with self._inside(module):
            self._check(module)
            if _is_stepping(module):
                return self._each_step(module, *args, **kwargs)
            return _torch.call_uncompiled(module, *args, **kwargs)

    @contextlib.contextmanager
    def _inside(self, module: nn.Module) -> Iterator[None]:
        place = self.place
        outer = place.name, place.module
        place.name, place.module = self.names.get(module, place.name), module
        try:
            yield
        except NirError:
            raise
        except Exception as error:
            raise NirError(
                f"to_nir cannot follow {place.where} on this example: {error!s:.400}"
            ) from error
        finally:
            place.name, place.module = outer

    def _check(self, module: nn.Module) -> None:
        cls = type(module)
        libraries = (FromSpikingJelly, FromSnnTorch, FromContainers)
        if any(library.has_neuron(cls) for library in libraries) and companion_of(module) is module:
            raise NirError(
                f"to_nir takes {self.place.where} only once snncore.convert has converted it. "
                "If that leaves it as it was, use the library's plain IFNode, LIFNode or Leaky."
            )
        # The class that a parametrization puts on top is torch's, whatever the module is.
        is_leaf = cls is class_of(module) and self.is_leaf_module(module, self.place.name)
        if is_leaf and not isinstance(module, _SEEN_THROUGH):
            raise operations.unknown(self.place, cls.__name__, "is none of NIR's nodes")

    def _each_step(self, container: Any, x: Signal) -> Signal:
        """Translates a `MultiStepContainer` as its layers, since NIR's nodes take one step."""
        if any(map(is_users_hook, _torch.own_hooks(container))):
            raise self.place.refusal("has a hook", "Remove it for the export.")
        layers.check_time(self.place, whole := x.value, 0)
        x = x.standing_for(Value(whole.sources, whole.meta[0], whole.axes[1:]))
        for layer in container:
            x = layer(x)
        meta = x.value.meta.new_empty(len(whole.meta), *x.shape)
        return x.standing_for(Value(x.value.sources, meta, (whole.axes[0], *x.value.axes)))

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, **_: Any) -> Any:
        if target is torch.zeros_like and args and args[0] is self.place.stale:
            return torch.zeros(0)  # This is how snnTorch resets a state.
        result = self._translate(kind, target, args, kwargs)
        self.furthest += 1
        return result

    def _translate(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        if kind == "get_attr":
            return self.root.get_submodule(target)
        if kind == "call_module":
            target, args = "forward", (self.root.get_submodule(target), *args)
        name = target if isinstance(target, str) else target.__name__
        if args and isinstance(args[0], nn.Module):
            with self._inside(args[0]):
                return layers.translate(
                    self.place, companion_of(args[0]), name, *args[1:], **kwargs
                )
        function = getattr(Tensor, name) if isinstance(target, str) else target
        if not (getattr(function, "__module__", None) or "torch").startswith(
            ("torch", "_operator")
        ):
            raise operations.unknown(self.place, "", "calls a step or a function of its own")
        plain = name.removesuffix("_") if not name.endswith("__") else name.strip("_")
        given = _torch.tree_map_only(Signal, lambda each: each.value, (args, kwargs))
        value = operations.translate(self.place, plain, function, *given)
        first = args[0] if args else None
        if name == f"{plain}_":
            if not isinstance(first, Signal):
                raise self.place.refusal(
                    "keeps its input in a tensor", "Write x = x + y for x += y."
                )
            return first.change_to(value)
        if plain in operations.VIEWS and isinstance(first, Signal):
            return Signal(self, value, first.memory)
        return Signal(self, value)
