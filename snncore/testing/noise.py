"""Steps that draw random numbers, against a loop that gets the same numbers as inputs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import snncore
from snncore.testing.case import Case, case
from snncore.testing.delays import taps_on_grid
from snncore.testing.oracle import DTYPES, around, assert_matches, loop, real_dtype, uniform
from snncore.testing.recurrence import (
    assert_matches_loop,
    loop_with_feedback,
    on_grid,
    scan_with_feedback,
)


def given_noise(
    x: Tensor, normal: Tensor, even: Tensor, v: Tensor, *, sigma: Tensor, surrogate: Any
) -> Any:
    h = 0.8 * v + x * (even < 0.9) + sigma * normal
    s = surrogate(h - 1)
    return s, h * (1 - s), {"h": h}


def noisy(x: Tensor, v: Tensor, *, sigma: Tensor, surrogate: Any) -> Any:
    """A neuron with noise on its voltage, and an input that sometimes fails."""
    normal, even = torch.randn_like(v), torch.rand_like(x)
    return given_noise(x, normal, even, v, sigma=sigma, surrogate=surrogate)


def _draws(x: Tensor) -> Any:
    return torch.randn_like(x), {"even": torch.rand_like(x)}


def seeded(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The function, which then always finds torch's generator for that device in one state."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            if device.type == "cuda":
                torch.cuda.default_generators[args[1].device.index].manual_seed(1)
            torch.default_generator.manual_seed(1)
            return function(*args, **kwargs)

    return run


def with_noise(oracle: Callable[..., snncore.Result]) -> Callable[..., snncore.Result]:
    """An oracle for `noisy`, with the reference backend's numbers."""

    def run(_: Any, x: Tensor, *others: Any) -> snncore.Result:
        zeros = torch.zeros(x.shape, dtype=real_dtype(x.dtype), device=x.device)
        normal, _, traces = seeded(snncore.scan, x.device)(
            _draws, zeros, record=["even"], backend="reference"
        )
        return oracle(given_noise, (x, normal, traces["even"]), *others)

    return run


def _params(x: Tensor) -> dict[str, Any]:
    sigma = around(0.3, x.shape[-1], device=x.device, dtype=real_dtype(x.dtype))
    return {"sigma": sigma, "surrogate": snncore.surrogate.ATan()}


def _check(x: Tensor) -> None:
    run = seeded(snncore.scan, x.device)
    assert_matches(noisy, x, _params(x), record=["h"], run=run, oracle=with_noise(loop))


def _noise(dtype: torch.dtype, steps: int, device: torch.device) -> None:
    _check(uniform(steps, 3, 7, high=0.8, device=device, dtype=dtype))


def _noise_in_a_layout(order: tuple[int, ...], device: torch.device) -> None:
    x = uniform(3, 2, 4, 5, 6, high=0.8, device=device).detach().permute(order).contiguous()
    _check(x.permute([*map(order.index, range(5))]).requires_grad_())


def _noise_wide(dtype: torch.dtype, steps: int, device: torch.device) -> None:
    """Checks enough neurons for a GPU's vector loads and its kernels for one length."""
    shape = (500, 1032) if device.type == "cuda" else (1, 264)
    _check(uniform(steps, *shape, high=0.8, device=device, dtype=dtype))


def _recurrent_noise(taps: int, device: torch.device) -> None:
    x = uniform(7, 19, 40, high=0.8, device=device)
    params = _params(x) | {"recurrent": on_grid(40, 40, device)}
    params |= {"taps": taps_on_grid(taps, 40, device=device)} if taps else {}
    run, oracle = seeded(scan_with_feedback, device), with_noise(loop_with_feedback)
    assert_matches_loop(noisy, x, params, record=["h"], run=run, oracle=oracle)


def cases() -> Iterator[Case]:
    yield from (case(_noise, dtype, 35) for dtype in DTYPES)
    yield case(_noise, torch.float32, 3)
    yield from map(functools.partial(case, _noise_in_a_layout), [(0, 1, 3, 4, 2), (1, 0, 2, 3, 4)])
    yield from (case(_noise_wide, *each) for each in ((torch.float32, 4), (torch.bfloat16, 19)))
    yield from (case(_recurrent_noise, taps) for taps in (0, 3))
