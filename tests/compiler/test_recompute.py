"""`compile(recompute=True)` against `compile` alone, bit for bit, and against the plain model."""

import copy
from unittest.mock import Mock, patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import snncore
from compiled_models import (
    Net,
    assert_equal,
    assert_trains_as_plain,
    conv,
    each,
    images,
    lif,
    logged,
    loss_of,
    norm,
    slow,
    step,
)
from saved_tensors import large, saved_by
from snncore.memory import recipes
from snncore.ops import patches, pooling, repeatable

pytestmark = pytest.mark.usefixtures("deterministic")


def unit(net, name, x):
    return getattr(net, f"{name}_lif")(each(getattr(net, name), x))


def residual(net, x):
    spikes = unit(net, "stem", x)
    for name in "ab":
        spikes = unit(net, name, spikes) + spikes
    return net.head(net.dropout(unit(net, "c", spikes)).flatten(2))


def residual_net():
    layers = {name: nn.Sequential(conv(8, 8), norm(channels=8)) for name in "abc"}
    layers["stem"] = nn.Sequential(conv(4, 8), norm(channels=8), nn.MaxPool2d(3, 2, 1))
    neurons = {f"{name}_lif": lif() for name in layers}
    return Net(residual, **layers, **neurons, dropout=nn.Dropout(0.2), head=nn.Linear(128, 3))


def attention(net, x):
    tokens = net.first(x.flatten(3).mT)
    q, k, v = net.second(net.qkv(tokens)).unflatten(3, (6, 4)).transpose(2, 3).chunk(3, 2)
    mixed = net.third(q @ k.mT @ v * 0.125).transpose(2, 3).flatten(3)
    return net.last(
        net.norm(net.out(mixed)) + torch.einsum("tbnc,cd->tbnd", tokens, net.extra.weight)
    )


def attention_net():
    neurons = {name: lif() for name in ("first", "second", "third", "last")}
    layers = {"qkv": nn.Linear(4, 24), "out": nn.Linear(8, 8), "extra": nn.Linear(8, 4, False)}
    return Net(attention, **neurons, **layers, norm=nn.LayerNorm(8))


def chain(net, x):
    """Products in a row, a transposed and a frozen one, and a result with two readers."""
    y = each(net.convs, net.first(x))
    return net.second(each(net.pooled, y)), net.third(each(net.other, y))


def chain_net():
    depthwise = nn.Conv2d(4, 4, 3, padding="same", groups=4)
    convs = nn.Sequential(depthwise, nn.ConvTranspose2d(4, 4, 2))
    pooled, other = nn.Sequential(norm(), nn.MaxPool2d(2)), conv().requires_grad_(False)
    neurons = {"first": lif(), "second": lif(), "third": snncore.PLIF(v_threshold=0.1)}
    return Net(chain, convs=convs, pooled=pooled, other=other, **neurons)


MODELS = {"residual": residual_net, "attention": attention_net, "chain": chain_net}


def both(model, device, dtype=torch.float32, **options):
    model.to(device, dtype)
    return [snncore.compile(copy.deepcopy(model), recompute=on, **options) for on in (True, False)]


def batch(device):
    return images(4, 8).to(device, torch.float32)


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_the_plain_model(name, device, channels_last, small_slices):
    log = assert_trains_as_plain(MODELS[name](), device, images(4, 8), recompute=True)
    assert log.figure("run again") >= 3


@pytest.mark.parametrize(
    ("name", "is_narrow"), [("residual", False), ("residual", True), ("attention", True)]
)
@pytest.mark.thinned
def test_it_changes_no_bit(name, is_narrow, device, channels_last, regions, replays):
    replays.models[:] = models = both(MODELS[name](), device)
    x = batch(device)
    for seed in range(4):
        with torch.autocast(device.type, torch.bfloat16, is_narrow):
            found, expected = (step(model, x.roll(seed), seed) for model in models)
        assert expected[0][0].std() > 0
        assert_equal(found, expected, 0)
    assert replays.count


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(patches, "SLICE_BYTES", 20_000)
    monkeypatch.setattr(pooling, "SLICE_BYTES", 10_000)
    monkeypatch.setattr(pooling, "LARGE_BYTES", 1)


def test_a_first_layer_in_slices_changes_no_bit(device, channels_last, small_slices, monkeypatch):
    monkeypatch.setattr(
        pooling, "_unpool_over_input", spy := Mock(wraps=pooling._unpool_over_input)
    )
    results, x = [], batch(device)
    for model in both(residual_net(), device):
        torch.manual_seed(0)
        with logged() as log, torch.autocast(device.type, torch.bfloat16):
            results.append(torch.autograd.grad(loss_of(model(x)), [*model.parameters()]))
        assert log.figure("on patches") == 1
    assert_equal(*results, 0)
    assert spy.call_count == 1


def test_no_product_is_kept(device, channels_last, regions):
    x = batch(device)
    kept = [saved_by(lambda m=m: m(x))[1] for m in both(residual_net(), device, stateless=True)]
    floats = [[each for each in large(saved, 1536) if each[0] == "float32"] for saved in kept]
    assert len(floats[0]) <= 4  # The image, the pool's output, and dropout's output and mask.
    assert len(floats[1]) == len(floats[0]) + 4


