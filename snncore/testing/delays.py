"""Filters and delays, alone and on a recurrent layer's feedback, against their equations."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore.backends.product_launch import strided
from snncore.backends.product_tasks import Staging
from snncore.backends.selection import Preference
from snncore.backends.task_launch import task_kernel
from snncore.backends.torch_tasks import torch_kernel
from snncore.testing.case import Case, case
from snncore.testing.lengths import each_sample_alone
from snncore.testing.oracle import (
    DTYPES,
    Device,
    Values,
    assert_matches,
    fatigue,
    fatigue_params,
    real_dtype,
    require,
    uniform,
)
from snncore.testing.recurrence import (
    assert_matches_loop,
    conductances,
    loop_with_feedback,
    on_grid,
    scan_with_feedback,
)


def filter_by_equation(x: Tensor, taps: Tensor) -> Tensor:
    wide = x.to(real_dtype(x.dtype))
    padded = torch.cat([wide.new_zeros(len(taps), *x.shape[1:]), wide])
    terms: list[Tensor] = [
        tap * padded[len(taps) - k : len(padded) - k] for k, tap in enumerate(taps)
    ]
    return sum(terms[1:], terms[0]).to(x.dtype)


def taps_by_equation(delay: Tensor, max_delay: int, width: float) -> Tensor:
    lags = torch.arange(max_delay + 1, dtype=delay.dtype, device=delay.device).view(
        -1, *[1] * delay.dim()
    )
    heights: Tensor = (1 + width - (lags - delay).abs()).clamp(min=0)
    return heights / heights.sum(0)


def taps_on_grid(*shape: int, device: Device = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    """Their sums with spikes, and the products of those with `on_grid`, are exact in float32."""
    taps = torch.randint(0, 5, shape) / 4 * (torch.rand(shape) < 4 / shape[0])
    return taps.to(device, dtype).requires_grad_()


def _compare(ours: Any, equation: Any, x: Tensor, leaves: Values) -> None:
    def as_scan(function: Any) -> Any:
        return lambda *_, **__: snncore.Result(function(x), {}, {})

    assert_matches(fatigue, x, leaves, exact=False, run=as_scan(ours), oracle=as_scan(equation))


def _filter(dtype: torch.dtype, steps: int, taps: tuple[int, ...], device: torch.device) -> None:
    x = uniform(steps, 3, 4, 5, device=device, dtype=dtype)
    layer = snncore.Filter(torch.nn.Parameter(torch.rand(taps).to(device, real_dtype(dtype))))
    _compare(layer, lambda x: filter_by_equation(x, layer.taps), x, {"taps": layer.taps})


def _filter_wide(device: torch.device) -> None:
    """Checks enough neurons for a GPU's vector loads, or for several tiles."""
    x = uniform(5, 1100 if device.type == "cuda" else 9, 256, device=device)
    layer = snncore.Filter(torch.nn.Parameter(torch.rand(3, 256).to(device)))
    _compare(layer, lambda x: filter_by_equation(x, layer.taps), x, {"taps": layer.taps})


def _filter_lengths(device: torch.device) -> None:
    x, lengths = uniform(19, 4, 5, device=device), torch.tensor([19, 0, 2, 17], device=device)
    is_valid = (torch.arange(len(x), device=device)[:, None] < lengths)[..., None]
    x.detach().masked_fill_(~is_valid, math.nan)
    layer = snncore.Filter(torch.nn.Parameter(torch.rand(4, 5).to(device)))

    def equation(x: Tensor) -> Tensor:
        return filter_by_equation(x.where(is_valid, 0), layer.taps).where(is_valid, 0)

    _compare(functools.partial(layer, lengths=lengths), equation, x, {"taps": layer.taps})


def _delay(width: float, device: torch.device) -> None:
    layer = snncore.Delay(5, 3, width=width).to(device, torch.float64)

    def equation(x: Tensor) -> Tensor:
        return filter_by_equation(x, taps_by_equation(layer.delay, 3, width))

    x = uniform(18, 3, 5, device=device, dtype=torch.float64)
    _compare(layer, equation, x, {"delay": layer.delay})


