"""The oracles are the layers' own outputs under autograd, and the `neurobench` package."""

import copy
import importlib
import pickle
import sys
import warnings
from unittest import mock

import matplotlib
import pytest
import snntorch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import real_peers
import snncore
from compiled_models import Net, each, loss_of, norm
from layer_zoo import LAYERS, SIZE, Scanned, network
from snncore.compat.spikingjelly import layer, neuron
from snncore.monitoring import columns

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
any_version = real_peers.fixture("sj", real_peers.EVERY_API)


def neurobench_counts(net, call):
    """Its totals for what `call` runs, which must call each of the net's layers."""
    # Its package imports these for its datasets.
    with mock.patch.dict(sys.modules, {"tonic": mock.MagicMock(), "torchaudio": mock.MagicMock()}):
        models = importlib.import_module("neurobench.models")
        workload = importlib.import_module("neurobench.metrics.workload")
    model, metric = models.TorchModel(net), workload.SynapticOperations()
    model.register_hooks()
    with torch.no_grad():
        call()
        metric(model, None, [torch.zeros(1)])
    model.cleanup_hooks()
    return metric.AC, metric.MAC, metric.total_synops


def totals(monitor):
    return tuple(map(sum, zip(*monitor.operations.values(), strict=True)))


def sparse(model):
    with torch.no_grad():
        for weight in (p for p in model.parameters() if p.dim() > 1):
            weight.mul_(3 * (torch.rand(weight.shape) > 0.3).to(weight))
    return model.eval()


def feed_forward():
    return nn.Sequential(
        nn.Linear(7, 20), snncore.LIF(), nn.Linear(20, 9), snncore.IntegerLIF(), nn.Linear(9, 3)
    )


def convolutional():
    return nn.Sequential(
        layer.SeqToANNContainer(nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6)),
        snncore.IF(),
        layer.SeqToANNContainer(nn.MaxPool2d(2), nn.Conv2d(6, 4, (3, 2), 2, 1, groups=2)),
        snncore.IF(),
        nn.Flatten(2),
        nn.Linear(36, 5),
    )


@pytest.mark.parametrize(("make", "shape"), [(feed_forward, [7]), (convolutional, [2, 10, 10])])
def test_counts_equal_neurobenchs(make, shape, device):
    model, batches = sparse(make()).to(device), torch.randn(20, 5, 3, *shape).relu().to(device)
    batches[::3] = batches[::3].sign() * torch.randn(shape).sign().to(device)  # These accumulate.
    with snncore.monitor(model) as found:
        [*map(model, batches)]
    assert totals(found) == neurobench_counts(model, lambda: [*map(model, batches)])
    assert all(totals(found))


@pytest.mark.parametrize(
    "cell", [lambda **o: snncore.LIF(v_threshold=0.4, **o), snncore.IntegerLIF]
)
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_recurrent_count_equals_neurobenchs_for_a_loop(cell, batch_first, device):
    model = nn.Sequential(
        nn.Linear(5, 8), snncore.Recurrent(cell(batch_first=batch_first), 8, self_connections=False)
    )
    x, back = torch.randn(9, 3, 5, device=device), nn.Linear(8, 8, bias=False, device=device)
    with torch.no_grad():
        model[1].weight.copy_((sparse(model)[1].weight * 4).round() / 16)
        back.weight.copy_(model[1].weight * (1 - torch.eye(8)))
    with snncore.monitor(model.to(device)) as found:
        model(x.transpose(0, 1) if batch_first else x)

    def loop():
        stepped, spikes = cell(stateful=True), x.new_zeros(3, 8)
        for current in model[0](x):
            spikes = stepped.forward_step(current + back(spikes))

    assert totals(found) == neurobench_counts(nn.Sequential(model[0], back), loop)
    assert sum(found.operations["1"][:2])
    assert [*found.rates] == ["1"]


@pytest.mark.parametrize("way", ["unconverted", "steps", "scan"])
def test_snntorchs_recurrent_cell_counts_as_in_neurobench(way):
    plain = sparse(nn.Sequential(snntorch.RLeaky(0.9, linear_features=6, init_hidden=True)))
    model, x = copy.deepcopy(plain), torch.rand(2, 8, 3, 6)
    cell = (model if way == "unconverted" else snncore.convert(model))[0]
    with snncore.monitor(model) as found:
        spikes = [
            cell.scan(part).spikes if way == "scan" else torch.stack([*map(cell, part)])
            for part in x
        ]
    assert totals(found) == neurobench_counts(plain, lambda: [*map(plain, x.flatten(0, 1))])
    assert_close(found.rates, {"0": torch.stack(spikes).mean()})


