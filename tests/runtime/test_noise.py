"""Random numbers in a step. The conformance suite shows that each backend draws the same."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pairwise
import snncore
from compiled_models import Net, assert_equal, assert_trains_as_plain, logged
from looping import LIFTED
from saved_tensors import saved_bytes
from snncore.backends.reference import ReferenceBackend, evaluate
from snncore.plugin import NOISE
from snncore.program.graph import Graph
from snncore.program.noise import Hash
from snncore.program.program import Program
from snncore.testing.noise import noisy
from torch_versions import LIFTS_LOOPS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FIRE = snncore.surrogate.ATan()
SIGMAS = 5  # A fair generator passes each such check but once in a million seeds.


def neuron(**options):
    params = {"sigma": nn.Parameter(torch.tensor(0.3)), "surrogate": FIRE}
    return snncore.Neuron(noisy, params, **options)


def _two_draws(x):
    return torch.randn_like(x), {"other": torch.randn_like(x), "even": torch.rand_like(x)}


def draws(device, steps=64, shape=(32, 512)):
    x = torch.zeros(steps, *shape, device=device)
    first, _, traces = snncore.scan(_two_draws, x, record=["other", "even"])
    return first.double(), traces["other"].double(), traces["even"].double()


def assert_mean(samples, mean, variance):
    assert abs(samples.mean() - mean) < SIGMAS * math.sqrt(variance / samples.numel())


def assert_uniform(samples, bins=1024):
    """Pearson's test, in both directions: counts that are too even fail too."""
    counts, expected = samples.histc(bins, 0, 1), samples.numel() / bins
    assert abs(((counts - expected).square() / expected).sum() - bins) < SIGMAS * (2 * bins) ** 0.5


def assert_independent(a, b):
    """For uniform numbers."""
    assert_mean((a - 0.5) * (b - 0.5), 0, 1 / 144)
    assert_uniform(((a * 32).floor() + b) / 32)


def test_the_distributions(device, fast_auto):
    normal, _, even = draws(device)
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert_mean(normal**power, mean, variance)
    assert_uniform(torch.special.ndtr(normal))
    assert_mean((normal.abs() > 3.5).double(), 4.653e-4, 4.653e-4)
    assert 0 <= even.min() <= even.max() < 1
    assert_mean(even, 1 / 2, 1 / 12)
    assert_mean((even - 0.5) ** 2, 1 / 12, 1 / 180)
    assert_uniform(even)
    assert_uniform((even * 2**14).frac())  # The lowest bits.


def test_steps_neurons_draws_and_calls_are_independent(device, fast_auto):
    normal, other, even = draws(device)
    for axis, lags in ((0, (1, 2, 16, 32)), (1, (1, 16)), (2, (1, 2, 4, 32, 256))):
        for lag in lags:
            length = even.shape[axis] - lag
            assert_independent(even.narrow(axis, 0, length), even.narrow(axis, lag, length))
    assert_independent(even[1:, :, :-1], even[:-1, :, 1:])
    assert_independent(torch.special.ndtr(normal), torch.special.ndtr(other))
    assert_independent(torch.special.ndtr(normal), even)
    assert_independent(draws(device)[2], even)
    # No neuron and no step has a bias of its own, and no two neurons have the same numbers.
    assert_mean(normal.sum(0).square() / len(normal), 1, 2)
    assert_mean(normal.sum(2).square() / normal.shape[2], 1, 2)
    assert len(even[:2].flatten(1).unique(dim=1).T) == even[0].numel()


def test_each_normal_number_is_close_to_its_quantile():
    graph = Graph()
    root = Hash(graph, graph.constant, double=False).quantile(graph.input("x"))
    places = torch.cat([torch.arange(0, 1 << 23, 61), (1 << 23) - 1 - torch.arange(4096)])
    x = (places * 2 + 1) / (1 << 24)
    (found,) = evaluate(graph, [root], {"x": x}, torch.float32, x.device)
    assert (found - torch.special.erfinv(x.double()) * math.sqrt(2)).abs().max() < 3e-5


