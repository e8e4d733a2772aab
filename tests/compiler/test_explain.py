"""`explain` for whole models, and the warning of a model that gains nothing."""

import copy
import warnings

import pytest
import snntorch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import snncore
from compiled_models import CHANNELS, Net, assert_equal, each, lif, logged, norm, step
from torch_versions import LIFTS_LOOPS


def sequences(device):
    return torch.randn(3, 5, CHANNELS, device=device)


def rows(explanation, kind):
    return {row.name: row for row in explanation.rows if row.kind == kind}


def mixed(net, x, gain=1):
    x = net.lif(each(net.bn, x))
    print(end="")
    x = net.other(each(net.bent, x).tanh())
    return net.last.scan(net.layer_norm(x) * gain).spikes


def mixed_model(device):
    norms = {name: norm(nn.BatchNorm1d) for name in ("bn", "bent")}
    neurons = {"lif": lif(stateful=True), "other": lif(backend="reference"), "last": lif()}
    return Net(mixed, layer_norm=nn.LayerNorm(CHANNELS), **norms, **neurons).to(device)


def test_each_neuron_norm_and_break_has_a_row(device):
    found = snncore.explain(mixed_model(device), sequences(device))
    line = mixed.__code__.co_firstlineno + 2
    assert [row[:3] for row in found.rows if row.kind != "replay"] == [
        *(("neuron", "lif", True), ("neuron", "other", False)),
        ("neuron", f"test_explain.py:{line + 2}", True),
        *(("norm", "bn", True), ("norm", "bent", False), ("norm", "layer_norm", False)),
        ("break", f"test_explain.py:{line}", False),
    ]
    assert 'print(end="")' in rows(found, "break")[f"test_explain.py:{line}"].text
    assert "no neuron takes its output" in rows(found, "norm")["bent"].text
    assert all(". " in row.text for row in found.rows if not row.is_fast), "a cure is missing"
    assert str(found).splitlines()[1].split()[:3] == ["neuron", "lif", "yes"]


@pytest.mark.parametrize(
    "prepare", [lambda m, x: m, lambda m, x: snncore.compile(m, stateless=True), snncore.optimize]
)
@pytest.mark.thinned
def test_the_model_stays_as_it_was(device, prepare):
    x = sequences(device)
    model = prepare(mixed_model(device), x)
    twin, attributes = copy.deepcopy(model), [[*vars(each)] for each in model.modules()]
    state = torch.get_rng_state()
    assert rows(snncore.explain(model, x), "norm")["bn"].is_fast
    assert [[*vars(each)] for each in model.modules()] == attributes
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert_equal(step(model, x), step(twin, x), 1e-5)


def test_a_compiled_model_keeps_its_graphs_and_is_explained_with_its_settings(device):
    model, x = snncore.compile(mixed_model(device), cuda_graphs=False), sequences(device)
    step(model, x)
    assert "cuda_graphs=False" in snncore.explain(model, x).rows[-1].text
    with logged() as log:
        step(model, x)
    assert not log.graphs


@pytest.mark.skipif(not LIFTS_LOOPS, reason="an older torch unrolls each loop")
def test_loops_over_time_and_other_libraries_neurons(device, monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])

    def body(net, x):
        v, spikes = 0, []
        for x_t in x:
            v = v + net.node(x_t)
            spikes.append((v > 1).float())
        return torch.stack(spikes)

    def stepping(net, x):
        spikes = []
        while len(spikes) < len(x):
            spikes.append(net.node(x[len(spikes)]))
        return torch.stack(spikes)

    node = snntorch.Leaky(0.9, init_hidden=True).to(device)
    found = snncore.explain(Net(body, node=node), sequences(device))
    (loop,) = rows(found, "loop").values()
    assert loop.is_fast
    assert loop.text.startswith("`for x_t in x:` runs a layer at a time")
    assert [row.is_fast for row in rows(found, "neuron").values()] == [True]

    found = snncore.explain(Net(stepping, node=node), sequences(device))
    (loop,) = rows(found, "loop").values()
    assert "snncore.convert" in rows(found, "neuron")["node"].text
    assert "net.node(x[len(spikes)]))` runs 3 times" in loop.text
    assert "for t in range(T)" in loop.text


def test_a_recurrent_layer_a_norm_neuron_and_a_checkpoint(device):
    def body(net, x):
        x = net.pair(net.recurrent(x))
        return checkpoint(lambda x: net.lif(each(net.bn, x)), x, use_reentrant=False)

    pair = snncore.NormNeuron(norm(nn.BatchNorm1d), lif())
    layers = {"recurrent": snncore.Recurrent(lif(), CHANNELS), "bn": norm(nn.BatchNorm1d)}
    found = snncore.explain(Net(body, pair=pair, lif=lif(), **layers).to(device), sequences(device))
    assert [*rows(found, "neuron")] == ["recurrent", "pair.neuron", "lif"]
    assert " path on " in rows(found, "neuron")["recurrent"].text
    assert rows(found, "norm")["pair.norm"].is_fast
    assert "checkpoint" in rows(found, "norm")["bn"].text


def test_whether_the_step_is_replayed(replays):
    def with_both(net, x):
        return (spikes := net.lif(x)), spikes.flatten()

    x = sequences(replays.device).requires_grad_()
    assert snncore.explain(nn.Sequential(lif()), x).rows[-1][:3] == ("replay", "graph 1", True)
    refusal = snncore.explain(Net(with_both, lif=lif()), x).rows[-1]
    assert (refusal.is_fast, "only one of them" in refusal.text) == (False, True)


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu(device):
    model = Net(lambda net, x: net.lif(x) * torch.tensor([2.0], device=x.device), lif=lif())
    assert "recording it fails" in snncore.explain(model, sequences(device)).rows[-1].text


def test_keyword_arguments_and_bad_input(device):
    class Keyed(nn.Sequential):
        def forward(self, *, x):
            return super().forward(x)

    assert rows(snncore.explain(Keyed(lif()), x=sequences(device)), "neuron")["0"].is_fast
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        snncore.explain(torch.relu, torch.ones(1))
    with pytest.raises(TypeError, match="needs the inputs of one call"):
        snncore.explain(nn.Sequential(lif()))
    with pytest.raises(TypeError, match="explain on the model itself"):
        snncore.explain(nn.DataParallel(nn.Linear(1, 1)), torch.ones(1))
    with pytest.raises(ValueError, match="Call it once first"):
        snncore.explain(nn.LazyLinear(2), torch.ones(1))


def checkpointed(neuron, is_reentrant):
    def body(net, x):
        return checkpoint(net.neuron, net.scale(x), use_reentrant=is_reentrant)

    return Net(body, neuron=neuron, scale=nn.PReLU())


@pytest.mark.parametrize(
    ("make", "count"),
    [
        pytest.param(nn.Tanh, 1, id="no neuron"),
        pytest.param(lambda: lif(backend="reference"), 1, id="no kernel"),
        pytest.param(lif, 0, id="kernel"),
        pytest.param(lambda: checkpointed(lif(), False), 0, id="checkpoint"),
        pytest.param(lambda: checkpointed(lif(), True), 0, id="reentrant checkpoint"),
        pytest.param(lambda: checkpointed(lif(backend="reference"), False), 1, id="loop there"),
    ],
)
def test_compile_warns_once_if_no_neuron_reaches_a_kernel(device, make, count):
    model = snncore.compile(nn.Sequential(make()).to(device, sequences(device).dtype))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in (5, 5, 2):
            model(sequences(device)[:, :batch])
    assert sum("has reached a kernel" in str(each.message) for each in caught) == count