def _staging(source: torch.dtype, target: torch.dtype, layout: str, device: torch.device) -> None:
    """Checks the task itself, since only large products on a GPU use all its settings."""
    x = (torch.randn(5, 7, 24) * 1e-3).to(device, source)
    x[0, 0, :2] = torch.tensor([math.nan, -math.inf])
    x = {"dense": x, "odd": x[:, 1:, 1:14], "turned": x.mT, "expanded": x[:1, :, 2:3].expand_as(x)}[
        layout
    ]
    padded, is_scaled = (9, 24, 24), (source, target) == (torch.float32, torch.float16)
    rows_first = (True, False) if layout in ("dense", "odd") else (layout == "turned",)
    settings = (target, padded, 3, layout == "odd", rows_first, is_scaled)
    task, found = Staging(device, source, tuple(x.shape), strided(x), *settings), []
    for kernel in (task_kernel(task, Preference.current()), torch_kernel(task)):
        order = [(1, 0, 2) if first else (0, 1, 2) for first in rows_first]
        copies = [
            torch.empty_permuted(padded, each, dtype=target, device=device).fill_(7)
            for each in order
        ]
        kernel(x, unit := torch.ones((), dtype=torch.float32, device=device), *copies)
        found.append([unit, *copies])
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


def _feedback(size: int, taps: Sequence[int], device: Device, dtype: torch.dtype) -> dict[str, Any]:
    like: dict[str, Any] = {"device": device, "dtype": real_dtype(dtype)}
    added = {"recurrent": on_grid(size, size, device, dtype), "taps": taps_on_grid(*taps, **like)}
    return fatigue_params(size, **like) | added


def _recurrent_taps(
    dtype: torch.dtype, shape: tuple[int, int, int], count: int, device: torch.device
) -> None:
    x = uniform(*shape, high=0.8, device=device, dtype=dtype)
    params = _feedback(shape[2], (count, shape[2]), device, dtype)
    spikes = assert_matches_loop(fatigue, x, params, through=["spikes"])
    require(len(x) < 5 or spikes.any(), "the check's own neurons never fire")


def _taps_for_each_sample(device: torch.device) -> None:
    x = uniform(7, 5, 20, high=0.8, device=device)
    assert_matches_loop(fatigue, x, _feedback(20, (3, 5, 1), device, x.dtype))


def _recurrent_history(dtype: torch.dtype, device: torch.device) -> None:
    """Checks a history that is not binary, with lengths, and taps that all neurons share."""
    lengths = [9, 0, 1, 4, 8]
    x = (torch.randint(64, (9, len(lengths), 36)) / 64).to(device, dtype).requires_grad_()
    given = torch.tensor(lengths, device=device)
    x.detach()[torch.arange(len(x), device=device)[:, None] >= given] = math.nan
    history = (torch.randint(-2, 3, (len(lengths), 36, 6)) / 2).to(device, dtype).requires_grad_()
    run = functools.partial(scan_with_feedback, lengths=given)
    oracle = functools.partial(each_sample_alone, lengths, loop=loop_with_feedback)
    params = _feedback(36, (6,), device, dtype)
    assert_matches_loop(fatigue, x, params, {"feedback": history}, ["h"], run=run, oracle=oracle)


def _recurrent_taps_into(device: torch.device) -> None:
    gate = (torch.rand(1, 3, 24) < 0.8).to(device)
    x = (uniform(6, 3, 24, device=device), gate, uniform(6, 1, 24, high=0.3, device=device))
    params = {"surrogate": snncore.surrogate.ATan(), "recurrent": on_grid(48, 24, device)}
    params["taps"] = taps_on_grid(4, 24, device=device)
    run = functools.partial(scan_with_feedback, into=["inh", "exc"])
    oracle = functools.partial(loop_with_feedback, into=[2, 0])
    assert_matches_loop(conductances, x, params, run=run, oracle=oracle)


def cases() -> Iterator[Case]:
    yield from (case(_filter, dtype, 19, (5, 4, 1)) for dtype in DTYPES)
    for steps, taps in ((3, (1,)), (2, (6, 3, 4, 5)), (40, (35, 5))):
        yield case(_filter, torch.float32, steps, taps)
    yield from map(case, (_filter_wide, _filter_lengths, _taps_for_each_sample))
    yield from (case(_delay, width) for width in (0.0, 1.7))
    yield from (case(_recurrent_taps, dtype, (13, 5, 36), 6) for dtype in DTYPES)
    for shape, count in (((1, 2, 8), 2), ((4, 19, 7), 1), ((9, 11, 200), 5), ((5, 3, 40), 35)):
        yield case(_recurrent_taps, torch.float32, shape, count)
    yield from (case(_recurrent_history, dtype) for dtype in (torch.float32, torch.float64))


def cases_with_tasks() -> Iterator[Case]:
    single, half = torch.float32, torch.float16
    pairs = (single, half), (single, torch.bfloat16), (half, half), (torch.float64,) * 2
    for pair, layout in itertools.product(pairs, ("dense", "odd", "turned", "expanded")):
        yield case(_staging, *pair, layout)


def cases_with_inputs() -> Iterator[Case]:
    yield case(_recurrent_taps_into)
