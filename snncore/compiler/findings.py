"""What the compiler finds out during one call of a model, for `explain` and the log."""

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from typing import Literal, NamedTuple

import torch
from torch import nn

from snncore import _torch

_LIBRARIES = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, _torch))


class Finding(NamedTuple):
    """One row of `explain`'s table. Unless `is_fast`, its `text` has the reason and the cure."""

    kind: Literal["neuron", "delay", "loop", "norm", "break", "replay"]
    name: str  # A module's path, a place in the source, or a graph's number.
    is_fast: bool
    text: str


class LoopPlace(NamedTuple):
    file: str
    lines: range
    name: str  # As in a `Finding`.
    source: str | None

    def is_around(self, stack: Sequence[FrameSummary]) -> bool:
        return any(each.filename == self.file and each.lineno in self.lines for each in stack)


@dataclasses.dataclass(eq=False)
class Report:
    model: nn.Module
    findings: list[Finding] = dataclasses.field(default_factory=list)
    # Why each loop that Dynamo has met is not lifted, or None. Some are not over time.
    loops: dict[LoopPlace, str | None] = dataclasses.field(default_factory=dict)
    # For each lifted loop, the `horizon` and the `drift` of its last step. A `Stream` goes on.
    later_steps: dict[LoopPlace, tuple[float, str | None]] = dataclasses.field(default_factory=dict)
    # The bytes that each block keeps for backward. Only `explain` measures them.
    kept: dict[str, int] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def paths(self) -> dict[str, str]:
        """Each module's path, by its identity as Dynamo writes that."""
        return {str(id(module)): path for path, module in self.model.named_modules()}


_current = contextvars.ContextVar[Report | None]("report", default=None)
current_report, set_report = _current.get, _current.set


@contextlib.contextmanager
def reporting_to(report: Report) -> Iterator[None]:
    token = _current.set(report)
    try:
        yield
    finally:
        _current.reset(token)


def users_place(stack: Sequence[FrameSummary]) -> tuple[str, str | None]:
    """The file and line of the innermost call outside torch and snncore, and its source."""
    place = ([each for each in stack if not each.filename.startswith(_LIBRARIES)] or stack)[-1]
    return f"{os.path.basename(place.filename)}:{place.lineno}", place.line


def note(finding: Finding) -> bool:
    """Adds the finding to the running call's report. Returns false if it is there already."""
    if (report := current_report()) and finding not in report.findings:
        report.findings.append(finding)
        return True
    return report is None


def revise(finding: Finding) -> None:
    """Puts it in the place of an earlier pass's finding about the same thing."""
    if report := current_report():
        report.findings[:] = [finding if old[:2] == finding[:2] else old for old in report.findings]


def note_loop(place: LoopPlace, refusal: str | None) -> None:
    """A loop that runs several times keeps the reason why one run is not lifted."""
    if report := current_report():
        report.loops[place] = report.loops.get(place) or refusal


def note_replay(refusal: str | None) -> None:
    """Notes whether the next of the call's graphs is replayed."""
    if report := current_report():
        number = 1 + sum(finding.kind == "replay" for finding in report.findings)
        text = refusal or "replayed from a CUDA graph, from the third call on"
        note(Finding("replay", f"graph {number}", refusal is None, text))
