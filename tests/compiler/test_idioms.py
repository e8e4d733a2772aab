"""Common idioms of spiking cells stay in one graph, and give the plain model's results."""

import contextlib
import copy
import dataclasses

import pytest
import snntorch
import torch
from spikingjelly.activation_based import functional, neuron
from torch import nn
from torch.autograd import Function
from torch.utils._pytree import tree_leaves

import snncore
from compiled_models import assert_equal, logged
from loop_styles import STYLES, FastSigmoid, Triangle
from snncore.compiler import findings

pytestmark = pytest.mark.filterwarnings("ignore:no neuron of this")
KEEPS_IDIOMS = torch.__version__ >= "2.11"


class Cell(nn.Module):
    def __init__(self, body, **attributes):
        super().__init__()
        self.body, self.weight = body, nn.Parameter(torch.linspace(0.5, 1.5, 4).double())
        self.register_buffer("mode", torch.tensor(0))
        vars(self).update(attributes)

    def forward(self, x):
        return self.body(self, x * self.weight)


def results(model, *inputs):
    model.zero_grad()
    outputs = [*filter(torch.is_tensor, tree_leaves(model(*inputs)))]
    if tracked := [each.sin().sum() for each in outputs if each.requires_grad]:
        sum(tracked).backward()
    states = [*model.buffers(), *filter(torch.is_tensor, vars(model).values())]
    values = [(each.detach().clone(), each.requires_grad) for each in (*outputs, *states)]
    return values, [each.grad for each in model.parameters()]


class Twins:
    """A plain model and a compiled one, which must agree at each call."""

    def __init__(self, model, device, compiled=None):
        self.plain, self.device = model.to(device, torch.float64), device
        self.compiled = compiled or snncore.compile(copy.deepcopy(model))
        self.report, self.lines = findings.Report(self.compiled), []

    def __iter__(self):
        return iter((self.plain, self.compiled))

    def call(self, *inputs, times=1):
        x = torch.linspace(-2, 2, 12, dtype=torch.float64, device=self.device).view(3, 4)
        for _ in range(times):
            with findings.reporting_to(self.report), logged() as log:
                found = results(self.compiled, *inputs or [x])
            self.lines += log.lines
            assert_equal(found, results(self.plain, *inputs or [x]))
        return self

    def assert_whole(self):
        rows = self.report.findings
        if KEEPS_IDIOMS:
            assert [row for row in rows if row.kind == "break" or "nothing in it" in row.text] == []
            assert self.lines
            assert not any("runs uncompiled" in line for line in self.lines)


QUICK = ("snntorch_sequential", "sinabs")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICK)) for name in STYLES]
)
def test_a_style_of_loop_has_no_break(name, device, monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])
    monkeypatch.delattr("snntorch.utils.is_leaky", raising=False)  # Its `reset` creates that.
    plain, compiled = (STYLES[name]().to(device, torch.float64) for _ in range(2))
    twins = Twins(plain, device, snncore.compile(compiled))
    for _ in range(2):
        inputs, _ = (model.example(model.fixed_steps or 2) for model in twins)  # It may set T.
        twins.call(*inputs)
        for model in twins if name != "sinabs" else ():
            snncore.reset(model)
    twins.assert_whole()


# Branches.


def by_mode(cell, x):
    if cell.mode == 0:
        return x + 1
    if 2 < cell.mode:  # noqa: SIM300
        return x * cell.mode
    return x * (cell.mode and 3) + (cell.mode - 1 if cell.mode else 5) + (cell.mode or 7)


def test_a_branch_on_a_buffer_follows_each_change(device):
    twins = Twins(Cell(by_mode), device).call()
    for change in (
        lambda cell: cell.mode.fill_(1),
        lambda cell: cell.mode.data.fill_(3),
        lambda cell: cell.mode.add_(1),
        lambda cell: setattr(cell, "mode", torch.tensor(0, device=device)),
    ):
        for cell in twins:
            change(cell)
        twins.call()
    twins.assert_whole()


