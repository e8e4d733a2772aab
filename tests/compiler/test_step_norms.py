"""BatchNorm with statistics for each step equals the plain loop, by itself and in a neuron."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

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
from snncore.backends import discovery
from snncore.backends.selection import Preference
from snncore.backends.task_launch import backend_for
from snncore.backends.tasks import Moments
from snncore.ops.step_norm import batch_norm_each_step
from snncore.plugin import INPUTS, STEPS
from snncore.testing.networks import laid_out

torch.compiler.allow_in_graph(batch_norm_each_step)


def in_a_loop(x, *arguments):
    *vectors, training, momentum, eps, steps = arguments

    def at(t):
        return [v if v is None or (torch.is_tensor(v) and v.dim() == 1) else v[t] for v in vectors]

    parts = enumerate(x.chunk(steps))
    return torch.cat([functional.batch_norm(y, *at(t), training, momentum, eps) for t, y in parts])


class StepNorm(nn.Module):
    """`kinds` has a letter for each vector: none, shared, a list, or rows of one tensor.

    A compiled graph gets the op, as a lifted loop does.
    """

    def __init__(self, kinds="ssss", channels=CHANNELS, steps=T, momentum=0.3):
        super().__init__()
        self.kinds, self.steps, self.momentum, self.function = kinds, steps, momentum, in_a_loop
        for place, kind in enumerate(kinds):
            for t in range({"n": 0, "l": steps}.get(kind, 1)):
                vector = torch.rand((steps, channels) if kind == "r" else channels)
                if place < 2:
                    self.register_buffer(f"v{place}_{t}", vector + 0.5)
                else:
                    self.register_parameter(f"v{place}_{t}", nn.Parameter(vector * 3 - 1))

    def arguments(self, steps):
        vectors = [
            [getattr(self, f"v{place}_{t}") for t in range(self.steps)]
            if kind == "l"
            else getattr(self, f"v{place}_0", None)
            for place, kind in enumerate(self.kinds)
        ]
        return *vectors, self.training, self.momentum, 1e-5, steps

    def forward(self, x):
        function = batch_norm_each_step if torch.compiler.is_compiling() else self.function
        return function(x.flatten(0, 1), *self.arguments(x.shape[0])).unflatten(0, x.shape[:2])


def with_the_op(layer):
    other = copy.deepcopy(layer)
    other.function = batch_norm_each_step
    return other


ALONE = {
    "shared": ("ssss", (3, 2, 4, 3, 4), "channels first"),
    "lists": ("llll", (3, 2, 8, 3, 3), "channels last"),
    "rows": ("ssrr", (4, 5, 3), "channels first"),
    "bare": ("nnnn", (2, 3, 5, 7), "channels last"),
    "one step": ("sslr", (1, 3, 2, 2, 1, 3), "channels last"),
    "one sample": ("llsn", (3, 1, 1, 6), "channels first"),
    "several tiles": ("ssss", (2, 35, 3, 92), "channels first"),
    "mixed": ("lsss", (2, 3, 2), "channels first"),
}
LARGE = {
    "images": ("ssss", (4, 16, 64, 32, 32), "channels last"),
    "planes": ("llll", (16, 8, 24, 28, 28), "channels first"),
    "odd": ("ssrr", (5, 3, 7, 55, 55), "channels first"),
    "long": ("ssss", (100, 64, 700), "channels first"),
}


@pytest.mark.parametrize(
    "name", [*ALONE, *(pytest.param(name, marks=pytest.mark.gpu) for name in LARGE)]
)
def test_it_equals_the_loop(name, backend, device):
    kinds, shape, layout = (ALONE | LARGE)[name]
    plain = StepNorm(kinds, shape[2], shape[0]).to(device, torch.float64)
    plain.spare = nn.Parameter(torch.ones((), device=device, dtype=torch.float64))
    ours, x = with_the_op(plain), laid_out(torch.randn(shape).double() + 3, layout, 2)
    for is_training in (True, False) if kinds[0] == "l" else (True,):
        found, expected = (step(model.train(is_training), x) for model in (ours, plain))
        assert_equal(found[::2], expected[::2])
        assert_equal(found[3], expected[3])
    assert not any(buffer._version > 1 for buffer in ours.buffers())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["channels first", "channels last"])
def test_narrow_dtypes_keep_their_layout_and_accuracy(dtype, layout, kernel_backend, device):
    ours = with_the_op(plain := StepNorm("ssss", 8, 2).to(device))
    shape = (2, 3, 8, 4, 4) if device.type == "cpu" else (2, 32, 8, 40, 40)
    x = laid_out((torch.randn(shape) + 10).to(device, dtype), layout, 2)
    incoming, results = torch.randn(shape).to(x), []
    for model, given in ((ours, x), (plain.double(), x.double())):
        y = model(given)
        gradients = torch.autograd.grad(y, [given, *model.parameters()], incoming.to(y))
        results.append([y, *gradients, *model.buffers()])
    assert all((y.dtype, y.stride()) == (dtype, x.stride()) for y in results[0][:2])
    for found, exact in zip(*results, strict=True):
        bound = torch.finfo(found.dtype).eps * (1 if found.dtype == torch.bfloat16 else 100)
        assert (found - exact).abs().max() <= bound * exact.abs().max()


@pytest.mark.parametrize("kinds", ["ssss", "llll"])
def test_modes_tracers_and_second_derivatives(kinds, device):
    ours = with_the_op(plain := StepNorm(kinds).to(device, torch.float64))
    x = images().to(device).requires_grad_()
    with FlopCounterMode(display=False):
        found = step(ours, x)
    assert_equal(found, step(plain, x))

    def twice(model):
        (slope,) = torch.autograd.grad(loss_of(model(x).sin()), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    assert_equal(twice(ours), twice(plain))

    def folded(x, vectors):
        return batch_norm_each_step(x.flatten(0, 1), *vectors, True, 0.3, 1e-5, x.shape[0])

    vectors = ours.arguments(T)[:4]
    traced = make_fx(folded, tracing_mode="symbolic")(x, vectors)
    x = torch.randn(T + 2 * (kinds == "ssss"), 3, *x.shape[2:]).to(x)
    assert_equal(traced(x, vectors), plain(x).flatten(0, 1))
    assert_equal([*ours.buffers()], [*plain.buffers()])


def test_bad_arguments_raise_and_change_nothing(device):
    layer, x = StepNorm("llss").to(device), torch.randn(T, CHANNELS, device=device)
    before = copy.deepcopy([*layer.buffers()])
    for given, steps, message in (
        (x, T, "more than 1 value per channel"),
        (x, 2, "do not make 2 equal steps"),
        (x.repeat(2, 1), 2, "of 2 steps got 3 vectors"),
        (x.repeat(2, 2), T, "should contain 8 elements"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            batch_norm_each_step(given, *layer.arguments(steps))
    assert_equal([*layer.buffers()], before)


def test_steps_that_share_some_running_statistics_update_them_in_order(device):
    ours = with_the_op(plain := StepNorm("llss").to(device, torch.float64))
    for layer in (ours, plain):
        layer.v0_2, layer.v1_2 = layer.v0_0, layer.v1_0
    x = images()
    assert_equal(step(ours, x), step(plain, x))


def net(body, kinds="ssss"):
    norms = {"bn": StepNorm(kinds), "bn2": StepNorm("llll"), "whole": norm()}
    return Net(body, conv=conv(), lif=lif(), learned=snncore.PLIF(), **norms)


def first(n, x):
    return n.bn(each(n.conv, x))


def pools(n, x):
    return n.lif(each(nn.MaxPool2d(2), each(nn.MaxPool2d(3, 2, 1), first(n, x))))


def tokens(n, x):
    y = first(n, x).flatten(3).flatten(0, 1).transpose(1, 2).unflatten(0, x.shape[:2])
    return n.learned(y.transpose(0, 1).contiguous().transpose(0, 1))


def residual(n, x):
    total, identity = first(n, x) + n.bn2(x.cos()), x.sin()
    return (n.lif(total) + identity) * total


def beside_whole_batches(n, x):
    y = n.lif(first(n, x) + each(n.whole, x.cos()))
    return n.learned(each(n.whole, y) + n.bn2(x.sin()))


FUSED = {
    "pools": (pools, "ssrr", ["bn"]),
    "tokens": (tokens, "nnnn", ["bn"]),
    "residual": (residual, "ssss", ["bn", "bn2"]),
    "beside whole batches": (beside_whole_batches, "ssss", ["bn", "whole", "whole", "bn2"]),
}


@pytest.mark.usefixtures("channels_last")
@pytest.mark.parametrize("name", FUSED)
def test_it_fuses(name, device):
    body, kinds, fused = FUSED[name]
    log = assert_trains_as_plain(net(body, kinds), device, cuda_graphs=False)
    assert (log.fused, log.graphs) == (fused, 1)


@pytest.mark.usefixtures("channels_last")
def test_it_says_when_its_steps_are_not_the_neurons(device):
    model = net(lambda n, x: n.lif(first(n, x).transpose(0, 1)))
    log = assert_trains_as_plain(model, device, images(batch=T), cuda_graphs=False)
    assert log.count("not fused: the neuron does not get its steps as time") == 1


def test_a_replay_updates_the_running_statistics_once(replays):
    """The second backward pass runs the forward pass again."""
    found = []
    for model in replays.pair(net(lambda n, x: n.lif(first(n, x) + n.bn2(x.cos())) * 2)):
        torch.manual_seed(0)
        seen = [step(model, images(), seed) for seed in range(4)]
        y = model(x := images().to(replays.device).requires_grad_())
        seen += [torch.autograd.grad(loss_of(y), x, retain_graph=True) for _ in range(2)]
        found.append((seen, [*model.buffers()]))
    assert_equal(*found)
    assert replays.count >= 6


@slow
def test_it_fuses_with_a_neuron_that_has_lengths(device):
    lengths = torch.tensor([T, 1], device=device)
    model = net(lambda n, x: n.lif(first(n, x), lengths=lengths))
    assert assert_trains_as_plain(model, device, cuda_graphs=False).fused == ["bn"]


@slow
def test_eval_mode_with_a_norm_for_each_step(device):
    assert assert_trains_as_plain(net(pools, "llll").eval(), device, cuda_graphs=False).fused


@slow
def test_one_graph_serves_every_length_and_batch(device):
    compiled, plain = pair(net(pools), device, cuda_graphs=False)
    with logged() as log:
        for sizes in [(3, 2), (5, 3), (16, 2), (2, 6)]:
            x = torch.randn(*sizes, CHANNELS, 4, 4)
            assert_equal(step(compiled, x), step(plain, x))
    assert log.fused == ["bn"] * 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_kernels_fuse_it_and_keep_only_its_input(dtype, kernel_backend, device):
    """Each step's values are -2 and 2, so its statistics are exact and no spike flips."""

    def body(n, x):
        return n.lif(each(nn.MaxPool2d((1, 2)), n.bn(x * 2)) + n.bn2(x[..., :2] * 2))

    real = torch.promote_types(dtype, torch.float32)
    compiled, plain = pair(net(body), device, real, cuda_graphs=False)
    signs = torch.randn(T, 1, CHANNELS, 2, 4).sign()
    x = torch.cat([signs, -signs], 1) + torch.arange(T).view(T, 1, 1, 1, 1)
    x, results, saved = x.to(device, dtype).requires_grad_(), [], []
    with logged() as log:
        for model in (plain, compiled):
            saved.clear()
            with torch.autograd.graph.saved_tensors_hooks(
                lambda kept: saved.append(kept) or kept, lambda kept: kept
            ):
                y = model(x)
            learned = [*model.bn.parameters(), *model.bn2.parameters()]
            results.append([y, *torch.autograd.grad(loss_of(y), [x, *learned]), *model.buffers()])
    assert torch.equal(results[0][0], results[1][0])
    assert_equal(results[1], results[0], max(1e-9, torch.finfo(dtype).eps))
    assert len(log.fused) == 2 * (kernel_backend == "triton" or dtype == torch.float64)
    large = {kept.data_ptr() for kept in saved if kept.dim() > 3 and kept.numel() >= y.numel()}
    assert not log.fused or len(large) == 4  # Both inputs, the pooled one, and the pool's taps.


def test_an_older_plugin_is_given_no_steps(add_backend, device):
    class Older(type(discovery.installed()["triton"].backend)):
        name = "older"

    Older.operations = Older.operations - {STEPS, INPUTS, "normalize", "norm_gradient"}
    preference = Preference.resolve(add_backend(Older()))
    assert backend_for(Moments(device, torch.float32, 2, 2, 2, None), preference)
    assert not backend_for(Moments(device, torch.float32, 2, 2, 2, None, steps=2), preference)
    with snncore.use_backend("older"):
        model = Net(lambda n, x: n.lif(n.bn(x.sin())), bn=StepNorm(), lif=lif())
        log = assert_trains_as_plain(model, device, steps=1, cuda_graphs=False)
    assert log.count("not fused: the older backend refuses: it lacks the capability 'inputs'")
