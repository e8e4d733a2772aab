"""An autograd.Function as the surrogate, in the styles that papers write theirs in."""

import copy
import inspect
import math
import pickle
import random
import threading

import pytest
import snntorch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import real_peers
import snncore
from real_peers import assert_same, currents, with_gradients
from snncore.compat.spikingjelly import neuron
from snncore.frontend.binding import bind
from snncore.program.recorder import StepRecorder
from snncore.program.trace import symbolic_run
from snncore.testing.oracle import around, assert_matches, fatigue, uniform

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
any_version = real_peers.fixture("sj", real_peers.EVERY_API)
LENS = 0.5


class Window(Function):
    """Its width is a global."""

    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return u.gt(0).float()

    @staticmethod
    def backward(ctx, gradient):
        (u,) = ctx.saved_tensors
        return gradient.clone() * (abs(u) < LENS).float() / (2 * LENS)


class Triangle(Function):
    """It saves a number as a tensor."""

    @staticmethod
    def forward(ctx, u, width):
        spikes = (u > 0).float()
        ctx.save_for_backward(u, spikes, torch.tensor([width]))
        return spikes

    @staticmethod
    def backward(ctx, gradient):
        u, _, width = ctx.saved_tensors
        width = width[0].item()
        return gradient * (width - u.abs()).clamp(min=0) / width**2, None


class Masked(Function):
    @staticmethod
    def forward(ctx, u):
        ctx.u = u
        spikes = torch.zeros_like(u)
        spikes[u > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx, gradient):
        passed = gradient.clone()
        passed[ctx.u < -0.5] = 0
        passed[ctx.u > 0.5] *= 0.25
        near = ctx.u.abs() < 0.2
        passed[near] = gradient[near] * (2 - ctx.u[near])
        return passed


class InPlace(Function):
    """It saves only when it must, as SpikingJelly's do."""

    @staticmethod
    def forward(ctx, u, alpha):
        if u.requires_grad:
            ctx.save_for_backward(u)
            ctx.alpha = alpha
        return (u >= 0).to(u)

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        passed = None
        if ctx.needs_input_grad[0]:
            passed = ctx.saved_tensors[0].mul(math.pi / 2 * ctx.alpha).pow_(2).add_(1).reciprocal_()
            passed *= gradient
        return passed, None


class Ternary(Function):
    @staticmethod
    def forward(u, level=0.3):
        return torch.sign(u) * (u.abs() > level)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx, gradient):
        u, output = ctx.saved_tensors
        return torch.where(u.abs() < 1, gradient, 0.1 * gradient * output), None


class Counts(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, u, low, high):
        ctx.bounds = low, high
        ctx.save_for_backward(u)
        return torch.round(torch.clamp(u, min=low, max=high))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        (u,), (low, high) = ctx.saved_tensors, ctx.bounds
        return gradient.masked_fill((u < low) | (u > high), 0), None, None


class Gaussians(Function):
    """Its constants are on the class, and one is a tensor that it makes."""

    height, sigmas = 0.15, (0.5, 3.0)

    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return u.ge(0).type_as(u)

    @staticmethod
    def backward(ctx, gradient):
        def bell(sigma):
            root = torch.sqrt(2 * torch.tensor(math.pi))
            return torch.exp(-(ctx.saved_tensors[0] ** 2) / (2 * sigma**2)) / root / sigma

        narrow, wide = map(bell, Gaussians.sigmas)
        return gradient * narrow - gradient * wide * Gaussians.height


class WithThreshold(Function):
    """Two of its arguments get gradients."""

    @staticmethod
    def forward(ctx, h, threshold):
        ctx.save_for_backward(h - threshold)
        return (h >= threshold).to(h)

    @staticmethod
    def backward(ctx, gradient):
        passed = gradient * torch.sigmoid(-ctx.saved_tensors[0].abs())
        return passed, -0.5 * passed if ctx.needs_input_grad[1] else None


class ThreeOutputs(Function):
    @staticmethod
    def forward(ctx, u):
        up, down, size = (u > 0).to(u), (u < -0.5).to(u), u.abs()
        ctx.mark_non_differentiable(size)
        ctx.save_for_backward(u)
        return up, down, size

    @staticmethod
    def backward(ctx, up, down, _):
        return up * ctx.saved_tensors[0].cos() - 0.5 * down


