"""Steps and nodes take the same spellings, and each gives what torch gives."""

import math

import pytest
import torch
from torch.nn import functional

import snncore
from snncore.compat.spikingjelly import neuron
from snncore.program.decompositions import DECOMPOSITIONS
from snncore.testing.oracle import assert_close, assert_matches, loop, uniform

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def augmented(a, b):
    h = a.clone()
    same = h
    h += b
    h *= 0.5
    h -= 0.1
    h /= 3
    h **= 2
    return same + a


def masked(a, b):
    h, p = a.clone(), torch.ones_like(a)
    h[a > 0.5] = 0.25
    h[b < 0] *= 3
    is_positive = b > 0  # The logarithm is NaN elsewhere, and no gradient may show that.
    p[is_positive] = a[is_positive] * b[is_positive].log()
    return h + p


def flags(a, b):
    mask = a > 0
    mask &= b > 0
    mask |= a < -1
    return mask.type_as(a) * b + torch.zeros_like(mask).logical_not() * a


WAYS = {
    "methods": lambda a, b: a.mul(b).add(a, alpha=2).sub(0.5).div(3).pow(2).neg() + b.square(),
    "functions": lambda a, b: (
        torch.div(torch.mul(a, other=b), torch.add(b * b, 1)).reciprocal() ** -1
    ),
    "long names": lambda a, b: a.multiply(b).subtract(a).divide(2).negative().true_divide(3),
    "comparisons": lambda a, b: a.gt(0) * b + a.ge(b) * a + torch.lt(a, b) * b + a.le(0) * b,
    "equality": lambda a, b: a.eq(b) * a + a.ne(0) * b,
    "logic": lambda a, b: torch.logical_and(a, b > 0) * a + (a > 1).logical_or(b.bool()) * b,
    "casts": lambda a, b: a.gt(0).float() * b + (b > 0).to(a.dtype) * a.contiguous(),
    "more casts": lambda a, b: (a > 0).type(torch.float32) * b.to(a.device, dtype=b.dtype),
    "fills": lambda a, b: torch.full_like(a, 0.3) * b + a.clone().zero_() + b.clone().fill_(2) * a,
    "copy": lambda a, b: torch.zeros_like(a, device=a.device).copy_(b) * a,
    "bounds": lambda a, b: a.clip(-1, 1) + b.clamp_min(0) + a.clamp_max(0.5),
    "extremes": lambda a, b: torch.max(a, b) + 2 * a.min(b) + torch.max(a, torch.tensor(0.0)),
    "constants": lambda a, b: torch.tensor(0.1) * a - torch.exp(torch.tensor(0.3)) * b,
    "a constant with an axis": lambda a, b: torch.tensor([0.3], device=b.device).sqrt() * b * a,
    "a constant first": lambda a, b: (
        (torch.tensor(0.5) >= a) * b + torch.tensor(2, device=b.device) ** b
    ),
    "placed constants": lambda a, b: a / torch.tensor(0.3, device=a.device, dtype=b.dtype) + b,
    "a constant's cast": lambda a, b: torch.tensor(0.1, dtype=torch.float64).to(a) * a * b,
    "ceil and hardtanh": lambda a, b: a.ceil() * b + functional.hardtanh(a),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, 0.3) + b.clone().masked_fill_(a > 1, -1),
    "in-place methods": lambda a, b: functional.relu((a * b).add_(1).abs_() - 1, inplace=True),
    "in-place functions": lambda a, b: torch.cos_(a + b) + torch.arctan(a) + b.data * a,
    "rectifiers": lambda a, b: functional.leaky_relu(a, 0.2) + functional.threshold(b, 0.5, -1),
    "more": lambda a, b: torch.heaviside(a.detach(), b.detach()) * a + b.cosh() * a.greater(b),
    "truncation": lambda a, b: (
        torch.div(a, b * b + 0.25, rounding_mode="trunc") * b + (2 * a).trunc() * a + b.frac()
    ),
    "fused arithmetic": lambda a, b: (
        a.addcmul(a, b, value=0.3) + torch.addcdiv(a, b, a * a + 1) + torch.rsub(a, 2)
    ),
    "activations": lambda a, b: (
        functional.relu6(4 * a) + functional.silu(b) * a.sgn() + (b * b + 1).rsqrt()
    ),
    "exclusive or": lambda a, b: ((a > 0) ^ (b > 0)) * a + torch.logical_xor(a, b) * b,
    "augmented": augmented,
    "masked": masked,
    "flags": flags,
}


