"""`lengths=` on other libraries' neurons. The oracle is the library, on each sample by itself."""

import copy

import pytest
import snntorch
import torch
from torch import nn

import real_peers
import snncore
from compiled_models import Net
from real_peers import assert_same, currents, with_gradients
from snncore.compat.spikingjelly import neuron

pytestmark = pytest.mark.usefixtures("quick_kernels")
LENGTHS = torch.tensor([6, 0, 3, 1])
CELLS = {
    "Leaky": lambda: snntorch.Leaky(0.8, learn_beta=True),
    "Synaptic": lambda: snntorch.Synaptic(0.5, 0.8),
    "RLeaky": lambda: snntorch.RLeaky(0.8, linear_features=5),
    "RLeaky, one to one": lambda: snntorch.RLeaky(0.8, all_to_all=False, V=0.5),
}


def sample_by_sample(x, run):
    """`run` takes one sample's steps, and returns its spikes and then its final states."""
    spikes, finals = torch.zeros_like(x), []
    for sample, length in enumerate(LENGTHS):
        own, *states = run(x[:length, sample : sample + 1]) if length else (None,)
        finals.append(states)
        if length:
            spikes[:length, sample : sample + 1] = own
    finals = [states or [*map(torch.zeros_like, finals[0])] for states in finals]
    return [spikes, *map(torch.cat, zip(*finals, strict=True))]


@pytest.mark.parametrize("name", CELLS)
def test_a_converted_cell(name, device):
    def run(steps):
        real.reset_mem()
        spikes = [real(step)[0].to(step) for step in steps]
        return torch.stack(spikes), *(getattr(real, state).to(steps) for state in result.state)

    real, x = CELLS[name]().to(device), currents(6, 4, 5, device=device, dtype=torch.float32)
    result = snncore.convert(copy.deepcopy(real)).scan(x, lengths=LENGTHS)
    found = with_gradients([result.spikes, *result.state.values()], [x])
    assert_same(found, with_gradients(sample_by_sample(x, run), [x]), 1e-5)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("kind", ["compatible", "converted", "MultiStep"])
def test_a_node(kind, is_compiled, device):
    def run(steps):
        real.reset()
        return real(steps), real.v

    torch.compiler.reset()
    with real_peers.spikingjelly(real_peers.NEW, "activation_based") as sj:
        real, x = (
            sj.neuron.LIFNode(v_threshold=0.5, step_mode="m"),
            currents(6, 4, 5, device=device),
        )
        node = {
            "compatible": neuron.LIFNode(v_threshold=0.5, step_mode="m"),
            "converted": snncore.convert(copy.deepcopy(real)),
            "MultiStep": neuron.MultiStepLIFNode(v_threshold=0.5),
        }[kind]
        model = Net(lambda n, x, lengths: n.node(x, lengths=lengths), node=node)
        spikes = (snncore.compile(model) if is_compiled else model)(x, LENGTHS.to(device))
        expected = with_gradients(sample_by_sample(x, run), [x])
    assert_same(with_gradients([spikes, node.v], [x]), expected)


def test_a_monitor_leaves_the_padding_out():
    model = nn.Sequential(neuron.MultiStepIFNode())
    with snncore.monitor(model) as found:
        model[0](torch.ones(6, 4, 5), lengths=LENGTHS)
    assert found.rates["0"] == 1


class Looping(neuron.MultiStepIFNode):
    def neuronal_charge(self, x):
        self.v = self.v + x - x.mean()


@pytest.mark.filterwarnings("ignore:.*slow Python loop")
@pytest.mark.parametrize(
    ("make", "lengths", "error", "message"),
    [
        (neuron.IFNode, LENGTHS, TypeError, "one time step a call.*step_mode to 'm'"),
        (Looping, LENGTHS, snncore.SnnError, "Python loop, which takes no lengths"),
        (neuron.MultiStepIFNode, LENGTHS + 1, ValueError, r"lengths\[0\] is 7"),
        (neuron.MultiStepIFNode, [6, 0, 3, 1], TypeError, "must be a tensor"),
    ],
)
def test_bad_input(make, lengths, error, message):
    with pytest.raises(error, match=message):
        make()(torch.ones(6, 4, 5), lengths=lengths)
