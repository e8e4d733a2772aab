"""A subclass's methods, traced, against the same methods in a Python loop under autograd."""

import copy
import math
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import snncore
from real_peers import assert_same, currents, with_gradients
from snncore.compat.methods import stand_in
from snncore.compat.spikingjelly import neuron, surrogate

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
GAIN = 1.5


class Adapting(neuron.MultiStepLIFNode):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_memory("a", 0.1)
        self.cost = nn.Parameter(torch.linspace(0.1, 0.5, 12))

    def neuronal_charge(self, x):
        if self.v_reset is None or self.v_reset == 0.0:
            self.v = self.v * math.exp(-1 / self.tau) + x
        else:
            super().neuronal_charge(GAIN * x)

    def neuronal_fire(self):
        return self.surrogate_function(self.v - self.v_threshold - self.a)

    def neuronal_reset(self, spike):
        super().neuronal_reset(spike)
        self.a = (0.9 if self.training else 0.5) * self.a + self.cost * spike


def node_with(base=neuron.LIFNode, setup=lambda self: None, **members):
    def make():
        node = type("Custom", (base,), members)()
        node.step_mode = "m"
        setup(node)
        return node

    return make


def charging(rule, setup=lambda self: None):
    def neuronal_charge(self, x):
        self.v = rule(self, x)

    return node_with(setup=setup, neuronal_charge=neuronal_charge)


def in_place(self, x):
    self.v = self.v * 0.5
    charged = self.v
    self.v += x
    self.v = charged.clone()


def starting_at(start):
    def rule(self, x):
        if self.i is None:
            self.i = torch.full_like(x.data, start)
        self.i = 0.5 * self.i + x
        return 0.5 * self.v + self.i

    return charging(rule, lambda self: self.register_memory("i", None))


def remembering(self, x):
    self.h = self.v + x
    return self.h


def rising_threshold(self, spike):
    self.v, self.v_threshold = self.v * (1 - spike), self.v_threshold + 0.2 * spike


def scaled_step(self, x):
    return neuron.LIFNode.single_step_forward(self, 2 * x)


def only_a_current(self, x):
    self.i = 0.5 * self.i + x
    return self.surrogate_function(self.i - 2 + self.v)


class Detaching(surrogate.SurrogateFunctionBase):
    @staticmethod
    def spiking_function(x, alpha):
        smooth = torch.tanh(alpha * x)
        return x.ge(0).float() + (smooth - smooth.detach())


class Window(snncore.Surrogate):
    def __init__(self):
        self.width = 0.7

    def derivative(self, u):
        return (u.abs() < self.width).to(u)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        if x.requires_grad:
            ctx.save_for_backward(x)
        return surrogate.heaviside(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 0.5), None


class OpaqueSurrogate(surrogate.SurrogateFunctionBase):
    spiking_function = staticmethod(Opaque.apply)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def having(**attributes):
    def setup(node):
        for name, value in copy.deepcopy(attributes).items():
            setattr(node, name, value)

    return setup


def with_a_method(node):
    node.neuronal_charge = types.MethodType(in_place, node)


def from_v0(self, x):
    self.v = (self.v0 if isinstance(self.v, float) else self.v) + x


def counting(self, x):
    self.calls += 1
    return self.v + x


