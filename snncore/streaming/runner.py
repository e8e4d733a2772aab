"""Runs a step again and again on fixed memory: bound calls on a CPU, and a CUDA graph on a GPU.

There are two sets of states. A phase reads one and writes the other, so no state is copied.
"""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snncore.compiler.cuda_graphs import cuda
from snncore.streaming.step import Step
from snncore.streaming.tape import Bound, Tape, memory_of


@dataclasses.dataclass(eq=False)
class Phase:
    calls: Sequence[Bound]
    states: Sequence[Tensor]  # Before the calls.
    outputs: Sequence[Tensor]
    other: "Phase" = dataclasses.field(init=False)
    held: object = None  # The tensors that a CUDA graph uses.


def phases(step: Step, x: Tensor) -> Phase:
    """The phases read each step's input from `x`. The first one's states are at rest."""
    states = [state.rest.clone() for state in step.states]
    with torch.autocast(x.device.type, enabled=False), Tape() as tape:
        results = step(x, *states)
        outputs, taken = results[: len(step.outputs)], {*map(memory_of, (x, *states))}
        nexts = [_own(*pair, taken) for pair in zip(results[len(outputs) :], states, strict=True)]
    tape.keep_between([x, *states], [*outputs, *nexts])
    others = dict(zip(map(memory_of, (*states, *nexts)), (*nexts, *states), strict=True))

    def swapped(tensor: Tensor) -> Tensor:
        if not tensor.numel() or (other := others.get(memory_of(tensor))) is None:
            return tensor
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(other.untyped_storage(), *place)

    first = Phase(tape.bound(lambda tensor: tensor), states, outputs)
    second = Phase(tape.bound(swapped), nexts, [*map(swapped, outputs)])
    first.other, second.other = second, first
    if cuda.can_record(x.device):
        _record(first, second, device=x.device)
    return first


def _own(following: Tensor, state: Tensor, taken: set[int]) -> Tensor:
    """The next state, laid out as the state is, and in memory of its own."""
    is_alike = following.is_contiguous() and following.shape == state.shape
    is_whole = following.untyped_storage().nbytes() == following.nbytes
    if (
        not (is_alike and is_whole and following.dtype == state.dtype)
        or memory_of(following) in taken
    ):
        following = torch.empty_like(state).copy_(following)
    taken.add(memory_of(following))
    return following


def _record(*both: Phase, device: torch.device) -> None:
    def work(calls: Sequence[Bound]) -> Callable[[], None]:
        def run() -> None:
            for call in calls:
                call()

        return run

    pool = cuda.new_pool()
    try:
        with cuda.isolated(device), torch.autocast(device.type, enabled=False):
            replays = [cuda.record(work(phase.calls), device, pool)[1] for phase in both]
    except Exception as error:
        logging.getLogger("snncore").info("A stream runs without a CUDA graph, since %s", error)
        return
    for phase, replay in zip(both, replays, strict=True):
        phase.held, phase.calls = phase.calls, [replay]
