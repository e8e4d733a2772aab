"""Assignment, copies and classes work as they do on any nn.Module."""

import copy
import warnings

import pytest
import snntorch
import torch
from torch import nn
from torch.nn.utils import parametrize

import snncore
from snncore.compat.spikingjelly import neuron

pytestmark = pytest.mark.usefixtures("quick_kernels")
X = 2 * torch.rand(8, 3, 4, generator=torch.Generator().manual_seed(0))


def learned(value=2.0):
    return nn.Parameter(torch.full((4,), value))


@pytest.mark.parametrize("assign", [setattr, lambda layer, *pair: layer.params.__setitem__(*pair)])
@pytest.mark.parametrize("value", [lambda tau: tau.detach().clamp(min=3), lambda tau: 3.0])
def test_an_assignment_that_would_stop_the_learning_is_refused(assign, value):
    layer = snncore.LIF(tau=learned())
    with pytest.raises(TypeError, match=r"tau is learned.*clamp_.*requires_grad_"):
        assign(layer, "tau", value(layer.tau))
    assign(layer, "tau", value(layer.tau.requires_grad_(False)))
    assert torch.equal(layer(X), snncore.LIF(tau=3.0)(X))


def test_other_assignments_are_silent():
    layer = snncore.LIF(tau=learned())
    with warnings.catch_warnings(action="error"), torch.no_grad():
        layer.tau = learned(3.0)
        layer.tau += 1
        layer.tau.requires_grad_(False)
        layer.tau = layer.tau + 1
    assert layer.tau.tolist() == [5] * 4


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
@pytest.mark.parametrize("before", [float, torch.tensor, learned])
@pytest.mark.parametrize("after", [float, torch.tensor, learned])
def test_a_shallow_copy_changes_alone(duplicate, before, after):
    layer = snncore.LIF(tau=before(2.0)).requires_grad_(False)
    expected, twin = layer(X), duplicate(layer)
    twin.tau = after(1.0)
    assert torch.as_tensor(layer.tau).max() == 2
    assert torch.equal(layer(X), expected)
    assert torch.equal(twin(X), snncore.LIF(tau=1.0)(X))


def test_a_state_that_ended_with_a_replica_is_missed_aloud():
    layer = snncore.LIF(stateful=True)

    def parallel_call(prepare=lambda replica: None):
        for replica in [layer._replicate_for_data_parallel() for _ in range(2)]:
            prepare(replica)
            replica(X), replica(X)

    with warnings.catch_warnings(action="error"):
        parallel_call()
        layer.reset()
        parallel_call()
        parallel_call(snncore.reset)
        copy.deepcopy(layer)(X)
    for call in (parallel_call, lambda: layer(X)):
        with pytest.raises(snncore.SnnError, match="DataParallel dropped"):
            call()
    layer.reset()
    layer(X)


def test_a_shallow_copy_of_a_node_has_its_own_rest():
    node = neuron.LIFNode()
    copy.copy(node).set_reset_value("v", 0.5)
    node.reset()
    assert node.v == 0


@pytest.mark.parametrize(
    "make", [lambda t: snncore.LIF(t, stateful=True), lambda t: neuron.LIFNode(t, step_mode="m")]
)
def test_a_copy_of_a_parametrized_neuron_goes_on_and_stands_alone(make):
    layer = parametrize.register_parametrization(make(learned()), "tau", nn.Softplus())
    layer(X)
    twin, second = copy.deepcopy(layer), layer(X)
    with torch.no_grad():
        layer.parametrizations.tau.original += 5
    assert torch.equal(twin(X), second)


def test_a_copy_of_snntorchs_neuron_runs_on_its_own_state():
    lif = snncore.convert(snntorch.Leaky(0.9))
    twin = copy.deepcopy(lif)
    assert twin.state_function.__self__ is twin
    assert torch.equal(twin.scan(X).spikes, lif.scan(X).spikes)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.norm, self.lif = learned(), nn.BatchNorm1d(4), snncore.LIF()

    def scaled(self, spikes):
        return self.gain * spikes

    def forward(self, x):
        return self.scaled(self.lif(2 * self.norm(x.flatten(0, 1)).view(x.shape)))


def test_optimize_follows_a_patched_class():
    class Patched(Net):
        pass

    earlier = snncore.optimize(Patched(), X)
    Patched.forward = lambda self, x: 3 * Net.forward(self, x)
    for model in (earlier, snncore.optimize(Patched(), X)):
        assert torch.equal(model(X), 3 * Net()(X))


def test_a_model_may_name_its_class_through_self():
    class Tripled(Net):
        def __init__(self):
            super(self.__class__, self).__init__()

        def scaled(self, spikes):
            raise AssertionError("only the base's is called")

        def train(self, mode=True):
            return super(type(self), self).train(mode)

        def forward(self, x):
            return 3 * super(type(self), self).scaled(x)

    model = snncore.optimize(Tripled(), X).eval()
    for each in (model, copy.deepcopy(model), type(model)()):
        assert torch.equal(each(X), 6 * X)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_parametrization_comes_and_goes_on_an_optimized_root(is_first):
    model = Net() if is_first else snncore.optimize(Net(), X)
    parametrize.register_parametrization(model, "gain", nn.Tanh())
    expected = torch.tensor(2.0).tanh() / 2 * Net()(X)
    torch.testing.assert_close(snncore.optimize(model, X)(X), expected)
    parametrize.remove_parametrizations(model, "gain")
    torch.testing.assert_close(model(X), expected)
    assert type(model) is type(snncore.optimize(Net(), X))
