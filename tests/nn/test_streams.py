"""`forward_step`, `carried_state` and the reset of some samples."""

import copy

import pytest
import snntorch
import torch
from torch import nn

import snncore
from snncore.compat.spikingjelly import neuron
from snncore.testing.inputs import gated, gated_inputs, gated_params
from snncore.testing.noise import noisy
from snncore.testing.oracle import assert_close, loop, uniform

MASK = torch.tensor([False, True, False])


@pytest.mark.parametrize("batch_first", [False, True])
def test_steps_equal_the_whole_sequence(backend, device, batch_first):
    params = gated_params(5, device=device, dtype=torch.float32)
    layer = snncore.Neuron(gated, params, inputs=3, stateful=True, batch_first=batch_first)
    inputs = gated_inputs(4, 3, 5, device=device, dtype=torch.float32)
    spikes = torch.stack([layer.forward_step(*step) for step in zip(*inputs, strict=True)])
    expected = loop(gated, inputs, params)
    assert torch.equal(spikes, expected.spikes)
    assert torch.equal(layer.carried_state["v"], expected.state["v"])
    leaves = [*inputs[:2], layer.gain]
    gradients = (torch.autograd.grad(y.sum(), leaves) for y in (spikes, expected.spikes))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


def test_a_step_fires_hooks_and_compiles(quick_kernels, device):
    torch.compiler.reset()
    layer, x = snncore.LIF(stateful=True), uniform(4, 3, 5, device=device).detach()
    step = torch.compile(copy.deepcopy(layer).forward_step, fullgraph=True, backend="aot_eager")
    seen = []
    layer.register_forward_hook(lambda *given: seen.append(given[2].shape))
    for current in x:
        assert torch.equal(step(current), layer.forward_step(current))
    assert seen == [(1, 3, 5)] * 4


def test_a_single_number_is_one_step(quick_kernels, device):
    layer, x = snncore.IF(stateful=True), torch.tensor(0.6, device=device)
    assert [layer.forward_step(x).tolist() for _ in range(3)] == [0, 1, 0]


def test_carried_state_is_read_only_and_follows_the_layer(quick_kernels, device):
    layer, x = snncore.SynapticLIF(stateful=True), uniform(4, 3, 5, device=device)
    assert layer.carried_state == snncore.LIF().carried_state == {}
    layer(x)
    assert list(layer.carried_state) == ["v", "i"]
    with pytest.raises(TypeError):
        layer.carried_state["v"] = x[0]
    with pytest.raises(AttributeError):
        layer.carried_state = {}
    layer.carried_state["v"].fill_(torch.nan)  # Only a copy.
    assert layer.carried_state["v"].isfinite().all()
    assert torch.equal(snncore.SynapticLIF().scan(x, layer.carried_state).spikes, layer(x))
    layer.reset()
    assert not layer.carried_state


def test_masked_samples_start_from_rest_and_lose_their_history(backend, device):
    layer = snncore.Izhikevich(w_rest=0.2, v_reset=-0.1, a=0.1, stateful=True)
    first, second = (uniform(2, 3, 5, device=device) for _ in range(2))
    went_on, fresh = copy.deepcopy(layer), copy.deepcopy(layer)
    for each in (layer, went_on):
        each(first)
    mask = MASK.clone()
    snncore.reset(nn.Sequential(layer, snncore.LIF()), mask)
    mask.fill_(True)  # As a loop would, for its next step.
    assert layer.carried_state["w"][1].tolist() == pytest.approx([0.2] * 5)
    got, *others = (each.scan(second).state["w"] for each in (layer, fresh, went_on))
    assert torch.equal(got, torch.where(MASK.to(device)[:, None], *others))
    reached = torch.autograd.grad(got.sum(), first)[0].abs().sum((0, 2)) > 0
    assert reached.tolist() == (~MASK).tolist()
    assert torch.equal(layer.carried_state["w"], got)


def test_masks_add_up_and_clear_a_nan(quick_kernels, device):
    layer = snncore.LeakyIntegrator(stateful=True)
    layer.reset(MASK)  # There is nothing to reset yet.
    layer.forward_step(torch.tensor([torch.nan, torch.nan, 2.0], device=device))
    layer.reset(MASK)
    layer.reset(MASK.roll(-1))
    assert layer.forward_step(torch.zeros(3, device=device)).tolist() == [0, 0, 0.5]


@pytest.mark.parametrize("action", [lambda layer, x: layer(x), lambda layer, x: layer.reset(MASK)])
def test_training_goes_on_from_inference_mode(backend, device, action):
    x, gradients = uniform(2, 3, 5, device=device), []
    for mode in (torch.inference_mode, torch.no_grad):
        layer = snncore.PLIF(stateful=True).to(device)
        layer(x)
        with mode():
            action(layer, x)
        layer.detach()
        gradients.append(torch.autograd.grad(layer(x).sum(), [x, layer.w]))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_learned_start_is_read_by_the_next_call(quick_kernels, device):
    layer = snncore.LeakyIntegrator(initial={"v": nn.Parameter(torch.ones(1))}, stateful=True)
    x = torch.zeros(3, 1, device=device)
    layer.to(device).forward_step(x)
    layer.reset(MASK)
    layer.detach()
    layer.initial_v.data.fill_(8)  # As an optimizer would.
    output = layer.forward_step(x)
    assert output.flatten().tolist() == [0.25, 4, 0.25]
    assert torch.autograd.grad(output.sum(), layer.initial_v)[0].item() == 0.5


