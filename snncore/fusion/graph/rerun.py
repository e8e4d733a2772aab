"""Runs a replayed forward pass again, for a backward pass that its recording cannot serve."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference, use_backend
from snncore.fusion.graph.draws import drawing_from
from snncore.fusion.graph.recording import Run, copies_of
from snncore.fusion.graph.replay_plan import ReplayPlan
from snncore.memory.saved import changed_in_place


class Rerun:
    """Make it before the replay, and call `note_replay` after that."""

    def __init__(self, run: Run, plan: ReplayPlan, inputs: Sequence[Any]) -> None:
        self._run, self._plan, self.inputs = run, plan, inputs
        self._before = copies_of([inputs[place] for place in plan.written])
        kind = plan.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._backend = Preference.current().text or "auto"

    def _addresses(self) -> list[int]:
        return [self.inputs[place].data_ptr() for place in self._plan.fixed]

    def note_replay(self, random_state: Tensor | None) -> None:
        self._random_state, self._known_addresses = random_state, self._addresses()
        self._versions = {
            place: _torch.known_version(self.inputs[place])
            for place in (*self._plan.fixed, *self._plan.copied)
        }

    def check_versions(self) -> bool:
        """Whether the recording may read its tensors. It raises where running again cannot help."""
        is_unchanged = self._addresses() == self._known_addresses  # FSDP moves parameters.
        for place in self._plan.fixed:
            tensor = self.inputs[place]
            if tensor.is_floating_point() and not self._has_its_version(place):
                if place not in self._plan.written:
                    raise changed_in_place(tensor, self._versions[place])
                is_unchanged = False
        return is_unchanged

    def _has_its_version(self, place: int) -> bool:
        return _torch.known_version(self.inputs[place]) == self._versions[place]

    def differentiable(self) -> list[int]:
        return [place for place in self._versions if self.inputs[place].requires_grad]

    def gradients(self, arriving: dict[int, Tensor]) -> dict[int, Tensor]:
        plan, given, creates_graph = self._plan, list(self.inputs), torch.is_grad_enabled()
        for place in plan.copied:
            if not self._has_its_version(place):
                raise changed_in_place(given[place], self._versions[place])
        for place, before in zip(plan.written, self._before, strict=True):
            with torch.enable_grad():  # A second derivative must reach the tensor itself.
                given[place] = given[place].clone()
            given[place].data.copy_(before)
        for place in plan.statistics:  # They have been updated once already.
            given[place] = given[place].clone()
        places = self.differentiable()
        state = self._random_state
        with (
            torch.enable_grad(),
            torch.autocast(*self._autocast),
            use_backend(self._backend),
            drawing_from(None if state is None else torch.Generator(plan.device).set_state(state)),
        ):
            for place in {*places} - {*plan.written}:  # So that no hook of theirs fires twice.
                given[place] = given[place].view_as(given[place])
            # A change in place would move a tensor's place in autograd's graph.
            edges = [torch.autograd.graph.get_gradient_edge(given[place]) for place in places]
            outputs = self._run(*given)
        found = torch.autograd.grad(
            [outputs[place] for place in arriving],
            edges,
            [*arriving.values()],
            create_graph=creates_graph,
            allow_unused=True,
        )
        return dict(zip(places, found, strict=True))
