"""Joins a replay to autograd.

The outputs whose gradient is recorded share one node, with edges to just the inputs they reach.
The others, such as final states, have further ones, which run the forward pass again.

An output that is computed from other outputs, its sources, has a tap with an edge to each.
A recording sends nothing along those edges. If anybody may see a source's gradient, the tap runs
the forward pass again to send its share, and the graph is cut at that source.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from snncore import _torch
from snncore.compiler.cuda_graphs.reach import Group
from snncore.compiler.cuda_graphs.recording import Recording, Run
from snncore.compiler.cuda_graphs.rerun import Rerun
from snncore.compiler.cuda_graphs.watchers import Watchers
from snncore.runtime.autograd import SPENT_STATE


class Listener(Protocol):
    """Learns why a backward pass was not replayed."""

    def start_again(self) -> None:
        """The recording does not fit it."""

    def note_watcher(self) -> None:
        """The gradient of a source was watched."""


def replay(
    run: Run, recording: Recording, inputs: Sequence[Any], listener: Listener
) -> list[Tensor]:
    """Replays forward under autograd."""
    with torch.no_grad():
        outputs = recording.forward(inputs)
        rerun = Rerun(run, recording, inputs)
    reach, seeded = recording.reach, recording.seeded
    cut: set[int] = set()
    watchers: dict[int, Watchers] = {}
    shared = rerun, reach.sources, cut, listener

    def join(link: _Link | _Tap, earlier: Sequence[Tensor]) -> None:
        """Gives the link's outputs a node with an edge to each of `earlier`."""
        for place, output in zip(link.places, _apply(link, outputs, *earlier), strict=True):
            # torch skips the hooks of a view that is changed in place, so a view must stay one.
            is_view = place in reach.views and not (link is main and reach.sources[place])
            outputs[place] = output[...] if is_view else output

    main = _Link(seeded, recording.reached, recording, *shared)
    join(main, [inputs[place] for place in recording.reached])
    recording.pool.hold(main)
    for group in reach.groups:
        if group.inputs is None:
            link, earlier = main, [outputs[place] for place in group.outputs]
            for place in group.outputs:  # torch would make a view of an argument that is returned.
                outputs[place] = outputs[place].detach()
        else:
            link = _Link(group.outputs, group.inputs, None, *shared)
            earlier = [inputs[place] for place in group.inputs]
        for place in group.sources:
            earlier.append(outputs[place])
            if place not in watchers:
                watchers[place] = Watchers(outputs[place])
        join(_Tap(group, link, watchers, cut) if group.sources else link, earlier)
    return outputs


class _Link:
    """The backward pass from the outputs at `places` to the inputs at `reached`.

    `cut` is filled by the taps.
    """

    def __init__(
        self,
        places: Sequence[int],
        reached: Sequence[int],
        recording: Recording | None,
        rerun: Rerun,
        sources: dict[int, frozenset[int]],
        cut: set[int],
        listener: Listener,
    ) -> None:
        self.places, self._reached = places, reached
        self._rerun, self._recording, self._listener = rerun, recording, listener
        self._sources, self._cut = sources, cut
        self._unspent = {*places}

    def rerun_for(self, arriving: dict[int, Tensor]) -> tuple[Rerun, bool]:
        """Raises where plain torch would. The flag says whether the recording may still serve."""
        if not self._unspent.issuperset(arriving):
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True.\n"
                + SPENT_STATE
            )
        return self._rerun, self._rerun.check_versions()

    def backward(self, arriving: dict[int, Tensor]) -> list[Tensor | None]:
        if not arriving:
            return [None] * len(self._reached)
        rerun, is_unchanged = self.rerun_for(arriving)
        behind = {at for place in arriving for at in self._sources[place]}
        passed, cut = behind.union(arriving), behind & self._cut
        is_usual = is_unchanged and not cut and passed.issuperset(self.places)
        gradients = self._replayed(arriving, is_usual)
        if gradients is None:
            gradients = rerun.gradients(arriving, cut)
            (self._listener.note_watcher if cut else self._listener.start_again)()
        if not _torch.backward_keeps_graph():
            self._unspent -= passed
            if not self._unspent:
                del self._rerun, self._recording
        return [*map(gradients.get, self._reached)]

    def _replayed(self, arriving: dict[int, Tensor], is_usual: bool) -> dict[int, Tensor] | None:
        if (recording := self._recording) is None:
            return None
        # Under `is_grads_batched`, a gradient has no memory of its own.
        is_usual = is_usual and all(map(_torch.has_storage, arriving.values()))
        with recording.pool.lock:
            if recording.pool.holder() is not self:
                return None
            recording.pool.hold(None)
            is_replayable = is_usual and not torch.is_grad_enabled()
            return recording.backward(arriving) if is_replayable else None


class _Tap:
    """Passes a group's gradients on to `link`, and gives each watched source its share.

    The link of seeded outputs has a node of its own, which first gathers all their gradients.
    """

    def __init__(
        self, group: Group, link: _Link, watchers: dict[int, Watchers], cut: set[int]
    ) -> None:
        self.places, self._sources, self._is_seeded = *group[:2], group.inputs is None
        self._link, self._watchers, self._cut = link, watchers, cut

    def backward(self, arriving: dict[int, Tensor]) -> list[Tensor | None]:
        shares: dict[int, Tensor] = {}
        if arriving:
            watched = [place for place in self._sources if self._watchers[place].may_exist()]
            self._cut -= self._sources
            self._cut.update(watched)
            if watched:
                shares = self._link.rerun_for(arriving)[0].gradients_at(watched, arriving)
        passed = (
            map(arriving.get, self.places) if self._is_seeded else self._link.backward(arriving)
        )
        return [*passed, *map(shares.get, self._sources)]


@_torch.with_direct_backward
class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link | _Tap, outputs: Sequence[Tensor], *earlier: Tensor) -> Any:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return tuple(map(outputs.__getitem__, link.places))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        pairs = zip(ctx.link.places, incoming, strict=True)
        arriving = {place: gradient for place, gradient in pairs if gradient is not None}
        return None, None, *ctx.link.backward(arriving)


_apply = _torch.unchecked_apply(_Node)  # No replay runs under torch.func.