def test_a_mask_that_one_layer_refuses_changes_no_other(quick_kernels, device):
    model = nn.Sequential(*(snncore.LeakyIntegrator(stateful=True) for _ in range(2)))
    for layer, batch in zip(model, (3, 4), strict=True):
        layer.forward_step(torch.ones(batch, device=device))
    with pytest.raises(ValueError, match=r"mask must have the shape \[batch\].*\[3\].*\[4\]"):
        snncore.reset(model, MASK)
    assert model[0].carried_state["v"].all()


OTHERS = {
    "node": lambda: neuron.IzhikevichNode(v_reset=-0.1, w_rest=0.2, a=0.1),
    "snnTorch": lambda: snncore.convert(snntorch.Synaptic(0.8, 0.9, init_hidden=True)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_mask_reaches_other_libraries_neurons(quick_kernels, device, name):
    node, fresh, went_on = (OTHERS[name]().to(device) for _ in range(3))
    first, second = uniform(2, 3, 5, device=device)
    snncore.reset(node, MASK)
    for each in (node, went_on):
        each(first)
    snncore.reset(node, MASK)
    for each in (node, fresh, went_on):
        each(second)
    for state in {"node": ("v", "w"), "snnTorch": ("syn", "mem")}[name]:
        got, *others = (getattr(each, state) for each in (node, fresh, went_on))
        assert torch.equal(got, torch.where(MASK.to(device)[:, None], *others))


@pytest.mark.parametrize("base", [neuron.IFNode, snncore.IF])
def test_a_subclass_with_its_own_reset_refuses_a_mask_and_takes_none(base):
    class Own(base):
        def reset(self):
            self.was_reset = True

    with pytest.raises((snncore.SnnError, TypeError), match=r"Own.*its own reset\(\)"):
        snncore.reset(layer := Own(), MASK)
    assert not hasattr(layer, "was_reset")
    snncore.reset(layer)
    assert layer.was_reset


def noisy_layer():
    params = {"sigma": 0.3, "surrogate": snncore.surrogate.ATan()}
    return snncore.Recurrent(snncore.Neuron(noisy, params, stateful=True), 4)


QUICK_STEPS = {
    "PLIF": lambda: snncore.PLIF(v_threshold=0.3, stateful=True, batch_first=True),
    "recurrent": lambda: snncore.Recurrent(
        snncore.SynapticLIF(v_threshold=0.3, stateful=True), 4, self_connections=False
    ),
    "noisy": noisy_layer,
}


@pytest.mark.parametrize("name", QUICK_STEPS)
@pytest.mark.parametrize("runs_on", ["kernels", "reference"])
def test_a_quick_step_follows_each_change_as_a_call_does(name, runs_on, device, quick_kernels):
    stepped = QUICK_STEPS[name]().to(device, torch.float64)
    stepped.backend = "reference" if runs_on == "reference" else None
    called, seen = copy.deepcopy(stepped), []
    x = torch.rand(24, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    changes = {
        3: lambda layer: snncore.reset(layer, torch.tensor([True, False, False])),
        6: lambda layer: layer.detach(),
        9: lambda layer: setattr(
            getattr(layer, "neuron", layer), "surrogate", snncore.surrogate.Sigmoid()
        ),
        12: lambda layer: snncore.reset(layer),
        15: lambda layer: setattr(getattr(layer, "neuron", layer).surrogate, "alpha", 3.0),
        21: lambda layer: layer.register_forward_hook(lambda *_: seen.append(layer)),
    }

    def run(layer, step):
        outputs, _ = [], torch.manual_seed(1)
        for t, frame in enumerate(x):
            changes.get(t, id)(layer)
            outputs.append(step(frame))
        loss = torch.stack(outputs).cumsum(0).square().sum()
        gradients = torch.autograd.grad(loss, [x, *layer.parameters()])
        return outputs, dict(layer.carried_state), gradients

    axis = int(called.batch_first)
    expected = run(called, lambda frame: called(frame.unsqueeze(axis)).squeeze(axis))
    assert torch.stack(expected[0]).any()
    torch.testing.assert_close(run(stepped, stepped.forward_step), expected)
    assert seen.count(stepped) == 3


def test_a_quick_step_keeps_its_own_state_and_refuses_a_bad_one(device, quick_kernels):
    layer = QUICK_STEPS["recurrent"]().to(device)
    x = torch.rand(6, 3, 4, device=device)
    with torch.no_grad():
        expected = copy.deepcopy(layer)(x)
        for frame in x[:5]:
            layer.forward_step(frame).fill_(9)
        for bad, words in [(x[0, :2], "carries a state"), (x[0, :, :3], "one step of x has")]:
            with pytest.raises(ValueError, match=words):
                layer.forward_step(bad)
        assert torch.equal(layer.forward_step(x[5]), expected[5])
