"""Sequences whose T varies share a few recordings, and no result sees the padding."""

import pytest
import snntorch
import torch
from causal_models import MODELS, in_turn, linear, recurrent, stack
from torch import nn
from torch.nn import functional

import pairwise
import snncore
from compiled_models import assert_equal, each, lif, logged, norm, slow
from loop_styles import STYLES
from looping import BATCH, SIZE, outcome, sequence
from snncore.compiler.cuda_graphs import padded
from snncore.ops.real_steps import as_device_count
from torch_versions import LIFTS_LOOPS

LENGTHS = (14, 9, 10, 11, 9, 12)  # All but the first are padded to 12.
RECORDED, REFUSED = "replayed from a CUDA graph", "Each T needs a CUDA graph of its own"


@pytest.fixture
def _pads_at_once(monkeypatch):
    monkeypatch.setattr(padded, "MOST_EXACT_LENGTHS", 0)


def readout(function):
    return lambda: in_turn(lambda net, x: function(net.layers(x)), linear(), recurrent(), linear())


def between(function):
    def body(net, x):
        return net.layers[2:](function(net.layers[:2](x)))

    return lambda: in_turn(body, linear(), lif(stateful=True), linear(), recurrent())


def shifted(y):
    return torch.cat([y.new_zeros(2, *y.shape[1:]), y[:-2]]) + y[1]


def normalized_input(net, x):
    return net.layers[1:](each(net.norm, net.layers[0](x)) / len(x))


def with_a_norm():
    return in_turn(normalized_input, linear(), lif(), linear(), norm=norm(nn.BatchNorm1d))


def unbounded():
    """The logarithm is infinite where a neuron's padding is 0."""
    layers = linear(), snncore.LeakyIntegrator(), linear()
    return in_turn(lambda net, x: net.layers[2](net.layers[:2](x).abs().log()), *layers)


def changed_in_place(late):
    """A weight loses its diagonal before it is read, or else between two layers that read it."""

    def body(net, x):
        weight = net.layers[0].weight.clone()
        y = net.layers[1](x @ weight.detach().clone()) if late else x
        weight.fill_diagonal_(0).mul_(1 + y[0].mean() if late else 2)
        return net.layers[2](y @ weight.t())

    return lambda: in_turn(body, linear(), recurrent(), recurrent())


class Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        return (torch.rand_like(p) < p).to(p.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def ahead_of_a_product(function):
    """Its weight's gradient would be NaN if the function's padding were."""

    def body(net, x):
        return net.layers[2](function(net.layers[:2](x), x))

    return lambda: in_turn(body, linear(), snncore.LeakyIntegrator(), linear())


def chosen(y, x):
    return torch.where(x != 0, y, y.new_full((), -torch.inf)).softmax(-1)


CAUSAL = {name: make for name, (make, _) in MODELS.items()} | {
    "largest": readout(lambda y: y.max(0).values),
    "sums": readout(
        lambda y: (
            y.sum((0, 2), keepdim=True),
            y.transpose(0, 1).mean(),
        )
    ),
    "last step": readout(lambda y: (y[-1], y.softmax(0))),
    "shifted": between(shifted),
    "BatchNorm first": with_a_norm,
    "unbounded": unbounded,
    "scaled by T": between(lambda y: y / len(y)),
    "einsum": between(lambda y: torch.einsum("tbi,bj->tbj", y, y[0] + 1)),
    "flipped": between(lambda y: y.flip(0)),
    "a Function's draw": readout(lambda y: Sample.apply(y.sigmoid()) + torch.randn(y.shape).to(y)),
    "padded to 20": readout(lambda y: torch.cat([y, y.new_zeros(20 - len(y), *y.shape[1:])])),
    "chosen": ahead_of_a_product(chosen),
    "no eps": ahead_of_a_product(lambda y, _: functional.layer_norm(y, [SIZE], eps=0.0)),
    "changed at first": changed_in_place(late=False),
    "changed on the way": changed_in_place(late=True),
}
NOT_CAUSAL = {"BatchNorm", "scaled by T", "flipped", "changed on the way"}
QUICK = {"mean", "noise", "stateful", "batch first", "shifted", "unbounded", "BatchNorm"}


def compare(compiled, plain, inputs):
    found = []
    for model in (compiled, plain):
        torch.manual_seed(1)
        found.append(outcome(model, *inputs(model)))
    assert any(each is not None and each.any() for each in found[1]["gradients"])
    assert_equal(*found)


@pytest.mark.usefixtures("_pads_at_once")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pairwise.marks(x in QUICK)) for x in CAUSAL]
)
def test_it_equals_the_plain_model(name, replays):
    compiled, plain = replays.pair(CAUSAL[name]())
    with logged() as log:
        for seed, steps in enumerate(LENGTHS):
            x = sequence(replays.device, steps, seed)
            compare(compiled, plain, lambda _, x=x: [x])
    assert bool(log.count(REFUSED)) == (name in NOT_CAUSAL), log.lines
    # No recording serves outputs whose gradients go to different computed inputs.
    assert replays.count == (0 if name in {*NOT_CAUSAL, "halves of time"} else 6), log.lines


