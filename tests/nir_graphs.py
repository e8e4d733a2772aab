"""Random NIR nodes, and NIR's equations as a plain forward-Euler loop."""

import itertools

import nir
import numpy as np
import torch
from torch.nn import functional

DT = 1e-3
NEURONS = ["I", "IF", "LI", "LIF", "CubaLI", "CubaLIF"]


def uniform(low, high, *shape):
    """A float32 holds each, so only the time step's constants are rounded on import."""
    return (low + (high - low) * torch.rand(shape)).float().double().numpy()


def neuron(kind, *shape):
    """Each neuron has constants of its own."""
    tau, synapse = (uniform(2 * DT, 8 * DT, *shape) for _ in range(2))
    fields = {"r": uniform(1, 3, *shape), "v_leak": uniform(-0.2, 0.2, *shape), "tau": tau}
    if kind.startswith("I"):
        fields = {"r": uniform(0.3 / DT, 1 / DT, *shape)}
    if kind.startswith("Cuba"):
        fields |= {"tau_mem": fields.pop("tau"), "tau_syn": synapse, "w_in": uniform(1, 3, *shape)}
    if kind.endswith("F"):
        fields |= {"v_threshold": uniform(0.3, 0.8, *shape), "v_reset": uniform(-0.3, 0.1, *shape)}
    return getattr(nir, kind)(**fields)


def affine(outputs, inputs):
    return nir.Affine(uniform(-1, 1, outputs, inputs), uniform(0, 1, outputs))


def linear(outputs, inputs):
    return nir.Linear(uniform(-1, 1, outputs, inputs))


def graph(shape, edges, **nodes):
    """`edges` is like "input a b, a c b output". The nodes come in the order in which they run."""
    chains = [chain.split() for chain in edges.split(",")]
    nodes = {"input": nir.Input(np.array(shape)), **nodes, "output": nir.Output({"output": None})}
    pairs = [pair for chain in chains for pair in itertools.pairwise(chain)]
    return nir.NIRGraph(nodes, pairs, type_check=False)


def chain(shape, *nodes):
    named = {f"n{at}": node for at, node in enumerate(nodes)}
    return graph(shape, " ".join(["input", *named, "output"]), **named)


def simulate(graph, x, dt=DT):
    """A node that comes later in `graph.nodes` gives its output of the step before, at first 0."""
    latest, states, outputs = {}, {name: {} for name in graph.nodes}, []
    for now in x:
        for name, node in graph.nodes.items():
            parts = [latest[a] for a, b in graph.edges if b == name and a in latest]
            if isinstance(node, nir.Input):
                parts = [now]
            elif not parts:
                parts = [now.new_zeros(len(now), *node.input_type["input"])]
            latest[name] = _step(node, sum(parts), states[name], dt)
        outputs.append(latest["output"])
    return torch.stack(outputs)


def _step(node, x, state, dt):
    def get(name):
        return torch.as_tensor(getattr(node, name), dtype=x.dtype, device=x.device)

    def ints(*names):
        return [np.ravel(getattr(node, name)).tolist() for name in names]

    rests = [get(name) for name in ("v_leak", "v_reset") if hasattr(node, name)]
    kind, v = type(node).__name__, state.get("v", rests[0] if rests else 0)
    if kind in ("Affine", "Linear"):
        return (get("weight") @ x[..., None])[..., 0] + (get("bias") if kind == "Affine" else 0)
    if kind.startswith("Conv"):
        padding = node.padding if isinstance(node.padding, str) else ints("padding")[0]
        settings = (*ints("stride"), padding, *ints("dilation"), int(node.groups))
        return getattr(functional, kind.lower())(x, get("weight"), get("bias"), *settings)
    if kind.endswith("Pool2d"):
        size, *others = ints("kernel_size", "stride", "padding")
        ones = x.new_ones(x.shape[1], 1, *size) / (np.prod(size) if kind == "AvgPool2d" else 1)
        return functional.conv2d(x, ones, None, *others, groups=x.shape[1])
    if kind == "Flatten":
        return torch.stack([each.flatten(node.start_dim, node.end_dim) for each in x])
    if kind == "Scale":
        return x * get("scale")
    if kind == "Threshold":
        return (x > get("threshold")).to(x.dtype)
    if kind == "Delay":
        past = state["past"] = [x, *state.get("past", [])]
        return sum(each * ((get("delay") / dt).round() == ago) for ago, each in enumerate(past))
    if kind in ("Input", "Output"):
        return x
    if kind.startswith("Cuba"):
        i = state.get("i", 0)
        x = state["i"] = i + dt / get("tau_syn") * (get("w_in") * x - i)
    if kind.startswith("I"):
        v = v + dt * get("r") * x
    else:
        tau = get("tau_mem" if kind.startswith("Cuba") else "tau")
        v = v + dt / tau * (get("v_leak") - v + get("r") * x)
    if not kind.endswith("F"):
        state["v"] = v
        return v
    fired = v > get("v_threshold")
    state["v"] = torch.where(fired, get("v_reset"), v)
    return fired.to(x.dtype)