def test_a_container_counts_what_its_steps_would():
    inner = nn.Sequential(nn.Linear(5, 4), neuron.IFNode(0.3))
    model = sparse(layer.LinearRecurrentContainer(inner, 5, 4, step_mode="m"))
    x = torch.rand(8, 3, 5)
    x[::2] = x[::2].round()
    with snncore.monitor(model) as found:
        spikes = model(x)
    snncore.reset(model)
    steps = model.single_step_forward
    assert totals(found) == neurobench_counts(model, lambda: [*map(steps, x)])
    assert_close(found.rates, {"sub_module.1": spikes.mean()})


@st.composite
def convolutions(draw):
    axes, groups, small = draw(st.integers(1, 3)), draw(st.integers(1, 2)), st.integers(1, 2)
    kernel, stride, gap, edge = (draw(st.tuples(*[small] * axes)) for _ in range(4))
    options = {"stride": stride, "dilation": gap, "groups": groups, "bias": False}
    if draw(st.booleans()):
        more = {"padding": [e - 1 for e in edge], "output_padding": [s - 1 for s in stride]}
        return getattr(nn, f"ConvTranspose{axes}d")(2, 4, kernel, **options, **more)
    padding = draw(st.sampled_from([edge, "same", "valid"]))
    options |= {"stride": 1} if padding == "same" else {}
    mode = draw(st.sampled_from(["zeros", "circular", "reflect", "replicate"]))
    return getattr(nn, f"Conv{axes}d")(2, 4, kernel, padding=padding, padding_mode=mode, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60)
@given(convolutions(), st.sampled_from([[], [3]]))
def test_any_convolution_counts_its_pairs(conv, batch):
    x = torch.randn(*batch, 2, *[5, 4, 6][: len(conv.kernel_size)]).relu()

    def pairs(x, weight):
        return int(torch.func.functional_call(conv, {"weight": weight.float()}, x.float()).sum())

    with snncore.monitor(sparse(conv)) as found:
        conv(input=x)
    dense = pairs(torch.ones_like(x), torch.ones_like(conv.weight))
    assert found.operations == {"": (0, pairs(x != 0, conv.weight != 0), dense)}


