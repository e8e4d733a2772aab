import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snncore
from snncore.backends.layout import Layout
from snncore.testing.layouts import DENSE, IN_PLACE
from snncore.testing.oracle import (
    assert_matches,
    fatigue,
    fatigue_params,
    uniform,
)


def test_one_neuron_with_no_axis_of_its_own(backend, device):
    assert_matches(fatigue, uniform(5, device=device), fatigue_params(device=device))
    assert snncore.PLIF().to(device)(uniform(5, device=device)).shape == (5,)


@pytest.mark.parametrize("name", DENSE | IN_PLACE)
def test_layout_is_kept_with_no_copy(backend, device, monkeypatch, name):
    monkeypatch.setattr(Layout, "copy_series", None)
    x = (DENSE | IN_PLACE)[name](uniform(4, 2, 3, 4, 5, device=device))
    spikes = snncore.scan(fatigue, x, fatigue_params(3, 1, 1, device=device)).spikes
    torch.autograd.grad(spikes, x, torch.ones_like(spikes))
    assert spikes.stride() == (x.stride() if name in DENSE else x.contiguous().stride())


def test_lazily_negated_input_and_lazily_zero_gradient(backend, device):
    x = torch.complex(*torch.ones(2, 3, 1, device=device)).conj().imag.requires_grad_()
    output = snncore.LeakyIntegrator()(x)
    assert output[0].item() == -0.5
    assert not torch.autograd.grad(output.sgn().sum(), x)[0].any()


@settings(max_examples=25)
@given(
    order=st.permutations(range(4)),
    shape=st.lists(st.integers(1, 3), min_size=3, max_size=3),
    varies=st.lists(st.booleans(), min_size=3, max_size=3),
    dropped=st.integers(0, 3),
)
def test_any_broadcast_in_any_layout(backend, device, order, shape, varies, dropped):
    torch.manual_seed(0)
    like = {"device": device, "dtype": torch.float64}
    back = [order.index(axis) for axis in range(4)]
    x = uniform(2, *shape, **like).permute(order).contiguous().permute(back)
    broadcast = [size if vary else 1 for size, vary in zip(shape, varies, strict=True)][dropped:]
    state = {"f": uniform(*broadcast, high=0.2, **like)}
    assert_matches(fatigue, x, fatigue_params(*broadcast, **like), state)
