"""Odd sizes, and every way in which a tensor can lie in memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import snncore
from snncore.testing.case import Case, case
from snncore.testing.oracle import (
    DTYPES,
    around,
    assert_close,
    assert_matches,
    fatigue,
    fatigue_params,
    loop,
    real_dtype,
    require,
    uniform,
)

DENSE: dict[str, Callable[[Tensor], Tensor]] = {
    "channels last": lambda x: x.permute(0, 1, 3, 4, 2).contiguous().permute(0, 1, 4, 2, 3),
    "batch outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "time innermost": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}
IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "expanded over time": lambda x: x[:1].expand_as(x),
    "every other step": lambda x: x.repeat_interleave(2, 0)[::2],
}
COPIED: dict[str, Callable[[Tensor], Tensor]] = {
    "sliced": lambda x: torch.cat([x, x], -1)[..., ::2],
    "expanded over the batch": lambda x: x[:, :1].expand_as(x),
}
# A shape for each dtype, wide enough for vector loads on a GPU, and for several tiles elsewhere.
_WIDE_SHAPES = [(3, 259, 1022), (4, 257, 1028), (2, 515, 1032), (17, 257, 1026)]
WIDE = dict(zip(DTYPES, _WIDE_SHAPES, strict=True))
LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "all": torch.sum,
    "time": lambda spikes: spikes.sum(0).square().sum(),
    "features": lambda spikes: spikes.sum(2).square().sum(),
}


def _odd_sizes(steps: int, device: torch.device) -> None:
    for neurons in (1, 3, 7, 33, 129) if steps < 100 else (7,):
        x = uniform(steps, neurons, device=device)
        assert_matches(fatigue, x, fatigue_params(neurons, device=device))


def _odd_sizes_wide(dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    steps, batch, features = shape
    x = uniform(steps, batch if device.type == "cuda" else 3, features, device=device, dtype=dtype)
    params = fatigue_params(features, device=device, dtype=real_dtype(dtype))
    assert_matches(fatigue, x, params, record=["v"])


def _empty_batch(device: torch.device) -> None:
    x = uniform(20, 0, 5, device=device)
    assert_matches(fatigue, x, fatigue_params(5, device=device), record=["v"])


def _input_layout(name: str, steps: int, device: torch.device) -> None:
    x = (DENSE | IN_PLACE | COPIED)[name](uniform(steps, 2, 3, 4, 5, device=device))
    params = fatigue_params(3, 1, 1, device=device)
    assert_matches(fatigue, x, params, {"v": uniform(2, 3, 4, 5, device=device)}, record=["v"])


def _gradient_of_a_sum_over(name: str, batch_outermost: bool, device: torch.device) -> None:
    x = uniform(4, 4, 5, device=device)
    x = x.transpose(0, 1) if batch_outermost else x
    params = fatigue_params(5, device=device)
    got, wanted = (
        torch.autograd.grad(LOSSES[name](run(fatigue, x, params).spikes), x)[0]
        for run in (snncore.scan, loop)
    )
    assert_close(got, wanted, "the gradient of x")


def _strided_and_integer_parameters(device: torch.device) -> None:
    params = fatigue_params() | {
        "decay": around(0.8, 10, device=device)[::2].expand(3, 5),
        "cost": torch.arange(5, device=device),
    }
    assert_matches(fatigue, uniform(4, 3, 5, device=device), params)


def _parameter_sum_is_whole_and_repeatable(device: torch.device) -> None:
    x = uniform(4, 100_003 if device.type == "cuda" else 2_503, device=device)
    params = fatigue_params(1, device=device)
    assert_matches(fatigue, x, params)
    first, second = (
        torch.autograd.grad(snncore.scan(fatigue, x, params).spikes.sum(), params["decay"])[0]
        for _ in range(2)
    )
    require(torch.equal(first, second), "two runs give different bits")


def cases() -> Iterator[Case]:
    yield from (case(_odd_sizes, steps) for steps in (1, 2, 3, 15, 16, 17, 32, 33, 1025))
    yield from (case(_odd_sizes_wide, *pair) for pair in WIDE.items())
    for name in DENSE | IN_PLACE | COPIED:
        yield from (case(_input_layout, name, steps) for steps in (4, 18))
    for name in LOSSES:
        yield from (case(_gradient_of_a_sum_over, name, outermost) for outermost in (False, True))
    yield case(_empty_batch)
    yield case(_strided_and_integer_parameters)
    yield case(_parameter_sum_is_whole_and_repeatable)
