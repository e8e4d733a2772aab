"""The last steps of a sequence, which a filter or a delay needs in its next call.

A history is `[batch, ..., steps]`, with the oldest step first. The batch comes first, as in any
other state.
"""

import torch
from torch import Tensor
from torch.nn import functional

from snncore.runtime.lengths import kernel_lengths


def padded(x: Tensor, before: int) -> Tensor:
    """`x` after that many steps of zeros."""
    return functional.pad(x, (0, 0) * (x.dim() - 1) + (before, 0))


def after_history(history: Tensor | None, x: Tensor, steps: int) -> Tensor:
    """`x` after a history of that many steps. None stands for zeros."""
    return padded(x, steps) if history is None else torch.cat([history.movedim(-1, 0).to(x), x])


def next_history(history: Tensor | None, x: Tensor, steps: int, lengths: Tensor | None) -> Tensor:
    """The history after `x`, in memory of its own. Each sample's ends at its length."""
    if lengths is None:
        whole = after_history(history, x[-steps:] if steps else x[:0], steps)
        return whole[whole.shape[0] - steps :].movedim(0, -1)
    places = _times(x, steps) + kernel_lengths(lengths, x).long()
    return (
        after_history(history, x, steps).gather(0, places.expand(-1, *x.shape[1:])).movedim(0, -1)
    )


def without_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`x`, with 0 past each sample's length."""
    if lengths is None:
        return x
    return torch.where(_times(x, x.shape[0]) < kernel_lengths(lengths, x), x, 0)


def _times(x: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=x.device).view(-1, *[1] * (x.dim() - 1))
