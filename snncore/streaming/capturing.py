"""Runs a model on an example, and captures that call as one graph whose loops are lifted."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from snncore import _torch
from snncore.compiler.backend import Backend
from snncore.compiler.capture import Capture, capture_paused
from snncore.compiler.findings import Report, reporting_to
from snncore.compiler.over_time import OverTime
from snncore.compiler.runnable import runnable
from snncore.compiler.single_steps import count_steps
from snncore.compiler.stateless import undo_stateless
from snncore.errors import SnnError
from snncore.nn.example_run import leaving_no_trace
from snncore.nn.resetting import reset_all
from snncore.streaming.doubts import Doubt
from snncore.streaming.signals import Refusal
from snncore.streaming.step import Step
from snncore.streaming.translating import Translation

Model = nn.Module | OverTime


def owner_of(model: Model) -> nn.Module:
    return model.owner if isinstance(model, OverTime) else model


def _call(_: nn.Module, model: Model, x: Tensor) -> Any:
    return model(x) if isinstance(model, OverTime) else _torch.call_uncompiled(model, x)


def run_plain(model: Model, x: Tensor) -> Any:
    """The model's own results from rest, in eval mode."""
    with leaving_no_trace(owner := owner_of(model)), capture_paused():
        _prepare(owner)
        outputs, layer = count_steps([*owner.modules()], lambda: _call(owner, model, x.clone()))
    if layer is not None:
        raise SnnError(
            f"this {type(layer).__name__} takes one time step in a call of the model, but Stream "
            "needs a model for [T, batch, ...]. Pass snncore.over_time(model)."
        )
    return outputs


def _prepare(owner: nn.Module) -> None:
    undo_stateless(owner)
    reset_all(owner.eval().modules())


@dataclasses.dataclass(frozen=True, eq=False)
class _Translating(Backend):
    """Runs each graph node by node, and translates it on the way."""

    example: Any = None
    # One for each graph that has run. It is None if that graph does not take the example itself.
    runs: list[Translation | None] = dataclasses.field(default_factory=list)
    __hash__, __eq__ = object.__hash__, object.__eq__

    def _compiled(self, captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._prepare(captured)
        module = runnable(captured, captured.graph)

        def run(*given: Any) -> Any:
            translation = Translation(module, given, self.example)
            self.runs.append(translation if translation.has_input else None)
            return translation.results

        return run


def cannot_stream(reason: str) -> SnnError:
    return SnnError(f"Stream cannot take this model a step at a time: {reason}")


def capture_step(
    model: Model, example: Tensor, *, may_repeat: bool = True
) -> tuple[Step, list[Doubt]]:
    """The model's step, and why it may not hold after the example. The model stays as it was."""
    with leaving_no_trace(owner := owner_of(model)):
        for _ in range(2):  # A first call may take a branch that ends a graph.
            report, x = Report(owner), example.clone()
            _prepare(owner)
            with reporting_to(report):
                backend = _Translating(example=x)
                outputs = Capture(backend).run(_call, owner, (model, x), {})
            breaks = [row for row in report.findings if row.kind == "break"]
            if not breaks:
                break
    if breaks:
        raise SnnError(
            f"Stream needs the model as one graph. At {breaks[0].name}, {breaks[0].text}"
        )
    translation = backend.runs[0] if len(backend.runs) == 1 else None
    if translation is None:
        raise SnnError(
            "Stream needs the model as one graph that reads its input. "
            "print(snncore.explain(model, example)) shows what is in the way."
        )
    if translation.missing_steps and may_repeat:
        count = 2 + translation.missing_steps // len(example)
        return capture_step(model, torch.cat([example] * count), may_repeat=False)
    doubts = [*translation.doubts]
    for at, (horizon, drift) in report.later_steps.items():
        if drift:
            doubts.append(Doubt(f"the loop at {at.name} may change in later steps, since {drift}."))
        elif len(example) < horizon < math.inf:
            doubts.append(Doubt(f"the loop at {at.name} compares t with T.", int(horizon) + 3))
    try:
        return translation.step(outputs), doubts
    except Refusal as refusal:
        unlifted = (
            f" The loop at {at.name} is not lifted, since {why}."
            for at, why in report.loops.items()
            if why
        )
        raise cannot_stream(f"{refusal}{next(unlifted, '')}") from None
