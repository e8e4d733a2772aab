"""Our nodes, and converted ones, beside the real SpikingJelly's."""

import copy
import inspect
import itertools
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import real_peers
import snncore
from real_peers import assert_same, currents, with_gradients
from snncore.compat.spikingjelly import functional, layer, neuron, surrogate

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),  # A Python loop would prove nothing.
]
any_version = real_peers.fixture("sj", real_peers.EVERY_API)
with_step_modes = real_peers.fixture("stepping_sj", real_peers.ACTIVATION_BASED)

LEAKS = [{"decay_input": True}, {"decay_input": False}]
NODES = {
    "IFNode": [{}],
    "LIFNode": [{"tau": 3.0, **leak} for leak in LEAKS],
    "ParametricLIFNode": [{"init_tau": 1.7, **leak} for leak in LEAKS],
    "QIFNode": [{"tau": 1.5, "v_c": 0.6, "a0": 0.4, "v_rest": 0.1}],
    "EIFNode": [{"tau": 1.5, "delta_T": 1.4, "theta_rh": 1.7, "v_rest": 0.1}],
    "IzhikevichNode": [
        {"tau": 1.5, "v_c": 0.6, "a0": 0.4, "v_rest": 0.1, "w_rest": -0.1, "tau_w": 3.0}
        | {"a": 0.2, "b": 0.3}
    ],
}
SURROGATES = {
    **{name: {"alpha": 1.7} for name in ("Sigmoid", "ATan", "SoftSign", "Erf", "QPseudoSpike")},
    **{name: {"alpha": 1.3} for name in ("PiecewiseQuadratic", "PiecewiseExp", "Rect")},
    **{name: {"alpha": 0.75} for name in ("NonzeroSignLogAbs", "SuperSpike", "LogTailedReLU")},
    "FakeNumericalGradient": {"alpha": 0.9},
    "PiecewiseLeakyReLU": {"w": 0.5, "c": 0.1},
    "SquarewaveFourierSeries": {"n": 4, "T_period": 6.0},
    "S2NN": {"alpha": 3.0, "beta": 0.6},
    "LeakyKReLU": {"leak": 0.2, "k": 0.8},
}


def kinds(sj, name):
    """Each class name and mode that this version has for the neuron."""
    if sj.api == "activation_based":
        return [(name, {"step_mode": mode, "store_v_seq": True}) for mode in "sm"]
    return [(kind, {}) for kind in (name, f"MultiStep{name}") if hasattr(sj.neuron, kind)]


def observe(node, x):
    """Over two calls or more, so that the state is carried."""
    takes_sequences = getattr(node, "step_mode", "s") == "m" or "Multi" in type(node).__name__
    if takes_sequences:
        spikes = torch.cat([node(part) for part in x.split([3, len(x) - 3])])
    else:
        spikes = torch.stack([node(current) for current in x])
    states = [getattr(node, name, None) for name in ("v", "w", "v_seq")]
    results = [spikes, *(state for state in states if isinstance(state, torch.Tensor))]
    return with_gradients(results, [x, *node.parameters()])


def converted(node):
    ours = snncore.convert(copy.deepcopy(node))
    assert real_peers.is_converted(ours)
    assert type(ours) is type(node)
    return ours


@pytest.mark.parametrize("name", NODES)
@pytest.mark.thinned
def test_each_neuron_and_option(sj, name, device):
    x, resets = currents(6, 2, 9, device=device), [None, 0.0, -0.2]
    options = itertools.product(kinds(sj, name), NODES[name], resets, [False, True])
    for (kind, mode), own, v_reset, detach_reset in options:
        arguments = {"v_threshold": 0.9, "v_reset": v_reset, "detach_reset": detach_reset}
        arguments |= own | mode
        real = getattr(sj.neuron, kind)(**arguments).to(x)
        ours = [converted(real)]
        if sj.version != real_peers.NEW:
            ours.append(getattr(neuron, kind)(**arguments).to(x))
        expected = observe(real, x)
        # 0.0.0.0.12 starts EIF's exponential in float32.
        is_narrow = name == "EIFNode" and sj.api == "clock_driven"
        for node in ours:
            assert_same(observe(node, x), expected, 1e-6 if is_narrow else 1e-9)
    assert kinds(sj, name) or not hasattr(sj.neuron, name)


