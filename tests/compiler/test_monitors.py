"""A monitor on a compiled model gives the plain model's figures, and keeps the fusions."""

import copy
import weakref

import pytest
import snntorch
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import pairwise
import snncore
from compiled_models import (
    CHANNELS,
    Net,
    assert_equal,
    conv,
    each,
    images,
    lif,
    logged,
    loss_of,
    norm,
    pair,
    slow,
    step,
)
from layer_zoo import SIZE, Swapped, container
from snncore.compat.spikingjelly import neuron
from torch_versions import LIFTS_LOOPS

COUNTING, SHORTCUTS = "count their spikes", "shortcuts added"


def block(n, x):
    spikes = n.lif(each(n.bn, each(n.conv, x)))
    hidden = n.node(each(n.bn2, each(n.conv2, spikes))) + spikes
    tokens = hidden.flatten(3).transpose(2, 3)
    mixed = n.last(n.q(tokens) * n.k(tokens))
    return n.out(mixed) + each(n.conv3, each(nn.MaxPool2d(2), spikes)).mean()


def network():
    linear = {name: nn.Linear(CHANNELS, CHANNELS) for name in ("q", "k", "out")}
    convolutions = {name: conv() for name in ("conv", "conv2", "conv3")}
    neurons = {"lif": lif(), "node": neuron.MultiStepIFNode(0.5), "last": snncore.IF(0.1)}
    return Net(block, bn=norm(), bn2=norm(), **linear, **convolutions, **neurons)


def monitored_step(model, x, trains_rates=True, record=False):
    snncore.reset(model)
    model.zero_grad()
    with snncore.monitor(model, record) as found:
        output = model(x.to(next(model.parameters())))
    output.retain_grad()
    rates = found.rates
    (loss_of(output) + (sum(rate**2 for rate in rates.values()) if trains_rates else 0)).backward()
    gradients = [output.grad, *(parameter.grad for parameter in model.parameters())]
    torch.optim.SGD(model.parameters(), 0.1).step()
    kept = (
        [snncore.unpack(each) for calls in found.spikes.values() for each in calls]
        if record
        else []
    )
    return str(found), (output, rates, gradients, kept)


def assert_same_figures(models, make_input, steps=4, **options):
    with logged() as log:
        for _ in range(steps):
            x = make_input()
            (table, found), (plain_table, expected) = (
                monitored_step(m, x, **options) for m in models
            )
            assert table == plain_table
            assert_equal(found, expected)
    return log


@pytest.mark.parametrize("trains_rates", [True, pytest.param(False, marks=pairwise.marks())])
def test_a_new_monitor_each_step_keeps_the_fusions_and_the_replay(
    trains_rates, replays, channels_last
):
    models = replays.pair(network(), stateless=True)
    log = assert_same_figures(models, images, trains_rates=trains_rates)
    assert (log.graphs, log.fused, replays.count) == (1, ["bn", "bn2"], 4)
    assert (log.figure(COUNTING), log.figure(SHORTCUTS)) == (3, 1)
    assert_equal(*(step(model, images().fill_(0.5)) for model in models))


@slow
def test_recorded_spikes(replays):
    log = assert_same_figures(replays.pair(network()), images, record=True)
    assert (log.graphs, log.fused, replays.count) == (1, ["bn", "bn2"], 4)


def cell_steps(n, x):
    return torch.stack([n.layer(current) for current in x])


KINDS = {
    "returned": (lambda n, x: n.layer(x), lif, 0),
    "batch first": (lambda n, x: 2 * n.layer(x), lambda: Swapped(lif(batch_first=True)), 1),
    "final state": (lambda n, x: n.layer.scan(x, record=["h"]).state["v"], lif, 1),
    "graded": (lambda n, x: 2 * n.layer(x), snncore.IntegerLIF, 0),
    "recurrent": (lambda n, x: 2 * n.layer(x), lambda: snncore.Recurrent(lif(), SIZE), 0),
    "container": (lambda n, x: 2 * n.layer(x), container, 0),
    "steps": (cell_steps, lambda: neuron.IFNode(0.3), 1 if LIFTS_LOOPS else 3),
    "snnTorch": (
        lambda n, x: 2 * n.layer.scan(x).spikes,
        lambda: snncore.convert(snntorch.RLeaky(0.9, linear_features=SIZE, threshold=0.3)),
        0,
    ),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=pairwise.marks(k == "returned")) for k in KINDS]
)
def test_each_kind_of_layer_is_replayed(kind, replays):
    body, make, counting = KINDS[kind]
    first = parametrizations.weight_norm(nn.Linear(SIZE, SIZE))
    models = replays.pair(
        Net(lambda n, x: body(n, n.first(x)), first=first, layer=make()), stateless=True
    )
    # A first call runs uncompiled where it must count the steps of single-step layers.
    for model in models if kind in ("snnTorch", "steps") else ():
        step(model, torch.ones(3, 2, SIZE))
    log = assert_same_figures(models, lambda: torch.randn(3, 2, SIZE))
    assert (log.graphs, log.figure(COUNTING), replays.count) == (1, counting, 4)


