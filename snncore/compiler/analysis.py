"""Follows each BatchNorm's output through an example run, to find those that can fuse."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from snncore import _torch
from snncore.backends.selection import Preference
from snncore.compiler import calls
from snncore.compiler.deferred import Deferred, OutputUses, reveal
from snncore.compiler.mode import FusionMode
from snncore.nn.layer import SpikingLayer
from snncore.nn.norm_neuron import NormNeuron
from snncore.ops.batch_norm import BatchNormCall, Measure
from snncore.ops.conditions import layer_unfused_reason


class Finding(NamedTuple):
    """What the example run found for one BatchNorm.

    `chain` names the neuron, and then each module that its input passes. It is empty if the
    BatchNorm is left alone.
    """

    chain: list[str]
    verdict: str


class FusionAnalysis(FusionMode):
    """The example run's mode. It fuses and converts on any device, as the model may move later."""

    is_example = True

    def __init__(
        self, model: nn.Module, *, channels_last: bool, fused: Container[str] | None
    ) -> None:
        """`fused` names the BatchNorms to defer. None stands for all."""
        super().__init__(model, {}, channels_last=channels_last)
        self._names = {module: name for name, module in model.named_modules()}
        self._hooked = {module for module in self._names if _torch.is_hooked(module)}
        self._paired = {module.norm for module in self._names if isinstance(module, NormNeuron)}
        self._running: nn.Module | None = None
        self._calls: dict[nn.Module, list[tuple[OutputUses, torch.device, torch.dtype]]] = {}
        self._passed: dict[OutputUses, list[nn.Module]] = defaultdict(list)
        self._refused: dict[nn.Module, str] = {}
        self._fused = fused
        self.layout_objection: str | None = None  # Why channels-last must be off.

    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_compiling() and args and isinstance(args[0], Tensor):
            is_data = args[0].dim() > 2 and type(args[0]) is not nn.Parameter
            if (is_data and self.is_recomputed()) or func in calls.RAW_ACCESS:
                reason = "checkpointed code, an autograd.Function or raw access may rely on it"
                self.relies_on_layout(reason, False)
        return super().__torch_function__(func, types, args, kwargs)

    def relies_on_layout(self, reason: str, is_wrong: bool) -> None:
        self.layout_objection = self.layout_objection or reason

    def lacks_gradient(self, uses: OutputUses) -> None:
        """It has been read, so `findings` leaves its BatchNorm alone."""
        if uses.norm_key is None:
            self.relies_on_layout("it needs the gradient of a copy that layers skip", False)

    def cannot_change(self, uses: OutputUses, operation: str) -> None:
        self.lacks_gradient(uses)

    def wants_channels_last(self, x: Tensor) -> bool:
        return True

    def deferred_norms(self) -> set[str]:
        return {self._names[norm] for norm in self._calls}

    def watch(self, forward: Callable[[], object]) -> None:
        with self._hooks():
            self.run(forward)

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as handles:
            for module in self._names:
                if not isinstance(module, torch.jit.ScriptModule):
                    options = {"prepend": True, "with_kwargs": True}
                    handles.enter_context(module.register_forward_pre_hook(self._enter, **options))
                    handles.enter_context(module.register_forward_hook(self._leave, prepend=True))
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        running = module if isinstance(module, _torch.BatchNorm) else None
        return None if is_compiling() else self._pass(module, (args, kwargs), running)

    def _leave(self, module: nn.Module, args: Any, outputs: Any) -> Any:
        return None if is_compiling() else self._pass(module, outputs, None)

    @_torch.never_compiled
    def _pass(self, module: nn.Module, values: Any, running: nn.Module | None) -> Any:
        """Records the deferred tensors that pass a module. The user's hooks get ordinary ones."""
        self._running = running
        deferred = [value for value in _torch.tree_leaves(values) if isinstance(value, Deferred)]
        for value in deferred:
            self._passed[value.pending.uses].append(module)
        if deferred and module in self._hooked:
            return _torch.tree_map_only(Deferred, lambda value: reveal(value, "a hook"), values)
        return None

    def admit(self, call: BatchNormCall) -> tuple[Measure, OutputUses] | None:
        norm, x = self._running, call.input
        if norm is None or isinstance(norm, nn.SyncBatchNorm) or norm in self._paired:
            return None
        if self._fused is not None and self._names[norm] not in self._fused:
            self._refused[norm] = "the model fails with any BatchNorm fused"
        elif norm in self._hooked:
            self._refused[norm] = _hook_on("it")
        elif self.is_recomputed():
            self._refused[norm] = "it runs under checkpointing, or inside an autograd.Function"
        elif not self._is_ours(x) or not (measure := call.measurer(Preference.current())):
            self._refused[norm] = "its input is not a plain, dense tensor"
        else:
            uses = OutputUses(id(norm), is_example=True)
            self._calls.setdefault(norm, []).append((uses, x.device, x.dtype))
            return measure, uses
        return None

    def findings(self) -> dict[str, Finding]:
        norms = (module for module in self._names if isinstance(module, _torch.BatchNorm))
        return {self._names[norm]: self._finding(norm) for norm in norms}

    def _finding(self, norm: nn.Module) -> Finding:
        if norm in self._paired:
            return Finding([], "is in a NormNeuron, which does its own fusing")
        if reason := self._objection(norm):
            return Finding([], f"is left alone: {reason}")
        all_uses = [uses for uses, *_ in self._calls[norm]]
        first, device, dtype = self._calls[norm][0]
        neuron = first.neurons[0]
        assert isinstance(neuron, SpikingLayer)
        passed = (neuron, *(module for uses in all_uses for module in self._passed[uses]))
        chain = [self._names[module] for module in dict.fromkeys(passed)]
        partners = f"{'a max-pooling and ' * first.is_pooled}the neuron {chain[0]!r}"
        if reason := layer_unfused_reason(neuron, neuron._preference(), device, dtype):
            return Finding(chain, f"can fuse with {partners}, but runs before it here: {reason}")
        return Finding(chain, f"is fused with {partners}")

    def _objection(self, norm: nn.Module) -> str | None:
        if isinstance(norm, nn.SyncBatchNorm):
            return "it is a SyncBatchNorm, whose statistics come from several processes"
        if norm in self._refused or norm not in self._calls:
            return self._refused.get(norm, "the example inputs do not reach it")
        for uses, *_ in self._calls[norm]:
            for module in filter(self._hooked.__contains__, self._passed[uses]):
                return _hook_on(repr(self._names[module]))
            if uses.readers:
                reader = uses.readers[0]
                if uses.neurons:
                    return f"its output has a second reader: {reader}"
                if reader == "scan_forward":
                    return "its neuron does not get the channels as one axis, through views alone"
                return f"its output has a reader that is not a neuron: {reader}"
            if len(uses.neurons) > 1:
                return "its output has a second reader: another neuron"
            if not uses.neurons or uses.neurons[0] not in self._names:
                return "no neuron of the model reads its output"
        return None


def _hook_on(name: str) -> str:
    return f"a hook on {name}, or its compiled code, would see a different tensor"