def pairs(device):
    ties = torch.arange(-2, 2.5, 0.5, dtype=torch.float64)
    values = torch.cat([torch.cartesian_prod(ties, ties), 4 * torch.rand(50, 2).double() - 2])
    return [column.to(device).clone().requires_grad_() for column in values.unbind(1)]


@pytest.mark.parametrize("name", WAYS)
def test_a_step_and_a_node_take_it(name, device, quick_kernels):
    way, (a, b) = WAYS[name], pairs(device)
    if name == "functions":
        a = (a.detach().abs() + 0.5).requires_grad_()
        b = (b.detach().abs() + 0.5).requires_grad_()
    if torch.__version__ < "2.10" and "device" in way.__code__.co_names and name != "more casts":
        with pytest.raises(snncore.TraceError, match=r"Leave out device=.*torch 2\.10"):
            snncore.scan(lambda x, *, b: way(x, b), a[None], {"b": b})
        return
    assert_matches(lambda x, *, b: (way(x, b),), a[None], {"b": b}, exact=False)

    class Node(neuron.BaseNode):
        def neuronal_charge(self, x):
            self.v = way(x, self.b)

    node = Node(v_threshold=1e9)
    node.b = b
    node(a)
    assert_close(node.v, way(a, b))
    assert snncore.explain(node, a).backend != "reference"


def test_each_name_is_one_of_torch_s():
    assert all(
        any(hasattr(at, name) for at in (torch, torch.Tensor, functional))
        for name in DECOMPOSITIONS
    )


@pytest.mark.parametrize("function", [torch.atan, torch.expm1, torch.log1p])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rewritten_functions_keep_their_digits(backend, device, function, dtype):
    sizes = torch.cat([torch.logspace(-30, 1.9, 200), torch.linspace(0, 3, 100)]).double()
    x = torch.cat([sizes, -sizes, torch.tensor([1e30, -1e30, math.inf, -math.inf, math.nan])])
    x = x.to(device, dtype)[None].requires_grad_()
    found, expected = snncore.scan(lambda x: (function(x),), x).spikes, function(x)
    limits = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(found, expected, **limits)
    slopes = [torch.autograd.grad(y.sum(), x)[0][:, :600] for y in (found, expected)]
    torch.testing.assert_close(*slopes, equal_nan=True)


def in_place_lif(x, v, total):
    v *= 0.5
    v += x
    s = snncore.surrogate.ATan()(v - 1)
    v[s.bool()] = 0
    total += s
    return s, v, total


def test_a_state_that_changes_in_place_is_the_step_s_own(backend, device):
    def with_copies(step, *arguments):
        return loop(lambda x, v, total: step(x, v.clone(), total.clone()), *arguments)

    x, start = uniform(5, 3, 4, device=device), uniform(4, device=device)
    before = start.detach().clone()
    assert_matches(in_place_lif, x, {}, {"v": start}, ["v", "total"], oracle=with_copies)
    assert torch.equal(start, before)


def test_a_constant_from_outside_is_followed(quick_kernels):
    gain, x = torch.tensor(2.0), torch.ones(1, 3)
    layer = snncore.Neuron(lambda x: (gain * x,))
    with pytest.warns(RuntimeWarning, match="traced again.*the tensor gain"):
        assert layer(x).tolist() == [[2] * 3]
    gain.data.fill_(3)
    assert layer(x).tolist() == [[3] * 3]
    gain.requires_grad_()
    with pytest.raises(snncore.TraceError, match="keyword-only parameter"):
        layer(x)


def test_a_step_with_a_constant_exports(quick_kernels):
    class Model(torch.nn.Module):
        def forward(self, x):
            return snncore.scan(lambda x: (torch.exp(torch.tensor(0.0)) * 2 * x,), x).spikes

    x = torch.rand(2, 3)
    assert torch.equal(torch.export.export(Model(), (x,)).module()(x), 2 * x)
