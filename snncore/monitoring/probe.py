"""A monitored layer has a `Probe`, and hands it tensors to measure for each monitor."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from snncore import _torch
from snncore.memory.watching import current_mode
from snncore.monitoring.measures import MEASURES, Form, Settings
from snncore.nn.probe import sent_back
from snncore.runtime.autograd import call_before_backward
from snncore.runtime.op_call import is_stored

_probes: dict[str, "Probe"] = {}  # By key, since compiled code can hold a string and no probe.


class Backward:
    """Sets its `flags` when a backward pass frees what the call saved.

    The graph holds this object, so a flag must not hold the graph.
    """

    def __init__(self, results: Iterable[Any]) -> None:
        self.flags: list[threading.Event] = []
        call_before_backward(self._note, results)

    def _note(self) -> None:
        """Sets each flag once, though every layer of a compiled model calls it."""
        if not (_torch.FUSION.missing or _torch.backward_keeps_graph()):
            flags, self.flags = self.flags, []
            for flag in flags:
                flag.set()


Sink = Callable[[Any, Settings, Backward], None]


class Wishes(NamedTuple):
    """What one monitor asks of a probe."""

    records: bool
    backward_pass: object  # The backward pass that was running when the monitor was entered.


class Probe:
    """Measures one layer for all monitors that are on.

    Compiled code depends only on the `key`, which is the same under the next monitor.
    """

    def __init__(self, layer: nn.Module, settings: Settings) -> None:
        self.settings, self.key, self._identity = settings, "", id(layer)
        self.sinks: dict[Sink, Wishes] = {}

    def update(self) -> None:
        """Renews the settings and the key, after a change to `sinks`."""
        _probes.pop(self.key, None)
        if self.sinks:
            records = any(wishes.records for wishes in self.sinks.values())
            self.settings = self.settings._replace(records=records)
            self.key = f"{self._identity} {self.settings[:4]}"  # Calls bring the other settings.
            _probes[self.key] = self

    def observe(
        self, kind: str, *tensors: Tensor | None, form: str = "time_first", is_binary: bool = False
    ) -> None:
        """Measures the tensors with the function that `kind` names in `MEASURES`."""
        if not is_dynamo_compiling():
            observe_now(kind, self.key, tensors, form, is_binary)
        elif _torch.compiles_for_us():
            OP(kind, self.key, list(tensors), form, is_binary)
        else:
            _observe_outside_graphs(kind, self.key, tensors, form, is_binary)

    def observe_feedback(
        self, weight: Tensor, output: Tensor, first: object, lengths: Tensor | None = None
    ) -> None:
        """Measures a weight that gets `first`, and then each step of `output` but the last."""
        self.observe("weight", weight)
        self.observe("feedback", sent_back(output, first), lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not monitored."""
        return type(None), ()


def settings_of(key: str, form: str, is_binary: bool) -> Settings:
    return _probes[key].settings._replace(form=Form(form), is_binary=is_binary)


def sinks_of(key: str) -> list[Sink]:
    """Returns the sinks that want the current call.

    A call that checkpointing repeats is new only to a monitor that is repeated with it.
    """
    sinks = _probes[key].sinks if key in _probes else {}
    if not _torch.in_backward():
        return [*sinks]
    running = _torch.backward_pass()
    return [sink for sink, wishes in [*sinks.items()] if wishes.backward_pass == running]


def observe_now(
    kind: str, key: str, tensors: Sequence[Tensor | None], form: str, is_binary: bool
) -> None:
    if not (sinks := sinks_of(key)) or is_stored() or _torch.is_fx_tracing():
        return
    settings = settings_of(key, form, is_binary)

    def run(*given: Any) -> None:
        backward = Backward(given if kind == "firing" else ())
        measured = MEASURES[kind](settings, *given)
        for sink in sinks:
            sink(measured, settings, backward)

    if mode := current_mode():
        mode.run_unseen(run, *tensors)
    else:
        run(*tensors)


_observe_outside_graphs = _torch.outside_graphs(observe_now)


# This op marks a measurement's place in Dynamo's graph. Our backend replaces it.
torch.library.define(
    "snncore::observe", "(str kind, str key, Tensor?[] tensors, str form, bool is_binary) -> ()"
)
torch.library.impl("snncore::observe", "CompositeImplicitAutograd", lambda *_: None)
OP = torch.ops.snncore.observe.default
