"""The dynamics of the neurons that NIR has, and what to use in the place of the others."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snncore import steps as built_in
from snncore.backends.contract import arithmetic_dtype
from snncore.compat.snntorch_cells import Cell
from snncore.compat.spikingjelly import neuron as spikingjelly
from snncore.errors import TraceError
from snncore.exchange import euler, steps
from snncore.exchange.exporting import cells, operations
from snncore.exchange.exporting.values import refusal
from snncore.exchange.network import Shape
from snncore.frontend.precision import formats_of
from snncore.nn.neuron import Neuron, program_of
from snncore.program.binary import has_binary_output
from snncore.program.graph import StepGraph

_FIRING = ("v_threshold", "v_reset", "surrogate")
_IMPORTED = (steps.integrating, steps.leaking, steps.current_based, steps.threshold)
_ALTERNATIVES: Mapping[object, tuple[str, str]] = {
    built_in.adaptive: ("adapts", "Use snncore.SynapticLIF, which also has a second time scale."),
    built_in.izhikevich: ("adapts", "Use snncore.SynapticLIF, which also has a second time scale."),
    built_in.quadratic: ("has a quadratic term", "Use snncore.LIF."),
    built_in.exponential: ("has an exponential term", "Use snncore.LIF."),
    built_in.integer: ("emits counts", "Use snncore.LIF or snncore.IF, which emit 0 or 1."),
}
_CUSTOM = (
    "is a custom neuron",
    "NIR has IF, LIF, PLIF, SynapticLIF and LeakyIntegrator. Use the nearest of those.",
)
_NODES = {
    spikingjelly.IFNode: built_in.integrate_and_fire,
    spikingjelly.LIFNode: built_in.leaky,
    spikingjelly.ParametricLIFNode: built_in.parametric_leaky,
    spikingjelly.QIFNode: built_in.quadratic,
    spikingjelly.EIFNode: built_in.exponential,
    spikingjelly.IzhikevichNode: built_in.izhikevich,
}
_RULES = ("neuronal_", "jit_", "forward", "single_step_", "multi_step_", "v_float_to_tensor")


def node_of(layer: Any, shape: Shape, like: Tensor, dt: float, where: str) -> Any:
    """Returns the layer's NIR node. `like` has the input's dtype and device."""
    check_noise(layer, like.dtype, where)
    read = _native if isinstance(layer, Neuron) else _compatible
    step, params, starts = cells.dynamics(layer) if isinstance(layer, Cell) else read(layer)
    dtype = arithmetic_dtype(like.dtype)
    if any(formats_of(layer._precision) or ()):
        raise refusal(where, "has number formats of its own", "Set its precision to None.")
    if (charge := _charge(step, params, dtype)) is None:
        raise refusal(where, *_ALTERNATIVES.get(step, _CUSTOM))
    firing = {}
    if (surrogate := params.get("surrogate")) is not None:
        firing = {name: params[name] for name in _FIRING[:2] if name in params}
        if firing.get("v_reset", 0) is None:
            raise refusal(
                where, "has a soft reset", "Use a hard one, such as v_reset=0.0, and train with it."
            )
        if _fires_at_zero(layer, surrogate, shape, like, where):
            firing["v_threshold"] = just_below(firing["v_threshold"], dtype)

    def each(values: Mapping[str, Any]) -> euler.Arrays:
        return {n: v if v is None else full(v, shape, dtype, where) for n, v in values.items()}

    dynamics = euler.Dynamics(charge[0], each(charge[1]), each(firing), each(starts))
    return euler.continuous(dynamics, dt, where)


def check_noise(layer: Any, dtype: torch.dtype, where: str) -> None:
    """Raises if the layer's step, or its surrogate, draws random numbers."""
    if (step := _traced(layer, dtype)) is not None and step.draws:
        raise refusal(where, *operations.NOISE)


def _traced(layer: Any, dtype: torch.dtype) -> StepGraph | None:
    """The layer's step as a graph, or None if it cannot be traced."""
    if isinstance(layer, Cell):  # Its own step scales the spikes by a tensor.
        return _traced(cells.firing_alone(layer), dtype)
    try:
        if isinstance(layer, Neuron):
            return program_of(layer, dtype).step
        trace = layer._current_trace()
        return None if trace.failure else trace.step
    except TraceError:
        return None


