import dataclasses
import pickle

import pytest
import torch

import snncore
from snncore import surrogate
from snncore.testing.oracle import assert_close, assert_matches, uniform
from snncore.testing.surrogates import FORMULAS, GRID


def test_every_surrogate_has_a_formula():
    assert sorted(FORMULAS) == sorted(surrogate.__all__)


@pytest.mark.parametrize("name", FORMULAS)
def test_derivative_called_directly(name):
    arguments, formula = FORMULAS[name]
    slope = getattr(surrogate, name)(*arguments).derivative(torch.tensor(GRID).double())
    assert_close(slope, torch.tensor([formula(u) for u in GRID], dtype=torch.float64))


def test_default_arguments():
    defaults = [dataclasses.asdict(getattr(surrogate, name)()) for name in FORMULAS]
    assert {each.pop("strict") for each in defaults} == {False}
    assert [tuple(each.values()) for each in defaults] == [
        *[(4,), (2,), (1,), (1,), (2,), (1,), (25,), (2,), (1,), (1,)],
        *[(1, 0.01), (4, 1), (2,), (0, 1), (0.3,), (0,), ()],
    ]


def test_surrogate_made_inside_the_step(backend, device):
    def step(x, v):
        s = surrogate.Erf(1.5)(v + x - 1)
        return s, v + x - s

    assert_matches(step, uniform(4, 9, device=device), {})


@dataclasses.dataclass(slots=True)
class Slotted(snncore.Surrogate):
    height: float

    def derivative(self, u):
        return self.height


class Validated(snncore.Surrogate):
    def __init__(self, height):
        self.height = height

    @property
    def height(self):
        return self._height

    @height.setter
    def height(self, value):
        self._height = max(value, 0)

    def derivative(self, u):
        return self.height


@pytest.mark.parametrize("cls", [Slotted, Validated])
def test_surrogate_with_slots_or_a_property(backend, device, cls):
    x = uniform(1, 1, device=device)
    assert torch.autograd.grad(snncore.IF(surrogate=cls(3.0))(x), x)[0].item() == 3


def test_its_numbers_are_run_time_values(backend, device):
    layer = snncore.IF(surrogate=surrogate.LeakyKReLU())
    x = torch.full((1, 2), 2.0, device=device, requires_grad=True)
    for k in (3.0, torch.tensor([5.0, 7.0])):
        layer.surrogate.k = k
        (slope,) = torch.autograd.grad(layer.to(device)(x).sum(), x)
        assert torch.equal(slope.cpu(), torch.ones(1, 2) * k)


@pytest.mark.parametrize("name", FORMULAS)
def test_strict_fires_above_zero_with_the_same_slope(name):
    arguments, formula = FORMULAS[name]
    u = torch.tensor(GRID, dtype=torch.float64, requires_grad=True)
    spikes = getattr(surrogate, name)(*arguments, strict=True)(u)
    assert torch.equal(spikes, (u > 0).double())
    assert_close(torch.autograd.grad(spikes.sum(), u)[0], u.new_tensor([*map(formula, GRID)]))


class Flat(snncore.Surrogate):
    def derivative(self, u):
        return 1


@pytest.mark.parametrize("cls", [surrogate.ATan, surrogate.StraightThrough, Flat])
def test_strict_is_kept_and_can_be_changed(quick_kernels, device, cls):
    layer, x = snncore.IF(surrogate=cls(strict=True)), torch.ones(1, 1, device=device)
    assert repr(layer.surrogate).endswith("strict=True)")
    assert layer(x).item() == pickle.loads(pickle.dumps(layer))(x).item() == 0
    layer.surrogate.strict = False
    assert layer(x).item() == 1
    assert "strict" not in repr(layer)


def test_a_subclass_may_have_its_own_meaning_for_strict(backend, device):
    spike = Flat()
    spike.strict = "about the window"
    assert snncore.IF(surrogate=spike)(torch.ones(1, 1, device=device)).item() == 1


def test_one_that_was_pickled_with_no_attributes():
    spike = object.__new__(surrogate.StraightThrough)
    assert snncore.IF(surrogate=spike, backend="reference")(torch.ones(1, 1)).item() == 1


def test_half_precision_tensor_keeps_its_dtype():
    u = torch.tensor([-300.0, 0.0], dtype=torch.float16, requires_grad=True)
    spikes = surrogate.ATan()(u)
    spikes.sum().backward()
    assert spikes.dtype == u.grad.dtype == torch.float16
    assert u.grad[0] > 0  # Squaring in float16 would overflow, and give 0.
