"""Each kind of layer gives the same results in a kernel, through the op, and in a loop."""

import contextlib
import functools

import pytest
import snntorch
import torch
from torch import nn
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import snncore
from real_peers import assert_same, currents, with_gradients
from snncore.compat.spikingjelly import neuron
from torch_versions import has_jit

pytestmark = pytest.mark.usefixtures("quick_kernels")

# Each runs a sequence in two calls, and gives the spikes and then all else that it has.


def native(x):
    layer = snncore.Izhikevich(a=0.2, b=0.1, stateful=False)
    first = layer.scan(x)
    spikes, state, traces = layer.scan(x, first.state, ["h"])
    return spikes, *state.values(), *traces.values()


def stateful(x):
    layer = snncore.SynapticLIF(stateful=True)
    return layer(x) + 2 * layer(x), *layer.carried_state.values()


def normalized(x):
    layer = snncore.NormNeuron(nn.BatchNorm1d(8), snncore.IF(stateful=True)).to(x)
    return layer(x) + 2 * layer(x), *layer.neuron.carried_state.values()


def node(x):
    layer = neuron.IzhikevichNode(a=0.2, b=0.1, step_mode="m", store_v_seq=True)
    return layer(x) + 2 * layer(x), layer.v_seq, layer.v, layer.w


def lazy_node(x):
    layer = neuron.MultiStepLIFNode()
    return layer(x) + 2 * layer(x), layer.v_seq, layer.v


def stepped_node(x):
    layer = neuron.LIFNode()
    return torch.stack([*map(layer, x.unbind())]), layer.v


def stepped_snntorch(x):
    layer, states, spikes = CONVERTED.to(x), [torch.zeros_like(x[0])] * 2, []
    for current in x.unbind():
        fired, *states = layer(current, *states)
        spikes.append(fired)
    return torch.stack(spikes), *states


def scanned_snntorch(x):
    spikes, state, traces = CONVERTED.to(x).scan(x, record=["syn"])
    return spikes, *state.values(), *traces.values()


CONVERTED = snncore.convert(snntorch.Synaptic(0.5, 0.75))
KINDS = [
    native,
    stateful,
    normalized,
    node,
    lazy_node,
    stepped_node,
    stepped_snntorch,
    scanned_snntorch,
]


class Tagged(torch.Tensor):
    pass


def under(mode):
    def run(kind, x):
        with mode():
            return kind(x)

    return run


def selectively(kind, x):
    def policy(*_, **__):
        return checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    with contexts()[0]:
        return kind(x)


def jit_traced(kind, x):
    seen = []
    torch.jit.trace(lambda x: seen.extend(kind(x)) or x + 0, x, check_trace=False)
    return seen


WAYS = {
    "kernel": under(contextlib.nullcontext),
    "counted": under(lambda: FlopCounterMode(display=False)),
    "selective checkpointing": selectively,
    "jit.trace": jit_traced,
    "subclass": lambda kind, x: [r.as_subclass(torch.Tensor) for r in kind(x.as_subclass(Tagged))],
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("steps", [3, 18])
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[has_jit] * (way == "jit.trace")) for way in WAYS]
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_equals_the_loop(kind, way, steps, device):
    x = currents(steps, 2, 8, device=device)
    with snncore.use_backend("reference"):
        expected = with_gradients(kind(x), [x])
    snncore.reset(CONVERTED)  # jit.trace refuses a buffer that has a history.
    assert_same(with_gradients(WAYS[way](kind, x), [x]), expected)
