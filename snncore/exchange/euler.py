"""Between NIR's time constants and those of `exchange.steps`, in both directions."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import nir
import numpy as np

from snncore.errors import NirError
from snncore.exchange import steps

Arrays = dict[str, Any]
# Keys of a node's metadata, which other tools pass over. NIR itself has no initial state.
START = "snncore_initial_"
_DT = "snncore_dt"  # The node is meant for this dt, though its constants suggest another.
# Each step's nodes: the one that never fires, and the one that does.
_NODES: dict[Callable[..., Any], tuple[type, type]] = {
    steps.integrating: (nir.I, nir.IF),
    steps.leaking: (nir.LI, nir.LIF),
    steps.current_based: (nir.CubaLI, nir.CubaLIF),
}
NEURONS = (*(cls for pair in _NODES.values() for cls in pair), nir.Threshold)


class Dynamics(NamedTuple):
    """A neuron's step and constants. Arrays are float64, so that a float32 comes back exactly."""

    step: Callable[..., Any]
    constants: Arrays  # Those of the charge.
    firing: Arrays  # `v_threshold` and `v_reset`, if it fires.
    initial: Arrays


def discretized(node: Any, read: Callable[[str, Any], Any], dt: float, where: str) -> Dynamics:
    """A node's dynamics for one step. `read` checks each array, and shapes it as the input."""
    names = [field.name for field in dataclasses.fields(node) if not field.kw_only]
    own = {name: read(name, getattr(node, name)) for name in names}
    if isinstance(node, nir.Threshold):
        return Dynamics(steps.threshold, {}, {"v_threshold": own["threshold"]}, {})
    step = next(step for step, classes in _NODES.items() if isinstance(node, classes))
    rates = {name: _rate(name, own[name], dt, where) for name in own if name.startswith("tau")}
    metadata = node.metadata or {}
    if (doubt := _doubt(type(node), own, dt)) and not np.array_equal(metadata.get(_DT, 0), dt):
        raise NirError(
            f"{where} {doubt} If the node is right as it is, say so with "
            f"node.metadata[{_DT!r}] = {dt!r}."
        )
    if step is steps.integrating:
        constants = {"gain": own["r"] * dt}
    elif step is steps.leaking:
        gain = None if (own["r"] == 1).all() else own["r"] * rates["tau"]
        constants = {"rate": rates["tau"], "gain": gain, "v_leak": own["v_leak"]}
    else:
        synapse, membrane = rates["tau_syn"], rates["tau_mem"]
        constants = {"alpha": 1 - synapse, "beta": 1 - membrane, "drift": membrane * own["v_leak"]}
        constants["gain"] = own["w_in"] * synapse * own["r"] * membrane
    firing: Arrays = {name: own[name] for name in ("v_threshold", "v_reset") if name in own}
    states = ("v", "i") if step is steps.current_based else ("v",)
    given = {name: metadata.get(START + name) for name in states}
    initial = {name: read(START + name, v) for name, v in given.items() if v is not None}
    return Dynamics(step, constants, firing, {"v": _rest(own)} | initial)


def _rest(fields: Arrays) -> Any:
    """The voltage that a neuron leaks to. With no leak it is that after a spike, or else 0."""
    return fields.get("v_leak", fields.get("v_reset", np.zeros(())))


def starts_at_rest(node: Any) -> bool:
    """Whether it is a neuron whose metadata gives no other voltage to start from."""
    return START + "v" not in (getattr(node, "metadata", None) or {}) and isinstance(node, NEURONS)


def _doubt(cls: type, fields: Arrays, dt: float) -> str | None:
    """Says why the node seems to be written for another dt, and what to do then."""
    if cls is nir.IF and dt != 1 and (fields["r"] == 1).all():
        return (
            f"has r = 1, so by NIR's equation a step adds {dt:g} times its input. But Norse and "
            "sinabs write r = 1 for a step that adds all of it. For their graphs, pass dt=1, or "
            "set this node's r to 1 / dt if other nodes need that dt."
        )
    for name, tau in fields.items():
        if name.startswith("tau") and (tau < dt * (1 - 1e-6)).any():  # A float32 may round dt down.
            return (
                f"has a {name} of {tau.min():g}, below dt={dt:g}, so each step would overshoot. "
                "Pass the dt that the graph was written for."
            )
    return None


def _rate(name: str, tau: Any, dt: float, where: str) -> Any:
    if (tau <= 0).any():
        raise NirError(
            f"{where} has a {name} of {tau.min():g}, and a time constant must be above 0."
        )
    return dt / tau


def continuous(dynamics: Dynamics, dt: float, where: str) -> Any:
    """The node that `discretized` takes to these dynamics."""
    step, own, firing, initial = dynamics
    if step is steps.threshold:
        return nir.Threshold(firing["v_threshold"])

    def tau(rate: Any) -> Any:
        if not (rate > 0).all():
            raise NirError(
                f"{where} has a state that does not decay, and NIR's time constants are finite. "
                "Keep each decay below 1, or use snncore.IF."
            )
        return dt / rate

    if step is steps.integrating:
        fields = {"r": own["gain"] / dt}
    elif step is steps.leaking:
        fields = {"tau": tau(own["rate"]), "v_leak": own["v_leak"]}
        if own["gain"] is None:
            fields["r"] = np.ones_like(own["rate"])
        else:  # An r of exactly 1 would come back in the other form, which rounds differently.
            r = own["gain"] / own["rate"]
            fields["r"] = np.nextafter(r, 2) if (r == 1).all() else r
    else:
        synapse, membrane = 1 - own["alpha"], 1 - own["beta"]
        fields = {"tau_syn": tau(synapse), "tau_mem": tau(membrane)}
        fields |= {"r": 1 / membrane, "w_in": own["gain"] / synapse}
        fields["v_leak"] = own["drift"] / membrane
    cls, fields = _NODES[step][bool(firing)], fields | firing
    metadata = {START + name: start for name, start in initial.items() if start.any()}
    if _rest(fields).any():
        metadata[START + "v"] = initial["v"]
    if _doubt(cls, fields, dt):
        metadata[_DT] = dt
    rests = {"v": _rest(fields), "i": 0}
    if not all(np.allclose(start, rests[name], rtol=1e-3) for name, start in initial.items()):
        warnings.warn(
            f"{where} does not start at rest, and NIR has no initial state. from_nir reads it from "
            f"the node's metadata, under {START}v and {START}i. Give it to other tools yourself.",
            RuntimeWarning,
            stacklevel=1,
        )
    return cls(**fields, metadata=metadata)