def test_explain_gives_the_bytes_that_each_block_keeps(device):
    def body(net, x):
        return net.last(each(net.second, net.middle(each(net.first, x))))

    plain = Net(body, first=conv(), middle=lif(), second=conv(), last=lif())
    x = batch(device)
    less, usual = (snncore.explain(model, x) for model in both(plain, device, stateless=True))
    bits, weights = x.numel() // 8, sum(each.nbytes for each in plain.first.parameters())
    if device.type == "cpu":  # A GPU also keeps copies in another layout.
        assert usual.kept == {"middle": x.nbytes, "last": x.nbytes + bits}
        assert less.kept["middle"] == x.nbytes
        assert bits + weights <= less.kept["last"] < bits + weights + 4096
    assert less.kept["last"] < usual.kept["last"] / 2
    assert "KiB  one kernel" in repr(usual)
    assert "in all" in repr(usual)


def test_each_product_runs_once_more_in_each_backward_pass(device, monkeypatch, regions):
    calls, run = [], repeatable.convolution
    monkeypatch.setattr(repeatable, "convolution", lambda *given: calls.append(1) or run(*given))
    model, _ = both(chain_net(), device)
    loss = loss_of(model(batch(device)))
    assert len(calls) == 3
    first, second = (
        torch.autograd.grad(loss, [*model.convs.parameters()], retain_graph=True) for _ in range(2)
    )
    assert len(calls) == 9
    assert_equal(first, second, 0)


def two_layers(device):
    model = nn.Sequential(lif(), nn.Linear(4, 16), lif()).to(device)
    x = torch.randn(3, 20, 4, device=device, requires_grad=True)
    return snncore.compile(copy.deepcopy(model), recompute=True), model, x


def test_a_weight_that_changes_in_place_raises(device):
    *models, x = two_layers(device)
    for model in models:
        loss = loss_of(model(x))
        with torch.no_grad():
            model[1].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_backward_sees_forwards_spikes_after_changes_that_torch_allows(device):
    def gradients(model):
        loss = loss_of(model(x))
        model[1].weight.data.mul_(2)
        with torch.no_grad():
            model[1].bias.add_(1)
        return torch.autograd.grad(loss, [x, *model.parameters()])

    *models, x = two_layers(device)
    assert_equal(*map(gradients, models), 1e-6)


def test_other_settings_in_backward_raise(device):
    model, _, x = two_layers(device)
    loss = loss_of(model(x))
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(snncore.SnnError, match="Run both passes under the same settings"):
            loss.backward()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_another_algorithm_in_backward_raises(device, monkeypatch):
    model, _, x = two_layers(device)
    loss = loss_of(model(x))
    monkeypatch.setattr(repeatable.convolver, "replaced", repeatable.convolver.replaced + 1)
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        loss.backward()


@pytest.mark.gpu
def test_a_search_for_algorithms_gives_backward_forwards_bits(device, monkeypatch):
    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    results, run = [], repeatable.convolution
    monkeypatch.setattr(
        repeatable, "convolution", lambda *given: results.append(run(*given)) or results[-1]
    )
    layers = {"a": conv(64, 256), "b": conv(256, 512), "c": nn.ConvTranspose2d(512, 64, 3)}

    def body(net, x):
        return unit(net, "c", unit(net, "b", unit(net, "a", net.first(x))))

    model = Net(body, **layers, **{f"{name}_lif": lif() for name in layers}, first=lif()).to(device)
    with torch.autocast("cuda", torch.bfloat16):
        spikes = snncore.compile(model, recompute=True)(torch.randn(4, 16, 64, 14, 14).to(device))
    loss_of(spikes).backward()
    assert len(results) == 6
    assert all(map(torch.equal, results[:3], results[:2:-1]))


@slow
def test_under_a_checkpoint_and_a_monitor(device):
    def gradients(model):
        torch.manual_seed(0)
        with snncore.monitor(model) as monitor:
            loss = loss_of(model(x)) + sum(monitor.rates.values())
        loss = loss + loss_of(checkpoint(model, x, use_reentrant=False))
        return torch.autograd.grad(loss, [*model.parameters()])

    x = batch(device)
    assert_equal(*map(gradients, both(residual_net(), device)), 0)


def test_a_second_derivative(device):
    def body(net, x):
        return functional.gelu(net.second(torch.tanh(net.first(net.lif(x)))))

    def gradients(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), model.first.bias, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*model.parameters()])

    plain = Net(body, lif=lif(), first=nn.Linear(4, 8), second=nn.Linear(8, 8)).to(device).double()
    x = images(4).to(device)
    assert_equal(gradients(both(plain, device, torch.float64)[0]), gradients(plain))


def test_complex_numbers_and_a_long_chain_of_products(device):
    def body(net, x):
        spikes = net.lif(x)
        z = spikes.to(torch.complex128) @ torch.complex(net.chain[0].weight, net.chain[1].weight)
        return (z * z.conj()).real + net.chain(spikes).tanh()

    chain = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    with patch.object(recipes, "attach", wraps=recipes.attach) as attach:
        assert_trains_as_plain(Net(body, lif=lif(), chain=chain), device, steps=1, recompute=True)
    assert max(call.args[2] for call in attach.call_args_list) == 8


def test_running_out_of_memory_suggests_it(device):
    @torch.compiler.disable
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    plain = nn.Sequential(lif(), nn.Linear(4, 4))
    plain[1].register_forward_hook(fail)
    for model, is_suggested in zip(both(plain, device), (False, True), strict=True):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory") as caught:
            model(torch.randn(3, 2, 4, device=device))
        assert ("recompute=True" in str(caught.value)) == is_suggested


def test_it_must_be_a_flag():
    with pytest.raises(TypeError, match="recompute"):
        snncore.compile(lif(), recompute="yes")
