"""Runs a model on proxies, and translates each call as it comes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from nirtorch.torch_tracer import NIRTorchTracer
from torch import Tensor, nn

from snncore import _torch
from snncore.compat.from_containers import FromContainers
from snncore.compat.from_snntorch import FromSnnTorch
from snncore.compat.from_spikingjelly import FromSpikingJelly
from snncore.compat.libraries import is_spikingjelly
from snncore.compat.spikingjelly.layer import MultiStepContainer
from snncore.errors import NirError
from snncore.exchange.exporting import layers, operations
from snncore.exchange.exporting.signal import Signal, passing_for_tensors
from snncore.exchange.exporting.values import Place, Value
from snncore.functional import scan
from snncore.memory.watching import is_users_hook
from snncore.nn.layer import companion_of
from snncore.nn.subclassing import class_of

# torch's layers that call only what `operations` can judge.
_SEEN_THROUGH = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, _torch.BatchNorm),
    *(nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
)


def is_stepping(module: nn.Module) -> bool:
    cls = type(module)
    is_theirs = cls.__name__ == "MultiStepContainer" and is_spikingjelly(cls, "layer")
    return isinstance(module, nn.Sequential) and (cls is MultiStepContainer or is_theirs)


class _Root(nn.Module):
    """Wraps the model, since a layer of ours cannot be the root of a trace."""

    def __init__(self, model: nn.Module, call: Callable[[], None]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self) -> None:
        self.call()


class Tracer(NIRTorchTracer):  # type: ignore[misc]
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, self.model_calls = place, 0
        self.furthest = 0  # How many calls it has translated.
        self.entered = 0  # How many calls of modules it has followed.
        self.names = {module: name for name, module in place.module.named_modules()}

    def progress(self) -> tuple[int, int, int]:
        """Of several traces that fail, the one with the most has the error to report."""
        return self.entered, 1, self.furthest

    def run(self, model: nn.Module, inputs: Sequence[Value]) -> list[Value]:
        results: list[Value] = []
        self.entered = self.furthest = 0

        def call() -> None:
            self.blank = self.graph.placeholder("blank")  # A proxy must have a node.
            if self.place.stale is None:
                self.place.stale = Signal(self, inputs[0])
            self.model_calls += 1
            with passing_for_tensors():
                returned = self._leaves(model(*[Signal(self, x) for x in inputs]))
            if not returned or not all(isinstance(each, Signal) for each in returned):
                raise self.place.refusal(
                    "returns what does not come from its input", "Return only tensors that do."
                )
            results.extend(each.value for each in returned)

        self.trace(_Root(model, call))
        return results

    def _leaves(self, returned: Any) -> list[Any]:
        return _torch.tree_leaves(returned)

    def getattr(self, name: str, value: Any, cache: Any) -> Any:
        """Keeps parameters as tensors, so that a pruned or parametrized weight is computed."""
        return value

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(each, Signal) for each in _torch.tree_leaves((args, kwargs))):
            return _torch.call_uncompiled(module, *args, **kwargs)
        with self._inside(module):
            self.entered += 1
            self._check(module, args)
            if is_stepping(module):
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

    def _needs_convert(self, module: nn.Module, args: Any) -> bool:
        libraries = (FromSpikingJelly, FromSnnTorch, FromContainers)
        is_theirs = any(library.has_neuron(type(module)) for library in libraries)
        return is_theirs and companion_of(module) is module

    def _check(self, module: nn.Module, args: Any) -> None:
        cls = type(module)
        if self._needs_convert(module, args):
            raise NirError(
                f"to_nir takes {self.place.where} only once snncore.convert has converted it, or "
                "inside a loop over time, such as snncore.over_time(model). If convert leaves it "
                "as it was, use the library's plain IFNode, LIFNode or Leaky."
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
                return self._layer(args[0], name, *args[1:], **kwargs)
        if getattr(target, "function", None) is scan:
            args, kwargs = target.arguments(*args)
            return layers.scanned(self.place, *args, **kwargs)
        function = getattr(Tensor, name) if isinstance(target, str) else target
        if not (getattr(function, "__module__", None) or "torch").startswith(
            ("torch", "_operator")
        ):
            raise operations.unknown(self.place, "", "calls a step or a function of its own")
        plain = name.removesuffix("_") if not name.endswith("__") else name.strip("_")
        if is_in_place := name == f"{plain}_":
            function = getattr(Tensor, plain, function)
        given = _torch.tree_map_only(Signal, lambda each: each.value, (args, kwargs))
        result = self._operation(plain, function, *given)
        first: Any = args[0] if args else None
        if is_in_place:
            if not isinstance(first, Signal):
                raise self.place.refusal(
                    "keeps its input in a tensor", "Write x = x + y for x += y."
                )
            return first.change_to(result)
        memory = first.memory if plain in operations.VIEWS and isinstance(first, Signal) else None
        return _torch.tree_map_only(Value, lambda value: Signal(self, value, memory), result)

    def _layer(self, module: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
        return layers.translate(self.place, companion_of(module), method, *args, **kwargs)

    def _operation(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        return operations.translate(self.place, name, function, args, kwargs)