@slow
def test_a_neuron_whose_class_is_swapped_is_counted_as_the_new_class(device):
    """With no `step_mode`, only the class's name says whether the first axis is time."""
    cell = snncore.convert(snntorch.Leaky(0.9, threshold=0.3, init_hidden=True))
    first = nn.Linear(SIZE, SIZE)
    models = pair(Net(lambda n, x: 2 * n.cell(n.first(x)), first=first, cell=cell), device)
    for cls, neurons in ((type(cell), 2 * SIZE), (type("MultiStepLeaky", (type(cell),), {}), SIZE)):
        for model in models:
            model.cell.__class__ = cls
        assert assert_same_figures(models, lambda: torch.randn(3, 2, SIZE), steps=2).graphs
        for model in models:
            assert f" of {neurons}\n" in monitored_step(model, torch.ones(3, 2, SIZE))[0]


@slow
def test_spikes_that_are_returned_as_a_view_are_not_replayed(replays):
    model = Net(lambda n, x: n.lif(n.first(x)).flatten(), first=nn.Linear(SIZE, SIZE), lif=lif())
    log = assert_same_figures(replays.pair(model), lambda: torch.randn(3, 2, SIZE))
    assert (log.count("a monitor measures spikes"), replays.count) == (1, 0)


@slow
@pytest.mark.parametrize("where", ["inside", "around"])
def test_checkpointing_with_backward_after_the_monitor(where, device):
    def body(n, x):
        return 2 * n.lif(n.first(x))

    def checkpointed(n, x):
        return checkpoint(n.inner, x, use_reentrant=False)

    inner = Net(body, first=nn.Linear(SIZE, SIZE), lif=lif())
    models = pair(Net(checkpointed, inner=inner), device)
    if where == "around":
        snncore.compile(snncore.revert(models[0]).inner)
    assert_same_figures(models, lambda: torch.randn(20, 2, SIZE), steps=2)


@slow
def test_sizes_may_change_and_an_epoch_adds_up(replays):
    compiled, plain = replays.pair(network(), stateless=True)
    batches = [images(batch).to(plain.q.weight) for batch in (2, 3, 3, 3, 3, 5)]
    tables = []
    for model in (compiled, plain):
        with snncore.monitor(model) as epoch:
            for x in batches * 3:
                step(model, x)
        tables.append(str(epoch))
        assert not epoch._firing["lif"].tracked
    assert tables[0] == tables[1]
    assert replays.count


def test_a_replayed_stream_is_one_sequence(replays):
    def rate_and_gradient(model):
        snncore.reset(model)
        with snncore.monitor(model, max_sequences=2) as found:
            for chunk in x.to(model.first.weight):
                model(chunk)
        return found.rates["lif"], *torch.autograd.grad(found.rates["lif"], model.first.weight)

    layers = {"first": nn.Linear(SIZE, SIZE), "lif": lif(stateful=True)}
    models = replays.pair(Net(lambda n, x: 2 * n.lif(n.first(x)), **layers))
    x = torch.rand(8, 2, 2, SIZE)
    for _ in range(3):
        assert_equal(*map(rate_and_gradient, models))
    assert replays.count


def test_an_epoch_of_replays_keeps_only_the_latest_graph(replays):
    def nodes_after_an_epoch(trains):
        with snncore.monitor(model):
            for x in torch.rand(12, 3, 2, SIZE).to(model.first.weight):
                x = x.requires_grad_().clone()
                alive.add(x.grad_fn.metadata.setdefault("token", nn.Identity()))
                model(x).sum().backward() if trains else model(x)
            del x
            return len(alive)

    layers, alive = {"first": nn.Linear(SIZE, SIZE), "lif": lif()}, weakref.WeakSet()
    model, _ = replays.pair(Net(lambda n, x: 2 * n.lif(n.first(x)), **layers))
    assert (nodes_after_an_epoch(True), nodes_after_an_epoch(False)) == (1, 1)
    assert replays.count > 20


def test_a_reentrant_checkpoint_inside_gives_the_rates_gradient_or_refuses(device):
    def body(n, x):
        return 2 * checkpoint(n.lif, 2 * x, use_reentrant=True)

    compiled, plain = pair(Net(body, lif=lif()), device)
    x = torch.rand(3, 2, SIZE, device=device, dtype=torch.float64, requires_grad=True)
    with snncore.monitor(compiled) as found:
        compiled(x)
    expected = plain.lif(2 * x).mean()
    assert_equal(found.rates["lif"], expected)
    try:
        found.rates["lif"].backward()
    except snncore.SnnError as error:
        assert "use_reentrant=False" in str(error)  # noqa: PT017
    else:
        assert_equal(x.grad, *torch.autograd.grad(expected, x))


@pytest.mark.parametrize("steps", [256, 257])
def test_a_kernel_counts_exactly_in_bfloat16(steps, device):
    model = nn.Sequential(snncore.IF(), nn.Linear(4, 2, bias=False)).to(device, torch.bfloat16)
    x = torch.ones(steps, 2, 4, device=device, dtype=torch.bfloat16, requires_grad=True)
    found = []
    for net in (copy.deepcopy(model), snncore.compile(model)):
        with snncore.monitor(net) as monitor:
            net(x)
        found += torch.autograd.grad(monitor.rates["0"], x)
        assert (monitor.rates["0"], monitor.operations["1"].accumulates) == (1, steps * 16)
    torch.testing.assert_close(*found)