class Through(Function):
    """It returns what it is given, and calls another Function."""

    forward = staticmethod(lambda ctx, u: Window.apply(u))
    backward = staticmethod(lambda ctx, gradient: gradient)


def three_outputs(u):
    up, down, size = ThreeOutputs.apply(u)
    return up - down * size


def by_detaching(u):
    soft = torch.atan(math.pi * u) / math.pi + 0.5
    return ((u >= 0).float() - soft).detach() + soft


STYLES = {
    "window": Window.apply,
    "triangle": lambda u: Triangle.apply(u, 0.75),
    "masked": Masked.apply,
    "in place": lambda u: InPlace.apply(u, 2.0),
    "ternary": Ternary.apply,
    "counts": lambda u: Counts.apply(3 * u, 0, 4),
    "gaussians": Gaussians.apply,
    "two gradients": lambda u: WithThreshold.apply(2 * u, u.tanh()),
    "three outputs": three_outputs,
    "through": Through.apply,
    "by detaching": by_detaching,
}


def lif_with(fire):
    def step(x, v, *, decay):
        h = decay * v + x
        s = fire(h - 1)
        return s, h - 0.5 * s

    return step


def stepped(node, x):
    """The node's own Python, under autograd."""
    spikes = torch.stack([*map(node.single_step_forward, x)])
    return with_gradients([spikes, node.v], [x, *node.parameters()])


def fused(node, x):
    return with_gradients([node.multi_step_forward(x), node.v], [x, *node.parameters()])


@pytest.mark.parametrize("style", STYLES)
def test_in_a_step(style, kernel_backend, device):
    step, x = lif_with(STYLES[style]), uniform(6, 3, 20, high=1.3, device=device)
    params = {"decay": around(0.5, 20, device=device)}
    assert snncore.explain(snncore.Neuron(step, params), x).backend == kernel_backend
    assert assert_matches(step, x, params, exact=style != "by detaching").std() > 0


@pytest.mark.parametrize("style", STYLES)
def test_in_a_node(style, quick_kernels, device):
    node = neuron.ParametricLIFNode(surrogate_function=STYLES[style]).to(device, torch.float64)
    x = currents(6, 3, 20, device=device)
    assert snncore.explain(node, x).backend != "reference"
    assert_same(fused(copy.deepcopy(node), x), stepped(node, x), 1e-5)


@pytest.mark.parametrize("style", ["window", "masked", "counts"])
def test_through_convert(sj, style, quick_kernels):
    x = currents(6, 3, 20)
    makers = (
        lambda: sj.neuron.LIFNode(surrogate_function=STYLES[style]),
        lambda: snntorch.Leaky(0.8, spike_grad=STYLES[style], init_hidden=True),
    )
    for make in makers:
        ours, real = snncore.convert(make()), make()
        assert snncore.explain(ours, x).backend != "reference"
        results = (with_gradients([torch.stack([*map(node, x)])], [x]) for node in (ours, real))
        assert_same(*results, 1e-5)


@settings(max_examples=15)
@given(first=st.sampled_from([*STYLES]), second=st.sampled_from([*STYLES]), seed=st.integers(0, 9))
def test_two_in_one_step(quick_kernels, first, second, seed):
    def step(x, v, *, threshold):
        s = STYLES[first](v + x - threshold)
        return s, 0.5 * (v + x) - WithThreshold.apply(STYLES[second](v - s) + x, threshold)

    torch.manual_seed(seed)
    assert_matches(step, uniform(4, 30), {"threshold": around(0.9, 30)}, exact=False)


def test_as_a_built_in_s_surrogate(backend, device):
    ours, x = snncore.LIF(surrogate=Window.apply), uniform(6, 3, 20, high=3, device=device)
    expected = with_gradients([snncore.LIF(surrogate=snncore.surrogate.Rect(strict=True))(x)], [x])
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    for layer in (ours, pickle.loads(pickle.dumps(ours)), compiled):
        assert_same(with_gradients([layer(x)], [x]), expected, 1e-6)
    ours.surrogate = Masked.apply
    assert_same(*(with_gradients([layer(x)], [x]) for layer in (compiled, ours)), 1e-6)