def just_below(threshold: Any, dtype: torch.dtype) -> Tensor:
    """Returns the next lower number, for which NIR's `>` means `v >= threshold`.

    Below 0 it skips the subnormal numbers, which some hardware takes for 0.
    """
    own = torch.as_tensor(threshold, dtype=dtype).detach()
    return own.nextafter(own.new_tensor(-torch.inf)).minimum(own - torch.finfo(dtype).tiny)


def _native(layer: Neuron) -> tuple[object, Mapping[str, Any], Mapping[str, Any]]:
    return layer._step, dict(layer.params), layer._initial_state()


def _compatible(node: Any) -> tuple[object, Mapping[str, Any], Mapping[str, Any]]:
    step = next((step for cls, step in _NODES.items() if isinstance(node, cls)), None)
    is_patched = hasattr(node, "_is_patched") and node._is_patched(False)
    members = [item for owner in (node, *type(node).__mro__) for item in vars(owner).items()]
    if is_patched or any(_is_override(node, *member) for member in members):
        step = None
    names = ("tau", "w", "decay_input", *_FIRING[:2])
    params = {name: getattr(node, name) for name in names if hasattr(node, name)}
    params["surrogate"] = node.surrogate_function
    return step, params, {"v": node._memories_rv["v"]}


def _is_override(node: Any, name: str, member: Any) -> bool:
    if not name.startswith(_RULES) or not callable(member := getattr(member, "__func__", member)):
        return False
    theirs = getattr(node, "_theirs", torch.nn.Module)
    in_library = [inspect.getattr_static(cls, name, None) for cls in theirs.__mro__]
    is_theirs = any(member is getattr(each, "__func__", each) for each in in_library)
    return not (is_theirs or str(getattr(member, "__module__", "")).startswith("snncore."))


def _charge(
    step: object, own: Mapping[str, Any], dtype: torch.dtype
) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """One of NIR's steps, with constants that round as the neuron's own do."""
    if step in _IMPORTED:
        return step, {n: v for n, v in own.items() if n not in (*_FIRING, "detach_reset")}
    if step is built_in.integrate_and_fire:
        return steps.integrating, {"gain": 1}
    if step is built_in.synaptic:
        return steps.current_based, {
            "alpha": own["alpha"],
            "beta": own["beta"],
            "gain": 1,
            "drift": 0,
        }
    if step is built_in.parametric_leaky:
        rate = torch.sigmoid(own["w"].to(dtype))
    elif step in (built_in.leaky, built_in.integrator):
        rate = 1 / torch.as_tensor(own["tau"], dtype=dtype)
    else:
        return None
    gain, rest = None if own.get("decay_input", True) else 1, own.get("v_reset")
    return steps.leaking, {"rate": rate, "gain": gain, "v_leak": 0 if rest is None else rest}


def full(value: Any, shape: Shape, dtype: torch.dtype, where: str) -> Any:
    """Returns the value for each neuron, rounded as the kernel holds it."""
    tensor = torch.as_tensor(value, dtype=dtype).detach().cpu().double()
    while tensor.dim() > len(shape) and len(tensor) == 1:
        tensor = tensor[0]
    try:
        return np.broadcast_to(tensor.numpy(), shape).copy()
    except ValueError:
        raise refusal(
            where,
            f"has a constant of the shape {list(tensor.shape)}, for neurons of {list(shape)}",
            "A constant must be the same for every sample.",
        ) from None


def _fires_at_zero(layer: Any, surrogate: Any, shape: Shape, like: Tensor, where: str) -> bool:
    """Whether the surrogate fires at exactly 0. Raises unless it provably steps from 0 to 1."""
    is_binary = (step := _traced(layer, like.dtype)) is not None and has_binary_output(step)
    sizes = torch.logspace(-30, 6, 19, dtype=arithmetic_dtype(like.dtype), device=like.device)
    u = (
        torch.cat([sizes.new_zeros(1), sizes, -sizes])
        .view(-1, *[1] * len(shape))
        .expand(-1, *shape)
    )
    spikes = surrogate(u.clone())
    if not is_binary or (spikes != (u > 0))[1:].any() or spikes[0].min() != spikes[0].max():
        raise refusal(
            where,
            "does not provably emit 1 above its threshold and 0 below",
            "Export it with a built-in surrogate that spikes.",
        )
    return bool(spikes[0].any())