FUSED = {
    "two states": Adapting,
    "super": lambda: Adapting(v_reset=-0.2),
    "in place": node_with(neuronal_charge=in_place),
    "a late start": starting_at(0.0),
    "a plain attribute": charging(remembering),
    "a moving threshold": node_with(neuron.MultiStepIFNode, neuronal_reset=rising_threshold),
    "a whole step": node_with(single_step_forward=scaled_step),
    "no membrane": node_with(
        setup=lambda self: self.register_memory("i", 0.0), single_step_forward=only_a_current
    ),
    "a helper": node_with(neuronal_charge_decay_input_reset0=staticmethod(lambda x, v, _: v + x)),
    "a method of the instance": node_with(setup=with_a_method),
    "other spellings": charging(
        lambda self, x: torch.max(self.v, torch.zeros_like(x)).pow(2).mul(0.3).clamp_max(1) + x
    ),
    "submodules and settings": charging(
        lambda self, x: self.act(self.v) * self.args.decay + x * getattr(self, "absent", 1.0),
        having(act=nn.Tanh(), args=types.SimpleNamespace(decay=torch.tensor(0.75))),
    ),
    "a surrogate by detach": node_with(setup=having(surrogate_function=Detaching(2.0))),
    "a Function's surrogate": node_with(setup=having(surrogate_function=OpaqueSurrogate(1.0))),
    "a Function in the charge": charging(lambda self, x: Halved.apply(self.v) + x),
    "a snncore surrogate": node_with(setup=having(surrogate_function=Window())),
}
LOOPED = {
    "Halved on tensors, but did not when traced": charging(
        lambda self, x: (Halved.apply(self.v) if torch.is_tensor(x) else self.v) + x
    ),
    "other results": charging(lambda self, x: self.v + x * (1 + torch.is_tensor(x))),
    "self.v0 only on its first step": node_with(
        neuron.MultiStepIFNode, having(v0=nn.Parameter(torch.zeros(12))), neuronal_charge=from_v0
    ),
    "random numbers": charging(lambda self, x: self.v + x * (random.random() < 2)),
    "its reset value": starting_at(0.3),
    "`mean`": charging(lambda self, x: self.v + x - 0.1 * x.mean()),
    "`linear`": charging(lambda self, x: self.fc(self.v) + x, having(fc=nn.Linear(12, 12))),
    "self.calls": charging(counting, having(calls=0)),
    "self.seen, which is a list": charging(
        lambda self, x: self.seen.append(x) or self.v + x, having(seen=[])
    ),
}


def oracle(node, x):
    return torch.stack([node.single_step_forward(current) for current in x.unbind()])


def observe(run, node, x):
    spikes = torch.cat([run(node, part) for part in x.split(4)])
    states = [getattr(node, name, None) for name in ("v", "a", "i", "h", "v_threshold")]
    results = [spikes, *(state for state in states if isinstance(state, torch.Tensor))]
    node.reset()
    return with_gradients(results, [x, *node.parameters()])


def assert_follows_its_methods(node, x, tolerance=1e-9):
    assert_same(observe(nn.Module.__call__, node, x), observe(oracle, node, x), tolerance)


@pytest.mark.parametrize("name", FUSED)
def test_an_override_is_fused(name, device):
    node, x = FUSED[name]().to(device, torch.float64), currents(7, 3, 12, device=device)
    for is_training in (True, False):
        assert_follows_its_methods(node.train(is_training), x)
        assert snncore.explain(node, x).backend != "reference"


def test_an_override_may_draw(device):
    def three_draws(self, x):
        return x + sum(torch.randn_like(x) for _ in range(3)) - 100

    node, x = charging(three_draws)().to(device), torch.zeros(2, 20000, device=device)
    assert snncore.explain(node, x).backend != "reference"
    node(x)
    assert node.v.mean().item() == pytest.approx(-100, abs=0.1)
    assert node.v.var().item() == pytest.approx(3, rel=0.05)


def test_on_each_backend(backend, device):
    node, x = Adapting().to(device), currents(7, 3, 12, device=device, dtype=torch.float32)
    assert snncore.explain(node, x).backend == backend
    assert_follows_its_methods(node, x, 1e-5)


@pytest.mark.parametrize("reason", LOOPED)
def test_what_cannot_be_traced_loops_with_one_warning(reason):
    node, x = LOOPED[reason]().double(), currents(7, 3, 12)
    with pytest.warns(RuntimeWarning, match="Python loop") as caught:
        assert_follows_its_methods(node, x)
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert_follows_its_methods(node.eval(), x)
    assert reason in snncore.explain(node, x).refused["numba"][0]


def test_the_warning_names_the_line():
    with pytest.warns(RuntimeWarning, match=r"(?s)test_compat_subclasses.py.*x\.mean\(\)"):
        LOOPED["`mean`"]()(currents(2, 3))