@pytest.mark.parametrize(
    ("step", "mean", "variance"),
    [
        (lambda x: torch.bernoulli(x), 0.25, 0.1875),
        (lambda x: torch.full_like(x, 0.25).bernoulli(), 0.25, 0.1875),
        (lambda x: torch.empty_like(x).bernoulli_(0.25), 0.25, 0.1875),
        (lambda x: torch.normal(x, 2.0), 0.25, 4),
        (lambda x: torch.normal(mean=1.0, std=x), 1, 1 / 16),
        (lambda x: torch.empty_like(x).normal_(std=3), 0, 9),
        (lambda x: torch.zeros_like(x).uniform_(-1, 2), 0.5, 0.75),
        (lambda x: torch.randn_like(x, dtype=x.dtype) - torch.randn_like(x), 0, 2),
    ],
)
def test_each_way_to_draw(device, quick_kernels, step, mean, variance):
    x = torch.full((4, 5000), 0.25, device=device, requires_grad=True)
    found = snncore.scan(step, x).spikes
    assert_mean(found, mean, variance)
    assert found.var().item() == pytest.approx(variance, rel=0.05)
    assert not torch.autograd.grad(found.sum(), x)[0].any()


def test_the_numbers_repeat_after_manual_seed_from_the_first_call_on(device, quick_kernels):
    layer, x, runs = neuron().to(device), torch.rand(5, 3, 40, device=device), []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(torch.stack([layer(x), layer(x)]))
    assert torch.equal(*runs)
    assert not torch.equal(*runs[0])


