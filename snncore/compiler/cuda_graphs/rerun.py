"""Runs a replayed forward pass again, for a backward pass that its recording cannot serve."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.selection import Preference, use_backend
from snncore.compiler.cuda_graphs.draws import drawing_from
from snncore.compiler.cuda_graphs.recording import Recording, Run, split_values
from snncore.compiler.cuda_graphs.watchers import add_hook
from snncore.memory.saved import changed_in_place


class Rerun:
    """Make it straight after the replay."""

    def __init__(self, run: Run, recording: Recording, inputs: Sequence[Any]) -> None:
        plan = recording.plan
        self._run, self._plan, self._inputs = run, plan, [*inputs]
        # An earlier call's result would keep that call alive, and so on back to the first.
        for place, stand_in in recording.unread.items():
            self._inputs[place] = stand_in
        for place in recording.unreached:
            self._inputs[place] = inputs[place].detach().requires_grad_()
        self._kept, self._random_state = recording.kept_values(), recording.random_state
        kind = plan.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._backend = Preference.current().text or "auto"
        self._fixed = [*map(inputs.__getitem__, plan.fixed)]
        self._addresses = [*map(Tensor.data_ptr, self._fixed)]
        self._places = *plan.fixed, *plan.copied
        self._versions = _torch.known_versions([*map(inputs.__getitem__, self._places)])

    def check_versions(self) -> bool:
        """Whether the recording may read its tensors. It raises where running again cannot help."""
        changed = self._changed(len(self._fixed))
        floats = [place for place in changed if self._inputs[place].is_floating_point()]
        self._refuse_changes({place: changed[place] for place in floats})
        # FSDP moves parameters.
        return not floats and [*map(Tensor.data_ptr, self._fixed)] == self._addresses

    def _changed(self, count: int) -> dict[int, int]:
        """The first inputs that have changed, each with the version that it had."""
        now = _torch.known_versions([*map(self._inputs.__getitem__, self._places[:count])])
        if now == self._versions[:count]:
            return {}
        found = zip(self._places, self._versions, now, strict=False)
        return {place: version for place, version, latest in found if latest != version}

    def _refuse_changes(self, changed: Mapping[int, int]) -> None:
        for place, version in changed.items():
            if place not in self._plan.kept:
                raise changed_in_place(self._inputs[place], version)

    def gradients(self, arriving: Mapping[int, Tensor], cut: Collection[int]) -> dict[int, Tensor]:
        """The inputs' gradients. What arrives at an output in `cut` is all of its gradient."""
        outputs, edges = self._forward()
        found, _ = _backward(outputs, arriving, cut, [*edges.values()])
        return dict(zip(edges, found, strict=True))

    def gradients_at(
        self, cut: Collection[int], arriving: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """What flows from the `arriving` outputs to each in `cut`, through no other in it."""
        outputs, _ = self._forward()
        return _backward(outputs, arriving, cut, [outputs[place] for place in cut])[1]

    def _forward(self) -> tuple[Sequence[Tensor], dict[int, Any]]:
        """Returns the outputs, and autograd's edge to each input."""
        plan, given = self._plan, list(self._inputs)
        changed = self._changed(len(self._places))
        self._refuse_changes({place: changed[place] for place in plan.copied if place in changed})
        values = split_values(self._kept.tensor, [given[place] for place in plan.kept])
        for place, before in zip(plan.kept, values, strict=True):
            with torch.enable_grad():  # A second derivative must reach the tensor itself.
                given[place] = given[place].clone()
            given[place].data.copy_(before)
        places = [place for place in self._places if given[place].requires_grad]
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
            edges = {at: torch.autograd.graph.get_gradient_edge(given[at]) for at in places}
            return self._run(*given), edges


def _backward(
    outputs: Sequence[Tensor], arriving: Mapping[int, Tensor], cut: Collection[int], wanted: Any
) -> tuple[Sequence[Tensor], dict[int, Tensor]]:
    """Returns the gradients of `wanted`, and those that were stopped at the outputs in `cut`."""
    stopped = {}

    def stop(place: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        stopped[place] = gradient
        return arriving[place] if place in arriving else torch.zeros_like(gradient)

    with contextlib.ExitStack() as hooks:  # A second derivative must not meet them.
        for place in cut:
            hooks.enter_context(add_hook(outputs[place], functools.partial(stop, place)))
        found = torch.autograd.grad(
            [outputs[place] for place in arriving],
            wanted,
            [*arriving.values()],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
    return found, stopped
