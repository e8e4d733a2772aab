"""Runs a replayed forward pass again, for a backward pass that its recording cannot serve."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference, use_backend
from snncore.compiler.cuda_graphs.draws import drawing_from
from snncore.compiler.cuda_graphs.recording import Recording, Run, split_values
from snncore.memory.saved import changed_in_place


class Rerun:
    """Make it straight after the replay."""

    def __init__(self, run: Run, recording: Recording, inputs: Sequence[Any]) -> None:
        plan = recording.plan
        self._run, self._plan, self._inputs = run, plan, inputs
        self._kept, self._random_state = recording.kept_values(), recording.random_state
        kind = plan.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._backend = Preference.current().text or "auto"
        self._known_addresses = self._addresses()
        self._versions = {
            place: _torch.known_version(inputs[place]) for place in (*plan.fixed, *plan.copied)
        }

    def _addresses(self) -> list[int]:
        return [self._inputs[place].data_ptr() for place in self._plan.fixed]

    def check_versions(self) -> bool:
        """Whether the recording may read its tensors. It raises where running again cannot help."""
        is_unchanged = self._addresses() == self._known_addresses  # FSDP moves parameters.
        for place in self._plan.fixed:
            tensor = self._inputs[place]
            if tensor.is_floating_point() and not self._has_its_version(place):
                if place not in self._plan.kept:
                    raise changed_in_place(tensor, self._versions[place])
                is_unchanged = False
        return is_unchanged

    def _has_its_version(self, place: int) -> bool:
        return _torch.known_version(self._inputs[place]) == self._versions[place]

    def gradients(self, arriving: dict[int, Tensor]) -> dict[int, Tensor]:
        plan, given, creates_graph = self._plan, list(self._inputs), torch.is_grad_enabled()
        for place in {*plan.copied} - {*plan.kept}:
            if not self._has_its_version(place):
                raise changed_in_place(given[place], self._versions[place])
        values = split_values(self._kept, [given[place] for place in plan.kept])
        for place, before in zip(plan.kept, values, strict=True):
            with torch.enable_grad():  # A second derivative must reach the tensor itself.
                given[place] = given[place].clone()
            given[place].data.copy_(before)
        places = [place for place in self._versions if given[place].requires_grad]
        state = self._random_state
        with (
            torch.enable_grad(),
            torch.autocast(*self._autocast),
            use_backend(self._backend),
            drawing_from(None if state is None else torch.Generator(plan.device).set_state(state)),
        ):
            for place in {*places} - {*plan.kept}:  # So that no hook of theirs fires twice.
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
