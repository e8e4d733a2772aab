"""Delays on a recurrent layer's feedback, as a layer. The conformance suite has the kernels."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import snncore
from delay_models import assert_same, make, taps_of
from saved_tensors import saved_bytes
from snncore.backends import discovery, selection
from snncore.plugin import TAPS
from snncore.testing.delays import taps_on_grid
from snncore.testing.recurrence import loop_with_feedback, on_grid

SIZE = 5


def build(device, kind="delay", max_delay=4, **options):
    neuron = snncore.LIF(v_threshold=0.4, **options)
    return (
        snncore.Recurrent(neuron, SIZE, delay=make(kind, max_delay, width=0.8)).to(device).double()
    )


def currents(device, steps=12, batch=3):
    return (torch.rand(steps, batch, SIZE, dtype=torch.float64) * 1.2).to(device).requires_grad_()


def by_loop(layer, x):
    neuron = layer.neuron
    params = {**neuron.params, "recurrent": layer.weight, "taps": taps_of(layer.delay)}
    spikes = loop_with_feedback(neuron._step, x, params, neuron._initial_state()).spikes
    assert 0.05 < spikes.mean() < 0.9
    return spikes


@pytest.mark.parametrize(("kind", "max_delay"), [("delay", 4), ("filter", 0), ("delay", 255)])
@pytest.mark.parametrize("name", ["reference", None])
def test_it_equals_its_loop(device, quick_kernels, kind, max_delay, name):
    layer, x = build(device, kind, max_delay, backend=name), currents(device)
    if max_delay > 12:
        layer.delay.delay.data[:3] = torch.tensor([0.3, 2.5, 7.2])
    assert_same(layer(x), by_loop(layer, x), x, layer)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_stream_equals_the_whole_sequence(device, quick_kernels, batch_first):
    layer, x = build(device, stateful=True, batch_first=batch_first), currents(device, 20)
    turn = (lambda y: y.transpose(0, 1)) if batch_first else (lambda y: y)
    parts = [layer.forward_step(x_t)[None] for x_t in x[:2]]
    parts += [turn(layer(turn(part))) for part in (x[2:5], x[5:])]
    assert_same(torch.cat(parts), expected := by_loop(layer, x), x, layer)
    assert torch.equal(layer.carried_state["feedback"], expected[-5:].movedim(0, -1))

    copied = pickle.loads(pickle.dumps(layer))
    snncore.reset(copied, torch.tensor([True, False, False]))
    found, whole = turn(copied(turn(x))), by_loop(layer, torch.cat([x, x]))
    assert torch.equal(found[:, 0], expected[:, 0])
    assert torch.equal(found[:, 1:], whole[20:, 1:])


def test_steps_in_16_bits_give_the_whole_sequences_spikes(device, quick_kernels):
    layer = build(device, "filter", stateful=True).bfloat16()
    layer.weight.data = on_grid(SIZE, SIZE, device, torch.bfloat16).data
    layer.delay.taps.data = taps_on_grid(5, SIZE, device=device).data
    x = currents(device, 30, 40).bfloat16()
    steps = torch.stack([*map(layer.forward_step, x)])
    layer.reset()
    assert steps.dtype == torch.bfloat16
    assert torch.equal(steps, layer(x))


@pytest.mark.parametrize("max_delay", [4, 40])
def test_backward_takes_a_batch_of_gradients_and_inference_mode(device, quick_kernels, max_delay):
    layer, x = build(device, max_delay=max_delay), currents(device, 36)
    outputs, weights = (layer(x), by_loop(layer, x)), torch.randn(2, *x.shape).to(x)
    leaves = [x, *layer.parameters()]
    found, expected = (
        torch.autograd.grad(y, leaves, weights, True, is_grads_batched=True) for y in outputs
    )
    torch.testing.assert_close(found, expected)
    with torch.inference_mode():
        found = torch.autograd.grad(outputs[0], leaves, weights[0])
    torch.testing.assert_close(found, tuple(each[0] for each in expected))


def test_a_subclass_may_have_another_use_for_the_name(device, quick_kernels):
    class Shifted(snncore.Recurrent):
        delay = 2

    layer, x = Shifted(snncore.LIF(), SIZE).to(device), currents(device).float()
    assert layer(x).shape == x.shape
    assert copy.deepcopy(layer).delay == 2
    plain = snncore.Recurrent(snncore.LIF(), SIZE).to(device)
    plain.delay = 2
    with pytest.raises(TypeError, match="but got 2"):
        plain(x)


def test_a_hook_on_the_neuron_sees_each_step(device, quick_kernels):
    layer, x, seen = build(device), currents(device), []
    layer.neuron.register_forward_hook(lambda *given: seen.append(given[-1]))
    selection.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="one step at a time"):
        found = layer(x)
    assert_same(found, by_loop(layer, x), x, layer)
    assert torch.equal(torch.cat(seen), found)


def test_the_same_neuron_serves_with_and_without_a_delay(device, quick_kernels):
    layer, x = build(device), currents(device)
    delay, delayed = layer.delay, layer(x)
    layer.delay = None
    plain = layer(x)
    layer.delay = snncore.Filter(torch.ones(1)).to(device)
    assert torch.equal(layer(x), plain)
    layer.delay = delay
    assert torch.equal(layer(x), delayed)
    assert not torch.equal(delayed, plain)


def test_each_path_gives_the_same_spikes_on_a_grid(device, monkeypatch):
    name = "triton" if device.type == "cuda" else "numba"
    delay = snncore.Filter(taps_on_grid(25, 48).detach())
    layer = snncore.Recurrent(snncore.LIF(v_threshold=0.4), 48, delay=delay).to(device)
    layer.weight.data, x = on_grid(48, 48, device).data, torch.rand(60, 6, 48, device=device)

    def run(name, path):
        layer.backend = name
        choice = snncore.explain(layer, x)
        assert choice.path == path
        with torch.no_grad():
            return layer(x), choice.reason

    (persistent, _), (loop, _) = run(name, "persistent"), run("reference", "loop")
    backend = discovery.installed()[name].backend
    monkeypatch.setattr(backend, "operations", backend.operations - {TAPS})
    general, reason = run(f"{name},reference", "general")
    assert "lacks the capability 'taps'" in reason
    assert torch.equal(persistent, loop)
    assert torch.equal(general, loop)


def test_memory_does_not_grow_with_the_taps(device, quick_kernels):
    x = currents(device, 50, 40)
    plain = snncore.Recurrent(snncore.LIF(), SIZE).to(device).double()
    layers = (plain, build(device, max_delay=100))
    without, with_delays = (saved_bytes(lambda layer=layer: layer(x)) for layer in layers)
    assert with_delays < 1.02 * without


def test_a_delay_that_is_nan_gives_nan(device, fast_auto):
    layer, x = build(device).float(), currents(device).float()
    layer.delay.delay.data[0] = math.nan
    assert layer.scan(x).state["v"].isnan().all()


def test_a_monitor_counts_what_each_weight_gets(device, quick_kernels):
    model = nn.Sequential(build(device), make("delay", 2), make("linear", 3)).to(device)
    model[0].delay.width, x = 0, currents(device)
    model[0].delay.delay.data.fill_(2)
    model[1].delay.data.fill_(1)
    with snncore.monitor(model) as m:
        model(x)
    spikes = model[0](x)
    torch.testing.assert_close(m.rates, {"0": spikes.mean()}, check_dtype=False)
    counts = {name: (each.accumulates, each.dense) for name, each in m.operations.items()}
    assert counts == {"0": (spikes[:-3].sum() * 5, 36 * 25), "2": (spikes[:-1].sum() * 3, 36 * 15)}
    assert "delay" not in str(m)


class _OwnForward(snncore.Delay):
    def forward(self, x):
        return 2 * super().forward(x)


def _scan(**options):
    return snncore.scan(lambda x: x, torch.ones(4, 2, 3), **options)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: snncore.Recurrent(snncore.LIF(), 8, delay=4), TypeError, r"got 4.*Delay\(8, 10\)"),
        (
            lambda: snncore.Recurrent(snncore.LIF(), 8, delay=snncore.Delay(6, 2)),
            ValueError,
            r"\[6\].*8 neurons.*Delay\(8",
        ),
        (
            lambda: snncore.Recurrent(snncore.LIF(), 8, delay=make("filter", 2)),
            ValueError,
            r"\[5\].*8 neurons",
        ),
        (
            lambda: snncore.Recurrent(snncore.LIF(), 5, delay=make("linear", 2)),
            TypeError,
            "a snncore.Delay or",
        ),
        (
            lambda: snncore.Recurrent(snncore.LIF(), 8, delay=_OwnForward(8, 2)),
            TypeError,
            "forward of its own",
        ),
        (lambda: _scan(taps=torch.ones(2)), ValueError, "Pass recurrent=weight"),
        (
            lambda: _scan(recurrent=torch.eye(3), taps=torch.ones(2, 4)),
            ValueError,
            r"\[4\].*\[2, 3\]",
        ),
        (lambda: _scan(recurrent=torch.eye(3), taps=torch.ones(300)), ValueError, r"\[300\].*256"),
        (lambda: _scan(recurrent=torch.eye(3), taps=snncore.Delay(3, 2)), TypeError, "its .taps"),
        (
            lambda: _scan(
                recurrent=torch.eye(3), taps=torch.ones(4), state={"feedback": torch.ones(2, 3)}
            ),
            ValueError,
            r"\[2, 3\].*\[2, 3, 4\]",
        ),
    ],
)
def test_bad_input_names_the_values_and_the_cure(act, error, message):
    with pytest.raises(error, match=message):
        act()
