"""`Stream`. The oracle is the model itself on the whole sequence."""

import copy
import gc
import pickle
import random
import resource
import sys

import onnxruntime
import pytest
import snntorch
import torch
from causal_models import MODELS, in_turn, linear, noisy_neuron, recurrent, stack
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import pairwise
import snncore
from compiled_models import Net, assert_equal, each, lif, norm, slow
from layer_zoo import LAYERS, network
from loop_styles import FIXED_STEPS, STYLES
from looping import BATCH, SIZE, sequence
from snncore.testing.recurrence import conductances
from torch_versions import LIFTS_LOOPS

pytestmark = pytest.mark.usefixtures("quick_kernels")
lifts_loops = pytest.mark.skipif(not LIFTS_LOOPS, reason="this torch traces each step")


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])
    torch.compiler.reset()


def between(function):
    """A model with the function between two layers of neurons."""

    def body(net, x):
        return net.layers[2](function(net.layers[:2](x)))

    return lambda: in_turn(body, linear(), lif(), snncore.LeakyIntegrator())


def images(net, x):
    y = net.first(x).view(*x.shape[:2], 1, 2, 2)
    y = net.second(each(net.convs, y))
    tokens = y.flatten(2).transpose(0, 1).reshape(-1, 8)  # The batch is outside the steps.
    return net.third(net.norm(tokens).view(BATCH, -1, 8).transpose(0, 1)), {"rate": y.mean(2)}


def images_net():
    convs = nn.Conv2d(1, 8, 2, padding=1), norm(channels=8), nn.ReLU(True), nn.MaxPool2d(2)
    neurons = {"first": lif(), "second": snncore.PLIF(v_threshold=0.2), "third": lif()}
    return Net(images, convs=nn.Sequential(*convs), norm=nn.LayerNorm(8), **neurons)


def in_place(y):
    total = torch.zeros_like(y)
    total += y
    total[..., 0] = y[..., 1] * 2
    return total.mul_(0.7)


def two_currents(net, x):
    return net.layers[0](x.abs(), torch.ones_like(x[:1]), x.flip(-1).abs() / 4)


def fed_twice():
    neuron = snncore.Neuron(conductances, {"surrogate": snncore.surrogate.ATan()}, inputs=3)
    return in_turn(two_currents, snncore.Recurrent(neuron, SIZE, into=["inh", "exc"]))


def long_filters():
    delay = snncore.Delay(SIZE, 3, stateful=True)
    return stack(snncore.Filter(torch.randn(40, SIZE) / 3), delay, snncore.LeakyIntegrator())


CAUSAL = {name: MODELS[name][0] for name in ("stateful", "delays", "hidden spikes")}
CAUSAL |= {
    "recurrent": lambda: stack(
        linear(), recurrent(), linear(), recurrent(snncore.AdaptiveLIF(v_threshold=0.1))
    ),
    "batch first inside": lambda: in_turn(
        lambda net, x: net.layers(x.transpose(0, 1)).transpose(0, 1),
        *(
            linear(),
            recurrent(lif(batch_first=True)),
            snncore.DelayLinear(SIZE, 2, 0, batch_first=True),
        ),
    ),
    "images": images_net,
    "in place": between(in_place),
    "any function": between(lambda y: y.cumsum(-1).sort(-1).values + y.max(-1, True).values),
    "einsum": between(lambda y: torch.einsum("tbi,tbj->tbij", y, y + 1).sum(2)),
    "a difference": between(lambda y: y - functional.pad(y, (0, 0, 0, 0, 2, 0))[:-2]),
    "the first step": between(lambda y: torch.cat([y[:2] * 2, y[2:]]) - y[0]),
    "a long shift": between(lambda y: functional.pad(y, (0, 0, 0, 0, 8, 0))[: len(y)]),
    "two currents": fed_twice,
    "long filters": long_filters,
    "no state": lambda: stack(linear(), nn.Dropout(), nn.Softmax(-1)),
}
QUICK = {"recurrent", "delays", "images", "in place", "a difference", "the first step"}


