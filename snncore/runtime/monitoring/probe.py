"""A monitored layer has a `Probe`, and hands it tensors to measure for each monitor."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from snncore import _torch
from snncore.memory.watching import current_mode
from snncore.runtime.autograd import call_before_backward
from snncore.runtime.monitoring.measures import MEASURES, Form, Settings
from snncore.runtime.op_call import is_stored

ATTRIBUTE = "_snncore_probe"
_probes: dict[str, "Probe"] = {}  # By key. Compiled code can hold only that.


class Backward:
    """Whether a backward pass has freed what the call saved."""

    has_freed = False

    def __init__(self, results: Iterable[Any]) -> None:
        call_before_backward(self._note, results)

    def _note(self) -> None:
        self.has_freed |= not (_torch.FUSION.missing or _torch.backward_keeps_graph())


Sink = Callable[[Any, Settings, Backward], None]


class Probe:
    """Compiled code depends on its `key` alone, which is the same under the next monitor."""

    def __init__(self, layer: nn.Module, settings: Settings) -> None:
        self.settings, self.key, self._identity = settings, "", id(layer)
        self.sinks: dict[Sink, bool] = {}  # With whether each wants the output recorded.

    def update(self) -> None:
        """Call it after a change to `sinks`."""
        _probes.pop(self.key, None)
        if self.sinks:
            if any(self.sinks.values()) != self.settings.records:
                self.settings = self.settings._replace(records=not self.settings.records)
            self.key = f"{self._identity} {self.settings[:4]}"  # The rest comes with each call.
            _probes[self.key] = self

    def observe(
        self, kind: str, *tensors: Tensor | None, form: str = "time_first", is_binary: bool = False
    ) -> None:
        """`kind` names a function in `MEASURES`."""
        if not is_dynamo_compiling():
            observe_now(kind, self.key, tensors, form, is_binary)
        elif _torch.compiles_for_us():
            OP(kind, self.key, list(tensors), form, is_binary)
        else:
            _observe_outside_graphs(kind, self.key, tensors, form, is_binary)

    def observe_feedback(
        self, weight: Tensor, output: Tensor, first: object, lengths: Tensor | None = None
    ) -> None:
        """For a weight that gets `first`, and then each step of `output` but the last."""
        self.observe("weight", weight)
        self.observe("feedback", sent_back(output, first), lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not monitored."""
        return type(None), ()


def sent_back(output: Tensor, first: object) -> Tensor:
    output = output.detach()
    if isinstance(first, Tensor):
        return torch.cat([first.detach().to(output).expand_as(output[:1]), output[:-1]])
    return torch.cat([torch.zeros_like(output[:1]), output[:-1]])


def probe_of(module: nn.Module) -> Probe | None:
    return getattr(module, ATTRIBUTE) if ATTRIBUTE in module.__dict__ else None


def settings_of(key: str, form: str, is_binary: bool) -> Settings:
    return _probes[key].settings._replace(form=Form(form), is_binary=is_binary)


def is_wanted(key: str) -> bool:
    """A call that checkpointing repeats has been counted already."""
    return key in _probes and not _torch.in_backward()


def observe_now(
    kind: str, key: str, tensors: Sequence[Tensor | None], form: str, is_binary: bool
) -> None:
    if not is_wanted(key) or is_stored() or _torch.is_fx_tracing():
        return
    settings = settings_of(key, form, is_binary)

    def run(*given: Any) -> None:
        backward = Backward(given if kind == "firing" else ())
        deliver(key, MEASURES[kind](settings, *given), settings, backward)

    if mode := current_mode():
        mode.run_unseen(run, tensors)
    else:
        run(*tensors)


_observe_outside_graphs = _torch.outside_graphs(observe_now)


def deliver(key: str, measured: object, settings: Settings, backward: Backward) -> None:
    for sink in [*_probes[key].sinks]:
        sink(measured, settings, backward)


# It marks the place in Dynamo's graph, and our backend replaces it.
torch.library.define(
    "snncore::observe", "(str kind, str key, Tensor?[] tensors, str form, bool is_binary) -> ()"
)
torch.library.impl("snncore::observe", "CompositeImplicitAutograd", lambda *_: None)
OP = torch.ops.snncore.observe.default
