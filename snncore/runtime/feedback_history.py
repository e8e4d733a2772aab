"""Feedback through taps: what the outputs of earlier calls add, and what a call leaves behind.

A kernel's own history starts as zeros. The filter is linear, so earlier outputs can instead join
the first inputs as a current.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.program.fields import Results
from snncore.runtime.checks import check_later_inputs
from snncore.runtime.dispatch import filtered
from snncore.runtime.feedback import FEEDBACK, Feedback
from snncore.runtime.history import next_history
from snncore.runtime.values import Value


@dataclass(frozen=True)
class FeedbackHistory:
    """The state `feedback` of a call with taps: its last outputs, as `[batch, size, taps]`."""

    feedback: Feedback
    taps: Tensor
    steps: Tensor | None  # None stands for zeros.
    dtype: torch.dtype  # Of the input.
    time_axis: int
    backend: str | None

    def added_to(self, inputs: Sequence[Tensor], names: Sequence[str]) -> Sequence[Tensor]:
        """The inputs, with the currents that the history sends into their first steps.

        They are as wide as the taps, since a kernel would not round that sum to 16 bits.
        """
        if self.steps is None:
            return inputs
        check_later_inputs(names, inputs)
        (weight, into, _), x = self.feedback, inputs[0]
        silence = torch.zeros_like(self._turned(x)[: self.taps.shape[0]], dtype=self.taps.dtype)
        currents = functional.linear(self.sent(silence).to(weight.dtype), weight)
        size, inputs = x.shape[2], [x.to(self.taps.dtype), *inputs[1:]]
        for part, place in enumerate(into):
            whole = self._turned(inputs[place].to(self.taps.dtype).expand_as(x))
            first = whole[: silence.shape[0]] + currents[..., part * size : (part + 1) * size]
            summed = torch.cat([first, whole[silence.shape[0] :]])
            inputs[place] = self._turned(summed)
        return inputs

    def sent(self, output: Tensor) -> Tensor:
        """What the weight gets at each step, for an output with time first."""
        steps = self.steps
        last = torch.zeros_like(output[:1]) if steps is None else steps[None, ..., -1].to(output)
        earlier = None if steps is None else steps[..., :-1]
        return filtered(torch.cat([last, output[:-1]]), self.taps, earlier, None, self.backend)

    def ending(self, results: Results[Tensor], lengths: Tensor | None) -> Results[Tensor]:
        """The results, with the history after this call as their last state."""
        spikes, *traces = [each.to(self.dtype) for each in (results.output, *results.traces)]
        output, count = self._turned(spikes), self.taps.shape[0]
        output = output[-count:] if lengths is None else output
        steps = next_history(self.steps, output.to(self.taps.dtype), count, lengths)
        return Results(spikes, traces, [*results.states[:-1], steps])

    def _turned(self, series: Tensor) -> Tensor:
        return series.transpose(0, 1) if self.time_axis else series


def history_of(
    feedback: Feedback, states: Mapping[str, Value], x: Tensor, time_axis: int, backend: str | None
) -> FeedbackHistory:
    assert feedback.taps is not None
    given, taps = states.get(FEEDBACK, 0.0), feedback.taps
    steps: Tensor | None
    shape = (x.shape[1 - time_axis], x.shape[2], taps.shape[0])
    if isinstance(given, Tensor):
        _check(given, shape, x)
        steps = given.to(taps.dtype).expand(shape)
    else:
        steps = None if given == 0 else taps.new_full(shape, given)
    return FeedbackHistory(feedback, taps, steps, x.dtype, time_axis, backend)


@_torch.outside_jit_trace
def _check(history: Tensor, shape: tuple[int, int, int], x: Tensor) -> None:
    sizes = zip(history.shape, shape)  # noqa: B905 - torch 2.8 cannot compile `strict=False`.
    fits = history.dim() == 3 and all([size == full for size, full in sizes])  # noqa: C419
    if not fits or history.device != x.device:
        raise ValueError(
            f"the state {FEEDBACK!r} has the shape {list(history.shape)} on {history.device}, but "
            f"with taps it holds the last outputs, as [batch, size, taps]: {list(shape)} on "
            f"{x.device}. Pass the state that the last call returned. For a stateful layer, call "
            "snncore.reset(model) between sequences."
        )