def streamed(stream, x):
    return [*map(torch.stack, zip(*(tree_leaves(stream(step)) for step in x), strict=True))]


def whole(model, x):
    snncore.reset(model.eval())
    with torch.no_grad():
        return tree_leaves(model(x))


def assert_streams(model, example, x):
    """Also resets one sample halfway. Returns the stream."""
    stream, expected = snncore.Stream(model, example), whole(model, x)
    assert all(each.std() > 0 for each in expected)
    assert_equal(streamed(stream, x), expected)
    stream.reset()
    half, mask = len(x) // 2, torch.arange(x.shape[1]) == 1
    streamed(stream, x[:half])
    stream.reset(mask)
    for found, going_on, anew in zip(
        streamed(stream, x[half:]), expected, whole(model, x[half:]), strict=True
    ):
        assert_equal(found[:, ~mask], going_on[half:, ~mask])
        assert_equal(found[:, mask], anew[:, mask])
    return stream


def assert_file_streams(stream, x, path):
    stream.reset()
    stream.to_onnx(path)
    session, state = onnxruntime.InferenceSession(path), stream.state
    assert [each.name for each in session.get_inputs()] == ["x", *state]
    values = [each.cpu().numpy() for each in state.values()]
    for step in x:
        found = session.run(
            None, dict(zip(["x", *state], [step.cpu().numpy(), *values], strict=True))
        )
        expected = [*tree_leaves(stream(step)), *stream.state.values()]
        torch.testing.assert_close([*map(torch.from_numpy, found)], expected, check_device=False)
        values = found[len(found) - len(state) :]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pairwise.marks(x in QUICK)) for x in CAUSAL]
)
def test_it_equals_the_model(name, device):
    model = CAUSAL[name]().to(device, torch.float64)
    assert_streams(model, sequence(device, 5), sequence(device, 50, 1))


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pairwise.marks(x == "LIFNode")) for x in LAYERS]
)
def test_each_kind_of_layer(name, device):
    model = network(name).to(device, torch.float64)
    assert_streams(model, sequence(device, 3), sequence(device, 12, 1))


def test_each_backend_binds_its_kernels(backend, device):
    model, x = stack(linear(), recurrent(), snncore.PLIF(v_threshold=0.1)), sequence(device, 8)
    stream = assert_streams(model.to(device, torch.float64), x[:1], x)
    assert [*stream.state] == ["layers.1.v", "layers.1.feedback", "layers.2.v"]


class Looped(nn.Module):
    """A style's first result, with time first."""

    def __init__(self, style):
        super().__init__()
        self.style, self.axis = style, style.shape.index("T")

    def forward(self, x):
        y = tree_leaves(self.style(x.movedim(0, self.axis)))[0]
        return y.movedim(y.shape.index(len(x)), 0)


STREAMED_STYLES = (
    *("enumerate_and_write", "layers_in_lists", "feedback", "norm_in_loop", "script_helper"),
    *("integer_spikes", "snntorch_sequential", "snntorch_recurrent", "snntorch_hidden", "sinabs"),
    *("spikingjelly_helper", "norse_cells", "norse_sequential", "norse_layers"),
)


def looped(name, device, dtype=torch.float64):
    """The model, an example and a longer input."""
    model = Looped(STYLES[name]().to(device, dtype))
    inputs = [model.style.example(n)[0].movedim(model.axis, 0).to(dtype) for n in (FIXED_STEPS, 22)]
    return model, *inputs


@lifts_loops
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pairwise.marks(x in ("feedback", "snntorch_recurrent")))
        for x in STREAMED_STYLES
    ],
)
def test_a_lifted_loop(name, device):
    model, example, x = looped(name, device)
    if hasattr(model.style, "T"):  # Its loop runs to that.
        model.register_forward_pre_hook(lambda model, x: setattr(model.style, "T", len(x[0])))
    assert_streams(model, example, x)


