"""Runs a model on proxies, and translates each call as it comes."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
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
from snncore.compat.patches import Converted
from snncore.compat.spikingjelly._base_node import BaseNode
from snncore.compat.spikingjelly._feedback import FusedFeedback
from snncore.compat.spikingjelly.layer import MultiStepContainer
from snncore.errors import NirError
from snncore.exchange.exporting import layers, operations, states
from snncore.exchange.exporting.builder import Node, graph_of
from snncore.exchange.exporting.signal import Signal, passing_for_tensors
from snncore.exchange.exporting.values import Place, Value, in_order, refusal
from snncore.fusion.example_run import leaving_no_trace
from snncore.memory.watching import is_users_hook
from snncore.nn.subclassing import class_of

# torch's layers that call only what `operations` can judge.
_SEEN_THROUGH = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, _torch.BatchNorm),
    *(nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
)


def export(model: nn.Module, examples: Sequence[Tensor], dt: float) -> Any:
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no parameters yet. Call it once first.")
    lead = ("b",) if _takes_one_step(model) else ("a", "b")
    for x in examples:
        if x.dim() <= len(lead) or x.shape[: len(lead)] != examples[0].shape[: len(lead)]:
            raise ValueError(
                f"each example must be [{'T, ' * (len(lead) - 1)}batch, features, ...], but got "
                f"{[list(x.shape) for x in examples]}"
            )
    given = dict(zip(lead, examples[0].shape, strict=False))
    tracer = _Tracer(place := Place("", model, examples[0], dt, given))

    def trace(for_one: int) -> Any:
        """An axis of size 1 could not be followed through a reshape, so it gets another size."""
        place.sizes = {axis: size if size > 1 else for_one for axis, size in given.items()}
        return _graph(tracer, model.eval(), examples)

    with leaving_no_trace(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            graph = trace(2)
        except NirError as error:
            if len(lead) == 1:
                error.add_note("Its neurons have step_mode='s', so the example is [batch, ...].")
            raise
        with warnings.catch_warnings(action="ignore"):  # Only a second call shows what is carried.
            _check_same(graph, trace(3))
    if place.inclusive:
        others = len(place.inclusive) - 1
        warnings.warn(
            f"{place.inclusive[0]}{f', like {others} more,' * bool(others)} fires on >=, and NIR "
            "fires on >, so a voltage of exactly the threshold loses its spike. To train by NIR's "
            "rule, use a surrogate with strict=True.",
            RuntimeWarning,
            stacklevel=3,
        )
    return graph


def _graph(tracer: "_Tracer", model: nn.Module, examples: Sequence[Tensor]) -> Any:
    place = tracer.place
    place.carriers, place.inclusive = set(), []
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
            "changes from call to call, or with the size of the example",
            "Draw no random numbers in eval mode, count no calls, and give the example its real T.",
        )


def _takes_one_step(model: nn.Module) -> bool:
    """As SpikingJelly's do by default."""
    if isinstance(model, BaseNode | FusedFeedback):
        return bool(model.step_mode == "s")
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
    """A layer of ours cannot be the root of a trace."""

    def __init__(self, model: nn.Module, call: Callable[[], None]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self) -> None:
        self.call()


class _Tracer(NIRTorchTracer):  # type: ignore[misc]
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, self.model_calls = place, 0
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
        """Parameters stay tensors, so a pruned or parametrized weight is computed."""
        return value

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(each, Signal) for each in _torch.tree_leaves((args, kwargs))):
            return _torch.call_uncompiled(module, args, kwargs)
        with self._inside(module):
            self._check(module)
            if _is_stepping(module):
                return self._each_step(module, *args, **kwargs)
            return _torch.call_uncompiled(module, args, kwargs)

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
        if FromSnnTorch.has_neuron(cls):
            raise self.place.refusal(
                "is snnTorch's, whose reset comes a step later than NIR's",
                "Use snncore.LIF or snncore.SynapticLIF, or snnTorch's own export_to_nir.",
            )
        is_theirs = FromSpikingJelly.has_neuron(cls) or FromContainers.has_neuron(cls)
        if is_theirs and not isinstance(module, Converted):
            raise NirError(
                f"to_nir takes {self.place.where} only once snncore.convert has converted it. "
                "If that leaves it as it was, use the library's plain IFNode or LIFNode."
            )
        # The class that a parametrization puts on top is torch's, whatever the module is.
        is_leaf = cls is class_of(module) and self.is_leaf_module(module, self.place.name)
        if is_leaf and not isinstance(module, _SEEN_THROUGH):
            raise operations.unknown(self.place, cls.__name__, "is none of NIR's nodes")

    def _each_step(self, container: Any, x: Signal) -> Signal:
        """NIR's nodes take one step anyway."""
        if any(map(is_users_hook, _torch.own_hooks(container))):
            raise self.place.refusal("has a hook", "Remove it for the export.")
        layers.check_time(self.place, whole := x.value, 0)
        x = x.standing_for(Value(whole.sources, whole.meta[0], whole.axes[1:]))
        for layer in container:
            x = layer(x)
        meta = x.value.meta.new_empty(len(whole.meta), *x.shape)
        return x.standing_for(Value(x.value.sources, meta, (whole.axes[0], *x.value.axes)))

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, **_: Any) -> Any:
        if kind == "get_attr":
            return self.root.get_submodule(target)
        if kind == "call_module":
            target, args = "forward", (self.root.get_submodule(target), *args)
        name = target if isinstance(target, str) else target.__name__
        if args and isinstance(args[0], nn.Module):
            with self._inside(args[0]):
                return layers.translate(self.place, args[0], name, *args[1:], **kwargs)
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