def test_as_a_parameter_of_scan(kernel_backend, device):
    def run(x, function):
        return snncore.scan(fatigue, x, {"decay": 0.5, "cost": 0.2, "surrogate": function}).spikes

    torch.compiler.reset()
    x, compiled = uniform(4, 9, device=device), torch.compile(run, backend="eager")
    for function in (Window, Masked):
        params = {"decay": 0.5, "cost": 0.2, "surrogate": function.apply}
        spikes = assert_matches(fatigue, x, params)
        found = with_gradients([compiled(x, function.apply)], [x])
        assert_same(found, with_gradients([run(x, function.apply)], [x]))
        assert torch.equal(found[0], spikes)


def test_under_compile(quick_kernels, device):
    node = neuron.MultiStepLIFNode(surrogate_function=Window.apply)
    layer = snncore.Neuron(lif_with(Masked.apply), {"decay": 0.5})
    plain = nn.Sequential(node, layer).to(device)
    model, x = copy.deepcopy(plain), uniform(6, 3, 20, high=4, device=device)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="snncore", fullgraph=True)
    for function in (Window, Gaussians):
        model[0].surrogate_function = node.surrogate_function = function.apply
        snncore.reset(nn.ModuleList([model, plain]))
        assert_same(*(with_gradients([net(x)], [x]) for net in (compiled, plain)), 1e-6)


def test_its_spikes_are_known_to_be_bits():
    def is_binary(fire):
        return bind(lif_with(fire), 1, {"decay": 0.5}, ()).step.program.is_binary

    assert [is_binary(STYLES[name]) for name in ("window", "masked", "ternary")] == [1, 1, 0]


def test_what_its_backward_reads_is_followed(quick_kernels, monkeypatch):
    x, step = uniform(4, 30), lif_with(lambda u: Window.apply(u) + Gaussians.apply(u))
    node = neuron.IFNode(surrogate_function=Window.apply)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "LENS", 0.2),
        lambda: monkeypatch.setattr(Gaussians, "height", 0.9),
        lambda: monkeypatch.setattr(Window, "backward", staticmethod(lambda ctx, g: 0.3 * g)),
    ]
    for change in changes:
        change()
        assert_matches(step, x, {"decay": 0.5})
        found = fused(node, x)
        node.reset()
        assert_same(found, stepped(node, x), 1e-5)
        node.reset()


def test_a_trace_made_with_no_grad_has_the_gradient(quick_kernels):
    step, x = lif_with(STYLES["in place"]), uniform(4, 30)
    with torch.inference_mode():
        snncore.scan(step, x.detach(), {"decay": 0.5})
    assert_matches(step, x, {"decay": 0.5})


def function(backward, forward=lambda ctx, u: (u > 0).to(u)):
    def saving(ctx, u):
        ctx.u = u
        return forward(ctx, u)

    methods = {"forward": staticmethod(saving), "backward": staticmethod(backward)}
    return type("Odd", (Function,), methods), backward


class Dirty(Function):
    @staticmethod
    def forward(ctx, u):
        return u.gt_(0)

    backward = staticmethod(lambda ctx, gradient: gradient)


class Moody(Function):
    @staticmethod
    def forward(ctx, u):
        return (u > 0.1 * u.requires_grad).to(u)

    backward = staticmethod(lambda ctx, gradient: gradient)


