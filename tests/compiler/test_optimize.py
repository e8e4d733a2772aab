import copy
import gc
import logging
import pickle
import random
import warnings
import weakref

import models
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pairwise
import snncore
from compiled_models import logged, slow
from saved_tensors import large, saved_by
from snncore.ops import layouts, pooling

pytestmark = pytest.mark.usefixtures("narrow_stems")


class Net(nn.Module):
    """As researchers write it. `after` is what happens between BatchNorm and the read-out."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.lif, self.other, self.head = snncore.LIF(), snncore.IF(), nn.Conv2d(4, 2, 1)
        nn.init.uniform_(self.bn.weight, -3, 3)
        self.current = None

    def forward(self, x, after="plain"):
        T, B, _, H, W = x.shape
        self.current = self.conv(x.flatten(0, 1))
        y = self.bn(self.current).reshape(T, B, 4, H, W).contiguous()
        spikes = BRANCHES[after](self, y)
        self.current = None
        return self.head(spikes.flatten(0, 1).contiguous()).view(T, B, -1).mean(0)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def changed_in_place(net, y):
    y[0] += 1
    return net.lif(y)


def hooked(net, y):
    if y.requires_grad:
        y.register_hook(lambda gradient: 2 * gradient)
    return net.lif(y)


def with_data_halved(tensor):
    tensor.data.mul_(0.5)
    return tensor


def with_new_data(tensor):
    tensor.data = tensor.data * 2 - 1
    return tensor


def written_through_a_view(net, y):
    spikes = net.lif(y) * 2
    spikes.view(len(y), -1)[:, ::2] = 0
    return spikes


def pooled(y, *arguments):
    return functional.max_pool2d(y.flatten(0, 1), *arguments).unflatten(0, y.shape[:2])


BRANCHES = {
    "plain": lambda net, y: net.lif(y),
    "scan": lambda net, y: net.lif.scan(y, {"v": 0.3}, ["h"]).traces["h"],
    "pooled before": lambda net, y: net.lif(pooled(y, 3, 2, 1)),
    "pooled twice": lambda net, y: net.lif(pooled(pooled(y, 2, 1), 2)),
    "pooled after": lambda net, y: pooled(net.lif(y), 2),
    "pooled, and read": lambda net, y: net.lif(z := pooled(y, 2)) + z.tanh() + y.square().mean(),
    "transposed": lambda net, y: net.lif(y.transpose(2, 4).contiguous()).transpose(2, 4),
    "merged channels": lambda net, y: net.lif(y.flatten(2)).view(y.shape),
    "second reader before": lambda net, y: y.sin() + net.lif(y),
    "second reader after": lambda net, y: net.lif(y) + y.sin(),
    "two neurons": lambda net, y: net.lif(y) + net.other(y),
    "no neuron": lambda net, y: functional.relu(y, inplace=True),
    "changed in place": changed_in_place,
    "reshaped in place": lambda net, y: net.lif(y.transpose_(3, 4)),
    "detached": lambda net, y: net.lif(y.detach()) + y.mean(),
    "own function": lambda net, y: net.lif(Halved.apply(y)),
    "tensor hook": hooked,
    "numpy": lambda net, y: net.lif(y) * float(np.abs(y.detach().cpu().numpy()).mean()),
    "functional scan": lambda net, y: snncore.scan(net.lif._step, y, net.lif.params).spikes,
    "detached in place": lambda net, y: net.lif(y.transpose(3, 4).contiguous().detach_()),
    "data changed": lambda net, y: net.lif(with_data_halved(y)),
    "data replaced": lambda net, y: net.lif(with_new_data(y)),
    "spikes' data changed": lambda net, y: with_data_halved(net.lif(y)),
    "spikes' data replaced": lambda net, y: with_new_data(net.lif(y)).transpose(3, 4),
    "written through a view": written_through_a_view,
    "formatted": lambda net, y: net.lif(y) * float(f"{y[0, 0, 0, 0, 0]:.1f}"),
    "checkpointed": lambda net, y: checkpoint(net.lif, y, use_reentrant=False),
    "reentrant": lambda net, y: checkpoint(net.lif, y, use_reentrant=True),
}


def images(device, batch=3, side=6):
    return torch.randn(3, batch, 2, side, side, device=device, dtype=torch.float64)


def pair(device, *example, model=None):
    plain = (model or Net()).to(device, torch.float64)
    return snncore.optimize(copy.deepcopy(plain), *(example or [images(device)])), plain


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def assert_same_step(optimized, plain, *inputs):
    results = []
    for model in (optimized, plain):
        model.zero_grad()
        outputs = model(*inputs)
        outputs.square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        results.append((outputs, gradients, model.state_dict()))
    assert type(results[0][0]) is torch.Tensor
    assert_equal(*results)


def is_fused(model, x):
    _, saved = saved_by(lambda: model(x))
    return large(saved, 2 * x.numel()) == [("float64", 2 * x.numel())]


@pytest.fixture(params=["as given", "channels last"])
def layout(request, monkeypatch):
    if request.param == "channels last":
        monkeypatch.setattr(layouts, "channels_last_pays", lambda x: True)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "snncore")
    return caplog


@slow
@pytest.mark.parametrize(
    "make", [lambda: models.sew_resnet18(10), lambda: models.Spikformer(16, 2, 2, 10)]
)
def test_benchmark_models_train_as_the_plain_ones(device, layout, log, make):
    x = torch.randn(2, 3, 3, 32, 32, device=device, dtype=torch.float64)
    optimized, plain = pair(device, x, model=make())
    assert log.text.count("is fused") == sum(
        "BatchNorm" in type(m).__name__ for m in plain.modules()
    )
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for _ in range(3):
            assert_same_step(optimized, plain, torch.randn_like(x))
    assert ("convolutions channels-last" in log.text) == layouts.channels_last_pays(x)


def test_benchmark_models_have_spikingjellys_sizes():
    with torch.device("meta"):
        networks = (models.sew_resnet18(), models.Spikformer())
    assert [sum(p.numel() for p in m.parameters()) for m in networks] == [11_689_512, 13_244_824]


def test_other_batches_and_modes(backend, device):
    optimized, plain = pair(device)
    for batch, is_training in ((3, True), (1, True), (2, False), (3, True)):
        optimized.train(is_training), plain.train(is_training)
        assert_same_step(optimized, plain, images(device, batch, side=4))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("layout", "branch"),
    [
        pytest.param(layout, branch, marks=pairwise.marks(layout != "as given" and place % 7 == 2))
        for layout in ("as given", "channels last")
        for place, branch in enumerate(BRANCHES)
    ],
    indirect=["layout"],
)
@pytest.mark.thinned
def test_a_branch_that_the_example_did_not_take(device, layout, branch):
    optimized, plain = pair(device)
    for is_training in (True, False):
        optimized.train(is_training), plain.train(is_training)
        assert_same_step(optimized, plain, images(device), branch)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            x = images(device)
            assert_equal(optimized(x, branch), plain(x, branch))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_batch_norms_input_changes_before_the_neuron(device, monkeypatch, mode):
    monkeypatch.setitem(BRANCHES, "late", lambda net, y: net.current.zero_().sum() + net.lif(y))
    (optimized, plain), x = pair(device), images(device)
    with mode():
        assert_equal(optimized(x, "late"), plain(x, "late"))


@pytest.mark.parametrize(
    ("branch", "verdict"),
    [
        ("plain", "is fused with the neuron 'lif'"),
        ("transposed", "is fused with the neuron 'lif'"),
        ("pooled before", "is fused with the neuron 'lif'"),
        ("second reader after", "is fused with the neuron 'lif'"),
        ("two neurons", "is fused with the neuron 'lif'"),
        ("no neuron", "is not fused: no neuron takes its output"),
        ("merged channels", "is not fused: the neuron does not get its channels as one axis"),
    ],
)
@pytest.mark.thinned
def test_the_log_says_what_is_fused(device, log, branch, verdict):
    optimized, _ = pair(device, images(device), branch)
    assert f"BatchNorm 'bn' {verdict}" in log.text
    assert is_fused(optimized, images(device))  # The plain branch is captured for itself.


class Audio(nn.Module):
    """Its BatchNorm gets a transposed input, and its dropout follows the layout of the output."""

    def __init__(self):
        super().__init__()
        self.linear, self.bn, self.lif = nn.Linear(6, 5), nn.BatchNorm1d(5), snncore.IF()

    def forward(self, x, is_frozen=False):
        torch.manual_seed(1)
        with torch.set_grad_enabled(not is_frozen):
            y = self.bn(self.linear(x[..., 0, 0, :]).permute(1, 2, 0)).permute(2, 0, 1)
        return functional.dropout(self.lif(y)) * self.linear.bias


@pytest.mark.parametrize("is_frozen", [False, True])
def test_transposed_and_frozen_batch_norm(device, log, is_frozen):
    assert_same_step(*pair(device, model=Audio()), images(device), is_frozen)
    assert "'bn' is fused" in log.text


def test_spikes_after_a_transposed_batch_norm_have_the_plain_strides(device):
    class Viewing(Audio):
        def forward(self, x):
            return self.lif(self.bn(self.linear(x[..., 0, 0, :]).transpose(1, 2)))

    (optimized, plain), x = pair(device, model=Viewing()), images(device)
    assert optimized(x).stride() == plain(x).stride()


@pytest.mark.parametrize("is_read", [False, True])
def test_a_gradient_hook_after_the_neuron(device, monkeypatch, is_read):
    def late(net, y):
        spikes = net.lif(y)
        y.register_hook(lambda gradient: 2 * gradient)
        return spikes + y.sin() if is_read else spikes

    monkeypatch.setitem(BRANCHES, "late", late)
    (optimized, plain), x = pair(device), images(device)
    assert_same_step(optimized, plain, x, "late")


@pytest.mark.parametrize("choice", [None, True, False])
def test_channels_last_is_obeyed(device, monkeypatch, choice):
    monkeypatch.setattr(layouts, "channels_last_pays", lambda x: True)
    model, x = Net().to(device, torch.float64), images(device)
    with logged() as log:
        snncore.optimize(model, x, channels_last=choice)
        pickle.loads(pickle.dumps(model))(x)
        snncore.compile(nn.Sequential(model))(x)
    assert (log.graphs, log.fused) == (3, ["bn", "bn", "0.bn"])
    changed = log.figure("channels-last"), log.figure("patches")
    assert changed == ((0, 0) if choice is False else (3, 3))


def test_the_example_is_captured_ahead_of_time_for_both_ways_to_call(device):
    (optimized, plain), x = pair(device), images(device)
    with logged() as log:
        assert_equal(optimized(x), plain(x))
        assert is_fused(optimized.forward, x)
    assert not log.graphs


def test_a_model_that_is_dropped_is_freed(device):
    optimized, _ = pair(device)
    optimized(images(device))
    alive = weakref.ref(optimized.conv.weight)
    del optimized
    gc.collect()
    assert alive() is None


def test_compiled_code_inside_the_model(device, log, monkeypatch):
    def with_a_break(a, b):
        for _ in range(2):
            if a.sum() > 1e9:
                break
            a = (a + b) * b
        return a

    torch.compiler.reset()
    broken = torch.compile(with_a_break, backend="eager")
    whole = torch.compile(lambda y: y.sin(), backend="eager", fullgraph=True)
    monkeypatch.setitem(BRANCHES, "broken", lambda net, y: broken(net.lif(y), y))
    monkeypatch.setitem(BRANCHES, "whole", lambda net, y: whole(y))
    assert_same_step(*pair(device), images(device), "broken")
    assert_same_step(*pair(device, images(device), "whole"), images(device), "whole")


def test_sync_batch_norm_in_one_process(device, log):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(Net())
    assert_same_step(*pair(device, model=model), images(device))
    assert "'bn' is fused" in log.text


@pytest.mark.parametrize("name", ["bn", "lif"])
@pytest.mark.parametrize("is_later", [False, True])
def test_a_hook_sees_the_real_tensor(device, log, name, is_later):
    model, x, seen = Net().to(device, torch.float64), images(device), []
    if is_later:
        snncore.optimize(model, x)
    handle = model.get_submodule(name).register_forward_hook(
        lambda module, inputs, output: seen.extend(map(type, (*inputs, output)))
    )
    if not is_later:
        snncore.optimize(model, x)
    seen.clear()
    model(x)
    assert seen == [torch.Tensor] * 2
    handle.remove()
    assert is_fused(model, x)


@pytest.mark.parametrize("branch", ["pooled before", "pooled after"])
def test_pooling_keeps_no_indices_and_no_float_spikes(kernel_backend, device, branch):
    x = images(device, side=8)
    optimized, _ = pair(device, x, branch)
    _, saved = saved_by(lambda: optimized(x, branch))
    count = 2 * x.numel()
    floats = [x.numel(), count, *[count // 4] * (branch == "pooled before")]
    assert large(saved, 73) == sorted([*(("float64", n) for n in floats), ("uint8", count // 4)])


@settings(max_examples=12)
@given(data=st.data())
@pytest.mark.parametrize("name", ["reference", "triton"])
def test_any_window_routes_as_torch_does(device, name, data):
    def draw(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * 2))

    kernel, ceil_mode = draw(1, 3), data.draw(st.booleans())
    padding = tuple(min(p, k // 2) for p, k in zip(draw(0, 1), kernel, strict=True))
    pool = nn.MaxPool2d(kernel, draw(1, 3), padding, draw(1, 2), ceil_mode=ceil_mode)
    values = torch.tensor([0, 1, -0.0, -np.inf, np.nan], device=device)
    x = values[torch.randint(5, (2, 3, *draw(5, 8)))].requires_grad_()
    window = pooling.Window(kernel, pool.stride, padding, pool.dilation, ceil_mode)
    with snncore.use_backend(name):
        found, expected = pooling.max_pool(pooling.find_pool(x, window), x), pool(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    incoming = torch.randint(1, 99, found.shape).to(found)
    assert torch.equal(*(torch.autograd.grad(y, x, incoming)[0] for y in (found, expected)))


def test_the_example_run_leaves_no_trace(device):
    class Restless(Net):
        def forward(self, x):
            self.calls += 1
            self.conv.weight.data.mul_(torch.rand((), generator=self.generator))
            self.history[0].append(random.random() + np.random.rand())
            return super().forward(functional.dropout(x.mul_(2)))

    def snapshot():
        generators = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2])
        own = model.generator.get_state().tolist(), model.training
        on_gpu = torch.cuda.get_rng_state().tolist() if x.is_cuda else None
        tensors = model.state_dict(keep_vars=True) | {"x": x}
        described = {k: (id(t), t._version, t.stride(), t.tolist()) for k, t in tensors.items()}
        return generators, on_gpu, described, model.calls, list(model.history[0]), own

    model, x = Restless().to(device, torch.float64), images(device)
    model.calls, model.history, model.lif.stateful = 0, [[]], True
    model.generator = torch.Generator()
    before = snapshot()
    assert snncore.optimize(model, x) is model
    assert snapshot() == before
    assert isinstance(model, Restless)
    assert all(parameter.grad is None for parameter in model.parameters())
    model(images(device, batch=1))  # A state carried from the example would not fit.


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copies_are_optimized_too(device, duplicate):
    optimized, plain = pair(device)
    assert b"snncore.compiler" not in pickle.dumps(optimized)
    twin = duplicate(optimized)
    assert_same_step(twin, plain, images(device))
    assert is_fused(twin, images(device))


@pytest.mark.parametrize("part", ["", "lif", "head"])
def test_torch_compile(device, part):
    torch.compiler.reset()
    optimized, plain = pair(device)
    optimized.get_submodule(part).compile(backend="aot_eager", fullgraph=not part)
    for _ in range(2):
        assert_same_step(optimized, plain, images(device))


def test_layers_replaced_afterwards(device):
    optimized, plain = pair(device)
    for name, layer in (("lif", snncore.IF()), ("lif", nn.Tanh()), ("bn", nn.Identity())):
        for model in (optimized, plain):
            model.set_submodule(name, layer)
        assert_same_step(optimized, plain, images(device))


def test_export(device):
    (optimized, plain), x = pair(device), images(device)
    exported = torch.export.export(optimized.eval(), (x,))
    assert_equal(exported.module()(x), plain.eval()(x))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_blocks(device, layout, use_reentrant):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x):
            return checkpoint(self.net, x.detach().requires_grad_(), use_reentrant=use_reentrant)

    assert_same_step(*pair(device, model=Outer()), images(device))


def test_returned_and_kept_tensors_are_ordinary(device, layout, monkeypatch):
    class Leaky(Net):
        def forward(self, x, leaks=False):
            y = self.bn(self.conv(x.flatten(0, 1)))
            self.kept = y if leaks else None
            return {"spikes": self.lif(y.unflatten(0, x.shape[:2])), "y": [self.kept]}

    (optimized, plain), x = pair(device, model=Leaky()), images(device)
    found, expected = optimized(x, True), plain(x, True)
    assert type(found["y"][0]) is torch.Tensor
    assert found["spikes"].is_contiguous()
    assert_equal((found, optimized.kept.tolist()), (expected, plain.kept.tolist()))


def test_an_interrupt_frees_the_calls_tensors(device, monkeypatch):
    def interrupt(net, y):
        held.append(weakref.ref(vars(net).pop("current").untyped_storage()))
        raise KeyboardInterrupt

    monkeypatch.setitem(BRANCHES, "interrupted", interrupt)
    (optimized, _), held = pair(device), []
    try:
        optimized(images(device), "interrupted")
    except KeyboardInterrupt:
        assert not torch.overrides._get_current_function_mode_stack()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert held[0]() is None


def test_bad_input():
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        snncore.optimize(torch.relu, torch.ones(1))
    with pytest.raises(TypeError, match="needs the inputs of one call"):
        snncore.optimize(Net())
    with pytest.raises(TypeError, match="optimize on the model itself"):
        snncore.optimize(torch.compile(Net()), torch.ones(1))
    with pytest.raises(ValueError, match="Call it once first"):
        snncore.optimize(nn.LazyLinear(2), torch.ones(1))
    model = Net()
    with pytest.raises(RuntimeError, match="channels"):
        snncore.optimize(model, torch.ones(1, 1, 3, 4, 4))
    assert type(model) is Net
    assert not model.bn._forward_hooks
