"""A pool that joins the neuron ahead of it."""

import pytest
import torch
from built_jobs import note_jobs
from torch import nn

import pairwise
import snncore
from compiled_models import (
    CHANNELS,
    Net,
    assert_equal,
    assert_trains_as_plain,
    each,
    images,
    lif,
    logged,
    norm,
    pair,
    slow,
    step,
)
from snncore.backends.selection import Preference
from snncore.backends.task_launch import task_kernel
from snncore.backends.tasks import PoolBits, Window
from snncore.testing import networks
from snncore.testing.case import case

JOINED = "neurons that pool their spikes"
TILED = {
    "average": lambda s: each(nn.AvgPool2d(2), s),
    "max": lambda s: each(nn.MaxPool2d((2, 3)), s),
    "adaptive": lambda s: each(nn.AdaptiveAvgPool2d(1), s),
    "mean": lambda s: s.flatten(3).mean(-1),
}


def slow_case(name):
    return pytest.param(name, marks=pairwise.marks())


@pytest.fixture
def jobs(monkeypatch):
    return note_jobs(monkeypatch)


def writes_spikes(jobs):
    return any(write.name == "y" for job in jobs for write in job.writes)


def reads_pooled_gradient(jobs):
    backward = [job for job in jobs if job.plan.backward]
    sizes = [(r.step_stride, j.neurons) for j in backward for r in j.reads if r.name == "dy"]
    return bool(sizes) and all(stride < neurons for stride, neurons in sizes)


def mixed(net, x):
    """The result is channels-last, which that of a GPU's convolution in float64 is not."""
    return net.mix(x.movedim(2, -1)).movedim(-1, 2)


def block(pool, neuron=None):
    def body(net, x):
        return pool(net.lif(each(net.bn, mixed(net, x))))

    return Net(body, mix=nn.Linear(CHANNELS, 8), bn=norm(channels=8), lif=neuron or lif())


def compiled_jobs(model, device, jobs, x):
    """Compares it with the plain model, and leaves in `jobs` those of the compiled one."""
    compiled, plain = pair(model, device)
    expected = step(plain, x)
    jobs.clear()
    with logged() as log:
        assert_equal(step(compiled, x), expected)
    assert expected[0][0].std() > 0
    return log


@pytest.mark.parametrize("name", ["average", "max", "adaptive", slow_case("mean")])
def test_neither_the_spikes_nor_their_gradient_are_stored(name, device, jobs):
    log = compiled_jobs(block(TILED[name]), device, jobs, images(side=6))
    assert log.figure(JOINED) == 1
    assert not writes_spikes(jobs)
    assert reads_pooled_gradient(jobs)


@pytest.mark.parametrize("pool", [nn.AvgPool1d(2), nn.MaxPool1d(3)], ids=["average", "max"])
def test_one_axis_and_no_norm(pool, device, jobs):
    def body(net, x):
        return each(pool, net.lif(mixed(net, x.flatten(3))))

    model = Net(body, mix=nn.Linear(CHANNELS, 8), lif=snncore.PLIF(v_threshold=0.2))
    compiled_jobs(model, device, jobs, images(side=6))
    assert not writes_spikes(jobs)
    assert reads_pooled_gradient(jobs)


def test_overlapping_windows_read_the_bits(device, jobs):
    compiled_jobs(block(lambda s: each(nn.MaxPool2d(3, 2, 1), s)), device, jobs, images(side=5))
    assert not writes_spikes(jobs)
    assert not reads_pooled_gradient(jobs)


def test_tokens_with_the_batch_outermost(device, jobs):
    def body(net, x):
        return net.lif(net.linear(x.flatten(2, 3).transpose(0, 1)).transpose(0, 1)).mean(2)

    compiled_jobs(Net(body, linear=nn.Linear(4, 8), lif=lif()), device, jobs, images())
    assert not writes_spikes(jobs)


@pytest.mark.parametrize("name", [slow_case("average"), "max", "mean"])
def test_a_layout_with_the_pixels_innermost_takes_the_plain_way(name, device, jobs):
    model = Net(lambda net, x: TILED[name](net.lif(x.repeat(1, 1, 2, 1, 1))), lif=snncore.PLIF())
    assert compiled_jobs(model, device, jobs, 3 * images(side=6)).figure(JOINED) == 1
    assert writes_spikes(jobs)


def test_spikes_with_a_second_reader_are_stored(device):
    model = block(lambda s: (TILED["average"](s), s.sum(2)))
    assert assert_trains_as_plain(model, device, steps=1).figure(JOINED) == 0


def test_a_loss_on_the_state_alone_and_a_second_backward_pass(device):
    def body(net, x):
        spikes = net.lif(mixed(net, x))
        return TILED["max"](spikes), net.lif.carried_state["v"]

    found, x = [], images(side=6).to(device)
    for model in pair(Net(body, mix=nn.Linear(CHANNELS, 8), lif=lif(stateful=True)), device):
        pooled, v = model(x)
        losses = (v.square().sum(), pooled.sum(), (pooled.mean(0) ** 2).sum() + v.sum())
        weight = model.mix.weight
        found.append([torch.autograd.grad(loss, weight, retain_graph=True) for loss in losses])
    assert_equal(*found)


def test_a_hook_that_gives_saved_tensors_back_in_another_layout(device):
    x, models = images(side=6), pair(block(TILED["max"]), device)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.contiguous):
        assert_equal(*(step(model, x) for model in models))


@slow
def test_inference_and_changing_sizes(device, jobs):
    compiled, plain = (model.eval() for model in pair(block(TILED["average"]), device))
    for batch, side, is_tiled in ((2, 4, True), (3, 6, True), (4, 5, False)):
        x = images(batch, side).to(device)
        with torch.inference_mode():
            expected = plain(x)
            jobs.clear()
            assert_equal(compiled(x), expected)
        assert writes_spikes(jobs) != is_tiled


@slow
def test_replays(replays):
    compiled, plain = replays.pair(block(TILED["max"]))
    for seed in range(4):
        x = images(side=6)
        assert_equal(step(compiled, x, seed), step(plain, x, seed))
    assert replays.count


def test_tritons_mean_of_a_window_that_takes_several_turns(device):
    window = (1, 140_000 if device.type == "cuda" else 1100)
    axes = Window(window, window, (0, 0), (1, 1), False).axes_of(window)
    task = PoolBits(
        device, torch.float32, 2, 264, True, axes, False, is_average=True, needs_taps=False
    )
    rates = torch.linspace(0, 1.1, 264, device=device)
    spikes = torch.rand(2, *window, 264, device=device) < rates
    bits, found = snncore.pack(spikes).bits, torch.empty(2, 264, 1, 1, device=device)
    task_kernel(task, Preference.resolve("triton"))(bits, found, bits, bits)
    assert_equal(found.flatten(1), (spikes.sum((1, 2)).double() / window[1]).float(), 0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:snncore fell back")
@pytest.mark.parametrize(
    "check",
    [
        case(networks._pool_after_neuron, "halving", (192, 192), True, torch.bfloat16),
        case(networks._pool_after_neuron, "halving", (192, 192), False, torch.float16),
        case(networks._pool_after_neuron, "overlapping", (191, 192), False, torch.float32),
        case(networks._norm_neuron, (10, 8, 96, 32, 32), "channels last", torch.float64),
    ],
    ids=lambda check: check.name,
)
def test_sizes_that_fill_a_gpu(check):
    """Only these get wide lanes, and folds that fit the device."""
    check.run("triton", "cuda")
