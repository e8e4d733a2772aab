"""The kernels that copy a call's parameters, and that sum a scalar's gradient."""

import math

import pytest
import torch

from snncore.backends import small_tensors
from snncore.backends.script import Script

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bool])
def test_copies_of_several_sizes(dtype, device):
    whole = (4 * torch.rand(20_000, device=device) - 1).relu().to(dtype)
    tensors = [whole[3], whole[1:258], whole[5:].view(5, -1)]
    assert small_tensors.can_copy(tensors)
    assert not small_tensors.can_copy([whole[::2]])
    script = Script(["a", "b", "c"])
    copy_all = script.returning(small_tensors.write_copies(script, "abc", tensors))
    found, expected = copy_all(*tensors), [each.clone() for each in tensors]
    whole.zero_()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (1, 1), (3,), (2, 1)])
def test_sums_of_any_length(shape, device):
    assert not small_tensors.can_sum(device, torch.float32, 1025)
    for terms in (1, 5, 32, 33, 1000, 1024):
        assert small_tensors.can_sum(device, torch.float32, terms)
        rows = torch.randint(-99, 99, (math.prod(shape), terms + 3), device=device).float()
        rows[:, terms:] = torch.nan
        script = Script(["rows"])
        sums = small_tensors.write_sums(script, "rows", device, terms, terms + 3, shape)
        (found,) = script.returning([sums])(rows)
        torch.testing.assert_close(found, rows[:, :terms].sum(1).view(shape), rtol=0, atol=0)