def integrating(step):
    """A loop with a step that takes a voltage, `t` and the layers."""

    def body(net, x):
        v, outputs = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            v = step(0.5 * v + net.layers[0](x[t]), t, net.layers)
            outputs.append(v)
        return torch.stack(outputs)

    return in_turn(body, linear(), linear())


@slow
@lifts_loops
def test_a_loop_may_change_after_the_example_only_at_a_known_step(device):
    model = integrating(lambda v, t, _: v * 1.5 if t > 30 else v).to(device, torch.float64)
    assert_streams(model, sequence(device, 5), sequence(device, 80, 1))
    model = integrating(lambda v, t, _: v * 0 if t % 100 == 99 else v).to(device, torch.float64)
    with pytest.raises(snncore.SnnError, match="needs the step's number"):
        snncore.Stream(model, sequence(device, 5))


@slow
@lifts_loops
@pytest.mark.parametrize(
    "step",
    [
        lambda v, t, layers: (v + layers[1](v.tanh())).float(),
        lambda v, t, layers: layers[1](layers[1](v).tanh()).float(),
    ],
)
def test_a_loop_keeps_the_autocast_of_its_example(step, device):
    model, x = integrating(step).to(device), sequence(device, 6).float()
    with torch.autocast(x.device.type, torch.bfloat16):
        stream, expected = snncore.Stream(model, x), whole(model, x)
    torch.testing.assert_close(streamed(stream, x), expected, rtol=0.016, atol=0.016)


@slow
def test_integers_that_are_all_alike_in_the_example(device):
    model = in_turn(lambda net, x: net.layers(x.transpose(1, 2).double()).transpose(1, 2), lif())
    x = torch.randint(2, (12, SIZE, SIZE), device=device)
    assert_streams(model, 0 * x[:5], x)


@slow
def test_a_draw_with_no_time_axis_holds_until_a_reset(device):
    model = in_turn(lambda net, x: net.layers(x) + torch.rand(x.shape[1:], device=x.device), lif())
    stream = snncore.Stream(model, x := torch.zeros(5, BATCH, SIZE, device=device))
    (first,), mask = streamed(stream, x), torch.arange(BATCH) == 1
    stream.reset(mask)
    assert (first == first[0]).all()
    assert (stream(x[0]) != first[0]).all(1).tolist() == mask.tolist()


@lifts_loops
def test_a_model_of_one_step_needs_over_time(device):
    cells = [snntorch.Leaky(0.8, 0.3, init_hidden=True) for _ in range(2)]
    model, x = nn.Sequential(linear(), cells[0], linear(), cells[1]), sequence(device, 9).float()
    with pytest.raises(snncore.SnnError, match=r"Leaky takes one time step.*over_time"):
        snncore.Stream(model.to(device), x)
    found = streamed(snncore.Stream(snncore.over_time(model), x), x)
    assert torch.equal(found[0], torch.stack([model(step) for step in x]))


@slow
@settings(max_examples=12)
@given(st.integers(0, 9999), st.integers(1, 3), st.sampled_from([1, 2, SIZE, 9]))
def test_random_stacks(seed, batch, steps):
    torch.manual_seed(seed)
    torch.compiler.reset()
    makers = [
        *(linear, lif, recurrent, nn.Tanh, lambda: nn.LayerNorm(SIZE), snncore.SynapticLIF),
        lambda: recurrent(delay=snncore.Delay(SIZE, 2), self_connections=False),
        *(
            lambda: snncore.Delay(SIZE, 4),
            lambda: snncore.DelayLinear(SIZE, SIZE, 2, stateful=True),
        ),
    ]
    layers = [make() for make in random.Random(seed).choices(makers, k=4)]
    model = stack(*layers, snncore.LeakyIntegrator()).double()
    x = 2 * torch.rand(15, batch, SIZE, dtype=torch.float64)
    assert_equal(streamed(snncore.Stream(model, x[:steps]), x), whole(model, x))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pairwise.marks(x == "recurrent"))
        for x in ("recurrent", "delays", "images", "the first step", "norse_cells", "feedback")
    ],
)
def test_its_file_takes_the_same_steps(name, device, tmp_path):
    if name in STYLES and not LIFTS_LOOPS:
        pytest.skip("this torch traces each step")
    if name in STYLES:
        model, example, x = looped(name, device, torch.float32)
    else:
        model, x = CAUSAL[name]().to(device), sequence(device, 9).float()
        example = x
    assert_file_streams(snncore.Stream(model, example), x, tmp_path / "step.onnx")


