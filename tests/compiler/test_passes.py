"""The passes other than BatchNorm's: each does what it counts, and no result changes."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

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
    norm,
    pair,
    step,
)
from snncore.backends.layout import Layout
from snncore.backends.tasks import MaxPoolBits, PoolBits
from snncore.compat.spikingjelly import neuron
from snncore.compiler import pipeline
from snncore.ops import layouts, pooling
from snncore.runtime import pooled_output

pytestmark = pytest.mark.usefixtures("channels_last")


def net(body, **others):
    return Net(body, **{"conv": conv(), "lif": lif(), "other": snncore.PLIF()} | others)


def spikes(n, x):
    return n.lif(each(n.conv, x))


def both_read(n, x):
    return (s := spikes(n, x)) + x.sin(), s.mean()


SHORTCUTS = {
    "after": (lambda n, x: (y := x.sin()) + spikes(n, y), 1),
    "of spikes": (lambda n, x: spikes(n, x) + n.other(3 * x), 1),
    "a chain": (lambda n, x: n.other(3 * (y := x.sin() + spikes(n, x))) + y, 2),
    "computed later": (lambda n, x: spikes(n, x) + x.sin(), 0),
    "the model's input": (lambda n, x: x + spikes(n, x), 0),
    "broadcast": (lambda n, x: x.mean(0) + spikes(n, x), 0),
    "spikes read twice": (both_read, 0),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_neuron_adds_its_shortcut(name, device):
    body, count = SHORTCUTS[name]
    assert assert_trains_as_plain(net(body), device).figure("shortcuts") == count


REPEATS = {
    "repeat": (lambda x: x.unsqueeze(0).repeat(T, 1, 1, 1, 1), 1),
    "repeat, which adds an axis": (lambda x: x.repeat(T, 1, 1, 1, 1), 1),
    "expand": (lambda x: x.expand(T, *x.shape), 1),
    "stack": (lambda x: torch.stack([x] * T), 1),
    "the batch too": (lambda x: x.repeat(T, 2, 1, 1, 1), 0),
    "other images": (lambda x: torch.stack([x, -x]), 0),
    "batch first": (lambda x: x.expand(T, *x.shape).transpose(0, 1), 0),
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_repeated_image_is_convolved_once(name, device):
    repeat, count = REPEATS[name]
    model = net(lambda n, x: n.lif(each(n.bn, each(n.conv, repeat(x)))), bn=norm())
    log = assert_trains_as_plain(model, device, images()[0])
    assert (log.figure("repeated"), log.fused) == (count, ["bn"])


STEMS = {
    "an image": (lambda n, x: each(n.conv, x.detach()), 1),
    "a repeated one": (lambda n, x: each(n.conv, x[0].detach().repeat(T, 1, 1, 1, 1)), 1),
    "one with a gradient": (lambda n, x: each(n.conv, x), 0),
    "a dilated window": (lambda n, x: each(n.dilated, x.detach()), 0),
}


@pytest.mark.parametrize("name", STEMS)
def test_a_first_convolution_runs_on_patches(name, device):
    stem, count = STEMS[name]
    dilated = nn.Conv2d(CHANNELS, CHANNELS, 2, dilation=2)
    model = net(lambda n, x: n.lif(each(n.bn, stem(n, x))), bn=norm(), dilated=dilated)
    log = assert_trains_as_plain(model, device)
    assert (log.figure("patches"), log.fused) == (count, ["bn"])


def packed_heads(n, x):
    qkv = n.lif(each(n.qkv, x.flatten(3))).unflatten(2, (6, -1))
    q, k, v = qkv.chunk(3, dim=2)
    return n.other((v @ k.transpose(-2, -1) @ q * 0.5).flatten(2, 3))


def token_heads(n, x):
    qkv = n.lif(each(n.qkv, x.flatten(3))).transpose(2, 3).unflatten(3, (3, 2, -1))
    q, k, v = (qkv[:, :, :, part].transpose(2, 3) for part in range(3))
    return n.other(torch.matmul(q @ k.transpose(-1, -2), v).transpose(2, 3).flatten(3) * 3)


@pytest.mark.parametrize("body", [packed_heads, token_heads])
def test_attention(body, device):
    model = net(body, qkv=nn.Conv1d(CHANNELS, 3 * CHANNELS, 1))
    assert assert_trains_as_plain(model, device).figure("attention") == 2


def test_attention_with_keywords_and_a_second_derivative(device):
    def body(n, x):
        q, k = n.lif(x).chunk(2, 2)
        v, _ = torch.chunk(input=n.other(3 * x), chunks=2, dim=2)
        return q @ k.mT.contiguous() + q @ k.transpose(-1, -2) @ v

    found, x = [], images().to(device).requires_grad_()
    with snncore.use_backend("reference"):
        for model in pair(net(body), device):
            (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), x))
    assert_equal(*found)


def test_attention_copies_nothing_in_forward(device, kernel_backend):
    model = net(lambda n, x: packed_heads(n, x).mean(), qkv=nn.Conv1d(CHANNELS, 3 * CHANNELS, 1))
    compiled, plain = pair(model, device, torch.float16, cuda_graphs=False)
    x = images().to(device, torch.float16).movedim(2, -1).contiguous().movedim(-1, 2)
    compiled(x)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        found = compiled(x)
    assert_equal(found, plain(x), 1e-2)
    clones = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    copies = [shape for shape in clones if len(shape) > 1]  # The others are BatchNorm's vectors.
    assert bool(copies) == (kernel_backend != "triton")


def viewed_and_changed(n, x):
    y = each(n.conv, x)
    flat = y.view(T, -1)
    y.relu_()
    return flat * 1


def copied_and_changed(n, x):
    y = each(n.conv, x)
    copy = y.movedim(2, -1).contiguous()
    copy.tanh_()
    return y * 1, copy * 1


def changed_behind_a_view(n, x):
    y = each(n.conv, x)
    flat = y.flatten(2)
    y += 1
    return flat.sin()


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient)


def with_a_hook(n, x):
    y = n.lif(x).flatten(0, 1)
    y.register_hook(lambda gradient: gradient * gradient.view(-1).std())
    return n.conv(y)


def reduced(n, x):
    gated = (s := spikes(n, x)) * (s * s).mean(dim=(3, -1), keepdim=True)
    return gated.sum(0).mean([2]).sin() + torch.mean(s, 3)[0] + s.sum() / s.numel(), s.sum(0)


LAYOUTS = {
    "reduced": reduced,
    "a function's gradient": lambda n, x: n.conv(Noisy.apply(n.lif(x).flatten(0, 1))),
    "a hook's gradient": with_a_hook,
    "returned": spikes,
    "viewed": lambda n, x: spikes(n, x).view(T, -1).sin(),
    "dropout": lambda n, x: functional.dropout(spikes(n, x), 0.5),
    "noise": lambda n, x: torch.rand_like(y := spikes(n, x)) * y,
    "as_strided": lambda n, x: spikes(n, x).as_strided((8, 8), (45, 7)) * 1,
    "viewed and changed": viewed_and_changed,
    "copied and changed": copied_and_changed,
    "changed behind a view": changed_behind_a_view,
    "two views returned": lambda n, x: ((y := spikes(n, x)), y.flatten(2)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_nothing_can_tell_the_layout(name, device):
    assert assert_trains_as_plain(net(LAYOUTS[name]), device).figure("channels-last") == 1


def test_gradients_can_be_viewed(device):
    compiled, _ = pair(net(spikes), device)
    x = images().to(device).requires_grad_()
    gradients = torch.autograd.grad(compiled(x).sum(), (x, compiled.conv.weight))
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_the_gradient_of_a_mean_needs_no_copy(monkeypatch):
    # Newer torch leaves that gradient expanded. Writing it out once is then no extra copy.
    x = torch.ones(2, 2, requires_grad=True)
    stays_expanded = 0 in torch.autograd.grad(x.mean(1), x, torch.ones(2))[0].stride()

    def copy(layout, gradient, plain=Layout.copy_series):
        assert stays_expanded, "it was copied"
        assert 0 in gradient.stride(), "it was copied"
        return plain(layout, gradient)

    compiled, _ = pair(net(lambda n, x: spikes(n, x).mean(3).sin()), "cpu")
    monkeypatch.setattr(Layout, "copy_series", copy)
    step(compiled, images(side=7))  # No other test's launch has this size.


def test_the_layout_is_changed_once(monkeypatch):
    """On the CPU, since cuDNN gives float64 results channels-first."""

    def body(n, x):
        y = each(nn.MaxPool2d(2), n.lif(each(n.bn, each(n.conv, x)).contiguous()))
        return each(n.flat, n.other(each(n.second, y)).flatten(3)).mean(3)

    strides, convert = [], layouts.to_channels_last
    noting = functools.wraps(convert)(lambda x: strides.append(x.stride(1)) or convert(x))
    monkeypatch.setattr(layouts, "to_channels_last", noting)
    model = net(body, bn=norm(), second=conv(), flat=nn.Conv1d(CHANNELS, 2, 1))
    log = assert_trains_as_plain(model, torch.device("cpu"))
    assert (log.figure("channels-last"), log.figure("max-pool")) == (3, 1)
    assert strides[:3] == [16, 1, 1]


def test_a_sum_in_place_that_the_plain_model_refuses(device):
    def body(n, x):
        y = each(n.conv, x)
        y += n.lif(y)
        return y

    compiled, plain = pair(net(body), device)
    plain.body = lambda n, x: (y := each(n.conv, x)) + n.lif(y)
    with logged() as log:
        assert_equal(step(compiled, x := images()), step(plain, x))
    assert log.figure("in-place") == 1


def saved_bytes(model, x):
    model(x)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        loss = model(x)
    assert loss.requires_grad
    return sum(e.self_cpu_memory_usage + e.self_device_memory_usage for e in profile.key_averages())


def test_spikes_are_saved_as_bits_and_no_indices(device):
    def body(n, x):
        y = each(nn.MaxPool2d(2), n.lif(each(n.bn, each(n.conv, x))))
        return each(n.second, y).mean()

    x = images(8, 16).to(device).movedim(2, -1).contiguous().movedim(-1, 2).requires_grad_()
    compiled, plain = pair(net(body, bn=norm(), second=conv()), device, cuda_graphs=False)
    assert saved_bytes(compiled, x) < 1.1 * x.nbytes < saved_bytes(plain, x) / 3


@pytest.mark.parametrize(
    ("channels", "between", "reads_bits"),
    [
        (8, lambda s: s, True),
        (4, lambda s: s, False),
        (8, lambda s: s[1:], False),
        (8, lambda s: s.mul_(-2), False),
        (8, lambda s: s.transpose(2, 4).transpose(3, 4), False),
    ],
)
def test_a_pool_reads_the_bits_of_unchanged_spikes(
    channels, between, reads_bits, device, monkeypatch
):
    def body(n, x):
        return each(n.conv, each(nn.MaxPool2d(3, 2, 1), between(n.lif(x))))

    tasks, build = [], pooling.task_kernel
    for module in (pooling, pooled_output):
        monkeypatch.setattr(
            module, "task_kernel", lambda *given: tasks.append(given[0]) or build(*given)
        )
    model = net(body, conv=nn.Conv2d(channels, 2, 1))
    x = 3 * torch.rand(3, 2, 8, 8, channels, dtype=torch.float64, device=device).movedim(-1, 2)
    with snncore.use_backend("triton"):
        assert_equal(*(step(each, x) for each in pair(model, device)))
    assert isinstance(tasks[0], MaxPoolBits | PoolBits) == reads_bits


def test_a_first_convolution_with_few_outputs_gets_no_patches(device, monkeypatch):
    monkeypatch.setattr("snncore.ops.patches.FEWEST_OUTPUTS", CHANNELS + 1)
    model = net(lambda n, x: n.lif(each(n.conv, x.detach())))
    assert not assert_trains_as_plain(model, device).figure("patches")


def test_a_first_convolution_keeps_its_image_and_no_patches(device):
    compiled, _ = pair(net(lambda n, x: each(n.conv, x).sum()), device, cuda_graphs=False)
    x = images(16, 16).to(device)
    assert saved_bytes(compiled, x) < 1.1 * x.nbytes


@pytest.mark.parametrize("stateless", [False, True])
def test_a_final_state_that_nobody_reads_is_dropped(stateless, device):
    model = net(lambda n, x: n.other(3 * spikes(n, x)), lif=neuron.MultiStepLIFNode(2.0, True, 0.3))
    model.other.stateful = True
    log = assert_trains_as_plain(model, device, stateless=stateless)
    assert log.figure("final states") == 2 * stateless


def test_spikes_that_are_changed_through_data_are_not_packed(device):
    def body(n, x):
        dimmed = n.lif(x)
        dimmed.data.mul_(0.5)
        return each(n.conv, n.other(4 * dimmed) + dimmed.square())

    assert_trains_as_plain(net(body), device)


def test_checkpointing_inside_draws_the_same_numbers(device):
    def body(n, x):
        def block(y):
            return functional.dropout(each(n.bn, spikes(n, y)), 0.5)

        return checkpoint(block, x, use_reentrant=False)

    assert assert_trains_as_plain(net(body, bn=norm()), device).graphs == 1


REENTRANT = {
    "no input has a gradient": lambda n, x: checkpoint(n.conv, x.detach(), use_reentrant=True),
    "only a closure has one": lambda n, x: checkpoint(
        lambda y: n.conv(x + y), x.detach(), use_reentrant=True
    ),
    "an input has one": lambda n, x: checkpoint(n.conv, x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", REENTRANT)
def test_a_reentrant_checkpoint_trains_what_it_does_uncompiled(name, device):
    model = net(lambda n, x: n.lif(x + REENTRANT[name](n, x[0])))
    compiled, plain = pair(model, device)
    assert_equal(step(compiled, x := images()), step(plain, x))
    assert (compiled.conv.weight.grad is None) == (name != "an input has one")


def test_checkpointing_outside(device):
    compiled, plain = pair(net(lambda n, x: n.lif(each(n.bn, x.sin())), bn=norm()), device)
    inner = (compiled, plain)
    outer = [Net(lambda n, x: checkpoint(n.m, x, use_reentrant=False), m=m) for m in inner]
    for seed in range(4):
        assert_equal(step(outer[0], x := images(), seed), step(outer[1], x, seed))


def test_a_change_of_shape_in_place_leaves_the_graph_alone(device):
    log = assert_trains_as_plain(net(lambda n, x: n.lif(each(n.conv, x).transpose_(0, 1))), device)
    assert log.count("runs as it is, since it calls transpose_") == 1


def test_each_pass_leaves_every_shape_current(device, channels_last, monkeypatch):
    def body(net, x):
        x = x.repeat(T, 1, 1, 1, 1)
        x = net.lif(each(lambda x: net.pool(net.bn(net.conv(x))), x))
        summed = each(net.bn2, x) + each(net.bn3, x.sin())
        spikes = net.lif(summed) + x
        spikes += summed
        return net.lif(spikes).mean((0, 3, 4))

    class Checking(torch.fx.Interpreter):
        def run_node(self, node):
            found, fake = super().run_node(node), node.meta.get("example_value")
            if torch.is_tensor(found) and node.op != "output":
                assert (found.shape, found.dtype) == (fake.shape, fake.dtype), node
            return found

    def checked(name, rewrite):
        def run(graph):
            counts[name] = rewrite(graph)
            copied = torch.fx.Graph()
            copied.output(copied.graph_copy(graph, {}))
            graphs.append(copied)
            return counts[name]

        return run

    counts, graphs, passes = {}, [], pipeline.passes
    wrapped = lambda *given: {name: checked(name, run) for name, run in passes(*given).items()}  # noqa: E731
    monkeypatch.setattr(pipeline, "passes", wrapped)
    norms = {name: norm() for name in ("bn", "bn2", "bn3")}
    model = Net(body, conv=conv(), pool=nn.MaxPool2d(2), lif=lif(), **norms)
    snncore.compile(model.to(device, torch.float64))(images()[0].to(device))
    matched = " ".join(name for name, count in counts.items() if count)
    assert counts["BatchNorms fused"] == 3
    assert all(word in matched for word in ("in-place", "repeated", "shortcuts", "patches")), (
        matched
    )
    for graph in graphs:
        fakes = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
        given = [torch.ones(each.shape, dtype=each.dtype, device=device) for each in fakes]
        Checking(nn.Module(), graph=graph).run(*given)