@settings(max_examples=15)
@given(tau=st.floats(1.1, 3), v_threshold=st.floats(0.2, 0.8), steps=st.integers(4, 20))
def test_float32_spikes_are_those_of_the_common_call(tau, v_threshold, steps):
    with real_peers.spikingjelly(real_peers.OLDEST, "clock_driven") as sj:
        arguments = {"tau": tau, "v_threshold": v_threshold, "detach_reset": True}
        real, ours = sj.neuron.MultiStepLIFNode(**arguments), neuron.MultiStepLIFNode(**arguments)
        x = currents(steps, 500, dtype=torch.float32)
        with snncore.use_backend("numba"):
            assert_same(observe(ours, x), observe(real, x), 1e-5)
        assert torch.equal(ours.v_seq, real.v_seq)


def test_arguments_and_defaults(sj):
    def described(cls):
        found = inspect.signature(cls).parameters.values()
        return [(a.name, repr(a.default) if callable(a.default) else a.default) for a in found]

    for ours, theirs in ((neuron, sj.neuron), (surrogate, sj.surrogate)):
        for name in [name for name in ours.__all__ if not name.islower()]:
            if sj.version != real_peers.NEW and isinstance(getattr(theirs, name, 0), type):
                real, mine = described(getattr(theirs, name)), described(getattr(ours, name))
                if real[-1][0] == "cupy_fp32_inference":
                    assert real.pop() == mine[-1]
                assert mine[: len(real)] == real, name
    assert neuron.LIFNode(2.0, True, 1.0, 0.0, surrogate.ATan(), False, True).step_mode == "s"


def test_checkpoints_load_both_ways(sj):
    for name in NODES:
        for kind, mode in kinds(sj, name):
            real = getattr(sj.neuron, kind)(**mode)
            for ours in (getattr(neuron, kind)(**mode), converted(real)):
                for source, target in ((real, ours), (ours, real)):
                    for parameter in source.parameters():
                        nn.init.normal_(parameter)
                    source(torch.rand(3, 4))
                    target.load_state_dict(source.state_dict(), strict=True)
                    torch.testing.assert_close(target.state_dict(), source.state_dict())


def surrogates_of(sj):
    for name, arguments in (SURROGATES | {"DeterministicPass": {}}).items():
        # Its backward raises a TypeError there.
        is_broken = (name, sj.version, sj.api) == ("NonzeroSignLogAbs", *real_peers.EVERY_API[2])
        if hasattr(sj.surrogate, name) and not is_broken:
            yield name, arguments


def test_each_surrogate_in_a_node(sj, device):
    x, (kind, mode) = currents(5, 40, device=device), kinds(sj, "LIFNode")[-1]
    for name, arguments in surrogates_of(sj):
        theirs = getattr(sj.surrogate, name)(**arguments)
        real = getattr(sj.neuron, kind)(surrogate_function=theirs, **mode)
        nodes = [converted(real), getattr(neuron, kind)(surrogate_function=theirs, **mode)]
        if sj.version != real_peers.NEW:
            mine = getattr(surrogate, name)(**arguments)
            nodes.append(getattr(neuron, kind)(surrogate_function=mine, **mode))
        expected = observe(real, x)
        for node in nodes:
            assert_same(observe(node, x), expected)


@pytest.mark.parametrize("spiking", [True, False])
def test_each_surrogate_alone(sj, spiking):
    u = (torch.arange(-40, 41, dtype=torch.float64) / 16 + 0.01).requires_grad_()
    for name, arguments in surrogates_of(sj):
        has_changed = sj.version == real_peers.NEW and name == "PiecewiseLeakyReLU" and spiking
        if not spiking and name in ("SuperSpike", "FakeNumericalGradient"):
            with pytest.raises(NotImplementedError, match="no primitive function"):
                getattr(surrogate, name).primitive_function(u, 1.0)
        elif name in SURROGATES and not has_changed:
            mode = {} if spiking else {"spiking": False}
            both = [getattr(m, name)(**arguments, **mode) for m in (surrogate, sj.surrogate)]
            # Before 2.0.0, this one takes the logarithm of every input.
            at = u.abs() if name == "LogTailedReLU" and sj.version != real_peers.NEW else u
            ours, theirs = (with_gradients([f(at + 0)], [at]) for f in both)
            torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9, msg=name)


