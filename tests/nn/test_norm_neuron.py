import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import snncore
from saved_tensors import large, saved_by
from snncore.runtime import launch_spec
from snncore.testing.networks import laid_out
from snncore.testing.oracle import assert_close, loop, uniform

pytestmark = pytest.mark.usefixtures("quick_kernels")

NORMS = {3: nn.BatchNorm1d, 4: nn.BatchNorm1d, 5: nn.BatchNorm2d, 6: nn.BatchNorm3d}


def make(x, neuron=None, **options):
    norm = NORMS[x.dim()](x.shape[2], **options)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    return snncore.NormNeuron(norm, neuron or snncore.PLIF()).to(x.device, x.dtype)


def assert_like_the_two_in_turn(layer, x, modes=(True, True, False)):
    twin = copy.deepcopy(layer)
    for is_training in modes:
        layer.train(is_training), twin.train(is_training)
        normalized = twin.norm(x.flatten(0, 1)).view(x.shape)
        time = int(twin.neuron.batch_first)
        inputs, neuron = normalized.transpose(0, time), twin.neuron
        expected = loop(neuron._step, inputs, neuron.params, neuron._initial_state()).spikes
        actual, expected = layer(x), expected.transpose(0, time)
        assert torch.equal(actual, expected)
        incoming = torch.rand_like(expected)
        found, wanted = (
            torch.autograd.grad(y, [t for t in (x, *m.parameters()) if t.requires_grad], incoming)
            for y, m in ((actual, layer), (expected, twin))
        )
        for got, right in zip((*found, *layer.buffers()), (*wanted, *twin.buffers()), strict=True):
            torch.testing.assert_close(got, right, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": None},
        {"momentum": 0.7, "eps": 0.1},
        {"affine": False},
        {"track_running_stats": False},
        {"affine": False, "track_running_stats": False},
    ],
    ids=str,
)
def test_options(backend, device, options):
    x = uniform(3, 4, 5, device=device, dtype=torch.float64)
    assert_like_the_two_in_turn(make(x, **options), x)


@settings(max_examples=8)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.randoms())
def test_any_order_of_axes_in_memory(device, sizes, rng):
    shape = (2, *sizes)
    order = rng.sample(range(len(shape)), len(shape))
    memory = uniform(*(shape[axis] for axis in order), device=device, dtype=torch.float64)
    x = memory.permute([order.index(axis) for axis in range(len(shape))])
    assert_like_the_two_in_turn(make(x), x, modes=[True])


@pytest.mark.parametrize("kind", ["expanded", "sliced", "odd offset", "no gradient", "frozen"])
def test_awkward_inputs(device, kind):
    x = uniform(3, 4, 5, 2, device=device, dtype=torch.float64)
    x = {
        "expanded": x[:1].expand(x.shape),
        "sliced": x[..., :1],
        "odd offset": x.view(-1)[1:61].view(3, 4, 5, 1),
        "no gradient": x.detach(),
    }.get(kind, x)
    layer = make(x)
    layer.norm.requires_grad_(kind != "frozen")
    assert_like_the_two_in_turn(layer, x)


def test_batch_first(device):
    x = uniform(4, 3, 5, device=device, dtype=torch.float64)
    assert_like_the_two_in_turn(make(x, snncore.PLIF(batch_first=True)), x)


@pytest.mark.parametrize("layout", ["channels first", "channels last"])
@pytest.mark.parametrize("steps", [3, 18])
def test_sums_folded_in_the_kernel(device, monkeypatch, layout, steps):
    monkeypatch.setattr(launch_spec, "_MIN_PERIOD", 20)
    x = laid_out(uniform(steps, 7, 3, 5, device=device, dtype=torch.float64), layout, 2)
    learned = {"v_threshold": (3, 1), "v_reset": (7, 3, 5)}
    params = {name: nn.Parameter(torch.rand(shape)) for name, shape in learned.items()}
    layer = make(x, snncore.PLIF(**params, backend="triton"))
    assert_like_the_two_in_turn(layer, x, modes=(True, False))


def test_stateful_calls_carry_their_gradient(device):
    x = uniform(6, 4, 5, device=device, dtype=torch.float64)
    layer = make(x, snncore.LIF(stateful=True))
    twin = copy.deepcopy(layer)
    fused = torch.cat([layer(part) for part in x.split(3)])
    apart = torch.cat([twin.neuron(twin.norm(p.flatten(0, 1)).view(p.shape)) for p in x.split(3)])
    assert torch.equal(fused, apart)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (fused, apart)))


@pytest.mark.parametrize("layout", ["channels first", "channels last"])
def test_keeps_only_its_input_and_the_layout(kernel_backend, device, layout):
    x = laid_out(uniform(3, 2, 8, 3, 4, device=device), layout, 2)
    spikes, saved = saved_by(lambda: make(x)(x))
    assert large(saved, 9) == [("float32", x.numel())]
    assert saved[0].data_ptr() == x.data_ptr()
    assert spikes.stride() == x.stride()


def test_half_precision_module(device):
    x = uniform(3, 8, 5, device=device, dtype=torch.bfloat16)
    layer = make(x, snncore.LIF(backend="triton"), momentum=1.0)
    layer(x).sum().backward()
    assert layer.norm.weight.grad.dtype == torch.bfloat16
    assert_close(layer.norm.running_var, x.detach().float().var((0, 1)).bfloat16())


def test_what_cannot_fuse_runs_in_turn(device):
    class Shifted(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) + 1

    x = uniform(3, 4, 5, device=device, dtype=torch.float64)
    for norm in (Shifted(5), nn.SyncBatchNorm(5)):
        assert_like_the_two_in_turn(snncore.NormNeuron(norm, snncore.LIF()).to(x), x)
    layer, seen = make(x), []
    layer.norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert torch.equal(layer(x), layer.neuron(seen[0].view(x.shape)))


def test_compiles_and_pickles(device):
    x = uniform(3, 4, 5, device=device, dtype=torch.float64)
    layer = make(x)
    expected = layer(x)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)
    assert b"snncore.nn" not in pickle.dumps(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (compiled, expected)))


def test_a_second_derivative_raises(device):
    x = uniform(3, 4, 5, device=device, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(make(x)(x).sum(), x, create_graph=True)
    with pytest.raises(snncore.SnnError, match="no second derivative"):
        gradient.square().sum().backward()


def test_bad_input_changes_nothing():
    layer = snncore.NormNeuron(nn.BatchNorm2d(3), snncore.LIF())
    for shape in ((2, 3, 4, 4), (2, 2, 4, 4, 3)):
        with pytest.raises(ValueError, match=r"\[T, batch, 3, H, W\] for this BatchNorm2d"):
            layer(torch.rand(shape))
    assert layer.norm.num_batches_tracked == 0
    layer.neuron.stateful = True
    layer.neuron(torch.rand(2, 5, 3, 4, 4))
    with pytest.raises(ValueError, match="carries a state of shape"):
        layer(torch.rand(2, 2, 3, 4, 4))
    assert layer.norm.num_batches_tracked == 0
    layer.neuron.reset()
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.rand(1, 1, 3, 1, 1))
    with pytest.raises(TypeError, match="norm must be a BatchNorm1d"):
        snncore.NormNeuron(nn.LayerNorm(3), snncore.LIF())
    with pytest.raises(TypeError, match=r"neuron must be a snncore\.Neuron"):
        snncore.NormNeuron(nn.BatchNorm1d(3), nn.ReLU())