REFUSED = {
    "`mean`.*one neuron at a time": function(lambda ctx, g: g * ctx.u / ctx.u.abs().mean()),
    "`poisson`": function(lambda ctx, g: g * torch.poisson(ctx.u.abs()).ge(0)),
    "Odd is not linear": function(lambda ctx, g: g.clamp(-100, 100)),
    "not linear in its incoming": function(lambda ctx, g: g * g),
    "not linear.*slope": function(lambda ctx, g: g + 0.1),
    "not linear.*clip": function(lambda ctx, g: torch.where(ctx.u > 0, g, 1e-3)),
    "backward of Odd": function(lambda ctx, g: torch.ones_like(ctx.u)),
    "Dirty changes its input in place": (Dirty, Dirty.forward),
    "Moody computes depends on what requires grad": (Moody, Moody.forward),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_no_slope_can_stand_for(reason, quick_kernels):
    (odd, culprit), x = REFUSED[reason], currents(4, 30)
    message = rf'(?s){reason}.*"{__file__}", line {inspect.getsourcelines(culprit)[1]}\b'
    with pytest.raises(snncore.TraceError, match=message):
        snncore.scan(lif_with(odd.apply), x, {"decay": 0.5})
    node = neuron.IFNode(surrogate_function=odd.apply)
    with pytest.warns(RuntimeWarning, match=message):
        found = fused(node, x)
    node.reset()
    assert_same(found, stepped(node, x))


def resetting(x, v):
    h = v + x - 15  # Far from the values that validation draws.
    s = Masked.apply(h)
    h[s > 0] = 0
    return s, h


class ChargingInPlace(neuron.BaseNode):
    def single_step_forward(self, x):
        self.v_float_to_tensor(x)
        self.v += x
        return Masked.apply(self.v)


class Aliasing(neuron.IFNode):
    def single_step_forward(self, x):
        self.v_float_to_tensor(x)
        self.v += x * (x > 15)
        return self.v


def test_a_later_change_to_what_it_keeps_is_refused():
    with pytest.raises(snncore.TraceError, match=r"(?s)Masked keeps for its backward.*h\[s > 0\]"):
        snncore.Neuron(resetting)
    for node in (ChargingInPlace(), Aliasing()):
        assert "still has that tensor" in snncore.explain(node, torch.ones(2)).refused["numba"][0]


def test_a_patch_to_a_library_s_function_is_followed(sj, quick_kernels, monkeypatch):
    x, halving = currents(6, 20), staticmethod(lambda ctx, gradient: (gradient / 2, None))
    reals = [sj.neuron.LIFNode(), snntorch.Leaky(0.8, init_hidden=True)]
    converted = [snncore.convert(copy.deepcopy(real)) for real in reals]
    for node in (*reals, *converted):
        node(x[0].detach())
    monkeypatch.setattr(sj.surrogate.sigmoid, "backward", halving)
    monkeypatch.setattr(snntorch.surrogate.ATan, "backward", halving)
    with pytest.warns(RuntimeWarning, match="Python loop.*patched"):
        found = [with_gradients([torch.stack([*map(node, x)])], [x]) for node in converted]
    for ours, real in zip(found, reals, strict=True):
        assert_same(ours, with_gradients([torch.stack([*map(real, x)])], [x]), 1e-5)
    with pytest.raises(AttributeError, match="your own autograd"):
        neuron.surrogate.sigmoid.backward = halving


def test_a_backward_that_draws_runs_as_a_loop(quick_kernels):
    odd, _ = function(lambda ctx, g: g * random.random())
    with pytest.warns(RuntimeWarning, match="Python loop.*random"):
        snncore.scan(lif_with(odd.apply), uniform(4, 3), {"decay": 0.5})


def test_a_backward_that_differs_on_tensors_is_noticed():
    odd, _ = function(lambda ctx, g: g * (1 + torch.is_tensor(g)))
    with pytest.raises(snncore.TraceError, match="other results or gradients"):
        snncore.scan(lif_with(odd.apply), uniform(4, 3), {"decay": 0.5})


def test_an_instance_on_a_module_serves_too(quick_kernels):
    class Quantizer(nn.Module):
        def __init__(self):
            super().__init__()
            with pytest.warns(DeprecationWarning, match="instantiated"):
                self.function = Counts()

        def forward(self, u):
            return self.function.apply(3 * u, 0, 4) / 4

    node, x = neuron.LIFNode(surrogate_function=Quantizer()), currents(5, 30)
    found = fused(node, x)
    node.reset()
    assert_same(found, stepped(node, x))


@pytest.mark.parametrize("spike", [Window.apply, Ternary.apply])
def test_an_apply_that_was_bound_before_the_trace(spike, quick_kernels, device):
    def step(x, v):
        return spike(v + x - 0.4), 0.5 * (v + x)

    def stopped(x, v):
        with torch.no_grad():
            spikes = spike(x)
        return spikes + v, v + x

    assert_matches(step, uniform(5, 7, device=device), {})
    with pytest.raises(snncore.TraceError, match=r"it uses torch\.no_grad"):
        snncore.scan(stopped, uniform(5, 7, device=device))


def test_other_threads_and_later_calls_get_torch_s_own_apply():
    seen, before = [], dict(vars(type(Function)))

    def beside():
        seen.append(type(Window.apply(torch.ones(2, requires_grad=True)).grad_fn).__name__)

    with symbolic_run(StepRecorder()):
        (thread := threading.Thread(target=beside)).start()
        thread.join()
    assert seen == ["WindowBackward"]
    assert vars(type(Function)) == before


def masking(mask):
    """A Function whose backward is `mask(gradient, u)`."""

    class Masked(Function):
        @staticmethod
        def forward(ctx, u):
            ctx.save_for_backward(u)
            return u.gt(0).to(u)

        backward = staticmethod(lambda ctx, gradient: mask(gradient, ctx.saved_tensors[0]))

    return Masked.apply


def assigned(gradient, u):
    passed = gradient.clone()
    passed[u.abs() > 0.5] = 0
    return passed


MASKS = {
    "assigned": assigned,
    "filled": lambda g, u: (g * (1 - u.abs())).masked_fill_(u.abs() > 0.5, 0),
    "nested": lambda g, u: torch.where(u > 0, torch.where(u < 0.5, g, 0), 0) * 2,
    "summed": lambda g, u: assigned(g, u) + assigned(g, u - 0.2) / 3,
    "two ways": lambda g, u: torch.where(u > 0, g, assigned(g, u)),
}


def rate_with_an_infinite_slope(spikes, x):
    """The gradient of a square root, which is infinite for each silent neuron."""
    return torch.autograd.grad(spikes.sum(0).sqrt().sum(), x)[0]


@pytest.mark.parametrize("name", MASKS)
def test_a_masked_gradient_is_zero_where_an_infinite_one_arrives(name, kernel_backend, device):
    def step(x, v, *, fire):
        spikes = fire(0.5 * v + x - 1)
        return spikes, (0.5 * v + x) * (1 - spikes.detach())

    x = torch.tensor([-3.0, 1.2, 0.7], device=device).repeat(4, 1, 1).requires_grad_()
    layer = snncore.Neuron(step, {"fire": masking(MASKS[name])})
    found = rate_with_an_infinite_slope(layer(x), x)
    with snncore.use_backend("reference"):
        torch.testing.assert_close(found, rate_with_an_infinite_slope(layer(x), x))
    assert found.any()


def test_spikingjellys_masked_surrogate(sj, quick_kernels):
    x, fire = torch.tensor([-3.0, 1.2]).repeat(4, 1), sj.surrogate.PiecewiseQuadratic()
    node, v, expected = snncore.convert(sj.neuron.IFNode(surrogate_function=fire)), 0, []
    for current in x.requires_grad_():
        expected.append(fire(v + current - 1))
        v = (v + current) * (1 - expected[-1])
    found = (torch.stack(each) for each in ([*map(node, x)], expected))
    torch.testing.assert_close(*(rate_with_an_infinite_slope(each, x) for each in found))


class WidthInATensor(Function):
    @staticmethod
    def forward(ctx, u, width):
        ctx.save_for_backward(u, torch.tensor([width]))
        return (u > 0).to(u)

    @staticmethod
    def backward(ctx, gradient):
        u, width = ctx.saved_tensors
        return gradient * (width[0].item() - u.abs()).clamp(min=0) / math.sqrt(width), None


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_that_needs_a_parameter_as_a_python_number(is_compiled, quick_kernels, device):
    def step(x, v, *, decay, width):
        spikes = WidthInATensor.apply(decay * v + x - 1, 2 * width)
        return spikes, (decay * v + x) * (1 - spikes)

    def run(x, width):
        return snncore.scan(step, x, {"decay": 0.5, "width": width}).spikes

    x = uniform(5, 9, high=2, device=device)
    for width in (0.5, 0.25):
        torch.compiler.reset()
        spikes = (torch.compile(run, backend="snncore") if is_compiled else run)(x, width)
        v, expected = 0, []
        for current in x:
            spike, v = step(current, v, decay=0.5, width=width)
            expected.append(spike)
        assert_same(
            *(with_gradients([each], [x]) for each in (spikes, torch.stack(expected))), 1e-5
        )
    bound = bind(step, 1, {"decay": 0.5, "width": 0.25}, ())
    assert (bound.values, bound.step.loop_reason) == ([0.5], None)
