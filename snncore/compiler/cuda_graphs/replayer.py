"""Replays a graph inside an ordinary training loop.

A new kind of call first runs as it is, which builds its kernels and shows which outputs get a
gradient. A backward pass that the recording cannot serve runs the forward pass again.
"""

import dataclasses
import functools
import logging
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.compiler.cuda_graphs import cuda
from snncore.compiler.cuda_graphs.autograd import replay
from snncore.compiler.cuda_graphs.plan import ReplayPlan
from snncore.compiler.cuda_graphs.recording import Pool, Recording, Run, free_pool, make_room
from snncore.compiler.cuda_graphs.watchers import add_hook
from snncore.memory.saved import foreign_hook

_log = logging.getLogger("snncore")
_WARM_UPS = 2
# For one graph, ever. Each takes a moment, so a model whose calls keep changing stops recording.
_MAX_RECORDINGS = 16
_MAX_PENDING = 2  # Of one kind: the forward passes that may be replayed ahead of a backward pass.
_MAX_KINDS = 256
_shape_of, _is_leaf = operator.attrgetter("shape"), operator.attrgetter("is_leaf")


@dataclasses.dataclass(eq=False)
class _Kind:
    """Calls with the same shapes, addresses and settings."""

    written: list[weakref.ref[Tensor]]
    runs: int = 0
    is_tracked: bool = False
    # While a gradient is watched at each step, replays pause for ever more calls.
    pause: int = 0
    pause_left: int = -2  # It is -1 after the first call that follows a pause.
    seeded: set[int] = dataclasses.field(default_factory=set)
    recordings: list[Recording] = dataclasses.field(default_factory=list)

    def note_gradient(self, passes: set[object], place: int, gradient: Tensor | None) -> None:
        """`passes` has the backward passes that have reached this call."""
        if gradient is not None:
            self.seeded.add(place)
            passes.add(_torch.backward_pass())
            if len(passes) > 1 or torch.is_grad_enabled():
                self.runs = 0  # Running again for each would be slower than no replay.

    def note_watcher(self) -> None:
        if self.pause_left < 0:  # Several nodes of one call may say so.
            self.pause = self.pause_left = 2 * self.pause + 1 if self.pause_left == -1 else 0

    def is_warm(self) -> bool:
        return self.runs >= _WARM_UPS and bool(self.seeded or not self.is_tracked)

    def start_again(self) -> None:
        self.runs, self.seeded, self.recordings = 0, set(), []


class Replayer:
    def __init__(self, run: Run, plan: ReplayPlan) -> None:
        self.run, self.plan = run, plan
        self._kinds: dict[Hashable, _Kind] = {}
        self._recordings_left = _MAX_RECORDINGS

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        # Checkpointing's hooks, say, must see what the layers save.
        is_watched = foreign_hook() or _torch.in_backward() or torch.is_anomaly_enabled()
        if is_watched or cuda.is_recording():
            return self.run(*inputs)
        kind = self._kind_of(inputs)
        kind.pause_left -= 1
        if kind.pause_left >= 0:
            return self._warm_up(kind, inputs)
        free = (each for each in kind.recordings if each.pool.holder() is None)
        recording = next(free, None) or self._record(kind, inputs)
        if recording is not None and recording.pool.lock.acquire(blocking=False):
            try:
                if recording.pool.holder() is None:  # Another thread may have just taken it.
                    return self._replay(kind, recording, inputs)
            finally:
                recording.pool.lock.release()
        return self._warm_up(kind, inputs)

    def try_recording(self, inputs: Sequence[Any]) -> str | None:
        """Records the forward pass, which must have run once, and drops it. Says why that fails."""
        pool = Pool(cuda.stream(self.plan.device))
        try:
            with cuda.isolated(self.plan.device):
                Recording(self.run, self.plan, inputs, (), pool)
        except Exception as error:
            return (
                f"recording it fails: {str(error).strip().splitlines()[0]}. Keep what waits for "
                "the GPU, such as torch.tensor(..., device=...), out of forward"
            )
        return None

    def _replay(self, kind: _Kind, recording: Recording, inputs: Sequence[Any]) -> list[Tensor]:
        if kind.is_tracked:
            return replay(self.run, recording, inputs, kind)
        with torch.no_grad():
            return recording.forward(inputs)

    def _key_of(self, inputs: Sequence[Any]) -> Hashable:
        plan = self.plan
        fixed = [*map(inputs.__getitem__, plan.fixed)]
        others = [*map(inputs.__getitem__, plan.copied + plan.unread)]
        return (
            (cuda.stream_key(plan.device), torch.is_inference_mode_enabled(), cuda.settings()),
            *map(Tensor.data_ptr, fixed),
            *map(_shape_of, fixed + others),
            *map(Tensor.stride, others),
            *map(_is_leaf, others[: len(plan.copied)]),
            *map(float, map(inputs.__getitem__, plan.constants)),
        )

    def _new_recording(self, inputs: Sequence[Any], seeded: Sequence[int], pool: Pool) -> Recording:
        return Recording(self.run, self.plan, inputs, seeded, pool)

    def _kind_of(self, inputs: Sequence[Any]) -> _Kind:
        plan, key = self.plan, self._key_of(inputs)
        if (kind := self._kinds.get(key)) is None and len(self._kinds) >= _MAX_KINDS:
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind.recordings}
        # A new tensor at an old one's address would be recorded, and never come again.
        if kind is None or not (
            kind.recordings or all(alive() is not None for alive in kind.written)
        ):
            kind = self._kinds[key] = _Kind([weakref.ref(inputs[place]) for place in plan.written])
        return kind

    def _warm_up(self, kind: _Kind, inputs: Sequence[Any]) -> Sequence[Tensor]:
        make_room(device := self.plan.device)
        cuda.start_cublas(device, cuda.stream(device))
        outputs = self.run(*inputs)
        kind.runs += 1
        passes: set[object] = set()
        for place, output in enumerate(outputs):
            if output.requires_grad and not kind.recordings:
                kind.is_tracked = True
                add_hook(output, functools.partial(kind.note_gradient, passes, place))
        return outputs

    def _record(self, kind: _Kind, inputs: Sequence[Any]) -> Recording | None:
        if not (kind.is_warm() and self._recordings_left) or len(kind.recordings) >= _MAX_PENDING:
            return None
        self._recordings_left -= 1
        pool = free_pool(cuda.stream(self.plan.device))
        try:
            with pool.lock, cuda.isolated(self.plan.device):
                recording = self._new_recording(inputs, sorted(kind.seeded), pool)
        except Exception as error:
            self._recordings_left = 0
            _log.info("The graph runs without a CUDA graph, since recording one failed: %s", error)
            return None
        kind.recordings.append(recording)
        pool.owners.add(kind)
        last = "" if self._recordings_left else ". Calls of any further kind run without one"
        _log.info("Calls like this one are replayed from a CUDA graph%s", last)
        return recording
