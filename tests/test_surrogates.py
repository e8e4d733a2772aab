import dataclasses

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


def test_half_precision_tensor_keeps_its_dtype():
    u = torch.tensor([-300.0, 0.0], dtype=torch.float16, requires_grad=True)
    spikes = surrogate.ATan()(u)
    spikes.sum().backward()
    assert spikes.dtype == u.grad.dtype == torch.float16
    assert u.grad[0] > 0  # Squaring in float16 would overflow, and give 0.