def cleared_late(y):
    y = y.clone()
    y[99:] = 0
    return y


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda y: y - y.mean(0), r"mean at test_stream.py:\d+, in .*y.mean\(0\).* across time"),
        (lambda y: y.flip(0), "flip at .* reads across time"),
        *(
            pytest.param(*case, marks=pairwise.marks())
            for case in [
                (lambda y: y.cumsum(0), "cumsum at .* reads across time"),
                (lambda y: y.softmax(0), "softmax at .* reads across time"),
                (lambda y: y + y[-1], "add at .* reads across time"),
                (lambda y: y.roll(1, 0), "roll at .* reads across time"),
                (lambda y: torch.cat([y[1:], y[:1]]), "cat at .* adds steps at the end"),
                (lambda y: y * torch.arange(len(y)).to(y)[:, None, None], "mul at .* across time"),
                (
                    lambda y: each(
                        lambda z: functional.batch_norm(z, None, None, training=True), y
                    ),
                    "batch_norm at",
                ),
                (lambda y: y.transpose(0, 1), "takes an axis as its time steps that is not"),
                (lambda y: y.mul(0).long().cumsum(0).to(y), "cumsum at .* reads across time"),
                (lambda y: y.mul(0) / len(y), "truediv at .* depends on T"),
                (lambda y: torch.cat([y[:-2], 3 * y[-2:]]), "its results depend on T"),
                (lambda y: y * (torch.arange(len(y)) > 99)[:, None, None].to(y), "arange at"),
                (lambda y: y * torch.ones(99, 1, 1).to(y)[: len(y)], "getitem at .* each step"),
                (cleared_late, "setitem at .* reads across time"),
                (lambda y: functional.dropout1d(y.transpose(0, 2)).transpose(0, 2), "may share"),
                (lambda y: y * (2 if y.sum() > 0 else 3), "one graph. At test_stream.py"),
                (
                    lambda y: y + random.random(),
                    "one graph|does not|results on the example are off",
                ),
            ]
        ),
    ],
)
def test_it_refuses_what_no_stream_can_do(function, words, device):
    with pytest.raises(snncore.SnnError, match=words):
        snncore.Stream(between(function)().to(device, torch.float64), sequence(device))


def test_it_refuses_the_last_step_as_an_output_but_not_beside_it(device):
    def body(net, x):
        net.rate = (y := net.layers(x)).mean()
        return y if net.is_whole else 2 * y[-1]

    model, x = in_turn(body, linear(), lif()).to(device, torch.float64), sequence(device)
    model.is_whole = False
    with pytest.raises(snncore.SnnError, match=r"getitem at .* lacks an axis of T steps"):
        snncore.Stream(model, x)
    model.is_whole = True
    assert_equal(streamed(snncore.Stream(model, x), x), whole(model, x))


@pytest.fixture
def running(device):
    """A stream after three steps, its input, and the model's output."""
    model, x = stack(linear(), recurrent(), lif(stateful=True)).to(device), sequence(device).float()
    stream = snncore.Stream(model, x)
    streamed(stream, x[:3])
    return stream, x, whole(model, x)[0], model


