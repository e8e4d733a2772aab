"""A convolution on patches, against torch's in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from snncore.ops import patches


def convolve_patches(x, *arguments):
    return patches.convolve_patches(patches.pixels_of(x), x.shape[2:], *arguments)


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


def results(convolve, x, *arguments):
    y = convolve(x, *arguments)
    wanted = [each for each in arguments[:2] if each is not None]
    incoming = torch.arange(y.numel()).view(y.shape) % 3 - 1
    return y, *torch.autograd.grad(y, wanted, incoming.to(y))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_any_window(dtype, device):
    @settings(max_examples=40)
    @given(
        st.integers(0, 2), st.integers(1, 4), pairs(1, 7), pairs(1, 3), pairs(0, 3), st.booleans()
    )
    def check(batch, channels, window, stride, padding, has_bias):
        # Small whole numbers, so that every order of summing is exact.
        x, weight, bias = (
            torch.randint(-1, 2, shape, device=device).to(torch.promote_types(dtype, torch.float32))
            for shape in ((batch, channels, 9, 8), (5, channels, *window), (5,))
        )
        given = weight.requires_grad_(), bias.requires_grad_() if has_bias else None
        expected = results(functional.conv2d, x.double(), *map(as_double, given), stride, padding)
        with torch.autocast(device.type, torch.bfloat16):
            found = results(convolve_patches, x, *given, stride, padding)
        assert found[0].dtype == dtype
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, check_dtype=False)

    check()


def as_double(tensor):
    return None if tensor is None else tensor.double()


@pytest.mark.parametrize("size", [3, 7])
def test_a_nan_reaches_only_the_windows_that_hold_it(size, device):
    x, weight = (torch.rand(shape).bfloat16() for shape in ((1, 3, 20, 20), (8, 3, size, size)))
    x[0, 1, 10, 10] = torch.nan
    found = convolve_patches(x.to(device), weight.to(device), None, (2, 2), (1, 1))
    holds_it = functional.max_pool2d(x[:, 1:2].isnan().float(), size, 2, 1).bool()
    assert torch.equal(found.isnan().cpu(), holds_it.expand_as(found))
