"""`lengths=`, against each sample run alone on its own steps."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore.testing.case import Case, case
from snncore.testing.oracle import (
    DTYPES,
    Inputs,
    Step,
    Values,
    around,
    as_tuple,
    assert_matches,
    fatigue,
    fatigue_params,
    loop,
    real_dtype,
    state_names,
    uniform,
)


def each_sample_alone(
    lengths: Sequence[int],
    step: Step,
    x: Inputs,
    params: Values,
    state: Values,
    record: Sequence[str],
    loop: Callable[..., snncore.Result] = loop,
) -> snncore.Result:
    """`loop` on the samples of each length, unpadded. No parameter may have a batch axis."""
    first = as_tuple(x)[0]
    real = real_dtype(first.dtype)
    # Converted once, so that a shared input's gradient is summed before it is rounded.
    inputs = [series.to(real).expand(first.shape) for series in as_tuple(x)]
    zeros = torch.zeros(first.shape, dtype=real, device=first.device)
    names = (*state_names(step, len(inputs)), *state)
    starts = {name: state.get(name, 0) for name in names}
    finals = {  # A history has one axis more than a step.
        name: start.clone() if getattr(start, "ndim", 0) == first.dim() else zeros[0] + start
        for name, start in starts.items()
    }
    spikes, traces = zeros.clone(), {name: zeros.clone() for name in record}
    for length in set(lengths) - {0}:
        chosen = [sample for sample, its_length in enumerate(lengths) if its_length == length]
        start = {name: final[chosen] for name, final in finals.items()}
        alone = loop(step, tuple(each[:length, chosen] for each in inputs), params, start, record)
        spikes[:length, chosen] = alone.spikes
        for name in record:
            traces[name][:length, chosen] = alone.traces[name]
        for name in finals:
            finals[name][chosen] = alone.state[name]
    return snncore.Result(spikes.to(first.dtype), finals, traces)


def assert_matches_each_sample(
    step: Step,
    x: Inputs,
    params: Values,
    lengths: Sequence[int],
    state: Values | None = None,
    record: Sequence[str] = (),
    *,
    exact: bool = True,
    run: Callable[..., snncore.Result] = snncore.scan,
) -> None:
    """Fills the first input's padding with NaN, and compares with each sample run alone."""
    first = as_tuple(x)[0]
    given = torch.tensor(lengths, device=first.device)
    first.detach()[torch.arange(len(first), device=first.device)[:, None] >= given] = math.nan
    oracle, run = (
        functools.partial(each_sample_alone, lengths),
        functools.partial(run, lengths=given),
    )
    assert_matches(step, x, params, state or {}, record, exact=exact, run=run, oracle=oracle)


def _lengths(dtype: torch.dtype, steps: int, device: torch.device) -> None:
    like: dict[str, Any] = {"device": device, "dtype": real_dtype(dtype)}
    lengths = [steps, 0, 1, steps // 2, steps - 1, min(16, steps), min(17, steps)]
    x = uniform(steps, len(lengths), 5, device=device, dtype=dtype)
    params = fatigue_params(5, **like) | {"cost": around(0.2, **like)}
    state = {"v": uniform(len(lengths), 5, high=0.5, **like), "f": around(0.1, 5, **like)}
    assert_matches_each_sample(fatigue, x, params, lengths, state, record=["h", "f"])


def _lengths_in_a_layout(name: str, device: torch.device) -> None:
    shape = {"one sample": (4, 1, 5), "one neuron a sample": (4, 3)}.get(name, (4, 3, 5))
    x = uniform(*shape, device=device)
    if name == "batch outermost":
        x = x.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    assert_matches_each_sample(fatigue, x, fatigue_params(device=device), [3, 4, 1][: shape[1]])


def _lengths_wide(dtype: torch.dtype, device: torch.device) -> None:
    """Checks a batch that is wide enough for a GPU's vector loads, or for several tiles."""
    lengths = [4, 1, 3] * (100 if device.type == "cuda" else 1)
    x = uniform(4, len(lengths), 1032, device=device, dtype=dtype)
    assert_matches_each_sample(fatigue, x, fatigue_params(1032, device=device), lengths)


def _padding_where_the_slope_is_infinite(device: torch.device) -> None:
    """Checks a step for which no value would be safe to put in the padding."""

    def step(x: Tensor, v: Tensor, *, gain: Tensor) -> Any:
        h = v + gain / x
        return h, h * gain

    x = (1 + uniform(5, 2, 3, device=device).detach()).requires_grad_()
    assert_matches_each_sample(step, x, {"gain": around(0.5, 3, device=device)}, [2, 5])


def _padding_in_a_parameter(device: torch.device) -> None:
    def step(x: Tensor, v: Tensor, *, tau: Tensor) -> Any:
        h = torch.exp(-1 / tau) * v + x
        return h, h

    x, lengths = uniform(4, 3, 5, device=device), torch.tensor([4, 0, 0], device=device)
    tau = torch.tensor([[2.0], [0.0], [math.nan]], device=device, requires_grad=True)
    padded = snncore.scan(step, x, {"tau": tau}, lengths=lengths).spikes
    alone = loop(step, x[:, :1], {"tau": tau[:1]}).spikes
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, tau]) for y in (padded, alone)))


def cases() -> Iterator[Case]:
    yield from (case(_lengths, dtype, steps) for dtype in DTYPES for steps in (5, 35))
    for name in ("batch outermost", "one sample", "one neuron a sample"):
        yield case(_lengths_in_a_layout, name)
    yield from (case(_lengths_wide, dtype) for dtype in (torch.float32, torch.bfloat16))
    yield case(_padding_where_the_slope_is_infinite)
    yield case(_padding_in_a_parameter)