def test_effects_outside_the_module_are_not_lost():
    seen, x = [], currents(5, 3)
    keeping = charging(lambda self, x: seen.append(x) or self.v + x)()
    closed = neuron.IFNode(step_mode="m")
    closed.neuronal_charge = lambda x: setattr(closed, "v", closed.v + 2 * x)
    for node in (keeping, closed):
        with pytest.warns(RuntimeWarning, match="Python loop"):
            node(x)
    assert torch.equal(torch.stack(seen), x)
    closed.reset()
    assert torch.equal(closed(x), neuron.IFNode(step_mode="m")(2 * x))


def test_a_start_is_rehearsed_for_each_instance_and_each_reset():
    x = currents(7, 3, 12)
    assert_follows_its_methods(starting_at(0.0)(), x)
    late = node_with(neuron.MultiStepIFNode, neuronal_charge=from_v0)()
    late.v0, other = 0.0, copy.deepcopy(late)
    other.v0 = 0.9
    assert_follows_its_methods(late, x)
    with pytest.warns(RuntimeWarning, match="its reset value"):
        assert_follows_its_methods(other, x)
    node = starting_at(0.9)()
    node.set_reset_value("i", 0.9)
    node.reset()
    assert_follows_its_methods(node, x)
    node.set_reset_value("i", None)
    node.reset()
    with pytest.warns(RuntimeWarning, match="its reset value"):
        assert_follows_its_methods(node, x)


def test_values_outside_the_module_may_change():
    args, table, calls = types.SimpleNamespace(decay=0.5), {"gain": [1.0]}, []

    class Annealed(surrogate.SurrogateFunctionBase):
        heat = 1.0

        @staticmethod
        def spiking_function(x, alpha):
            return Detaching.spiking_function(x, Annealed.heat)

    def gained(x):
        calls.append(None)
        return table["gain"][0] * x

    setup = having(surrogate_function=Annealed(1.0))
    node, x = charging(lambda self, x: args.decay * self.v + gained(x), setup)(), currents(7, 12)
    for change in (
        lambda: None,
        lambda: setattr(args, "decay", 0.9),
        lambda: table.update(gain=[2.0]),
        lambda: setattr(Annealed, "heat", 3.0),
    ):
        change()
        assert_follows_its_methods(node, x)
    calls.clear()
    node(x)
    assert not calls


def test_a_surrogate_or_a_method_from_elsewhere_may_change():
    class Settings:
        gain = 1.0

        def scale(self, x):
            return self.gain * x

    spike, settings, x = surrogate.ATan(), Settings(), currents(7, 12)
    members = {"neuronal_fire": lambda self: spike(self.v - 1)}
    members["neuronal_charge"] = lambda self, x: setattr(self, "v", self.v + self.rule(x))
    node = node_with(setup=lambda self: setattr(self, "rule", settings.scale), **members)()
    for owner, name, value in (
        (spike, "alpha", 2.0),
        (spike, "alpha", 9.0),
        (settings, "gain", 0.6),
    ):
        setattr(owner, name, value)
        assert_follows_its_methods(node, x)


def test_random_numbers_of_another_thread_are_not_the_steps(monkeypatch):
    new_symbol = stand_in.SymbolicRun.new_symbol

    def meanwhile(run, name):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: (random.random(), np.random.rand(), torch.rand(()))).result()
        return new_symbol(run, name)

    monkeypatch.setattr(stand_in.SymbolicRun, "new_symbol", meanwhile)
    assert_follows_its_methods(Adapting().double(), currents(7, 3, 12))


def test_a_detached_statistic_has_no_history():
    def neuronal_reset(self, spike):
        neuron.LIFNode.neuronal_reset(self, spike)
        self.rate = self.decay * self.rate + spike.detach()

    setup = having(rate=0.0, decay=torch.tensor(0.9))
    node, x = node_with(setup=setup, neuronal_reset=neuronal_reset)(), currents(5, 12)
    for _ in range(2):
        node(x).sum().backward()
        node.reset()
    assert node.rate.numpy().any()
    node.decay.requires_grad_()
    node(x)
    assert node.rate.requires_grad