class _Stochastic(torch.autograd.Function):
    """Draws in both passes, and shows the second draw in its gradient."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(noise := torch.randn_like(x))
        return x * gain + noise

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], gradient * torch.rand_like(gradient)


def _with_a_function(x, gain):
    return _Stochastic.apply(x, gain)


def test_a_function_draws_in_both_passes(device, quick_kernels):
    x, gain = torch.zeros(2, 20, 1000, device=device, requires_grad=True)
    found = []
    for name in (None, "reference"):
        torch.manual_seed(1)
        y = snncore.scan(_with_a_function, (x, gain), backend=name).spikes
        found.append((y, *torch.autograd.grad(y.sum(), [x, gain])))
    torch.testing.assert_close(*found)
    y, dx, dgain = found[0]
    assert torch.equal(dx, y)
    assert_independent(torch.special.ndtr(y), dgain)


_SLOPE = {"now": 1.0}


class _Scheduled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + torch.randn_like(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient) * _SLOPE["now"]


def test_a_slope_that_changes_before_backward_keeps_its_numbers(device, quick_kernels, monkeypatch):
    x = torch.zeros(3, 50, device=device, requires_grad=True)
    y = snncore.scan(lambda x: _Scheduled.apply(x), x).spikes.sum()
    (before,) = torch.autograd.grad(y, x, retain_graph=True)
    monkeypatch.setitem(_SLOPE, "now", 2.0)
    assert torch.equal(torch.autograd.grad(y, x)[0], 2 * before)


def _gradients(run, x, layer):
    torch.manual_seed(2)
    output = run(x)
    return output, *torch.autograd.grad(output.sum(), [x, *layer.parameters()])


def _in_another_layout(layer, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        return layer(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        _in_another_layout,
        lambda layer, x: torch.compile(layer, backend="aot_eager", fullgraph=True)(x),
        lambda layer, x: torch.export.export(layer, (x,)).module()(x),
        lambda layer, x: torch.vmap(layer, randomness="same")(x[None])[0],
    ],
    ids=["checkpoint", "saved in another layout", "torch.compile", "export", "vmap"],
)
def test_backward_sees_forwards_numbers(device, quick_kernels, run):
    layer = neuron().to(device)
    x = torch.rand(18, 4, 3, device=device).transpose(1, 2).requires_grad_()
    torch.testing.assert_close(
        _gradients(lambda x: run(layer, x), x, layer), _gradients(layer, x, layer)
    )


def test_lengths_and_a_fused_norm_draw_alike(device, quick_kernels):
    layer, x = neuron().to(device), torch.rand(6, 4, 3, device=device, requires_grad=True)
    whole = _gradients(layer, x, layer)[0]
    cut = _gradients(lambda x: layer(x, lengths=torch.tensor([6, 2, 0, 6])), x, layer)[0]
    assert torch.equal(cut[:2, :2], whole[:2, :2])
    assert not cut[2:, 1:3].any()

    fused = snncore.NormNeuron(norm := nn.BatchNorm1d(3).to(device), layer)
    expected = _gradients(lambda x: layer(norm(x.flatten(0, 1)).view_as(x)), x, fused)
    torch.testing.assert_close(_gradients(fused, x, fused), expected)


def test_a_precision_does_not_round_the_seed(device, quick_kernels):
    x, found = torch.zeros(2, 100, device=device), []
    for precision in (None, snncore.Precision(forward=torch.bfloat16)):
        torch.manual_seed(0)
        found.append(snncore.scan(lambda x: torch.rand_like(x), x, precision=precision).spikes)
    assert torch.equal(found[1], found[0].bfloat16().float())


def test_noise_keeps_nothing_for_backward(device, quick_kernels):
    x = torch.rand(40, 1000, device=device, requires_grad=True)
    with_noise, without = neuron().to(device), snncore.LIF()
    assert saved_bytes(lambda: with_noise(x)) <= saved_bytes(lambda: without(x)) + 16


def test_compile_draws_the_plain_models_numbers_at_each_call(device, quick_kernels):
    delay = snncore.Delay(4, 2)
    model = nn.Sequential(nn.BatchNorm1d(3), neuron(), delay, snncore.Recurrent(neuron(), 4))
    log = assert_trains_as_plain(model, device, torch.randn(18, 3, 4), steps=3)
    assert log.figure("filters that share") == log.graphs == 1
    assert not log.count("without a CUDA graph")


@pytest.mark.gpu
def test_each_replay_of_a_users_graph_has_new_numbers(device):
    x = torch.zeros(4, 1000, device=device, requires_grad=True)
    step = torch.cuda.make_graphed_callables(
        lambda x: snncore.scan(lambda x: (x + 1) * torch.randn_like(x), x).spikes, (x,)
    )
    outputs = []
    for _ in range(2):
        outputs.append((y := step(x)).clone())
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], outputs[-1])
    assert_mean(outputs[0] * outputs[1], 0, 1)


class _Loop(nn.Module):
    """Returns the spikes, their probabilities and the noise, so that a test can follow it."""

    def __init__(self, is_recurrent):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.back = nn.Linear(30, 30) if is_recurrent else None

    def forward(self, x, given=None):
        v = spikes = torch.zeros_like(x[0])
        outputs = [], [], []
        for t in range(len(x)):
            noise = torch.randn_like(v) if given is None else given[2][t]
            v = 0.8 * v + x[t] + self.gain * noise + (self.back(spikes) if self.back else 0)
            chance = torch.sigmoid(v)
            drawn = torch.bernoulli(chance) if given is None else given[0][t]
            spikes = chance + (drawn - chance).detach()
            v = v - spikes
            for series, value in zip(outputs, (drawn, chance, noise), strict=True):
                series.append(value)
        return [torch.stack(series) for series in outputs]


@pytest.mark.skipif(not LIFTS_LOOPS, reason="this torch lifts no loops")
@pytest.mark.parametrize("is_recurrent", [False, pytest.param(True, marks=pairwise.marks())])
def test_a_lifted_loop_draws_in_its_kernel(device, quick_kernels, is_recurrent):
    plain, x = _Loop(is_recurrent).to(device).double(), torch.randn(20, 40, 30).to(device).double()
    compiled, earlier = snncore.compile(copy.deepcopy(plain)), None
    for _ in range(4):
        drawn, chance, noise = found = compiled(x)
        expected = plain(x, [each.detach() for each in found])[1]
        gradients = (
            torch.autograd.grad(y.sum(), m.gain) for y, m in ((chance, compiled), (expected, plain))
        )
        assert_equal(chance, expected)
        assert_equal(*gradients)
        assert_mean(drawn - chance, 0, 1 / 4)
        assert_mean(noise.square(), 1, 2)
        assert_mean(noise[1:] * noise[:-1], 0, 1)
        if earlier is not None:
            assert_mean(noise * earlier, 0, 1)
        earlier = noise.clone()
    rows = snncore.explain(plain, x).rows
    assert [row.is_fast for row in rows if row.kind in ("loop", "neuron")] == [True, True]


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, like):
        return v + torch.randn_like(like)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def _sum_of_draws(net, x):
    total, mean = 0, torch.zeros_like(x[0])
    for _ in range(len(x)):
        total = total + torch.normal(mean, 1.0)
    return (total.square() / len(x) - 1).mean()


def _shared_by_the_batch(net, x):
    v = torch.zeros_like(x[0])
    for x_t in x:
        v = _Shared.apply(0.5 * v + 0 * x_t, x[0, 0])
    return v.std(0).max()


def _output_and_state(net, x):
    for x_t in x:
        output = net.layer.forward_step(x_t)
    return (output - net.layer.carried_state["v"]).abs().max()


def _under_autocast(net, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        v = torch.zeros_like(x[0])
        for x_t in x:
            v = v + torch.randn_like(v) + 0 * (x_t @ x_t.T @ x_t)
    return (v.square() / len(x) - 1).mean()


@pytest.mark.parametrize(
    "run", [_sum_of_draws, _shared_by_the_batch, _output_and_state, _under_autocast]
)
def test_a_lifted_loop_draws_as_often_as_the_plain_one(device, quick_kernels, run):
    """Each function gives about 0."""
    layer = snncore.Neuron(lambda x, v: (h := v + x + torch.randn_like(x), h), stateful=True)
    model, x = Net(run, layer=layer), torch.rand(10, 100, 100, device=device, requires_grad=True)
    with logged() as log, warnings.catch_warnings(action="ignore"):  # Some have no neuron.
        assert snncore.compile(model)(x).abs() < 0.08
    assert bool(log.count(LIFTED)) == LIFTS_LOOPS


def test_members_under_vmap_may_have_noise_of_their_own(device, quick_kernels):
    def draw(x):
        return snncore.scan(lambda x: torch.randn_like(x), x).spikes

    first, second = torch.vmap(draw, randomness="different")(torch.zeros(2, 4, 5000, device=device))
    assert_mean(first.square(), 1, 2)
    assert_mean(first * second, 0, 1)


def test_a_backend_without_noise_refuses_by_name(add_backend):
    class Older(ReferenceBackend):
        name, operations = "older", ReferenceBackend.operations - {NOISE}

    with pytest.raises(snncore.BackendError, match="older: it lacks the operations noise"):
        neuron(backend=add_backend(Older()))(torch.rand(2, 3))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, *, p: x + torch.randn_like(p), "shape of a parameter.*randn_like\\(x\\)"),
        (lambda x, *, p: x * torch.bernoulli(torch.ones_like(p) / 2), "shape of a parameter"),
        (lambda x, *, p: x + torch.randn(x.shape), r"randn_like\(x\) for noise"),
        (lambda x, *, p: torch.poisson(x), "one more input"),
        (lambda x, *, p: torch.bernoulli(x, generator=torch.Generator()), "manual_seed"),
    ],
)
def test_a_draw_that_no_kernel_can_make_says_what_to_write(step, message):
    with pytest.raises(snncore.TraceError, match=message):
        snncore.scan(step, torch.rand(2, 3), {"p": torch.rand(3)})


def test_more_neurons_than_there_are_indices_are_refused():
    with pytest.raises(ValueError, match="Split the batch"):
        neuron()(torch.zeros(1).expand(2, 1 << 17, 1 << 16))


@pytest.mark.parametrize(
    "body",
    [
        "n1 = input z0; n2 = add n0 n1",
        "n1 = input s0; n2 = normal n0 n1 n0",
        "n1 = exp n0; n2 = uniform n1 n0 n0",
        "n1 = const inf; n2 = uniform n0 n0 n1",
    ],
)
def test_a_stored_program_cannot_misuse_a_seed(body):
    head, tail = "snncore-program 5; inputs 1 states 1 params 0; n0 = input x", "output n2; next n0"
    with pytest.raises(ValueError, match="seed is no plain operand"):
        Program.load(f"{head}; {body}; {tail}; traces; formats - - - -; extras")