def test_a_few_lengths_are_not_padded_and_many_share_recordings(replays):
    compiled, plain = replays.pair(stack(linear(), lif()))

    def recordings(lengths):
        with logged() as log, torch.no_grad():
            for steps in lengths:
                x = sequence(replays.device, steps)
                assert_equal(compiled(x), plain(x))
        return log.count(RECORDED)

    assert recordings([70, *[65, 66] * 3]) == 2
    assert recordings(range(67, 97)) == 2
    assert [*map(padded.padded_length, (2, 64, 65, 129, 1000))] == [4, 64, 80, 160, 1024]


@pytest.mark.usefixtures("_pads_at_once")
def test_a_hidden_layers_gradient_is_whole_and_old_padding_is_gone(replays):
    compiled, plain = replays.pair(MODELS["hidden spikes"][0]())

    def gradients(model, steps):
        x = sequence(replays.device, steps).requires_grad_()
        output, hidden = model(x)
        loss = output.square().sum() + hidden.sum()
        return torch.autograd.grad(loss, [hidden, x] if steps == 10 else [x])

    for steps in (14, 9, 11, 12):
        gradients(compiled, steps)
    spoiled = torch.full((12, BATCH, SIZE), torch.nan).to(sequence(replays.device))
    sum(y.sum() for y in compiled(spoiled.requires_grad_())).backward()
    before = replays.count
    for steps in (9, 10):
        assert_equal(gradients(compiled, steps), gradients(plain, steps))
    assert replays.count > before
    counts = [as_device_count(steps, spoiled.device) for steps in (9, 10, 11, 12)]
    assert [count.item() for count in counts] == [9, 10, 11, 12]  # All later calls share them.


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would fail a device assertion")
@pytest.mark.usefixtures("_pads_at_once")
def test_a_length_that_reaches_into_the_padding_raises(replays):
    model = in_turn(lambda net, x, lengths: net.layers[0](x, lengths=lengths), snncore.PLIF())
    compiled, _ = replays.pair(model)
    for steps in (14, 9, 10, 11):
        outcome(compiled, sequence("cpu", steps), torch.tensor([9, 3, 0]))
    with pytest.raises(ValueError, match="must be from 0 to"):
        compiled(sequence("cpu", 9).requires_grad_(), torch.tensor([10, 3, 0]))


@slow
@pytest.mark.usefixtures("_pads_at_once")
def test_each_input_that_is_the_length_follows_the_padding(replays):
    def body(net, x, other, steps):
        assert len(x) == steps
        return net.layers[1](net.layers[0](x + other)[: len(other)][:steps])

    compiled, plain = replays.pair(in_turn(body, lif(), linear()))
    for steps in LENGTHS:
        inputs = sequence(replays.device, steps), sequence(replays.device, steps, 1), steps
        compare(compiled, plain, lambda _, inputs=inputs: inputs)
    assert replays.count


# Their neurons follow something that must not see padding, or their loops are not lifted for any T.
UNPADDED = {
    "norm_in_loop",
    "feedback",
    "tet",
    "sparch",
    "while_loop",
    "recurrent_conv",
    "time_in_batch",
}


@slow
@pytest.mark.skipif(not LIFTS_LOOPS, reason="this torch traces each step")
@pytest.mark.filterwarnings("ignore:no neuron of this WhileLoop")
@pytest.mark.usefixtures("_pads_at_once")
@pytest.mark.parametrize("name", [x for x in STYLES if x not in {"bntt", "glif", "tdbn"}])
def test_a_loop_equals_the_plain_model(name, replays, monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])
    compiled, plain = (STYLES[name]().to(replays.device, torch.float64) for _ in range(2))
    replays.models.append(snncore.compile(compiled))
    for steps in (14, *LENGTHS):
        compare(compiled, plain, lambda model, steps=steps: model.example(steps))
    assert replays.count == (0 if name in UNPADDED else 6)