@pytest.mark.parametrize(
    "count",
    [
        lambda cell: cell.mode.add_(1),
        lambda cell: cell.mode.data.add_(1),
        lambda cell: cell.mode.view(1).add_(1),
        lambda cell: setattr(cell, "mode", cell.mode + 1),
    ],
)
def test_a_branch_sees_what_forward_has_counted(count, device):
    def body(cell, x):
        x = x + 1 if cell.mode > 1 else x
        count(cell)
        return x * 2 if cell.mode > 1 else x

    Twins(Cell(body), device).call(times=3)


def test_snntorch_with_no_reset_delay(device):
    def body(cell, x):
        return cell.lif(x, cell.lif(x, torch.zeros_like(x))[1])

    model = Cell(body)
    model.lif = snntorch.Leaky(beta=0.8, reset_delay=False)
    twins = Twins(model, device).call()
    for cell in twins:
        cell.lif.reset_mechanism = "zero"
    twins.call().assert_whole()


def test_spikingjelly_resets_in_forward(device):
    def body(cell, x):
        functional.reset_net(cell.lif)
        return cell.lif(x)

    model = Cell(body)
    model.lif = neuron.LIFNode()
    Twins(model, device).call(times=2).assert_whole()


# Histories.


def with_a_leaf(cell, x):
    states = [torch.ones_like(x), cell.weight.detach()]
    v, w = states
    v.requires_grad = True
    w.requires_grad_()
    return states[0] * x, states[1] * 2


def cut_between_steps(cell, x):
    cell.v = cell.v * 0.5 + x
    same, before = cell.v, cell.v * 3
    cell.v.detach_()
    return before + same * x


def cut_between_calls(cell, x):
    cell.v.detach_()
    cell.old, cell.v = cell.v, cell.v * 0.5 + x
    return cell.v * x


def cleared_between_calls(cell, x):
    cell.v.zero_()
    return cut_between_calls(cell, x)


@pytest.mark.parametrize(
    "body", [with_a_leaf, cut_between_steps, cut_between_calls, cleared_between_calls]
)
def test_a_change_of_history_stays_in_the_graph(body, replays):
    model = Cell(body, v=torch.zeros(3, 4, dtype=torch.float64, device=replays.device))
    compiled, plain = replays.pair(model)
    Twins(plain, replays.device, compiled).call(times=5).assert_whole()


def test_a_new_leaf_is_all_that_requires_grad(replays):
    compiled, plain = replays.pair(Cell(with_a_leaf).requires_grad_(False))
    Twins(plain, replays.device, compiled).call(times=5)


def through_another_name(cell, x):
    same = x.contiguous()
    x.detach_()
    return same * cell.weight


def with_an_earlier_view(cell, x):
    v = torch.ones_like(x)
    row = v[0]
    v.requires_grad = True
    return row * 2, x


def growing_again(cell, x):
    cell.v.detach_().add_(x)
    return x * 2


@pytest.mark.parametrize("body", [through_another_name, with_an_earlier_view, growing_again])
def test_a_change_of_history_reaches_each_name_of_the_tensor(body, device):
    model = Cell(body, v=torch.zeros(3, 4, dtype=torch.float64, device=device))
    Twins(model, device).call(times=2)


def test_a_leaf_that_the_model_keeps_gets_its_gradient(replays):
    def body(cell, x):
        cell.v = torch.ones_like(x)
        cell.v.requires_grad = True
        return cell.v * x

    compiled, plain = replays.pair(Cell(body))
    Twins(plain, replays.device, compiled).call(times=5)
    assert_equal(compiled.v.grad, plain.v.grad)


# Masks.


def by_masks(cell, x):
    v, fired = x.clone(), x > 0.5
    v[fired] -= cell.weight[0]
    v[x != 0] = -1 / x[x != 0] * v[x != 0] ** 2
    v[~fired.bool()] = 2 * v[~fired.bool()]
    return v