@pytest.mark.parametrize("odd", [None, 0.5, 2.0, torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("order", "kept"), [((0, 1, 2, 3), 1), ((0, 3, 1, 2), 1), ((0, 2, 3, 1), 3)]
)
def test_a_kernel_counts_columns_in_any_layout(
    order, kept, odd, kernel_backend, device, monkeypatch
):
    monkeypatch.setattr(columns, "_MIN_ELEMENTS", 0)
    x = torch.empty_permuted((40, 3, 2, 5), order, dtype=torch.float16, device=device)
    x.copy_(torch.randint(-1, 2, x.shape))[33, 1, 1, 2] = -0.0 if odd is None else odd
    assert columns._in_a_kernel(x, columns._Rows.of(x, kept)) is not None
    active, graded = columns.count_columns(x, kept)
    assert torch.equal(active, (x != 0).sum([*range(4 - kept)]).float())
    assert bool(graded.any()) == (odd is not None)


@pytest.mark.parametrize("name", LAYERS)
def test_a_rate_is_the_mean_output_with_its_gradient(name, device):
    model = network(name).to(device, torch.float64)
    short, long = (torch.randn(steps, 3, SIZE).to(model[0].weight) for steps in (2, 7))
    with snncore.monitor(model, record=True) as found:
        outputs = [model(short), model(long)]
    (rate,), expected = found.rates.values(), torch.cat(outputs).mean()
    gradients = [
        torch.autograd.grad(r, [*model.parameters()], retain_graph=True) for r in (rate, expected)
    ]
    assert_close([rate, gradients[0]], [expected, gradients[1]])
    (recorded,) = found.spikes.values()
    swap = name == "batch first"
    assert_close([snncore.unpack(r).transpose(0, int(swap)) for r in recorded], outputs)


def test_other_libraries_neurons_in_either_step_mode(sj):
    is_old = sj.api == "clock_driven"
    whole = sj.neuron.MultiStepLIFNode() if is_old else sj.neuron.LIFNode(step_mode="m")
    x = 2 * torch.rand(5, 3, 6)
    x[..., 0] = 0
    for model in (
        plain := nn.ModuleList([whole, sj.neuron.IFNode()]),
        snncore.convert(copy.deepcopy(plain)),
    ):
        with snncore.monitor(model) as found:
            outputs = [model[0](x), torch.stack([*map(model[1], x)])]
        assert_close([*found.rates.values()], [each.mean() for each in outputs])
        assert "1 of 6" in str(found).splitlines()[2]


def test_padding_reaches_no_figure():
    model = snncore.Recurrent(snncore.LIF(v_threshold=0.3), SIZE)
    x, lengths = torch.rand(9, 3, SIZE), torch.tensor([9, 0, 4])
    with snncore.monitor(model) as apart:
        model(x[:, :1]), model(x[:4, 2:])
    x[4:, 1:] = torch.nan
    with snncore.monitor(model) as padded:
        model(x, lengths=lengths)
    assert_close(padded.rates, apart.rates)
    assert padded.operations == apart.operations


def test_a_stream_counts_as_the_whole_sequence():
    model = snncore.Recurrent(snncore.LIF(v_threshold=0.3, stateful=True), SIZE)
    x = torch.rand(40, 3, SIZE)
    with snncore.monitor(model) as streamed:
        [*map(model.forward_step, x)]
    model.reset()
    with snncore.monitor(model) as whole:
        model(x)
    assert str(streamed) == str(whole)
    assert_close(*(torch.autograd.grad(m.rates[""], model.weight) for m in (streamed, whole)))


def test_the_table():
    model = nn.Sequential(
        nn.Linear(2, 3, bias=False), snncore.IF(), nn.Linear(3, 1000), nn.GRU(1000, 1)
    )
    model[0].weight.data = torch.tensor([[1.0, 0], [0, 0], [0.5, 0.5]])
    with snncore.monitor(model) as found:
        model(torch.tensor([[[1.5, 0]], [[0.5, 2]]]))
    assert str(found).splitlines() == [
        "Layer    Rate  Silent  Accumulates  Multiply-accumulates  Dense    Energy",
        "0                                0                     5     12  23.00 pJ",
        "1      0.3333  1 of 3",
        "2                            2,000                     0  6,000   1.80 nJ",
        "Total                        2,000                     5  6,012   1.82 nJ",
        "Energy is an estimate for the calls of these layers: 0.9 pJ an accumulate and 4.6 pJ a multiply-accumulate (float32, 45 nm).",  # noqa: E501
        "Not called, or not counted: 3.",
    ]


def test_a_graded_output_is_kept_whole_and_is_not_silent_where_it_cancels():
    model, x = snncore.LeakyIntegrator(1.0), torch.tensor([[[0.5, 0]], [[-0.5, 0]]])
    with snncore.monitor(model, record=True) as found:
        model(x).zero_()
    assert torch.equal(found.spikes[""][0], x)
    assert "1 of 2" in str(found)


def test_the_picture(monkeypatch, tmp_path):
    matplotlib.use("agg")
    model = nn.ModuleDict({"$a^": snncore.IF(batch_first=True), "b": neuron.IFNode()})
    x = torch.rand(7, 2, 3)
    with snncore.monitor(model, record=True) as found:
        outputs = [model["$a^"](x.transpose(0, 1)).transpose(0, 1), torch.stack([*map(model.b, x)])]
    figure = found.plot()
    figure.savefig(tmp_path / "spikes.png")
    for spikes, raster, rate in zip(outputs, figure.axes[::2], figure.axes[1::2], strict=True):
        assert raster.images[0].get_array().tolist() == spikes[:, 0].T.tolist()
        assert_close(torch.as_tensor(rate.lines[0].get_ydata()).float(), spikes.mean((1, 2)))
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"snncore\[plot\]"):
        found.plot()


def test_weights_are_counted_as_each_call_had_them_and_never_computed_again():
    model = nn.Sequential(parametrizations.spectral_norm(nn.Linear(3, 3)), nn.Linear(3, 2))
    plain, x = copy.deepcopy(model), torch.rand(1, 3)
    with snncore.monitor(model) as found:
        assert torch.equal(model(x), plain(x))
        prune.l1_unstructured(model[1], "weight", 4)
        model(x)
    plain(x)
    assert found.operations == {"0": (0, 18, 18), "1": (0, 8, 12)}
    assert_close(model[0].state_dict(), plain[0].state_dict(), rtol=0, atol=0)
    with parametrize.cached():
        model(x)
        with snncore.monitor(model) as cached:
            model(x)
    assert cached.operations["0"] == (0, 9, 9)


def test_optimize_keeps_its_fusions_and_results(device):
    def body(n, x):
        return each(n.out, n.node(each(n.bn2, each(n.conv, n.lif(each(n.bn, x)).contiguous()))))

    layers = {"bn": norm(), "bn2": norm(), "conv": nn.Conv2d(4, 4, 1), "out": nn.Conv2d(4, 2, 1)}
    plain = Net(body, lif=snncore.IF(0.3), node=neuron.MultiStepIFNode(0.3), **layers)
    x = torch.randn(3, 2, 4, 4, 4).double().to(device)
    model = snncore.optimize(copy.deepcopy(plain.to(x)), x)

    def step(model):
        snncore.reset(model)
        with snncore.monitor(model) as found:
            loss = loss_of(model(x)) + sum(found.rates.values())
        return found.rates, found.operations, torch.autograd.grad(loss, [*model.parameters()])

    expected = step(plain)
    assert_close(step(model), expected)  # The capture itself calls batch_norm, on fake tensors.
    with mock.patch("torch.batch_norm", side_effect=AssertionError):
        assert_close(step(model), expected)


