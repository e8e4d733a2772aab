"""torch.jit.trace and torch.fx."""

import io

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import snncore
from layer_zoo import LAYERS, SIZE, network
from snncore.compat.spikingjelly import layer, neuron
from snncore.testing.oracle import fatigue
from torch_versions import has_jit

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def with_gradients(model, x, owner):
    snncore.reset(owner)
    output = model(x)
    assert output.std() > 0
    return output, *torch.autograd.grad(output.cumsum(0).sum(), [*owner.parameters()])


@has_jit
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", [name for name in LAYERS if "Leaky" not in name])
def test_a_trace_passes_its_check_and_trains_at_another_length(name, device):
    model = network(name).to(device)
    traced = torch.jit.trace(model, torch.randn(5, 3, SIZE, device=device))
    x = torch.randn(20, 2, SIZE, device=device)
    assert_close(with_gradients(traced, x, model), with_gradients(model, x, model))
    torch.jit.save(traced, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.jit.load(file)(x), traced(x))


@pytest.mark.parametrize("name", LAYERS)
def test_fx_makes_one_node_of_a_layer(name):
    model, x = network(name), torch.randn(6, 3, SIZE)
    traced = fx.symbolic_trace(model)
    calls = [n for n in traced.graph.nodes if n.op == "call_module" or n.target == "scan"]
    assert len(calls) == 2
    assert_close(with_gradients(traced, x, model), with_gradients(model, x, model))


class Doubled(snncore.LIF):
    def forward(self, x):
        return 2 * super().forward(x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.full((SIZE,), 0.8))
        self.doubled, self.hooked = Doubled(), snncore.IF()
        self.hooked.register_forward_hook(lambda _, __, output: 3 * output)
        self.norm = layer.SeqToANNContainer(nn.BatchNorm1d(SIZE))
        self.node, self.stream = neuron.IFNode(), snncore.IF(stateful=True)

    def forward(self, x, lengths):
        params = {"decay": self.decay, "cost": 0.2, "surrogate": snncore.surrogate.ATan()}
        found = snncore.scan(fatigue, x, params, {"v": x[0]}, record=["h"], lengths=lengths)
        bare = snncore.surrogate.Rect()(found.traces["h"])
        steps = self.node(x[0]) + self.stream.forward_step(x[0])
        return self.doubled(self.norm(x)) + self.hooked(x, lengths=lengths) + bare + steps


def test_fx_runs_hooks_and_a_subclass_once_and_takes_bare_functions():
    model, x, lengths = Mixed(), 2 * torch.randn(5, 3, SIZE), torch.tensor([5, 2, 4])
    traced = fx.symbolic_trace(model)
    found, expected = (
        with_gradients(lambda x, m=m: m(x, lengths), x, model) for m in (traced, model)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("speed_up", [snncore.optimize, lambda model, _: snncore.compile(model)])
def test_fx_sees_the_plain_layers_of_a_faster_model(speed_up):
    x = torch.randn(5, 3, SIZE)
    model = nn.Sequential(speed_up(nn.Sequential(nn.Linear(SIZE, SIZE), snncore.LIF()), x))
    nodes = fx.symbolic_trace(model).graph.nodes
    assert [node.target for node in nodes if node.op == "call_module"] == ["0.0", "0.1"]
    nodes = fx.symbolic_trace(model[0]).graph.nodes
    assert [node.target for node in nodes if node.op == "call_module"] == ["0", "1"]


def test_fx_says_how_to_trace_a_lone_neuron():
    with pytest.raises(snncore.SnnError, match=r"nn\.Sequential"):
        fx.symbolic_trace(snncore.LIF())
