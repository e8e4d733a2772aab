"""Replays of a step whose outputs are computed from one another, or are kept as states."""

import gc
import weakref

import pytest
import torch
from torch import nn

from compiled_models import Net, T, assert_equal, lif, logged, loss_of
from snncore.compiler.cuda_graphs import recording

pytestmark = pytest.mark.filterwarnings("ignore:no neuron of this")
SPIKES, VOLTAGES, LOSS, HIDDEN, LAST = range(5)
RECORDED = "are replayed from a CUDA graph"


def chained(n, x):
    """The loss comes from the spikes and the voltages, and those from the hidden spikes."""
    hidden = n.lif(n.first(x))
    voltages = n.second(hidden).cumsum(0) + x
    spikes = (soft := voltages.sigmoid()) + (soft.round() - soft).detach()
    loss = (spikes * voltages).mean()
    return spikes, voltages, loss, hidden, hidden[-1].clone(), spikes.detach(), voltages[-1] > 0


def net(body=chained):
    return Net(body, first=nn.Linear(4, 4), lif=lif(), second=nn.Linear(4, 4))


def assert_same_steps(models, steps):
    """Each step takes the model's outputs, runs backward, and returns what else it saw."""
    found = []
    for model in models:
        torch.manual_seed(0)
        found.append(seen := [])
        for step in steps:
            model.zero_grad()
            x = 2 * torch.randn(T, 2, 4).to(next(model.parameters()))
            outputs = [*model(x)]
            values = [y.clone() for y in outputs]
            seen.append((values, step(outputs), [p.grad for p in model.parameters()]))
    assert_equal(*found)


def using(*places):
    return lambda outputs: loss_of([outputs[place] for place in places]).backward()


def test_any_of_the_outputs_may_be_in_the_loss(replays):
    models = replays.pair(net())
    for places in ([VOLTAGES], [SPIKES], [LOSS], [LAST], [SPIKES, HIDDEN, LAST]):
        assert_same_steps(models, [using(*places)] * 3)
        before = replays.count
        assert_same_steps(models, [using(*places)] * 2)
        assert replays.count == before + 4


def test_one_recording_serves_a_source_that_is_in_the_loss_at_times(replays):
    steps = [using(SPIKES)] * 3 + [using(SPIKES, VOLTAGES), using(SPIKES), using(SPIKES, HIDDEN)]
    assert_same_steps(replays.pair(net()), steps)
    assert replays.count == 8


def retaining(outputs, loss):
    for y in outputs[:LAST]:
        y.retain_grad()
    loss.backward()
    return [y.grad for y in outputs[:LAST]]


def changing_by_a_hook(outputs, loss):
    seen = []
    outputs[VOLTAGES].register_hook(lambda gradient: seen.append(gradient) or gradient.sin())
    outputs.clear()  # The hook outlives its tensor.
    loss.backward()
    return seen


def hooking_once(outputs, loss):
    def hook(gradient):
        handle.remove()
        return gradient * 3

    handle = outputs[HIDDEN].register_hook(hook)
    loss.backward()


def asking_first(outputs, loss):
    found = torch.autograd.grad(loss, [outputs[VOLTAGES], outputs[HIDDEN]], retain_graph=True)
    loss.backward()
    return found


def in_two_stages(outputs, loss):
    outputs[HIDDEN].backward(*torch.autograd.grad(loss, outputs[HIDDEN]))


def with_a_penalty(outputs, loss):
    (slope,) = torch.autograd.grad(loss, outputs[HIDDEN], create_graph=True)
    (loss + slope.square().sum()).backward()


def naming_the_inputs(outputs, loss):
    loss.backward(inputs=[outputs[VOLTAGES]])
    return outputs[VOLTAGES].grad


WATCHING = [
    *(retaining, changing_by_a_hook, hooking_once, asking_first),
    *(in_two_stages, with_a_penalty, naming_the_inputs),
]


@pytest.mark.parametrize("usual", [[LOSS], [VOLTAGES], [HIDDEN]])
def test_a_watched_output_gets_the_gradient_that_flows_through_others(usual, replays):
    models = replays.pair(net())
    for watch in WATCHING:

        def watching(outputs, watch=watch):
            return watch(outputs, loss_of([outputs[at] for at in (LOSS, VOLTAGES, LAST)]))

        assert_same_steps(models, [using(*usual)] * 3)
        before = replays.count
        assert_same_steps(models, [watching])
        assert replays.count > before