def test_a_threshold_that_the_step_moves_needs_a_choice_between_the_versions():
    make, x = node_with(neuronal_reset=rising_threshold), 2 * currents(6, 12)
    for node in [make()] * 2:
        with pytest.raises(snncore.SnnError, match=r"set_reset_value\('v_threshold'"):
            node(x)
    node = make()
    node.set_reset_value("v_threshold", 1.0)
    first = node(x)
    node.reset()
    assert torch.equal(node(x), first)


def test_a_step_may_take_more_arguments():
    def single_step_forward(self, x, gain):
        return neuron.IFNode.single_step_forward(self, gain * x)

    node, x = type("Gated", (neuron.IFNode,), {"single_step_forward": single_step_forward})(), 0.3
    assert node(torch.tensor(x), gain=4) == 1


def test_a_file_that_lost_its_state_starts_from_the_rest_of_its_own_reset():
    def reset(self):
        self.v = torch.full((12,), 0.9)

    node = node_with(reset=reset)()
    node.__setstate__(node.__getstate__() | {"_snncore_was_running": True})  # As 0.5.0 wrote it.
    assert node.v.tolist() == [pytest.approx(0.9)] * 12


def test_a_hook_on_the_surrogate_sees_each_step():
    node, x, seen = neuron.MultiStepLIFNode(), currents(5, 3), []
    node(x)
    node.surrogate_function = copy.deepcopy(node.surrogate_function)
    hook = node.surrogate_function.register_forward_hook(lambda *given: seen.append(given[-1]))
    with hook, pytest.warns(RuntimeWarning, match="a hook on self.surrogate_function"):
        assert torch.equal(node(x), torch.stack(seen))
    assert snncore.explain(node, x).backend != "reference"


def test_whatever_the_methods_read_may_change(monkeypatch):
    node, x = Adapting(v_reset=-0.2).double(), currents(7, 3, 12)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.5),
        lambda: setattr(node, "tau", nn.Parameter(torch.full((3, 1), 1.5, dtype=torch.float64))),
        lambda: setattr(node, "surrogate_function", surrogate.ATan()),
        lambda: node.surrogate_function.__setattr__("alpha", 3.0),
        lambda: node.set_reset_value("a", 0.4) or node.reset(),
        lambda: monkeypatch.setattr(Adapting, "neuronal_fire", neuron.BaseNode.neuronal_fire),
    ):
        change()
        assert_follows_its_methods(node, x)


def test_a_forward_of_a_later_base_takes_each_step():
    class Doubling(neuron.LIFNode):
        def forward(self, x):
            self.neuronal_charge(2 * x)
            self.neuronal_reset(spike := self.neuronal_fire())
            return spike

    node, x = type("Both", (neuron.MultiStepLIFNode, Doubling), {})(), currents(5, 30)
    assert_same([node(x)], [neuron.MultiStepLIFNode()(2 * x)])


def test_a_parameter_that_widens_the_output_loops():
    node, x = neuron.MultiStepLIFNode(tau=torch.tensor([[1.0], [2.0]])), currents(5, 30)
    with pytest.warns(RuntimeWarning, match=r"tau has the shape \[2, 1\].*\[30\]"):
        assert torch.equal(node(x)[:, 1], neuron.MultiStepLIFNode()(x))


def test_it_fuses_with_batch_norm(device):
    def make():
        torch.manual_seed(0)
        norm = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(12), nn.Unflatten(0, (7, 3)))
        return nn.Sequential(norm, Adapting()).to(device, torch.float64)

    x = currents(7, 3, 12, device=device)
    plain, fused = make(), snncore.optimize(make(), x)
    assert [row.is_fast for row in snncore.explain(fused, x).rows if row.kind == "norm"] == [True]
    results = [
        with_gradients([net(x), net[1].a, net[1].v_seq], [x, *net.parameters()])
        for net in (fused, plain)
    ]
    assert_same(*results)
