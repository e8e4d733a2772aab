"""Joins a replay to autograd.

The outputs whose gradient is recorded share one node, with edges to just the inputs they reach.
The others, such as final states, have further ones, which run the forward pass again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.compiler.cuda_graphs.reach import Group
from snncore.compiler.cuda_graphs.recording import Recording, Run
from snncore.compiler.cuda_graphs.rerun import Rerun
from snncore.runtime.autograd import SPENT_STATE


def replay(
    run: Run, recording: Recording, inputs: Sequence[Any], on_surprise: Callable[[], None]
) -> list[Tensor]:
    """Replays forward under autograd. Calls `on_surprise` if backward cannot be replayed."""
    with torch.no_grad():
        outputs = recording.forward(inputs)
        rerun = Rerun(run, recording, inputs)
    seeded = Group([*recording.seeded], [*recording.gradients])
    for group in (seeded, *recording.groups):
        link = _Link(rerun, recording if group is seeded else None, *group, on_surprise)
        tracked = _Node.apply(link, outputs, *(inputs[place] for place in group.inputs))
        for place, output in zip(group.outputs, tracked, strict=True):
            outputs[place] = output
        if group is seeded:
            recording.pool.hold(link)
    return outputs


class _Link:
    """The backward pass from the outputs at `places` to the inputs at `reached`."""

    def __init__(
        self,
        rerun: Rerun,
        recording: Recording | None,
        places: Sequence[int],
        reached: Sequence[int],
        on_surprise: Callable[[], None],
    ) -> None:
        self.places, self._reached, self._on_surprise = places, reached, on_surprise
        self._rerun, self._recording = rerun, recording
        self._unspent = {*places}

    def backward(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        pairs = zip(self.places, incoming, strict=True)
        arriving = {place: gradient for place, gradient in pairs if gradient is not None}
        if not self._unspent.issuperset(arriving):
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True.\n"
                + SPENT_STATE
            )
        gradients = self._replayed(arriving) if arriving else {}
        if gradients is None:
            gradients = self._rerun.gradients(arriving)
            self._on_surprise()
        if not _torch.backward_keeps_graph():
            self._unspent.difference_update(arriving)
            if arriving and not self._unspent:
                del self._rerun, self._recording
        return [*map(gradients.get, self._reached)]

    def _replayed(self, arriving: dict[int, Tensor]) -> dict[int, Tensor] | None:
        is_unchanged, recording = self._rerun.check_versions(), self._recording
        if recording is None:
            return None
        # Under `is_grads_batched`, a gradient has no memory of its own.
        is_usual = len(arriving) == len(self.places) and all(
            map(_torch.has_storage, arriving.values())
        )
        with recording.pool.lock:
            if recording.pool.holder() is not self:
                return None
            recording.pool.hold(None)
            is_replayable = is_unchanged and is_usual and not torch.is_grad_enabled()
            return recording.backward([*arriving.values()]) if is_replayable else None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, outputs: Sequence[Tensor], *inputs: Tensor) -> Any:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return tuple(outputs[place] for place in link.places)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return None, None, *ctx.link.backward(incoming)