def test_a_hook_after_a_change_in_place_sees_only_later_readers(replays):
    def changing(outputs):
        seen = []
        outputs[0].mul_(2).register_hook(seen.append)
        outputs[1].add_(1)
        using(0, 1)(outputs)
        return seen

    model = net(lambda n, x: ((y := n.first(x).sin()), y + 1))
    assert_same_steps(replays.pair(model), [using(0, 1)] * 2 + [changing] * 2)
    assert replays.count == 4


@pytest.mark.parametrize(("place", "count"), [(0, 2), (1, 4)])
def test_a_view_that_is_changed_in_place_loses_its_hook_as_in_torch(place, count, replays):
    def changing(outputs):
        outputs[place].register_hook(lambda gradient: 2 * gradient)
        outputs[place].mul_(3)
        using(0, 1)(outputs)

    model = net(lambda n, x: ((y := n.first(x).sin().flatten(1)), (y + 1).flatten()))
    assert_same_steps(replays.pair(model), [using(0, 1)] * 2 + [changing] * 2)
    assert replays.count == count


def test_replays_pause_while_each_step_is_watched(replays):
    def watching(outputs):
        return retaining(outputs, outputs[LOSS])

    models = replays.pair(net())
    with logged() as log:
        assert_same_steps(models, [using(LOSS)] * 3 + [watching, using(LOSS)] * 2)
        assert replays.count == 2 + 2 * (1 + 2)
        assert_same_steps(models, [watching] * 14)
        assert replays.count == 8 + 4
        assert_same_steps(models, [using(LOSS)] * 2)
    assert (replays.count, log.count(RECORDED)) == (12 + 2, 1)


def test_a_second_backward_through_a_tap_raises(replays):
    compiled, _ = replays.pair(net())
    for _ in range(3):
        outputs = compiled(torch.randn(T, 2, 4).to(compiled.first.weight))
        outputs[LOSS].backward()
    for place in (LOSS, VOLTAGES):
        with pytest.raises(RuntimeError, match="a second time"):
            outputs[place].sum().backward()


def tutorial(n, x):
    """The cells keep their states, since `mem == None` breaks the graph in torch 2.11."""
    n.hidden.reset_mem()
    n.out.reset_mem()
    spikes, voltages = [], []
    for x_t in x:
        fired, _ = n.hidden(n.first(x_t))
        fired, voltage = n.out(n.second(fired))
        spikes.append(fired)
        voltages.append(voltage)
    return torch.stack(spikes), torch.stack(voltages)


def test_a_model_from_snntorchs_tutorials(replays):
    snn = pytest.importorskip("snntorch")
    # snnTorch emits float32, which a factor in float64 with an axis widens.
    cells = {
        name: snn.Leaky(0.9, 0.3, graded_spikes_factor=torch.ones(1)) for name in ("hidden", "out")
    }
    models = replays.pair(Net(tutorial, first=nn.Linear(4, 4), second=nn.Linear(4, 4), **cells))
    for place in (VOLTAGES, SPIKES):
        assert_same_steps(models, [using(place)] * 4)
        before = replays.count
        assert_same_steps(models, [using(place)] * 2)
        assert replays.count == before + 4
    assert_equal(*([*model.buffers()] for model in models))


STARTS = {"zeros_like": torch.zeros_like, "detach": torch.Tensor.detach}


@pytest.mark.parametrize("start", STARTS)
def test_the_last_calls_state_is_not_kept(start, replays, monkeypatch):
    def body(n, x):
        y = n.first(x) + STARTS[start](n.state)
        n.state = y[-1].cos()
        return (y.sin(),)

    model, plans = net(body), []
    model.register_buffer("state", torch.zeros(2, 4))
    forward = recording.Recording.forward
    monkeypatch.setattr(
        recording.Recording, "forward", lambda r, x: plans.append(r.plan) or forward(r, x)
    )
    compiled, _ = models = replays.pair(model)
    assert_same_steps(models, [using(0)] * 4)
    earlier = weakref.ref(compiled.state)
    gc.disable()
    try:
        assert_same_steps(models, [using(0)])
        assert earlier() is None
    finally:
        gc.enable()
    assert (replays.count, len(plans[0].unread)) == (4, start == "zeros_like")