@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpointing_counts_each_call_once(is_inside):
    model, x = network("PLIF"), torch.randn(20, 3, SIZE)
    with snncore.monitor(model) as plain:
        model(x)
    expected = torch.autograd.grad(plain.rates["1"], model[0].weight)
    with snncore.monitor(model) as found:
        checkpoint(model, x, use_reentrant=False)
        if is_inside:
            assert_close(torch.autograd.grad(found.rates["1"], model[0].weight), expected)
    if not is_inside:
        assert_close(torch.autograd.grad(found.rates["1"], model[0].weight), expected)
    assert found.operations == plain.operations


def test_each_step_trains_on_its_rates_inside_a_monitor_of_the_epoch():
    model, outputs = network("PLIF"), []
    with snncore.monitor(model) as epoch:
        for x in torch.randn(50, 4, 3, SIZE):
            with snncore.monitor(model) as step:
                outputs.append(model(x))
            step.rates["1"].backward()
    assert_close(epoch.rates["1"], torch.stack(outputs).mean())
    with pytest.raises(snncore.SnnError, match="new monitor for each step"):
        epoch.rates["1"].backward()


def test_it_leaves_the_model_as_it_was_and_a_copy_is_not_monitored():
    model, x = (
        nn.Sequential(*(network(n) for n in ("PLIF", "LIFNode", "Recurrent"))),
        torch.rand(3, 2, SIZE),
    )
    before = [{*vars(module)} | {*module._forward_hooks} for module in model.modules()]
    with pytest.raises(KeyError), snncore.monitor(model) as found:  # noqa: PT012
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other(x)
        raise KeyError
    assert before == [{*vars(module)} | {*module._forward_hooks} for module in model.modules()]
    model(x)
    assert not found.rates
    assert not found.operations
    with snncore.monitor(other) as again:
        other(x)
    assert len(again.rates) == 3


def test_the_example_run_of_optimize_is_not_counted():
    model, x = nn.Sequential(nn.Linear(3, 3, bias=False), snncore.IF()), torch.ones(2, 1, 3)
    with snncore.monitor(model) as monitor:
        snncore.optimize(model, x)(x)
    assert monitor.operations["0"].accumulates == 2 * 3 * 3


def test_code_of_torch_compile_is_counted_and_stays_compiled():
    model, x, runs = network("PLIF"), torch.rand(3, 2, SIZE), []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    first = torch.compile(lambda x: model[0](x), backend=backend, fullgraph=True)
    first(x)
    with snncore.monitor(model) as found:
        model[1](first(x))
    first(x)
    assert (len(runs), [*found.operations], [*found.rates]) == (2, ["0"], ["1"])


def test_a_transform_needs_the_monitor_inside_it():
    model, x = network("PLIF"), torch.rand(2, 3, 2, SIZE)

    def rate(x):
        with snncore.monitor(model) as found:
            model(x)
        return found.rates["1"]

    expected = torch.stack([torch.func.grad(lambda x: model(x).mean())(each) for each in x])
    assert_close(torch.vmap(torch.func.grad(rate))(x), expected)
    assert_close(torch.func.jacfwd(rate)(x[0]), expected[0])
    with snncore.monitor(model), pytest.raises(snncore.SnnError, match="Enter it inside"):
        torch.vmap(model)(x)


def test_misuse_names_the_cure():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        snncore.monitor([snncore.LIF()])
    with pytest.raises(TypeError, match="True or False"):
        snncore.monitor(snncore.LIF(), record=["v"])
    monitor = snncore.monitor(Scanned(snncore.LIF()))
    with pytest.raises(snncore.SnnError, match="Write `with"):
        _ = monitor.rates
    with monitor, pytest.raises(snncore.SnnError, match="already on"), monitor:
        pass
    with pytest.raises(snncore.SnnError, match="record=True"):
        monitor.plot()


@pytest.mark.gpu
@pytest.mark.parametrize("record", [False, True])
def test_nothing_waits_for_the_gpu_until_a_figure_is_read(record, device):
    model = nn.Sequential(convolutional(), nn.Linear(5, 4), LAYERS["Recurrent"](), network("Leaky"))
    model, x = model.to(device), torch.randn(4, 512, 2, 10, 10, device=device)
    lengths = torch.randint(5, (512,), device=device)

    def epoch():
        with snncore.monitor(model, record, max_sequences=20) as found:
            for _ in range(20):
                model[2](model(x), lengths=lengths)
            sum(found.rates.values()).backward()
        return found

    epoch()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        found = epoch()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found.operations["0.5"].dense == 20 * 4 * 512 * 36 * 5