def test_a_bad_step_or_state_raises_and_changes_nothing(running):
    stream, x, expected, _ = running
    for bad, kind in [
        (x, ValueError),
        (x[0, :1], ValueError),
        (x[0].double(), TypeError),
        ([1], TypeError),
    ]:
        with pytest.raises(kind, match="a step must"):
            stream(bad)
    for bad in ({}, {name: v[:1] for name, v in stream.state.items()}, None):
        with pytest.raises(ValueError, match="with the shapes"):
            stream.state = bad
    with pytest.raises(ValueError, match="mask must have the shape"):
        stream.reset(torch.ones(BATCH + 1, dtype=torch.bool))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(stream)
    with pytest.raises(ValueError, match=r"must be \[T, batch, \.\.\.\]"):
        snncore.Stream(lif(), x[0, 0])
    assert_equal(streamed(stream, x[3:])[0], expected[3:])


def test_it_shares_nothing_with_the_model_its_copies_or_its_outputs(running):
    stream, x, expected, model = running
    saved, other = stream.state, copy.deepcopy(stream)
    nn.init.zeros_(model.layers[0].weight)
    stream(x[3].requires_grad_()).fill_(7)
    with torch.inference_mode(), torch.autocast(x.device.type, torch.bfloat16):
        assert_equal(streamed(stream, x[4:])[0], expected[4:])
    stream.state = saved
    assert_equal([streamed(each, x[3:])[0] for each in (stream, other)], [expected[3:]] * 2)


def test_the_model_keeps_its_mode_and_its_state(device):
    model = stack(linear(), nn.Dropout(), lif(stateful=True)).to(device, torch.float64)
    snncore.compile(model)(x := sequence(device)).sum().backward()
    before, random_state = model.layers[2].carried_state, torch.get_rng_state()
    stream = snncore.Stream(model, x)
    assert model.layers[1].training
    assert_equal(
        [dict(model.layers[2].carried_state), torch.get_rng_state()], [dict(before), random_state]
    )
    assert_equal(streamed(stream, x), whole(model, x))


def test_samples_that_meet_are_reset_only_together(device):
    model = between(lambda y: y + y.flip(1))().to(device, torch.float64)
    stream = snncore.Stream(model, sequence(device))
    with pytest.raises(snncore.SnnError, match=r"they meet in its state 'layers\.2\.v'"):
        stream.reset(torch.arange(BATCH) == 0)


def test_each_step_draws_new_numbers(device):
    def body(net, x):
        return net.layers(x), (torch.rand_like(x) < x).to(x), torch.randn(x.shape, device=x.device)

    model, x = in_turn(body, noisy_neuron()).to(device), torch.full((400, 8, SIZE), 0.3).to(device)
    stream, runs = snncore.Stream(model, x[:5]), []
    for _ in range(2):
        stream.reset()
        torch.manual_seed(3)
        runs.append(streamed(stream, x))
    assert_equal(*runs)
    for found, expected in zip(runs[0], whole(model, x), strict=True):
        assert abs(found.mean() - expected.mean()) < 0.04
        assert abs(found.std(0).mean() - expected.std(0).mean()) < 0.04


@pytest.mark.parametrize("steps", [2000, pytest.param(10**6, marks=pytest.mark.long)])
def test_steps_leak_nothing(steps, device, fast_auto):
    model, x = stack(linear(), recurrent(), linear(), lif()).to(device), sequence(device).float()
    stream, frame = snncore.Stream(model, x), x[0].requires_grad_()

    def held(count):
        for _ in range(count):
            stream(frame)
        gc.collect()
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return sys.getallocatedblocks(), x.is_cuda and torch.cuda.memory_allocated(), memory

    before, after = held(100), held(steps)
    assert after[0] < before[0] + 50
    assert after[1] == before[1]
    assert after[2] < before[2] + (1 << 20)
    assert not any(each.requires_grad for each in stream.state.values())
