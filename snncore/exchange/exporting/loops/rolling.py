"""Turns the steps that a loop has stacked into NIR's nodes, which stand for every step."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import nir
import torch
from torch import Tensor

from snncore.backends.contract import arithmetic_dtype
from snncore.errors import NirError
from snncore.exchange import euler, steps
from snncore.exchange.exporting import arithmetic, neurons, operations
from snncore.exchange.exporting.builder import Node
from snncore.exchange.exporting.loops import fitting
from snncore.exchange.exporting.loops.samples import Layer, Site, Source, Step, Threshold
from snncore.exchange.exporting.values import Value

_SOFT_RESET = (
    "resets by subtraction or not at all, and NIR's neurons reset to a constant",
    "Train it with a hard reset: reset_mechanism='zero' in snnTorch, v_reset=0.0 in SpikingJelly, "
    "or v = v * (1 - spikes).",
)
_VOLTAGE = (
    "passes on the voltage of a neuron that spikes, and NIR's give only their spikes",
    "Export a module that calls the model, and returns only the spikes. For a voltage, use a "
    "neuron that is never reset.",
)
_UNKNOWN = (
    "has a step that none of NIR's nodes has, or steps that differ from one another",
    "NIR's neurons start at rest, fire in the step of their input, and have a voltage, at most one "
    "current, a fixed threshold and a hard reset. snnTorch's need reset_mechanism='zero', and "
    "Synaptic and RLeaky also reset_delay=False.",
)
_FEEDBACK = ("feeds back a state, and not spikes", "Feed back the spikes of the last step.")


class _Fit(NamedTuple):
    law: fitting.Law
    inputs: list[tuple[Site, bool]]  # Each says whether it is that of the step before.
    like: Step


class Roller:
    """A fault raises only once the graph needs its node, since the model may drop that result."""

    def __init__(self) -> None:
        self._fits: dict[Site, _Fit | None] = {}
        self._values: dict[tuple[Site, bool], Value] = {}
        self._unwired: list[tuple[Threshold, Node]] = []

    def rolled(self, series: Sequence[Step]) -> Value:
        """The value, without time, that is each of these at its step."""
        try:
            value = self._filtered(self._fit(series), is_late=False)
        except NirError as error:
            node = series[-1].place.node(functools.partial(_raise, error), series[-1], (), "")
            value = Value(
                (dataclasses.replace(node, sources=[]),), series[-1].meta, series[-1].axes
            )
        while self._unwired:  # Last, since a neuron may be among its own sources.
            site, node = self._unwired.pop()
            try:
                node.content, current = self._neuron(self._fit_of(site), site)
                node.sources += current.sources
            except NirError as error:
                node.content = functools.partial(_raise, error)
        return value

    def _fit_of(self, site: Site) -> _Fit:
        if site not in self._fits:
            self._fits[site] = None
            try:
                self._fits[site] = self._fit(site.taken, site)
            finally:
                if self._fits[site] is None:
                    del self._fits[site]
        if (fit := self._fits[site]) is None:
            raise site.place.refusal(*_FEEDBACK)
        return fit

    def _fit(self, series: Sequence[Step], own: Site | None = None) -> _Fit:
        last, times = series[-1], range(len(series))
        fires = isinstance(own, Threshold)
        lags = {site: 0 if site.is_static() else times[-1] - t for site, t in last.reads.items()}
        inputs = [
            (s, lag == 1) for s, lag in lags.items() if lag in (0, 1) and not (fires and s is own)
        ]

        def samples_of(site: Site, t: int) -> Tensor:
            if t < 0:
                return self._before_start(site)
            return site.samples(0 if site.is_static() else t, last.meta)

        samples = [step.samples for step in series]
        columns = [[samples_of(site, t - is_late) for t in times] for site, is_late in inputs]
        spikes = [samples_of(own, t) for t in times] if own and fires else None
        tolerance = 8 * torch.finfo(arithmetic_dtype(last.place.example.dtype)).eps
        law = fitting.law_of(samples, columns, spikes, tolerance)
        if law is not None and (used := [at for at, g in enumerate(law.gains) if g.any()]):
            gains = [law.gains[at] for at in used]
            return _Fit(law._replace(gains=gains), [inputs[at] for at in used], last)
        place = own.place if own else last.place
        if spikes is not None:
            is_soft = fitting.has_soft_reset(samples, columns, spikes)
            raise place.refusal(*_SOFT_RESET if is_soft else _UNKNOWN)
        firing = [
            s for s in lags if isinstance(s, Threshold) and s.taken[0].reads.keys() <= {*lags}
        ]
        raise firing[0].place.refusal(*_VOLTAGE) if firing else place.refusal(*_UNKNOWN)

    def _before_start(self, site: Site) -> Tensor:
        """What a cycle of NIR's feeds back at the first step: its layers' result for no spikes."""
        zero = torch.zeros((), dtype=torch.float64, device="cpu")
        if not isinstance(site, Layer):
            return zero
        law, inputs, like = self._fit_of(site)
        pairs = zip(law.gains, inputs, strict=True)
        x = sum((gain * self._before_start(each) for gain, (each, _) in pairs), -law.threshold)
        x = x.to(site.place.example.device, like.meta.dtype).expand(like.meta.shape).contiguous()
        result: Tensor = site.function(x, *site.args, **site.kwargs)[:1].cpu().double()
        return result

    def _value(self, site: Site, is_late: bool) -> Value:
        if (site, is_late) not in self._values:
            self._values[site, is_late] = self._new_value(site, is_late)
        return self._values[site, is_late]

    def _new_value(self, site: Site, is_late: bool) -> Value:
        if isinstance(site, Layer):
            x = self._filtered(self._fit_of(site), is_late)
            given = (x, *site.args), site.kwargs
            output: Value = operations.translate(site.place, site.name, site.function, *given)
            return output
        if is_late:
            now = self._value(site, is_late=False)
            return Value(
                (Node("", None, [*now.sources], now.shape, now.shape),), now.meta, now.axes
            )
        if isinstance(site, Source):
            return site.value
        assert isinstance(site, Threshold)
        like = site.taken[-1]
        spikes = site.place.through(None, Value((), like.meta, like.axes), like.meta, "neuron")
        self._unwired.append((site, spikes.sources[0]))
        return spikes

    def _sum(self, fit: _Fit, is_late: bool, divisor: Any = 1) -> Value:
        place, meta, total = fit.like.place, fit.like.meta, None
        for gain, (site, is_earlier) in zip(fit.law.gains, fit.inputs, strict=True):
            if is_late and is_earlier:
                raise place.refusal(*_FEEDBACK)
            x = self._value(site, is_late or is_earlier)
            x = Value(x.sources, meta, x.axes)
            x = arithmetic.times(place, meta, x, gain / divisor) if (gain != divisor).any() else x
            total = x if total is None else Value((*total.sources, *x.sources), meta, x.axes)
        return arithmetic.plus(place, _floating(fit), total, fit.law.bias / divisor)

    def _filtered(self, fit: _Fit, is_late: bool) -> Value:
        """The value of a series that does not spike. It may still have states."""
        place, meta = fit.like.place, fit.like.meta
        if not fit.law.beta.any():
            x = self._sum(fit, is_late)
        elif is_late:
            raise place.refusal(*_FEEDBACK)
        else:
            content, current = self._neuron(fit, None)
            x = place.through(content, current, meta, "neuron")
        return arithmetic.plus(place, _floating(fit), x, -fit.law.threshold)

    def _neuron(self, fit: _Fit, firing: Threshold | None) -> tuple[Any, Value]:
        """Returns the neuron's NIR node, and its input."""
        law, place = fit.law, firing.place if firing else fit.like.place
        dtype = arithmetic_dtype(_floating(fit).dtype)

        def full(**values: Any) -> euler.Arrays:
            shape = fit.like.shape
            return {n: neurons.full(v, shape, dtype, place.where) for n, v in values.items()}

        limits = {}
        if firing:
            threshold = (
                law.threshold if firing.is_strict else neurons.just_below(law.threshold, dtype)
            )
            limits = full(v_threshold=threshold, v_reset=law.reset)
        if not (law.alpha.any() or law.beta.any()):
            return nir.Threshold(limits["v_threshold"]), self._sum(fit, is_late=False)
        gain = law.gains[0] if law.gains[0].all() else torch.ones_like(law.gains[0])
        if law.alpha.any():
            own = full(alpha=law.alpha, beta=law.beta, gain=gain, drift=0)
            dynamics = euler.Dynamics(steps.current_based, own, limits, full(v=0, i=0))
        elif (law.beta == 1).all():
            dynamics = euler.Dynamics(steps.integrating, full(gain=gain), limits, full(v=0))
        else:
            own = full(rate=1 - law.beta, gain=gain, v_leak=0)
            dynamics = euler.Dynamics(steps.leaking, own, limits, full(v=0))
        return euler.continuous(dynamics, place.dt, place.where), self._sum(fit, False, gain)


def _floating(fit: _Fit) -> Tensor:
    return fit.like.meta.to(torch.promote_types(fit.like.meta.dtype, torch.float16))


def _raise(error: NirError) -> NoReturn:
    raise error
