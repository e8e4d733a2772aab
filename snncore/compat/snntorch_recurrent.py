"""What snnTorch's `RLeaky` and `RSynaptic` run once they are converted."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from snncore import _torch
from snncore.compat.methods import feedback
from snncore.compat.snntorch_cells import Cell
from snncore.nn.probe import probe_of
from snncore.program.fields import Results
from snncore.program.refusals import UntraceableError


def _bias_alone(linear: Any, spikes: Any) -> Any:
    if spikes is not None:
        raise UntraceableError("it uses an nn.Linear for more than its own spikes.")
    return 0.0 if linear.bias is None else linear.bias


class RLeaky(Cell):
    """A cell with feedback. One to one, that is part of the step. All to all, it joins the input.

    The all-to-all step leaves `graded_spikes_factor` out, for `feedback.run_graded` to apply.
    """

    _usual_states: ClassVar[tuple[str, ...]] = ("spk", "mem")
    spk: Any
    recurrent: Any
    _switches = (*Cell._switches, "all_to_all")

    @staticmethod
    def _substitute(cls: type) -> Callable[..., Any] | None:
        return _bias_alone if cls is nn.Linear else None

    def _step(self, x: Any) -> Any:
        is_linear = self.recurrent.__class__ is nn.Linear
        forward = getattr(self.recurrent.forward, "__func__", None)
        if is_linear != bool(self.all_to_all) or is_linear != (forward is nn.Linear.forward):
            raise UntraceableError("its recurrent layer is neither one to one nor an nn.Linear.")
        if not is_linear:
            self.spk = super()._step(x)
            return self.spk
        self.spk = None
        spikes = self._unit_spikes(x)
        del self.spk
        return spikes

    def _step_on_tensors(self, x: Tensor) -> Any:
        if not self.all_to_all:
            return super()._step_on_tensors(x)
        # Half of the input comes by the way of the product, which checks that the two are summed.
        bias = _bias_alone(_torch.own_children(self)["recurrent"], None)
        vars(self).update(recurrent=lambda _: bias + x / 2, graded_spikes_factor=1.0)
        self.spk = x
        return super()._step_on_tensors(x / 2)

    @property
    def _has_products(self) -> bool:  # type: ignore[override]
        return bool(self.all_to_all) and type(self.recurrent) is nn.Linear

    def _with_last_spikes(self, x: Tensor) -> Tensor:
        """Adds the last spikes' current to the first step, since the kernel's weight is scaled."""
        if not isinstance(last := self._start("spk", x), Tensor):
            return x
        weight = self.recurrent.weight
        first = (x[:1] + functional.linear(last.to(weight.dtype), weight)).to(x.dtype)
        return first if x.shape[0] == 1 else torch.cat([first, x[1:]])

    def _last_spikes(self, spikes: Tensor, lengths: Tensor) -> Tensor:
        """Returns each sample's spikes at its last step. One with no steps keeps what it had."""
        steps = lengths.to(spikes.device, torch.long)
        last = spikes[(steps - 1).clamp(min=0), torch.arange(len(steps), device=spikes.device)]
        return torch.where(steps[:, None] > 0, last, self._start("spk", spikes)).to(spikes.dtype)

    def _observe_feedback(self, spikes: Tensor, lengths: Tensor | None = None) -> None:
        """Shows a monitor the input of `recurrent`. `spk` must still be the call's start."""
        if probe := probe_of(self.recurrent):
            size, last = spikes.shape[-1], self._start("spk", spikes)
            last = last.reshape(-1, size) if isinstance(last, Tensor) else last
            probe.observe_feedback(
                self.recurrent.weight, spikes.reshape(spikes.shape[0], -1, size), last, lengths
            )

    def _fused_step(self, x: Tensor) -> Tensor | None:
        if not self._has_products:
            return super()._fused_step(x)
        x = self._with_last_spikes(x)
        if (spikes := super()._fused_step(x)) is not None:
            spikes = spikes * self._owner.graded_spikes_factor
            self._observe_feedback(spikes[None])
            self.spk = spikes
        return spikes

    def _fused_scan(
        self, x: Tensor, record: tuple[str, ...], lengths: Tensor | None
    ) -> Results[Tensor] | None:
        if not self._has_products:
            return super()._fused_scan(x, record, lengths)
        factor, others = self._owner.graded_spikes_factor, tuple([n for n in record if n != "spk"])
        if factor.dim() > 1:
            self._warn_of_loop("its graded_spikes_factor has more than one axis.")
            return None
        x = self._with_last_spikes(x)
        results = feedback.run_graded(self, x, self.recurrent.weight, factor, others, lengths)
        if results is None:
            return None
        self._observe_feedback(spikes := results.output, lengths)
        self.spk = spikes[-1].clone() if lengths is None else self._last_spikes(spikes, lengths)
        traces = {"spk": spikes} | dict(zip(others, results.traces, strict=True))
        return Results(spikes, [traces[name] for name in record])

    def _explain(self, x: Tensor) -> Any:
        choice = super()._explain(x)
        if not self.all_to_all or self._current_trace().failure:
            return choice
        return feedback.explain(self, x, self.recurrent.weight, choice)


class RSynaptic(RLeaky):
    _usual_states = ("spk", "syn", "mem")

    def _step(self, x: Any) -> Any:
        if not self.reset_delay:
            raise UntraceableError("snnTorch's RSynaptic does not follow reset_delay=False.")
        return super()._step(x)
