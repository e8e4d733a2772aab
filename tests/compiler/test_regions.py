"""Elementwise work joins a neuron, norms fuse with it, and Inductor compiles the rest."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import snncore
from compiled_models import (
    CHANNELS,
    Net,
    T,
    assert_equal,
    assert_trains_as_plain,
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
from snncore import _torch
from snncore.backends import failures
from snncore.compiler.passes.regions import inductor
from snncore.ops import norm_statistics

pytestmark = pytest.mark.usefixtures("regions", "channels_last")


def affine(layer):
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -1, 2)
    return layer


def block(body, **layers):
    """`body` lies between two convolutions."""

    def forward(net, x):
        return each(net.last, body(net, each(net.first, x)))

    return Net(forward, first=conv(), last=conv(), lif=lif(), other=lif(), **layers)


def weights(*shape):
    return nn.ParameterList([torch.rand(shape) + 0.5])


def by_hand(net, x):
    mean, variance = x.mean((2, 3, 4), keepdim=True), x.var((2, 3, 4), keepdim=True)
    return net.lif((x - mean) / (variance + 1e-5).sqrt() * net.w[0])


def gated(net, x):
    gate = net.gate(x.mean((3, 4))).sigmoid()
    return net.lif(x * gate[..., None, None])


def tokens(net, x):
    y = x.flatten(3).mT
    y = y + net.down(net.drop(net.other(net.inner(net.up(net.lif(net.outer(y)))))))
    return y.mT.reshape(x.shape)


def transformer():
    return block(
        tokens,
        outer=affine(nn.LayerNorm(CHANNELS)),
        inner=affine(nn.LayerNorm(8)),
        up=nn.Linear(CHANNELS, 8),
        down=nn.Linear(8, CHANNELS),
        drop=nn.Dropout(0.25),
    )


def normalized(layer):
    return block(lambda net, x: net.lif(each(net.norm, x)), norm=layer)


def skip(net, x):
    spikes = net.lif(x)
    small = net.other(each(net.conv, each(nn.AvgPool2d(3, 2, 1), spikes)))
    return each(net.join, torch.cat([each(nn.Upsample(scale_factor=2), small), spikes], 2))


def pooled(net, x):
    y = each(nn.AvgPool2d((2, 1)), each(net.bn, x))
    y = torch.cat([y, each(nn.AvgPool2d(2), x).repeat(1, 1, 1, 1, 2)], dim=-2)
    return net.lif(each(nn.Upsample(size=(8, 4)), y) + each(nn.Upsample(scale_factor=(2, 1)), x))


JOINED, REGIONS = "operations joined", "regions compiled"
# Each has the operations that join a neuron, and the regions. The first layer's bias is among them.
MODELS = {
    "a bias": (lambda: block(lambda net, x: net.lif(x)), 1, 0),
    "numbers": (lambda: block(lambda net, x: 0.5 - net.lif(2 * x / 1.5 - 0.1) * 3), 6, 0),
    "a scale after BatchNorm": (
        lambda: block(
            lambda net, x: net.lif(each(net.bn, x) * net.w[0]) / net.w[0],
            bn=norm(),
            w=weights(CHANNELS, 1, 1),
        ),
        2,
        0,
    ),
    "a scale for each step": (
        lambda: block(
            lambda net, x: net.lif(each(net.bn, x) * net.w[0]), bn=norm(), w=weights(T, 1, 1, 1, 1)
        ),
        4,
        1,
    ),
    "a gate": (lambda: block(gated, gate=nn.Linear(CHANNELS, CHANNELS)), 2, 2),
    "spikes times spikes": (lambda: block(lambda net, x: net.lif(x) * net.other(x.sin())), 1, 1),
    "GroupNorm": (lambda: normalized(affine(nn.GroupNorm(2, CHANNELS))), 4, 1),
    "InstanceNorm": (lambda: normalized(nn.InstanceNorm2d(CHANNELS)), 4, 1),
    "RMSNorm": (
        lambda: block(
            lambda net, x: net.lif(net.norm(x.movedim(2, -1)).movedim(-1, 2)),
            norm=affine(nn.RMSNorm(CHANNELS)),
        ),
        3,
        1,
    ),
    "a norm by hand": (lambda: block(by_hand, w=weights(CHANNELS, 1, 1)), 4, 1),
    "LayerNorm and dropout": (transformer, 11, 4),
    "BatchNorm ahead of a convolution": (
        lambda: block(lambda net, x: functional.gelu(each(net.bn, net.lif(x))), bn=norm()),
        1,
        1,
    ),
    "a skip": (lambda: block(skip, conv=conv(), join=conv(2 * CHANNELS)), 2, 2),
    "a pool after GroupNorm": (
        lambda: normalized(nn.Sequential(affine(nn.GroupNorm(2, CHANNELS)), nn.AvgPool2d(2))),
        3,
        1,
    ),
    "pools and upsampling": (lambda: block(pooled, bn=norm()), 0, 1),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.thinned
def test_each_equals_the_plain_model(device, name):
    torch.manual_seed(0)
    make, *counts = MODELS[name]
    log = assert_trains_as_plain(make(), device)
    assert [log.figure(JOINED), log.figure(REGIONS)] == counts


@slow
@pytest.mark.parametrize("name", ["LayerNorm and dropout", "GroupNorm", "a skip"])
def test_on_inductor(device, real_inductor, name):
    assert assert_trains_as_plain(MODELS[name][0](), device).figure(REGIONS)


def test_inference_and_many_sizes(device):
    """The later sizes share kernels that take any size."""
    compiled, plain = pair(normalized(affine(nn.GroupNorm(2, CHANNELS))), device)
    with logged() as log:
        for batch, side in [(2, 4), (3, 5), (4, 6), (5, 3), (6, 7), (7, 2), (5, 8)]:
            x = images(batch, side)
            assert_equal(step(compiled, x), step(plain, x))
        with torch.inference_mode():
            assert_equal(compiled(x.to(device)), plain(x.to(device)))
    assert log.figure(REGIONS) == log.graphs == 3


def head(net, x):
    y = net.norm(each(net.conv, x)) * net.w[0]
    total = y.tanh() + x
    return (total * total.mean(1, keepdim=True)).sin()


def test_later_derivatives_and_batched_gradients(device):
    def derivatives(model, x):
        y, wanted = model(x), [x, *model.parameters()]
        many = torch.stack([y.detach(), y.detach().cos()])
        batched = torch.autograd.grad(y, x, many, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(loss_of(y), wanted, retain_graph=True)
        (dx,) = torch.autograd.grad(loss_of(y), x, create_graph=True)
        return batched, first, torch.autograd.grad(dx.square().sum(), wanted)

    model = Net(head, conv=conv(), norm=affine(nn.LayerNorm((4, 4))), w=weights(4))
    x = images().to(device).requires_grad_()
    with logged() as log, pytest.warns(RuntimeWarning, match="no neuron"):
        assert_equal(*(derivatives(each, x) for each in pair(model, device)))
    assert log.figure(REGIONS)


def test_an_output_that_the_loss_leaves_out_gives_no_gradient(device):
    def body(net, x):
        shared = each(net.conv, net.lif(x)).sin() * 2
        return shared.cos(), shared * each(net.side, x).sigmoid()

    def gradients(model):
        loss_of(model(images().fill_(1).to(device))[0]).backward()
        return [parameter.grad for parameter in model.parameters()]

    found, expected = map(gradients, pair(Net(body, lif=lif(), conv=conv(), side=conv()), device))
    assert [each is None for each in found] == [False, False, True, True]
    assert_equal(found, expected)


def test_each_output_has_its_own_backward_pass(device):
    def gradients(model):
        x = images().fill_(0.5).to(device).requires_grad_()
        return [torch.autograd.grad(loss_of(y), x) for y in model(x)]

    model = Net(lambda net, x: ((y := x + x).tanh(), y.sigmoid(), net.lif(x)), lif=lif())
    assert_equal(*map(gradients, pair(model, device)))


def test_a_buffer_that_is_added_to_is_replayed(replays):
    def body(net, x):
        with torch.no_grad():
            net.bn.running_mean += 0.1 * x.mean((0, 1, 3, 4))
        return net.lif(x - net.bn.running_mean[:, None, None])

    compiled, plain = replays.pair(block(body, bn=norm()))
    buffer = compiled.bn.running_mean
    for seed in range(4):
        x = images()
        assert_equal(step(compiled, x, seed), step(plain, x, seed))
    assert replays.count
    assert compiled.bn.running_mean is buffer


def test_what_backward_reads_may_change_after_forward(device):
    """The plain sum keeps neither term, and a region computes it again from them."""

    def gradient(model):
        x = images().fill_(0.5).to(device).requires_grad_()
        y = model(given := x.clone())
        given.data.zero_(), model.w[0].data.zero_()
        return torch.autograd.grad(loss_of(y), x)

    model = Net(
        lambda net, x: net.lif((x + net.w[0]).tanh() * x.sum().detach()), lif=lif(), w=weights(4)
    )
    assert_equal(*map(gradient, pair(model, device)))


def test_a_region_is_shared_only_while_its_numbers_and_settings_hold(device, monkeypatch):
    def model(scale):
        return Net(
            lambda net, x: net.lif((x * scale).sin() * net.w[0].cos()), lif=lif(), w=weights(4)
        )

    built, build = [], _torch.compile_with_inductor
    monkeypatch.setattr(_torch, "compile_with_inductor", lambda *a: built.append(1) or build(*a))
    counts = []
    for scale, is_deterministic in [(2, False), (2, False), (3, False), (3, True)]:
        torch.compiler.reset()
        torch.use_deterministic_algorithms(is_deterministic)
        try:
            assert_trains_as_plain(model(scale), device)
        finally:
            torch.use_deterministic_algorithms(False)
        counts.append(len(built))
    assert counts == [2, 2, 4, 6]


def test_statistics_far_from_zero():
    x = torch.randn(4, 8, 16, 16) + 1000
    _, invstd = norm_statistics.measure(x, (2, 3), 2, 0.0, True)
    exact = x.double().view(4, 2, -1).var(2, correction=0).rsqrt().repeat_interleave(4, 1)
    torch.testing.assert_close(invstd.flatten(1), exact.float())


def test_a_region_that_fails_to_compile_runs_on_torch(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(_torch, "compile_with_inductor", fail)
    monkeypatch.setattr(inductor, "warn_of_fallback", failures.warn_of_fallback)
    with pytest.warns(RuntimeWarning, match="Inductor: it failed to compile.*no C compiler"):
        assert_trains_as_plain(transformer(), device)


def test_without_triton(device, monkeypatch):
    monkeypatch.setattr(inductor, "is_available", lambda device: False)
    assert assert_trains_as_plain(transformer(), device).figure(REGIONS) == 0


def test_explain_has_each_norm(device):
    rows = str(snncore.explain(transformer().to(device), images().float().to(device)))
    assert "fused with the neuron 'lif'" in rows
    assert "fused with the neuron 'other'" in rows


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_autocast_is_as_accurate_as_plain(device, name, dtype):
    """Its neurons never fire, so that no last bit can flip a spike."""
    torch.manual_seed(0)
    model, x = MODELS[name][0](), images(8)
    model.lif, model.other = snncore.LeakyIntegrator(), snncore.LeakyIntegrator()
    model.drop = nn.Identity()
    truth = step(copy.deepcopy(model).to(device, torch.float64), x)

    def error(model):
        with torch.autocast("cuda", dtype):
            outputs, _, gradients, _ = step(model, x)
        pairs = zip((*outputs, *gradients), (*truth[0], *truth[2]), strict=True)
        return sum(
            float((a - b).norm() / b.norm().clamp(min=1e-2)) for a, b in pairs if b is not None
        )

    found, plain = map(error, pair(model, device, torch.float32))
    assert found < 2 * plain


@pytest.mark.gpu
def test_upsampling_has_the_dtype_that_autocast_gives_it(device):
    def body(net, x):
        wide = each(nn.Upsample(scale_factor=2), each(net.conv, x)) * 2
        return net.lif(wide), wide.bfloat16()

    models = pair(Net(body, conv=conv(), lif=lif()), device, torch.float32)
    for side in range(2, 8):  # The later sizes share one trace.
        x = images(side=side).to(device, torch.float32)
        with torch.autocast("cuda", torch.bfloat16):
            found, expected = ([y.dtype for y in model(x)] for model in models)
        assert found == expected == [torch.float32, torch.bfloat16]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_spikes_and_dropout_under_autocast(device, dtype):
    """LayerNorm gives float32 there, and the kernels work on its 16-bit input."""
    layers = (
        nn.Linear(64, 256),
        nn.LayerNorm(256),
        lif(),
        nn.Dropout(0.25),
        nn.Linear(256, 256, False),
    )
    nn.init.eye_(layers[-1].weight)
    models, x = pair(nn.Sequential(*layers), device, torch.float32), torch.randn(4, 32, 64)
    with torch.autocast("cuda", torch.bfloat16, dtype != torch.float32):
        (found, _, got, _), (expected, _, wanted, _) = (step(each, x) for each in models)
    assert found[0].dtype == expected[0].dtype
    assert ((found[0] - expected[0]).abs() > 1e-5).float().mean() < 1e-3
    assert all((a - b).norm() < 0.03 * b.norm() for a, b in zip(got, wanted, strict=True))