def test_eval_mode_fires_alike(sj):
    x = currents(6, 30)
    for name in NODES:
        for kind, mode in kinds(sj, name):
            real = getattr(sj.neuron, kind)(v_threshold=0.5, **mode).double().eval()
            ours = converted(real)
            with torch.no_grad():
                assert_same([ours(x), ours.v], [real(x), real.v], 1e-6)


def test_assigned_attributes_act_alike(sj):
    x, (kind, mode) = currents(6, 30), kinds(sj, "LIFNode")[-1]
    real = getattr(sj.neuron, kind)(surrogate_function=sj.surrogate.ATan(), **mode)
    nodes = [real, converted(real)]
    nodes.append(getattr(neuron, kind)(surrogate_function=surrogate.ATan(), **mode))
    changes = {"v_threshold": 0.7, "tau": 1.4, "v_reset": None, "detach_reset": True}
    for name, value in changes.items():
        for node in nodes:
            node.reset()
            setattr(node, name, value)
            node.surrogate_function.alpha += 0.5
            node.v = torch.full_like(x[0], 0.3)
        expected, *others = (observe(node, x) for node in nodes)
        for ours in others:
            assert_same(ours, expected)


def network(sj, node):
    torch.manual_seed(0)
    layers = sj.layer.Conv2d(2, 3, 3), sj.layer.BatchNorm2d(3), node(), sj.layer.Flatten()
    mode = ["s"] * (sj.version == real_peers.NEW)
    stepped = sj.layer.StepModeContainer(True, *mode, node(v_threshold=0.5))
    return nn.Sequential(*layers, stepped, sj.layer.SynapseFilter(tau=2.0)).double()


def test_either_library_drives_a_mixed_network(stepping_sj):
    sj, x = stepping_sj, currents(4, 2, 2, 5, 5)
    real = network(sj, sj.neuron.IFNode)
    sj.functional.set_step_mode(real, "m")
    expected = with_gradients([real(x)], [x, *real.parameters()])
    for driver in (sj.functional, functional):
        ours = network(sj, neuron.IFNode)
        driver.set_step_mode(ours, "m")
        getattr(driver, "set_backend", functional.set_backend)(ours, "cupy", neuron.IFNode)
        assert (ours[2].step_mode, ours[2].backend, ours[4][0].step_mode) == ("m", "cupy", "s")
        ours(x)
        driver.detach_net(ours)
        assert ours[2].v.grad_fn is None
        driver.reset_net(ours)
        assert_same(with_gradients([ours(x)], [x, *ours.parameters()]), expected)


def test_a_converted_node_is_still_the_librarys(stepping_sj, caplog):
    sj = stepping_sj
    net = snncore.convert(network(sj, sj.neuron.IFNode))
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        sj.functional.set_step_mode(net, "m")
        net(currents(4, 2, 2, 5, 5))
        sj.functional.reset_net(net)
    assert (net[2].v, caplog.messages) == (0, [])
    assert isinstance(net[2], sj.neuron.IFNode)


def test_the_container(sj):
    layers, x = (nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.rand(5, 2, 3)
    ours, real = layer.SeqToANNContainer(*layers), sj.layer.SeqToANNContainer(*layers)
    assert list(ours.state_dict()) == list(real.state_dict())
    assert torch.equal(ours(x), real(x))
    for given_as in (list(layers), layers, layers[0], torch.tanh):
        expected = sj.functional.seq_to_ann_forward(x, given_as)
        assert torch.equal(functional.seq_to_ann_forward(x, given_as), expected)