def test_arithmetic_under_a_mask_stays_in_the_graph(device):
    x = torch.linspace(-2, 2, 9, dtype=torch.float64, device=device)[:8].view(2, 4)  # One is 0.
    Twins(Cell(by_masks), device).call(x).assert_whole()


def flipped(mask):
    mask.copy_(mask.flip(0, 1))
    return 1


@pytest.mark.parametrize(
    "line",
    [
        "v[m] = x[~m]",
        "v[m] = x[m] - x[~m]",
        "v[m] = x[m] / len(x[m])",
        "v[m] = x[m] * x[m].shape[0]",
        "v[m] = x[m] + torch.arange(6, device=x.device)",
        "v[m] = x[m] @ x[m]",
        "v[m] = x.detach()[m] * flipped(m)",
        "v[m] = x[m] * (2 if x.sum() > 0 else 3)",
        "v[m] = cell.weight[0] / x[m]",
        "v[m] = x = x[m] * 2",
        "x -= 9; v[x < 0] = x[x < 0]; v[m] = x[m].flip(0)",
    ],
)
def test_any_other_use_of_a_selection_is_plain(line, device):
    scope = {"torch": torch, "flipped": flipped}
    exec(f"def body(cell, x):\n v, m = x.clone(), x > 0\n {line}\n return v, x", scope)
    Twins(Cell(scope["body"]), device).call()


# What a Function's backward reads.


def test_a_width_in_a_tensor_follows_a_change(device):
    twins = Twins(Cell(lambda cell, x: Triangle.apply(x, cell.width)), device)
    for width in (1.0, 0.3, 0.7):
        for cell in twins:
            cell.width = width
        twins.call()
    twins.assert_whole()


def test_a_constant_that_was_changed_in_place(device):
    def body(cell, x):
        settings = torch.tensor([0.1, 2.0])
        first = settings[0].item()
        settings[1:].mul_(3)
        return x * first * settings[1].item()

    Twins(Cell(body), device).call()


def test_an_attribute_of_a_function_follows_a_change(device, monkeypatch):
    twins = Twins(Cell(lambda cell, x: FastSigmoid.apply(x)), device).call()
    for steepness in (2.0, 3.0):
        monkeypatch.setattr(FastSigmoid, "steepness", steepness)
        twins.call()
    twins.assert_whole()


@dataclasses.dataclass
class Window:
    width: float = 1.0

    def __call__(self, u):
        return u.abs() < self.width


def new_function():
    """A Function that has met a change stays out of graphs, so each test has its own."""

    class Fire(Function):
        @staticmethod
        def forward(ctx, u, slope):
            ctx.u, ctx.slope = u, slope
            return (u > 0).to(u)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.slope(ctx.u), None

    return Fire.apply


def test_an_object_on_ctx_that_is_replaced_and_then_changed(device):
    fire = new_function()
    twins = Twins(Cell(lambda cell, x: fire(x, cell.slope), slope=Window()), device).call()
    for cell in twins:
        cell.slope = Window()
    twins.call().assert_whole()

    def gradient(cell):
        cell.slope.width = 1.0
        spikes = cell(torch.linspace(-2, 2, 12, dtype=torch.float64, device=device).view(3, 4))
        cell.slope.width = 0.3
        return torch.autograd.grad(spikes.sum(), cell.weight)

    with contextlib.suppress(snncore.SnnError):
        assert_equal(*map(gradient, twins))
    assert_equal(*map(gradient, twins))


def test_an_object_on_ctx_that_forward_changes(device):
    fire = new_function()

    def body(cell, x):
        cell.slope.width = 0.3
        spikes = fire(x, cell.slope)
        cell.slope.width = 1.0
        return spikes

    Twins(Cell(body, slope=Window()), device).call(times=2)
