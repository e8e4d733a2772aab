"""Filters and delays under `compile`, torch's compiler and the exporters."""

import copy

import pytest
import torch
from torch import nn

import pairwise
import snncore
from compiled_models import assert_equal, assert_trains_as_plain, logged, pair, step
from delay_models import assert_same, make

pytestmark = pytest.mark.usefixtures("quick_kernels")
SHARED = "filters that share a neuron's kernel"


def currents(steps=20):
    return 2 * torch.randn(steps, 3, 5, dtype=torch.float64)


def lif(**options):
    return snncore.PLIF(v_threshold=0.3, **options)


class Model(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, x):
        return self.run(x, *self.layers)


def _with_lengths(x, neuron, delay):
    lengths = torch.tensor([20, 0, 17], device=x.device)
    return delay(neuron(x, lengths=lengths), lengths=lengths)


def _traces_and_states(x, neuron, taps):
    spikes, state, traces = neuron.scan(x, record=["v"])
    return taps(spikes), state["v"], traces["v"]


def _states_after_a_filter(x, taps, neuron):
    spikes, state, traces = neuron.scan(taps(x), record=["v"])
    return spikes, state["v"], traces["v"]


def _spikes_read_twice(x, neuron, delay):
    return delay(spikes := neuron(x)) + spikes


def _turned_once(x, neuron, delay):
    return delay(neuron(x).transpose(0, 1))


def _scaled(x, neuron, delay, scale):
    return delay(neuron(x)) * scale.weight


def _stepped(x, neuron, delay, linear):
    return torch.stack(
        [linear.forward_step(delay.forward_step(neuron.forward_step(x_t))) for x_t in x[:6]]
    )


def _fixed():
    return snncore.Filter(torch.randn(3, 5))


# Each has the number of kernels that it must share, and whether every run has it.
MODELS = {
    "neuron, delay": (lambda: nn.Sequential(lif(), make("delay", 24, width=2.0)), 1, True),
    "filter, neuron": (lambda: nn.Sequential(make("filter", 3), lif()), 1, True),
    "long filter, neuron": (lambda: nn.Sequential(make("filter", 20), lif()), 0, False),
    "norm, neuron, delay": (
        lambda: nn.Sequential(nn.BatchNorm1d(3), lif(), make("delay", 3)),
        1,
        False,
    ),
    "batch first": (
        lambda: nn.Sequential(lif(batch_first=True), make("delay", 2, batch_first=True)),
        1,
        False,
    ),
    "lengths": (lambda: Model(_with_lengths, lif(), make("delay", 3)), 1, False),
    "traces and states": (lambda: Model(_traces_and_states, lif(), _fixed()), 1, True),
    "states that reach no taps": (
        lambda: Model(_traces_and_states, lif(), make("filter", 2)),
        0,
        False,
    ),
    "states after a filter": (
        lambda: Model(_states_after_a_filter, make("filter", 2), lif()),
        1,
        False,
    ),
    "spikes read twice": (lambda: Model(_spikes_read_twice, lif(), make("delay", 3)), 0, False),
    "turned once": (lambda: Model(_turned_once, lif(), make("delay", 3)), 0, False),
    "scaled": (lambda: Model(_scaled, lif(), make("delay", 20), nn.PReLU(5)), 1, False),
    "streams": (
        lambda: nn.Sequential(lif(stateful=True), make("delay", 3, stateful=True)),
        0,
        False,
    ),
    "stepped": (
        lambda: Model(
            _stepped,
            lif(stateful=True),
            *(make(kind, 2, stateful=True) for kind in ("delay", "linear")),
        ),
        0,
        False,
    ),
    "recurrent, linear": (
        lambda: nn.Sequential(
            snncore.Recurrent(lif(), 5, delay=make("delay", 3)), make("linear", 3)
        ),
        0,
        True,
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pairwise.marks(MODELS[name][2])) for name in MODELS]
)
def test_it_trains_as_the_plain_model(device, name):
    build, shared, _ = MODELS[name]
    log = assert_trains_as_plain(build(), device, currents())
    assert log.figure(SHARED) == shared
    assert log.graphs == 1


def test_a_long_filter_joins_the_neuron_after_it_in_inference(device):
    compiled, plain = pair(nn.Sequential(make("filter", 20), lif()), device)
    with logged() as log, torch.no_grad():
        assert_equal(compiled(x := currents().to(device)), plain(x))
    assert log.figure(SHARED) == 1


def _network():
    recurrent = snncore.Recurrent(lif(), 5, delay=make("delay", 3))
    return nn.Sequential(lif(), make("delay", 2), recurrent, make("linear", 2)).double()


def test_a_new_width_needs_no_new_graph(device):
    compiled, plain = pair(_network(), device)
    with logged() as log:
        for width in (3.0, 2.2, 1.1, 0.4, 0.0):
            for model in (compiled, plain):
                model[1].width = model[2].delay.width = model[3].width = width
            assert_equal(step(compiled, x := currents()), step(plain, x))
    assert log.graphs == 1
    if device.type == "cuda":
        assert snncore.explain(plain, x.to(device)).rows[-1].is_fast


def test_explain_has_a_row_for_each_delay(device):
    rows = snncore.explain(_network().to(device), currents().to(device)).rows
    assert [row.name for row in rows if row.kind == "neuron"] == ["0", "2"]
    shared, alone = (row for row in rows if row.kind == "delay")
    assert shared[1:] == ("1", True, "its filter is part of a neuron's kernel")
    assert (alone.name, alone.is_fast) == ("3", True)
    assert alone.text.startswith("kernels of its own")


def test_a_monitor_counts_alike_under_compile(device):
    figures, x = [], currents()
    for model in pair(_network(), device):
        with snncore.monitor(model) as m:
            step(model, x)
        figures.append(({name: rate.item() for name, rate in m.rates.items()}, m.operations))
    assert figures[0] == figures[1]
    assert figures[0][1].keys() == {"2", "3"}


@pytest.mark.parametrize("tool", ["aot_eager", "export"])
def test_torchs_own_tools(device, tool):
    model, x = _network().to(device), currents().to(device).requires_grad_()
    if tool == "export":
        sizes = {0: torch.export.Dim("T", max=1000), 1: torch.export.Dim("batch")}
        other = torch.export.export(model, (currents(7).to(x),), dynamic_shapes=(sizes,)).module()
    else:
        other = torch.compile(model, backend=tool, fullgraph=True)
    assert_same(other(x), model(x), x, model)


def test_fx_takes_the_layers_as_leaves(device):
    model, x = _network().to(device), currents().to(device)
    assert torch.equal(torch.fx.symbolic_trace(copy.deepcopy(model))(x), model(x))
