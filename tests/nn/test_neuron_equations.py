"""Traces worked out from the equations by hand, with none of snncore's code."""

import math

import pytest
import torch

import snncore

E = math.e
EIF_1 = (1 + 1 / E) / 2
EIF_2 = EIF_1 + (1 - EIF_1 + math.exp(EIF_1 - 1)) / 2

# name: (neuron, inputs, charges h, spikes, states after each step)
WORKED = {
    # 0.5; 0.5 + 0.5 reaches the threshold exactly; 0.25; 0.25 + 1.
    "IF": (
        snncore.IF,
        [0.5, 0.5, 0.25, 1],
        [0.5, 1, 0.25, 1.25],
        [0, 1, 0, 1],
        {"v": [0.5, 0, 0.25, 0]},
    ),
    "IF, soft reset": (
        lambda: snncore.IF(v_reset=None),
        [0.75, 0.75, 0.75],
        [0.75, 1.5, 1.25],
        [0, 1, 1],
        {"v": [0.75, 0.5, 0.25]},
    ),
    # (v + x) / 2.
    "LIF": (
        snncore.LIF,
        [1.5, 1.5, 1, 0],
        [0.75, 1.125, 0.5, 0.25],
        [0, 1, 0, 0],
        {"v": [0.75, 0, 0.5, 0.25]},
    ),
    # From v = -1: -1 + 1; 0 - 1/4 + 1; 0.75 - 1.75/4 + 1.
    "LIF, resting at -1": (
        lambda: snncore.LIF(4, decay_input=False, v_reset=-1),
        [1, 1, 1],
        [0, 0.75, 1.3125],
        [0, 0, 1],
        {"v": [0, 0.75, -1]},
    ),
    # k = 1/4: 2/4; 0.5 + 1.5/4; 0.875 + 1.125/4.
    "PLIF": (
        lambda: snncore.PLIF(torch.tensor(4.0, dtype=torch.float64)),
        [2, 2, 2],
        [0.5, 0.875, 1.15625],
        [0, 0, 1],
        {"v": [0.5, 0.875, 0]},
    ),
    # From v = -0.1: -0.1 + (1 + 0.09)/2; 0.445 + (1 - 0.157975)/2; 0.8660125 + (1 + 0.0571677)/2.
    "QIF": (
        snncore.QIF,
        [1, 1, 1],
        [0.445, 0.8660125, 1.394596325078125],
        [0, 0, 1],
        {"v": [0.445, 0.8660125, -0.1]},
    ),
    "EIF": (
        lambda: snncore.EIF(theta_rh=1, v_reset=0),
        [1, 1, 0],
        [EIF_1, EIF_2, 1 / E / 2],
        [0, 1, 0],
        {"v": [EIF_1, 0, 1 / E / 2]},
    ),
    # h: (1.5 - 0.5)/2; 0.5 + (2 - 0.25 - 0.375)/2; -1.484375/2.
    # w: 0.5 + (0.25 - 0.5)/2; 0.375 + (0.59375 - 0.375)/2 + 1; 1.484375 - 1.85546875/2.
    "Izhikevich": (
        lambda: snncore.Izhikevich(v_c=1, v_rest=0, w_rest=0.5, a=0.5, b=1),
        [1.5, 2, 0],
        [0.5, 1.1875, -0.7421875],
        [0, 1, 0],
        {"v": [0.5, 0, -0.7421875], "w": [0.375, 1.484375, 0.556640625]},
    ),
    "SynapticLIF": (
        snncore.SynapticLIF,
        [0.5, 0.25, 0],
        [0.5, 1.1, 0.52],
        [0, 1, 0],
        {"v": [0.5, 0, 0.52], "i": [0.5, 0.65, 0.52]},
    ),
    # w: 0; 0.5*1.2 + 1; 0.98*1.6 + 0.5*0.22.  v: 1.2; 0.9*0.2 + 0.1*0.4; 0.9*0.22 - 0.1678.
    "AdaptiveLIF": (
        snncore.AdaptiveLIF,
        [12, 2, 0],
        [1.2, 0.22, 0.0302],
        [1, 0, 0],
        {"v": [1.2, 0.22, 0.0302], "w": [0, 1.6, 1.678], "s": [1, 0, 0]},
    ),
    # 2.5 rounds to the even 2, 6.125 is cut at 4, and a negative charge emits nothing.
    "IntegerLIF": (
        snncore.IntegerLIF,
        [2.5, 6, -1],
        [2.5, 6.125, -0.46875],
        [2, 4, 0],
        {"v": [0.5, 2.125, -0.46875]},
    ),
    "LeakyIntegrator": (snncore.LeakyIntegrator, [4, 4, 0], [2, 3, 1.5], [2, 3, 1.5], {}),
}


@pytest.mark.parametrize("name", WORKED)
def test_trace(backend, device, name):
    make, inputs, charges, spikes, states = WORKED[name]
    x = torch.tensor(inputs, dtype=torch.float64, device=device).unsqueeze(1)
    result = make().to(device).scan(x, record=["h", *states])
    assert result.spikes.flatten().tolist() == spikes
    for traced, values in {"h": charges, **states}.items():
        assert result.traces[traced].flatten().tolist() == pytest.approx(values, abs=1e-12)
    for traced, values in states.items():
        assert result.state[traced].item() == pytest.approx(values[-1], abs=1e-12)


@pytest.mark.parametrize(("detach_reset", "first"), [(True, 0.75), (False, 0.625)])
def test_lif_gradient(backend, device, detach_reset, first):
    # With slope 1, ds2/dx1 = 1/2 * dv1/dh1 * 1/2, where dv1/dh1 = 1 - h1 = 1/2 unless detached.
    layer = snncore.LIF(surrogate=snncore.surrogate.StraightThrough(), detach_reset=detach_reset)
    x = torch.ones(2, 1, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.flatten().tolist() == [first, 0.5]


def test_integer_lif_has_slope_one_on_the_closed_range(backend, device):
    x = torch.tensor([[-0.1, 0, 1.3, 4, 4.1]], device=device, requires_grad=True)
    snncore.IntegerLIF()(x).sum().backward()
    assert x.grad.tolist() == [[0, 1, 1, 1, 0]]
